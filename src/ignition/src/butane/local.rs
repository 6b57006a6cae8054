//! Embeds Butane's inline text and local files in the config.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::files;
use glowplug_base::text;

use crate::model::{
    Config, Dropin, Filesystem, Ignition, Key, Luks, Node, Passwd, References, Resource, Section,
    Security, Storage, Systemd, Tls, Unit, User,
};
use crate::problems::At;
use crate::resource::{self, MAX_CONFIG_BYTES};

pub struct Files<'a> {
    pub folder: Option<&'a Path>,
    /// This callback is called with each local path before the path is read.
    pub note: &'a dyn Fn(&Path),
    pub may_compress: bool,
}

impl Files<'_> {
    /// Returns the config with all inline and local contents embedded, and without the keys that
    /// only Butane has.
    pub fn embed_all(&self, top: &At<'_, Config>) -> Config {
        let mut config = top.value.clone();
        config.remove(Config::variant);
        config.remove(Config::version);
        config.remove(Config::boot_device);
        config.remove(Config::grub);
        self.ignition(&top.get(Config::ignition), &mut config.ignition);
        let users = top.get(Config::passwd).all(Passwd::users);
        for (at, user) in users.iter().zip(&mut config.passwd.users) {
            user.remove(User::ssh_authorized_keys_local);
            at.check(User::ssh_authorized_keys_local, self.ssh_keys(at, user));
        }
        self.storage(&top.get(Config::storage), &mut config.storage);
        let units = top.get(Config::systemd).all(Systemd::units);
        for (at, unit) in units.iter().zip(&mut config.systemd.units) {
            for (at, dropin) in at.all(Unit::dropins).iter().zip(&mut unit.dropins) {
                self.contents(at, dropin, Dropin::contents_local, Dropin::contents);
            }
            self.contents(at, unit, Unit::contents_local, Unit::contents);
        }
        config
    }

    fn ignition(&self, at: &At<'_, Ignition>, ignition: &mut Ignition) {
        let (references, tls) = (
            at.get(Ignition::config),
            at.get(Ignition::security).get(Security::tls),
        );
        self.resources(&references, &mut ignition.config, References::merge);
        self.resource(
            &references.get(References::replace),
            &mut ignition.config.replace,
        );
        self.resources(
            &tls,
            &mut ignition.security.tls,
            Tls::certificate_authorities,
        );
    }

    fn storage(&self, at: &At<'_, Storage>, storage: &mut Storage) {
        storage.remove(Storage::trees);
        for filesystem in &mut storage.filesystems {
            filesystem.remove(Filesystem::with_mount_unit);
        }
        for (at, file) in at.all(Storage::files).iter().zip(&mut storage.files) {
            self.resource(&at.get(Node::contents), &mut file.contents);
            self.resources(at, file, Node::append);
        }
        for (at, volume) in at.all(Storage::luks).iter().zip(&mut storage.luks) {
            self.resource(&at.get(Luks::key_file), &mut volume.key_file);
        }
    }

    fn resources<S: Section>(&self, at: &At<'_, S>, section: &mut S, list: Key<S, Vec<Resource>>) {
        for (at, resource) in at.all(list).iter().zip((list.get_mut)(section)) {
            self.resource(at, resource);
        }
    }

    fn resource(&self, at: &At<'_, Resource>, resource: &mut Resource) {
        for (key, is_local) in [(Resource::inline, false), (Resource::local, true)] {
            if let Some(text) = resource.remove(key)
                && at
                    .check(key, self.embed(at, text, is_local, resource))
                    .is_none()
            {
                // This placeholder source passes every rule, so the failure is not reported twice.
                resource.source = Some("oem:".to_owned());
            }
        }
    }

    fn embed(
        &self,
        written: &Resource,
        text: String,
        is_local: bool,
        resource: &mut Resource,
    ) -> Result<()> {
        ensure!(
            resource.source.is_none(),
            "give only one of source, inline and local"
        );
        let bytes = if is_local {
            self.read(&text)?
        } else {
            text.into_bytes()
        };
        // If the config sets `compression`, its author has already compressed the data.
        let is_compressed = !written.compression.is_empty();
        let embedded = resource::embed(&bytes, self.may_compress && !is_compressed);
        resource.source = embedded.source;
        if !is_compressed {
            resource.set(Resource::compression, embedded.compression);
        }
        Ok(())
    }

    /// Embeds the `contents_local` file of a unit or a drop-in.
    fn contents<S: Section>(
        &self,
        at: &At<'_, S>,
        entry: &mut S,
        local: Key<S, Option<String>>,
        contents: Key<S, String>,
    ) {
        let Some(name) = entry.remove(local) else {
            return;
        };
        if at.if_present(contents).is_some() {
            at.get(local)
                .error("give contents or contents_local, not both");
        } else if let Some(text) = at.check(local, self.read_text(&name)) {
            entry.set(contents, text);
        }
    }

    fn ssh_keys(&self, at: &At<'_, User>, user: &mut User) -> Result<()> {
        let mut keys = Vec::new();
        for name in at.each(User::ssh_authorized_keys_local) {
            let text = self.read_text(&name)?;
            let lines = text.lines().filter(|line| !line.trim().is_empty());
            keys.extend(lines.map(str::to_owned));
        }
        user.ssh_authorized_keys.extend(keys);
        Ok(())
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        let mut path = self
            .folder
            .context("a local path needs --files-dir")?
            .to_owned();
        let mut depth = 0;
        for part in Path::new(name).components() {
            match part {
                Component::Normal(_) => depth += 1,
                Component::ParentDir if depth > 0 => depth -= 1,
                Component::ParentDir => bail!("the path leads out of --files-dir"),
                _ => continue,
            }
            path.push(part);
        }
        Ok(path)
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.path(name)?;
        (self.note)(&path);
        files::read(&path, MAX_CONFIG_BYTES)
    }

    fn read_text(&self, name: &str) -> Result<String> {
        Ok(text::decode(&self.read(name)?)?.to_owned())
    }
}
