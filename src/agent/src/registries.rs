//! Gives containerd the mirrors, CAs and logins in `registries`.
//!
//! containerd reads mirrors and CAs from a folder at each pull. Its config must name that folder,
//! and hold the logins. The system's own config differs between releases, and a snippet may replace
//! it, so a changed copy is made each time that containerd starts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::json;
use toml::{Table, Value};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::images;

use super::file::File;
use super::settings::MAX_SETTINGS_BYTES;
use super::settings::registries::Registry;
use super::stored_secrets::StoredSecrets;
use super::systemd::units::CONTAINERD;
use super::unit_files::with_binary_path;

pub(crate) const HOSTS_FOLDER: &str = "/etc/containerd/certs.d";
/// `ctr` does not read containerd's logins, so it gets host files that carry them as headers.
pub(crate) const HOSTS_FOLDER_FOR_CTR: &str = "/etc/glowplug/registry-hosts";
const LOGINS_PATH: &str = "/etc/glowplug/registry-logins.json";
const DROP_IN_PATH: &str = "/etc/systemd/system/containerd.service.d/glowplug-registries.conf";
const CONFIG_PATH: &str = "/run/glowplug/containerd.toml";
/// Flatcar's unit names its config in this variable. Other systems use containerd's default path.
const CONFIG_VARIABLE: &str = "CONTAINERD_CONFIG";
const DEFAULT_CONFIG: &str = "/etc/containerd/config.toml";

type Registries = BTreeMap<String, Registry>;
/// Each host's user and password.
type Logins = BTreeMap<String, (String, String)>;

fn login_of<'a>(
    registry: &Registry,
    secrets: &'a StoredSecrets,
) -> Result<Option<(&'a str, &'a str)>> {
    (registry.secret.as_ref()).map_or(Ok(None), |name| secrets.login(name))
}

/// Returns the files that containerd and `ctr` read at each pull.
pub(crate) fn host_files(registries: &Registries, secrets: &StoredSecrets) -> Result<Vec<File>> {
    let mut files = Vec::new();
    for (host, registry) in registries {
        let ca_path = format!("{HOSTS_FOLDER}/{host}/glowplug-ca.crt");
        files.extend((registry.ca.as_ref()).map(|ca| File::public(&ca_path, ca.clone())));
        let mut settings = json!({});
        if registry.ca.is_some() {
            settings["ca"] = ca_path.into();
        }
        let public = hosts_file(registry, settings.clone())?;
        files.push(File::public(
            &format!("{HOSTS_FOLDER}/{host}/hosts.toml"),
            public,
        ));
        if let Some((user, password)) = login_of(registry, secrets)? {
            let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
            settings["header"] = json!({ "authorization": format!("Basic {login}") });
        }
        let private = hosts_file(registry, settings)?;
        files.push(File::secret(
            &format!("{HOSTS_FOLDER_FOR_CTR}/{host}/hosts.toml"),
            private,
        ));
    }
    Ok(files)
}

/// `settings` are for the mirror, or for the registry itself if it has none.
fn hosts_file(registry: &Registry, mut settings: serde_json::Value) -> Result<String> {
    let mut hosts = json!({});
    if let Some(mirror) = &registry.mirror {
        settings["capabilities"] = json!(["pull", "resolve"]);
        let mut url = mirror.origin().ascii_serialization();
        // A path is the start of every repository's name, such as a project in Harbor.
        let project = format!("{}/", mirror.path().trim_end_matches('/'));
        let project = project.strip_prefix("/v2/").unwrap_or(&project[1..]);
        if !project.is_empty() {
            url += &format!("/v2/{}", project.trim_end_matches('/'));
            settings["override_path"] = true.into();
        }
        hosts[url] = std::mem::replace(&mut settings, json!({}));
    }
    // containerd 1.7 refuses a file that has no table of hosts.
    settings["host"] = hosts;
    Ok(toml::to_string(&settings)?)
}

/// Returns the files that take effect when containerd starts.
pub(crate) fn containerd_files(
    registries: &Registries,
    secrets: &StoredSecrets,
) -> Result<[File; 2]> {
    let mut logins = Logins::new();
    for (host, registry) in registries {
        let Some((user, password)) = login_of(registry, secrets)? else {
            continue;
        };
        let contacted = match (&registry.mirror, host.as_str()) {
            (Some(mirror), _) => mirror.authority(),
            (None, "docker.io") => "registry-1.docker.io",
            (None, host) => host,
        };
        let login = (user.to_owned(), password.to_owned());
        let earlier = logins.insert(contacted.to_owned(), login.clone());
        ensure!(
            earlier.is_none_or(|earlier| earlier == login),
            "registries: containerd has one login for each host, and {contacted} is given two; name the same secret"
        );
    }
    let is_used = !registries.is_empty();
    let logins = is_used
        .then(|| serde_json::to_string(&logins))
        .transpose()?;
    let drop_in = format!(
        "[Service]\nExecStartPre=/opt/bin/glowplug containerd-config\nExecStart=\nExecStart=/usr/bin/containerd --config {CONFIG_PATH}\n"
    );
    let logins = File {
        mode: 0o600,
        ..File::optional(LOGINS_PATH, logins)
    };
    let drop_in = File::optional(DROP_IN_PATH, is_used.then(|| with_binary_path(&drop_in)));
    Ok([logins, drop_in].map(|file| file.read_at_start_by(CONTAINERD)))
}

