//! Loads a new install's kernel with the arguments that Flatcar's GRUB gives its first boot.

use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use uuid::Uuid;

use glowplug_base::sys::kexec;

use super::grub;
use super::layout::{ESP, OEM, USR};
use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::volume::{FilesystemRange, inspect};
use crate::os::grub_variables::Variables;

const KERNEL: &str = "/flatcar/vmlinuz-a";
/// Flatcar's own kernel has its initramfs built in. An image with a stock kernel has this file.
const INITRD: &str = "/flatcar/initrd";
const FIRST_BOOT_FLAG: &str = "/flatcar/first_boot";
/// The disk GUID of an image that has never booted.
const IMAGE_GUID: Uuid = Uuid::from_u128(1);

struct Platform {
    /// Where the kernel's file holds the root hash of /usr, as 64 hexadecimal digits.
    hash_offset: u64,
    consoles: &'static str,
    arguments: &'static str,
}

const X86_64: Platform = Platform {
    hash_offset: 64,
    consoles: "console=ttyS0,115200n8 console=tty0",
    arguments: "",
};
const ARM64: Platform = Platform {
    hash_offset: 512,
    consoles: "console=ttyAMA0,115200n8 console=tty0",
    arguments: "acpi=force",
};

pub fn load(target: &Target, table: &Table) -> Result<()> {
    let platform = if cfg!(target_arch = "aarch64") {
        ARM64
    } else {
        X86_64
    };
    let partition =
        |label| (table.labelled(label)).with_context(|| format!("the disk has no {label}"));
    let range = |label| partition(label).map(|found| FilesystemRange::of_image(found, None));
    let oem_script = inspect(target, &range(OEM.label)?, |oem| {
        oem.read(grub::CONFIG_PATH.as_ref())
    })?;
    let variables = oem_variables(&oem_script.unwrap_or_default())?;
    let usr = partition(USR)?.guid;
    inspect(target, &range(ESP)?, |esp| {
        ensure!(
            esp.exists(FIRST_BOOT_FLAG.as_ref()),
            "the image has been booted before"
        );
        let (kernel, mut hash) = (esp.open_to_read(KERNEL.as_ref())?, [0; 64]);
        kernel.read_exact_at(&mut hash, platform.hash_offset)?;
        let initrd = Path::new(INITRD);
        let initrd = esp
            .exists(initrd)
            .then(|| esp.open_to_read(initrd))
            .transpose()?;
        let arguments = arguments(&platform, &variables, &hash, usr, table.guid());
        kexec::load(&kernel, initrd.as_ref(), &arguments).context("the kernel refuses it")
    })
}

fn oem_variables(script: &[u8]) -> Result<Variables> {
    let mut variables = Variables::default();
    variables.set("linux_root", "root=LABEL=ROOT".to_owned());
    for name in ["linux_console", "linux_append", "oem_id"] {
        variables.set(name, String::new());
    }
    variables.source(script).context("OEM's grub.cfg")?;
    Ok(variables)
}

fn arguments(platform: &Platform, oem: &Variables, hash: &[u8], usr: Uuid, disk: Uuid) -> String {
    // An image that was built without dm-verity has no hash.
    let hash = (hash.iter().all(u8::is_ascii_hexdigit)).then(|| String::from_utf8_lossy(hash));
    let is_set = |value: &&str| !value.is_empty();
    let parts = [
        Some(match hash {
            Some(_) => format!("mount.usr=/dev/mapper/usr verity.usr=PARTUUID={usr}"),
            None => format!("mount.usr=PARTUUID={usr}"),
        }),
        Some(format!(
            "rootflags=rw mount.usrflags=ro consoleblank=0 {}",
            oem.get("linux_root")
        )),
        Some(
            (Some(oem.get("linux_console")).filter(is_set))
                .unwrap_or(platform.consoles)
                .to_owned(),
        ),
        // With any other value, the flag would stay, and Ignition would run again at the next boot.
        Some("flatcar.first_boot=detected".to_owned()),
        (disk == IMAGE_GUID).then(|| format!("flatcar.randomize_disk_guid={disk}")),
        (Some(oem.get("oem_id")).filter(is_set)).map(|id| format!("flatcar.oem.id={id}")),
        Some(format!(
            "{} {}",
            platform.arguments,
            oem.get("linux_append")
        )),
        hash.map(|hash| format!("verity.usrhash={hash}")),
    ];
    let parts = parts.iter().flatten();
    Vec::from_iter(parts.flat_map(|part| part.split_whitespace())).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_those_of_flatcars_grub() {
        let (usr, hash) = (
            uuid::uuid!("7130c94a-213a-4e5a-8e26-6cce9662f132"),
            "0f".repeat(32),
        );
        let of = |script: &str, hash: &[u8], disk| {
            let oem = oem_variables(script.as_bytes()).unwrap();
            arguments(&X86_64, &oem, hash, usr, disk)
        };
        assert_eq!(
            of("", hash.as_bytes(), Uuid::max()),
            format!(
                "mount.usr=/dev/mapper/usr verity.usr=PARTUUID={usr} rootflags=rw mount.usrflags=ro consoleblank=0 \
                root=LABEL=ROOT console=ttyS0,115200n8 console=tty0 flatcar.first_boot=detected verity.usrhash={hash}"
            )
        );
        let added = grub::lines(&["a=$b".into()], &["ip=dhcp".into()]).unwrap();
        let script = format!("set oem_id=\"packet\"\nset linux_console=\"console=ttyS1\"\n{added}");
        assert_eq!(
            of(&script, &[0; 64], IMAGE_GUID),
            format!(
                "mount.usr=PARTUUID={usr} rootflags=rw mount.usrflags=ro consoleblank=0 root=LABEL=ROOT console=ttyS1 \
                flatcar.first_boot=detected flatcar.randomize_disk_guid={IMAGE_GUID} flatcar.oem.id=packet a=$b ip=dhcp"
            )
        );
    }
}
