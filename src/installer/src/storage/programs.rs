//! Runs the standard programs that create filesystems, arrays and encrypted volumes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::stat::{major, minor};
use tracing::{debug, warn};

use glowplug_base::sys::{files, process, wait};
use glowplug_ignition::model::{Filesystem, Luks, Raid};

/// The time limit for one program. Discarding the blocks of a large disk can take this long.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(3600);
const REBUILD_WAIT: Duration = Duration::from_secs(60);

pub fn mkfs_program(format: &str) -> String {
    if format == "swap" {
        "mkswap".to_owned()
    } else {
        format!("mkfs.{format}")
    }
}

pub fn find(program: &str) -> Result<PathBuf> {
    process::find(program).with_context(|| {
        format!(
            "the program {program} is missing; install it, or add it to the initramfs with \
             `glowplug initrd --with {program}`"
        )
    })
}

/// Returns the major and minor version of a mkfs program.
pub fn version_of(program: &str) -> Option<(u32, u32)> {
    let printed = process::run(
        Command::new(process::find(program)?).arg("-V"),
        b"",
        Duration::from_secs(60),
    )
    .ok()?;
    printed.split_whitespace().find_map(|word| {
        let mut numbers = word
            .trim_start_matches('v')
            .split('.')
            .map(|number| number.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    })
}

fn run(program: &str, arguments: &[&str], devices: &[&Path], input: &[u8]) -> Result<()> {
    debug!("running {program}");
    let mut command = Command::new(find(program)?);
    if !Path::new("/run/udev/control").exists() {
        command
            .env("DM_DISABLE_UDEV", "1")
            .env("MDADM_NO_UDEV", "1");
    }
    process::run(
        command.args(arguments).args(devices),
        input,
        PROGRAM_TIMEOUT,
    )
    .map(drop)
}

/// Returns the flags that have non-empty values, each followed by its value.
fn flags_with_values<'a>(flags: &[(&'a str, &'a str)]) -> Vec<&'a str> {
    flags
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .flat_map(|&(flag, value)| [flag, value])
        .collect()
}

fn as_strs(list: &[String]) -> Vec<&str> {
    list.iter().map(String::as_str).collect()
}

/// Checks whether mkfs would accept the options and a device of this size, for the formats that
/// allow such a check.
pub fn dry_run_mkfs(wanted: &Filesystem, size: u64) -> Result<()> {
    /// The minimum size of btrfs with its default of two copies of the metadata.
    const MIN_BTRFS_BYTES: u64 = 109 << 20;
    let dry_run = match wanted.format.as_str() {
        // An option that contains a slash may name a device that does not exist yet.
        _ if wanted.options.iter().any(|option| option.contains('/')) => return Ok(()),
        "ext4" => "-n",
        "xfs" => "-N",
        "btrfs"
            if size < MIN_BTRFS_BYTES
                && wanted
                    .options
                    .iter()
                    .all(|option| option == "-O" || option.starts_with('^')) =>
        {
            bail!("btrfs needs 109 MiB; make the partition larger, or add the option --mixed")
        }
        _ => return Ok(()),
    };
    let (_open, dummy_device) = process::empty_file(size)?;
    run_mkfs(wanted, &[dry_run], &dummy_device).context("mkfs refuses the size or the options")
}

pub fn make_filesystem(wanted: &Filesystem, device: &Path) -> Result<()> {
    run_mkfs(wanted, &[], device)
}

fn run_mkfs(wanted: &Filesystem, extra_arguments: &[&str], device: &Path) -> Result<()> {
    let (force, uuid_flag, uuid, label_flag) = match wanted.format.as_str() {
        "ext4" => ("-F", "-U", wanted.uuid.clone(), "-L"),
        "xfs" => (
            "-f",
            "-m",
            if wanted.uuid.is_empty() {
                String::new()
            } else {
                format!("uuid={}", wanted.uuid)
            },
            "-L",
        ),
        "vfat" => ("-I", "-i", wanted.uuid.replace('-', ""), "-n"),
        _ => ("-f", "-U", wanted.uuid.clone(), "-L"),
    };
    let arguments = [
        as_strs(&wanted.options),
        extra_arguments.to_vec(),
        vec![force],
        flags_with_values(&[(uuid_flag, &uuid), (label_flag, &wanted.label)]),
    ]
    .concat();
    run(&mkfs_program(&wanted.format), &arguments, &[device], b"")
}

/// A running array or an open volume, which is stopped on drop.
pub struct Running {
    pub path: PathBuf,
    stop: (&'static str, &'static str),
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Err(error) = run(self.stop.0, &[self.stop.1], &[&self.path], b"") {
            warn!("{} is left running: {error:#}", self.path.display());
        }
    }
}