/// Writes the config that containerd is about to start with.
pub fn write_containerd_config() -> Result<()> {
    let path = PathBuf::from(std::env::var_os(CONFIG_VARIABLE).unwrap_or(DEFAULT_CONFIG.into()));
    let own = files::read_if_present(&path, MAX_SETTINGS_BYTES)?.unwrap_or_default();
    let logins = serde_json::from_slice(&files::read(LOGINS_PATH.as_ref(), MAX_SETTINGS_BYTES)?);
    let logins = logins
        .ok()
        .with_context(|| format!("{LOGINS_PATH} is damaged; run glowplug node"))?;
    let config =
        text::decode(&own).and_then(|own| with_registries(own, files::folder_of(&path), &logins));
    let config = config.with_context(|| path.display().to_string())?;
    files::replace(CONFIG_PATH.as_ref(), config.as_bytes(), 0o600)
}

/// `folder` is where the system's config is, which its imports are relative to.
fn with_registries(own: &str, folder: &Path, logins: &Logins) -> Result<String> {
    // The parser's full message quotes a line, which may hold a password.
    let mut config: Table = own
        .parse()
        .map_err(|error: toml::de::Error| anyhow::anyhow!("{}", error.message()))?;
    if config.is_empty() {
        config.insert("version".into(), 2.into());
    }
    let imports = config.get_mut("imports").and_then(Value::as_array_mut);
    for import in imports.into_iter().flatten() {
        let absolute = folder.join(import.as_str().unwrap_or_default());
        *import = absolute.to_string_lossy().as_ref().into();
    }
    let (plugin, sandbox_table, sandbox_key) =
        match config.get("version").and_then(Value::as_integer) {
            Some(3..) => (
                "io.containerd.cri.v1.images",
                &["pinned_images"][..],
                "sandbox",
            ),
            Some(2) => ("io.containerd.grpc.v1.cri", &[][..], "sandbox_image"),
            _ => anyhow::bail!("registries needs a config with version = 2 or later"),
        };
    let plugin = table_at(&mut config, &["plugins", plugin])?;
    let sandbox = table_at(plugin, sandbox_table)?.entry(sandbox_key);
    sandbox.or_insert(images::SANDBOX.into());
    let registry = table_at(plugin, &["registry"])?;
    let mirrors = registry.remove("mirrors");
    ensure!(
        mirrors.is_none_or(|mirrors| mirrors.as_table().is_some_and(Table::is_empty)),
        "it sets registry.mirrors, which containerd refuses beside registries; move those mirrors there"
    );
    registry.insert("config_path".into(), HOSTS_FOLDER.into());
    for (host, (user, password)) in logins {
        let auth = table_at(registry, &["configs", host, "auth"])?;
        auth.insert("username".into(), user.as_str().into());
        auth.insert("password".into(), password.as_str().into());
    }
    Ok(toml::to_string(&config)?)
}

fn table_at<'a>(top: &'a mut Table, path: &[&str]) -> Result<&'a mut Table> {
    path.iter().try_fold(top, |table, key| {
        let value = table.entry(*key).or_insert(Table::new().into());
        value
            .as_table_mut()
            .with_context(|| format!("{key} must be a table"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_own_config_stays_in_both_versions_of_the_format() {
        let logins = Logins::from([("a:5000".into(), ("jo".into(), "p\"w".into()))]);
        let derive = |own: &str| with_registries(own, "/usr/share".as_ref(), &logins);
        let old = "version = 2\nimports = ['b.toml']\n[plugins.'io.containerd.grpc.v1.cri']\nenable_selinux = true";
        let config: Table = derive(old).unwrap().parse().unwrap();
        let cri = &config["plugins"]["io.containerd.grpc.v1.cri"];
        assert_eq!(config["imports"][0], "/usr/share/b.toml".into());
        assert_eq!(cri["enable_selinux"], true.into());
        assert_eq!(cri["sandbox_image"], images::SANDBOX.into());
        assert_eq!(
            cri["registry"]["configs"]["a:5000"]["auth"]["password"],
            "p\"w".into()
        );

        let new =
            "version = 3\n[plugins.'io.containerd.cri.v1.images'.pinned_images]\nsandbox = 'mine'";
        let config: Table = derive(new).unwrap().parse().unwrap();
        let cri = &config["plugins"]["io.containerd.cri.v1.images"];
        assert_eq!(cri["pinned_images"]["sandbox"], "mine".into());
        assert_eq!(cri["registry"]["config_path"], HOSTS_FOLDER.into());
        assert!(derive("# Nothing").is_ok() && derive("oom_score = 1").is_err());
    }

    #[test]
    fn a_mirrors_path_is_the_start_of_each_repository() {
        for (written, expected) in [
            ("https://a:5000", "https://a:5000"),
            ("https://a/v2/", "https://a"),
            ("https://a/k8s/", "https://a/v2/k8s"),
            ("https://a/v2/k8s", "https://a/v2/k8s"),
        ] {
            let registry = Registry {
                mirror: written.parse().ok(),
                ca: None,
                secret: None,
            };
            let file: Table = hosts_file(&registry, json!({})).unwrap().parse().unwrap();
            let has_path = file["host"][expected].get("override_path").is_some();
            assert_eq!(has_path, expected.contains("/v2"));
        }
    }
}
