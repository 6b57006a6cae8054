//! Flatcar Container Linux: its releases and key, its partitions, and what its first boot reads.

mod additions;
mod boot_disk;
mod choice;
mod client_id;
mod grub;
mod ip_arguments;
mod kexec;
mod layout;
mod listing;
mod lookup;
mod netboot;
mod root_mirror;
mod secure_boot;
mod support;
mod updates;

use anyhow::Result;

use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::efivars::SecureBoot;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube::version::Version;
use glowplug_ignition::Config;

use super::addition::{Addition, ImagePartition};
use super::release::ReleaseArgs;
use super::setup::Setup;
use super::system::{Release, ReleaseImage, RootMirror, System, all_have_contents};
use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::image::trust::{Pin, Publisher};
use crate::net::plan::Uplink;
use crate::storage::{Kernel, Layout};
use layout::{OEM, ROOT, USR};

/// Flatcar adds a subkey every year or two, so only its key's fingerprint is built in.
const PUBLISHER: Publisher = Publisher::Pinned(Pin {
    name: "Flatcar",
    fingerprint: "F88CFEDEFF29A5B4D9523864E25D9AED0593B34A",
    revoked: &[
        "1E100DD7A677A6F9A532C9F9B51DE377064D542D",
        "A621F1DA96C93C639506832D603443A1D0FC498C",
    ],
    key_file_name: "Flatcar_Image_Signing_Key.asc",
    key_url: "https://www.flatcar.org/security/image-signing-key/Flatcar_Image_Signing_Key.asc",
});

pub struct Flatcar;

impl System for Flatcar {
    fn name(&self) -> &'static str {
        "Flatcar"
    }

    fn title(&self) -> &'static str {
        "Flatcar Container Linux"
    }

    fn choose_release(&self, args: &ReleaseArgs, read: &dyn Fn(&str) -> String) -> Result<Release> {
        choice::choose(&Self, args, read)
    }

    fn find_image(&self, fetcher: &Fetcher, release: Release, _: u64) -> Result<ReleaseImage> {
        let release = lookup::resolve(fetcher, release)?;
        let location = release.file(&lookup::image_name(&release));
        Ok(ReleaseImage::at(release, location))
    }

    fn release_options_hint(&self) -> &'static str {
        "check -V, -o and -b: the version, the OEM and the mirror"
    }

    fn publisher(&self) -> Option<&'static Publisher> {
        Some(&PUBLISHER)
    }

    fn is_image(&self, table: &Table) -> bool {
        table.labelled(USR).is_some() || table.labelled(OEM.label).is_some()
    }

    fn layout(&self) -> &'static Layout {
        &layout::LAYOUT
    }

    fn additions(&self, setup: &Setup, table: &Table) -> Result<Vec<Addition>> {
        Ok(additions::files(setup, table)?
            .into_iter()
            .map(Addition::File)
            .collect())
    }

    fn mirror_root(&self, image: &Table, second_disk: &str, setup: &Setup) -> Result<RootMirror> {
        root_mirror::plan(image, second_disk, setup)
    }

    fn load_kernel(&self, target: &Target, table: &Table) -> Result<()> {
        kexec::load(target, table)
    }

    /// Flatcar finds its root filesystem by label.
    fn claims(&self, table: &Table) -> bool {
        self.is_image(table) && table.labelled(ROOT.label).is_some()
    }

    fn owns_partition(&self, label: &str) -> bool {
        layout::LABELS.contains(&label)
    }

    /// The table alone proves nothing: another installer may have written it first and then died.
    fn is_finished(&self, target: &Target, table: &Table) -> Result<bool> {
        let [Some(_), Some(oem), Some(root)] =
            [USR, OEM.label, ROOT.label].map(|label| table.labelled(label))
        else {
            return Ok(false);
        };
        all_have_contents(target, &[oem, root])
    }

    fn record_location(&self) -> ImagePartition {
        OEM
    }

    fn check_config(
        &self,
        version: &str,
        config: &Config,
        uplink: Uplink,
        warnings: &Warnings,
    ) -> Result<()> {
        support::check_config(version, config, uplink, warnings)
    }

    fn converts_spec_2(&self, version: &str) -> bool {
        support::converts_spec_2(version)
    }

    fn kernel(&self, version: &str) -> Kernel {
        support::kernel(version)
    }

    fn containerd(&self, version: &str) -> Option<Version> {
        support::containerd(version)
    }

    fn pin_release(&self, version: &str, config: &mut Config, warnings: &Warnings) {
        updates::pin(version, config, warnings);
    }

    fn lacks_driver(&self, version: &str, driver: &str) -> bool {
        support::lacks_driver(version, driver)
    }

    fn check_secure_boot(&self, version: &str, firmware: &SecureBoot) -> Result<()> {
        secure_boot::check(version, firmware)
    }
}