pub fn make_array(wanted: &Raid, members: &[&Path]) -> Result<Running> {
    let path = Path::new("/dev/md").join(&wanted.name);
    let (name, active, spares) = (
        path.to_string_lossy(),
        (members.len() - wanted.spare_count()).to_string(),
        wanted.spare_count().to_string(),
    );
    let create = vec![
        "--create",
        &name,
        "--force",
        "--run",
        "--homehost",
        "any",
        "--level",
        &wanted.level,
        "--raid-devices",
        &active,
    ];
    let spares = if wanted.spare_count() > 0 {
        vec!["--spare-devices", &spares]
    } else {
        Vec::new()
    };
    run(
        "mdadm",
        &[create, spares, as_strs(&wanted.options)].concat(),
        members,
        b"",
    )?;
    Ok(Running {
        path,
        stop: ("mdadm", "--stop"),
    })
}

pub fn assemble_array(wanted: &Raid, members: &[&Path]) -> Result<Running> {
    let path = Path::new("/dev/md").join(&wanted.name);
    run(
        "mdadm",
        &["--assemble", &path.to_string_lossy(), "--run"],
        members,
        b"",
    )?;
    Ok(Running {
        path,
        stop: ("mdadm", "--stop"),
    })
}

/// Adds members to an array, and waits a short time for the rebuild. A large array takes hours, but
/// the kernel records its progress and resumes at the next start.
pub fn rebuild_array(array: &Running, new: &[&Path]) -> Result<()> {
    run("mdadm", &[&array.path.to_string_lossy(), "--add"], new, b"")?;
    let number = array.path.metadata()?.rdev();
    let degraded_path = format!(
        "/sys/dev/block/{}:{}/md/degraded",
        major(number),
        minor(number)
    );
    let is_rebuilt =
        || files::read(degraded_path.as_ref(), 4096).is_ok_and(|count| count == b"0\n");
    if !wait::until(REBUILD_WAIT, is_rebuilt) {
        warn!(
            "{} will finish rebuilding in the installed system, and has no redundancy until it does; see /proc/mdstat",
            array.path.display()
        );
    }
    Ok(())
}

/// The key is passed on standard input, never in a file or an argument.
pub fn format_volume(wanted: &Luks, key: &[u8], device: &Path) -> Result<()> {
    let arguments = [
        vec![
            "luksFormat",
            "--batch-mode",
            "--type",
            "luks2",
            "--key-file",
            "-",
        ],
        flags_with_values(&[("--label", &wanted.label), ("--uuid", &wanted.uuid)]),
        as_strs(&wanted.options),
    ];
    run("cryptsetup", &arguments.concat(), &[device], key)
}

pub fn open_volume(wanted: &Luks, key: &[u8], device: &Path, writable: bool) -> Result<Running> {
    // Use a random name, because the configured name may belong to a device that has not been
    // released yet.
    let name = format!("glowplug-{:08x}", fastrand::u32(..));
    let persistent = [
        as_strs(&wanted.open_options),
        Vec::from_iter(wanted.discard.then_some("--allow-discards")),
    ]
    .concat();
    let flags = match (writable, persistent.is_empty()) {
        (false, _) => vec!["--readonly"],
        (true, true) => Vec::new(),
        (true, false) => [persistent, vec!["--persistent"]].concat(),
    };
    run(
        "cryptsetup",
        &[vec!["open", "--type", "luks", "--key-file", "-"], flags].concat(),
        &[device, Path::new(&name)],
        key,
    )?;
    Ok(Running {
        path: Path::new("/dev/mapper").join(name),
        stop: ("cryptsetup", "close"),
    })
}
