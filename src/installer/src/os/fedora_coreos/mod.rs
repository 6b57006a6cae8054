//! Fedora CoreOS: its streams and keys, its partitions, and what its first boot reads.

mod additions;
mod boot_entry;
mod choice;
mod console;
mod installer_arguments;
mod kexec;
mod layout;
mod lookup;
mod netboot;
mod node;
mod support;
mod version;

use anyhow::{Result, bail, ensure};

use glowplug_agent::system::network::CONNECTIONS_FOLDER;
use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::sys::efivars::SecureBoot;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube;
use glowplug_ignition::Config;

use super::addition::{Addition, ImagePartition};
use super::release::ReleaseArgs;
use super::setup::Setup;
use super::system::{Release, ReleaseImage, RootMirror, System, all_have_contents};
use crate::disk::gpt::{Partition, Table};
use crate::disk::target::Target;
use crate::image::trust::Publisher;
use crate::net::plan::Uplink;
use crate::storage::Layout;
use layout::{BOOT, ESP, ROOT};
use version::{NAME, Version};

/// Fedora has one signing key for each of its releases. The manual lists the built-in keys.
const PUBLISHER: Publisher = Publisher::BuiltIn {
    keys: include_str!("keys.asc"),
    missing: |file_name| {
        let version = version::in_file_name(file_name).and_then(Version::parse);
        let number = version.map_or("N".to_owned(), |version| version.fedora.to_string());
        format!(
            "that key is not built in; get the key of Fedora {number} (RPM-GPG-KEY-fedora-{number}-primary) \
             from https://fedoraproject.org/security, check its fingerprint there"
        )
    },
};

pub struct FedoraCoreos;

impl System for FedoraCoreos {
    fn name(&self) -> &'static str {
        NAME
    }

    fn choose_release(&self, args: &ReleaseArgs, _: &dyn Fn(&str) -> String) -> Result<Release> {
        choice::choose(&Self, args)
    }

    fn find_image(
        &self,
        fetcher: &Fetcher,
        release: Release,
        sector_size: u64,
    ) -> Result<ReleaseImage> {
        lookup::image(fetcher, release, sector_size)
    }

    fn version_in(&self, file_name: &str) -> Option<String> {
        version::in_file_name(file_name).map(str::to_owned)
    }

    fn takes_unsigned_files(&self) -> bool {
        false
    }

    fn translate_arguments(&self, words: &[Parameter]) -> Result<Option<Vec<Parameter>>> {
        installer_arguments::translate(words)
    }

    fn publisher(&self) -> Option<&'static Publisher> {
        Some(&PUBLISHER)
    }

    /// The labels alone are not enough, because other systems' images use the same ones.
    fn is_image(&self, table: &Table) -> bool {
        self.claims(table) && table.guid() == layout::DISK_GUID
    }

    fn layout(&self) -> &'static Layout {
        &layout::LAYOUT
    }

    fn additions(&self, setup: &Setup, _: &Table) -> Result<Vec<Addition>> {
        Ok(additions::files(setup)?
            .into_iter()
            .map(Addition::File)
            .collect())
    }

    fn load_kernel(&self, target: &Target, table: &Table) -> Result<()> {
        kexec::load(target, table)
    }

    fn network_folders(&self) -> [&'static str; 2] {
        [CONNECTIONS_FOLDER, additions::NETWORK_FOLDER]
    }

    fn mirror_root(&self, _: &Table, _: &str, _: &Setup) -> Result<RootMirror> {
        bail!(
            "{NAME} mirrors the whole of its disk; put {}",
            layout::MIRROR_ADVICE
        )
    }

    fn claims(&self, table: &Table) -> bool {
        let labels = [ESP, BOOT.label, ROOT];
        labels.iter().all(|label| table.labelled(label).is_some())
            || layout::mirror_members(table).is_some()
    }

    fn owns_partition(&self, label: &str) -> bool {
        layout::is_system_label(label)
    }

    /// coreos-installer writes the partition table last, but the first boot writes a mirror's table
    /// before its contents. So the partitions' contents are checked too.
    fn is_finished(&self, target: &Target, table: &Table) -> Result<bool> {
        let unmirrored = || table.labelled(BOOT.label).zip(table.labelled(ROOT));
        let Some((boot, root)) = layout::mirror_members(table).or_else(unmirrored) else {
            return Ok(false);
        };
        all_have_contents(target, &[boot, root])
    }

    fn record_location(&self) -> ImagePartition {
        BOOT
    }

    fn record_partition<'a>(&self, table: &'a Table) -> Option<&'a Partition> {
        let member = layout::mirror_members(table).map(|(boot, _)| boot);
        member.or(table.labelled(BOOT.label))
    }

    fn check_config(
        &self,
        version: &str,
        config: &Config,
        _: Uplink,
        warnings: &Warnings,
    ) -> Result<()> {
        support::check_config(version, config, warnings)
    }

    fn containerd(&self, version: &str) -> Option<kube::version::Version> {
        support::containerd(version)
    }

    fn check_secure_boot(&self, _: &str, firmware: &SecureBoot) -> Result<()> {
        ensure!(
            firmware.trusts("UEFI CA 20"),
            "Fedora's shim is signed by Microsoft's UEFI CA, which the firmware's db lacks"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::keys;

    #[test]
    fn the_built_in_keys_are_those_that_the_manual_lists() {
        let Publisher::BuiltIn { keys, .. } = PUBLISHER else {
            panic!()
        };
        let built_in = keys::parse(keys.as_bytes()).unwrap();
        let built_in = built_in
            .iter()
            .map(|key| keys::fingerprint(&key.primary_key));
        let words = include_str!("../../../../../docs/reference/fedora-coreos.md").split('`');
        let listed = words.filter(|word| word.len() == 40 && hex::decode(word).is_ok());
        assert_eq!(Vec::from_iter(built_in), Vec::from_iter(listed));
    }
}
