//! Step 1: checks everything that can be checked without writing. A dry run prints the resulting
//! plan.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::efivars::{self, SecureBoot};
use glowplug_base::sys::memory;
use glowplug_base::text;
use glowplug_base::warnings::Warnings;

use super::additions::Additions;
use super::destruction::{self, Destruction, Sources};
use super::disk_contents::{self, SearchDepth};
use super::old_disk::OldDisk;
use super::options::Install;
use super::record::{self, Record};
use super::source::Image;
use super::verify_first::Strategy;
use super::{boot_entry, configs, near_miss, other_installs, root_mirror, setup};
use crate::disk::inventory::Machine;
use crate::disk::mark::Origin;
use crate::disk::operations::Impact;
use crate::disk::target::Target;
use crate::os::addition::Change;
use crate::os::containerd;
use crate::os::setup::Setup;
use crate::storage;
use crate::storage::{FirstBoot, PlannedDisk};

pub struct InstallPlan<'a> {
    pub(super) target: Arc<Target>,
    pub(super) image: Image<'a>,
    pub(super) additions: Additions,
    /// The install's record, without the fields that are known only after the image has been read.
    pub(super) record: Record,
    pub(super) storage: storage::StoragePlan,
    pub(super) destruction: Destruction,
    pub(super) strategy: Strategy,
    pub(super) reads_back: bool,
    pub(super) origin: Origin,
}

impl<'a> InstallPlan<'a> {
    pub fn make(
        machine: &Machine,
        target: Arc<Target>,
        fetcher: &'a Fetcher,
        install: &Install,
    ) -> Result<Self> {
        let old = OldDisk::of_install(&target, install)?;
        near_miss::check(&install.kept_labels, &old)?;
        let mut snippets = configs::snippets(fetcher, install)?;
        let mut setup = setup::gather(fetcher, install)?;
        let image = Image::find(fetcher, &install.source, target.sector_size)?;
        check_fit(&target, &image)?;
        destruction::check_room(&old, &image.table)?;
        check_support(&target, &image, &setup, install)?;
        let origin = match disk_contents::describe(&target, SearchDepth::Quick)? {
            Some(_) => Origin::UsedDisk,
            None => Origin::BlankDisk,
        };
        if !old.contents.is_empty() || install.first_install {
            configs::look_into_references(fetcher, &mut setup.config);
        }
        let mirror = root_mirror::plan(machine, install, &target, &image, &mut setup);
        let mut mirror = mirror.context("--root-mirror")?;
        snippets.disks.append(&mut mirror.disks);
        snippets.filesystems.append(&mut mirror.filesystems);

        let base = storage::InstallBase {
            disk: PlannedDisk::unchanged(target.clone(), &target.path.display().to_string())?,
            image: &image.table,
            layout: image.system.layout(),
            kept: &old.kept,
            kernel: image.system.kernel(&image.version),
        };
        let mut storage = storage::StoragePlan::make(
            machine,
            install.access(),
            base,
            snippets,
            &configs::remote(fetcher),
        )?;
        let destruction = plan_destruction(machine, install, &old, &image, &setup, &mut storage)?;

        setup.root_is_resized = storage.install.root_is_resized();
        let additions = image.system.additions(&setup, &storage.install.table)?;
        let additions = Additions::new(
            image.system,
            additions,
            install.install_id.is_some(),
            &image.table,
        )?;
        if install.uefi {
            boot_entry::check(&target, &image.table).context("-u")?;
        }
        let is_used = origin == Origin::UsedDisk || !old.contents.is_empty();
        Ok(Self {
            strategy: Strategy::choose(install.verify_first, is_used, &image, memory::available()),
            record: record(install, &image, &setup),
            reads_back: install.read_back,
            origin,
            target,
            image,
            additions,
            storage,
            destruction,
        })
    }

    /// Says in a few words what is being installed on which disk.
    pub fn summary(&self) -> String {
        let what = match &self.image.release {
            Some(release) => format!(
                "{} {} {}",
                release.system.title(),
                release.channel,
                release.version
            ),
            None => self.image.location.to_string(),
        };
        format!("{what} on {}", self.target.path.display())
    }
}

/// Adds the other installs and the first boot's actions to what is destroyed, and checks all of it
/// against the protections.
fn plan_destruction(
    machine: &Machine,
    install: &Install,
    old: &OldDisk,
    image: &Image<'_>,
    setup: &Setup,
    storage: &mut storage::StoragePlan,
) -> Result<Destruction> {
    let other_installs = &other_installs::find(
        machine,
        install,
        image.system,
        storage,
        &setup.config.storage,
    )?;
    let cleared = other_installs.iter().map(destruction::cleared).collect();
    let first_boot = storage::section::of(&setup.config).and_then(|mut config| {
        config.raid.extend_from_slice(&setup.storage.raid);
        config
            .filesystems
            .extend_from_slice(&setup.storage.filesystems);
        FirstBoot::predict(storage, cleared, &config)
    });
    let first_boot = &first_boot.context("the Ignition config")?;
    let image = (&image.location, &image.table);
    let sources = Sources {
        old,
        image,
        storage,
        other_installs,
        first_boot,
        has_unseen_configs: setup.config.refers_to_others(),
    };
    let destruction = Destruction::plan(machine, install, &sources)?;
    storage.install.table = first_boot.table.clone();
    Ok(destruction)
}

