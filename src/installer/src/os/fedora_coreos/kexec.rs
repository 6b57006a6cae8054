//! Loads a new install's kernel as its boot entry describes, for the first boot.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::kexec;
use glowplug_base::text;

use super::additions::FIRST_BOOT_FLAG;
use super::boot_entry;
use super::layout::BOOT;
use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::volume::{FilesystemRange, inspect};
use crate::os::grub_variables::Variables;

const FIRST_BOOT_VARIABLE: &str = "$ignition_firstboot";

pub fn load(target: &Target, table: &Table) -> Result<()> {
    let partition = table
        .labelled(BOOT.label)
        .context("the disk has no boot partition")?;
    inspect(
        target,
        &FilesystemRange::of_image(partition, None),
        |boot| {
            let flag = boot.read(FIRST_BOOT_FLAG.as_ref())?;
            let flag = flag.context("the image has been booted before")?;
            let entry = boot
                .read(&boot_entry::default_entry(boot)?)?
                .unwrap_or_default();
            let entry = text::decode(&entry)?;
            let open = |key| boot.open_to_read(value_in(entry, key)?.as_ref());
            kexec::load(
                &open("linux")?,
                Some(&open("initrd")?),
                &arguments(entry, &flag)?,
            )
            .context("the kernel refuses it")
        },
    )
}

fn value_in<'a>(entry: &'a str, key: &str) -> Result<&'a str> {
    let values = entry
        .lines()
        .filter_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    match Vec::from_iter(values)[..] {
        [value] => Ok(value.trim()),
        _ => bail!("the boot entry does not have exactly one {key} line"),
    }
}

/// `flag` is the contents of the first-boot flag, which is a GRUB script.
fn arguments(entry: &str, flag: &[u8]) -> Result<String> {
    let (options, mut variables) = (value_in(entry, "options")?, Variables::default());
    ensure!(
        options.contains(FIRST_BOOT_VARIABLE) && options.matches('$').count() == 1,
        "the boot entry's options have other variables than {FIRST_BOOT_VARIABLE}"
    );
    variables.source(flag).context(FIRST_BOOT_FLAG)?;
    let first_boot = format!(
        "ignition.firstboot {}",
        variables.get("ignition_network_kcmdline")
    );
    Ok(options.replace(FIRST_BOOT_VARIABLE, first_boot.trim()))
}