fn record(install: &Install, image: &Image<'_>, setup: &Setup) -> Record {
    Record {
        format: record::FORMAT,
        install_id: install.install_id.clone(),
        installer: concat!("glowplug ", env!("CARGO_PKG_VERSION")).to_owned(),
        version: image
            .release
            .as_ref()
            .map(|release| release.version.clone()),
        channel: image
            .release
            .as_ref()
            .map(|release| release.channel.clone()),
        image: image.location.to_string(),
        signer: image
            .signature
            .as_ref()
            .map(|seal| seal.signer().to_owned()),
        ignition_digest: setup.ignition.as_deref().map(glowplug_base::hash::sha256),
        ..Record::default()
    }
}

/// Refuses a config, disk controller or Secure Boot setup with which the system would not boot.
fn check_support(
    target: &Target,
    image: &Image<'_>,
    setup: &Setup,
    install: &Install,
) -> Result<()> {
    let (system, version) = (image.system, &image.version);
    let uplink = install.network.plan.uplink();
    Warnings::logged(|warnings| system.check_config(version, &setup.config, uplink, warnings))
        .context("the Ignition config")?;
    if let Some(kubernetes) = &setup.kubernetes_version {
        containerd::check(system, version, &setup.config, kubernetes)?;
    }
    let device = target
        .device
        .iter()
        .filter(|_| !install.ignore_missing_driver);
    let mut drivers = device.flat_map(|device| device.drivers());
    if let Some(driver) = drivers.find(|driver| system.lacks_driver(version, driver)) {
        bail!(
            "{} needs the driver {driver}, which this {} lacks, so it would never boot; switch the \
             controller off in the firmware, use another disk, or add --ignore-missing-driver",
            target.path.display(),
            system.name()
        );
    }
    let boots_here = target.is_hardware() && !install.ignore_secure_boot;
    if let Some(firmware) = boots_here.then(SecureBoot::read).flatten()
        && let Err(cause) = system.check_secure_boot(version, &firmware)
    {
        bail!(
            "Secure Boot is on, and would refuse the installed system: {cause}; switch it off in \
             the firmware, or add --ignore-secure-boot to install first"
        );
    }
    Ok(())
}

fn check_fit(target: &Target, image: &Image<'_>) -> Result<()> {
    let (name, table) = (target.path.display(), &image.table);
    if let Some(sector_size) = target.sector_size {
        ensure!(
            sector_size == table.sector_size,
            "the sector size of {name} is {sector_size} bytes, but the image is made for {}; use another disk, or \
             reformat this one with {0}-byte sectors",
            table.sector_size
        );
    }
    if table.sector_size > 512 && target.is_hardware() && !efivars::is_uefi() {
        warn!(
            "only UEFI boots from {}-byte sectors, and this machine was started by BIOS",
            table.sector_size
        );
    }
    ensure!(
        target.size >= table.disk_size(),
        "{name} is too small: it has {} ({} bytes) and the image needs {} ({} bytes); use a larger disk",
        text::size(target.size),
        target.size,
        text::size(table.disk_size()),
        table.disk_size()
    );
    Ok(())
}

impl fmt::Display for InstallPlan<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_losses(out)?;
        self.write_image(out)?;
        self.write_table(out)?;
        write!(out, "{}", self.storage)?;
        for addition in &self.additions.all {
            if !addition
                .as_file()
                .is_some_and(|file| matches!(file.change, Change::Folder))
            {
                writeln!(out, "Add:        {addition}")?;
            }
        }
        Ok(())
    }
}

impl InstallPlan<'_> {
    fn write_losses(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Destruction {
            allowed, spared, ..
        } = &self.destruction;
        for disk_use in allowed.claimed().flat_map(|target| &target.uses) {
            writeln!(out, "Release:    {}", disk_use.description)?;
        }
        for operation in allowed
            .operations()
            .iter()
            .filter(|operation| operation.impact != Impact::Claim)
        {
            writeln!(out, "{operation}")?;
        }
        for partition in &self.storage.install.kept {
            writeln!(out, "Keep:       its partition {partition}")?;
        }
        spared
            .iter()
            .try_for_each(|what| writeln!(out, "Leave:      {what}"))
    }

    fn write_image(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            image, strategy, ..
        } = self;
        writeln!(out, "Image:      {}", image.location)?;
        let packed = image
            .len
            .map_or_else(|| "size unknown".to_owned(), text::size);
        writeln!(
            out,
            "            {}, {packed}, unpacks to {}",
            image.compression.name(),
            text::size(image.table.disk_size())
        )?;
        match &image.signature {
            Some(seal) => writeln!(
                out,
                "Signed by:  {seal}, which is checked as the image is read"
            )?,
            None => writeln!(out, "Signed by:  nobody; it will not be verified")?,
        }
        if let Some(listed) = image.signature.as_ref().and_then(|seal| seal.listed()) {
            writeln!(out, "SHA-256:    {}, by {}", listed.sha256, listed.list)?;
        }
        writeln!(out, "Order:      {strategy}")
    }

    fn write_table(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for partition in &self.storage.install.table.partitions {
            writeln!(out, "Partition:  {partition}")?;
        }
        let Some((size, max_size)) = self.storage.install.root_sizes() else {
            return Ok(());
        };
        let root = format!("{}:", self.image.system.layout().root);
        writeln!(
            out,
            "{root:<12}has {}, and can grow to {} ({} MiB)",
            text::size(size),
            text::size(max_size),
            max_size >> 20
        )
    }
}
