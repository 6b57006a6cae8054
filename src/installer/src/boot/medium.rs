//! Supports booting from `glowplug iso`: checks the ISO's kernel arguments, and mounts its files at
//! /embedded.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use tracing::{info, warn};

use glowplug_base::fetch::Location;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::sys::{files, wait};
use glowplug_base::warnings::Warnings;
use glowplug_ignition::{MAX_CONFIG_BYTES, load};

use super::arguments::{self, Arguments};
use super::option_names::option_name;
use crate::disk::inventory::Machine;
use crate::install::options::{Install, InstallArgs};
use crate::media::iso::EMBEDDED;
use crate::os;

const MOUNT_POINT: &str = "/run/medium";

/// The paths under /embedded that glowplug's own arguments name.
fn embedded_paths(words: &[Parameter]) -> impl Iterator<Item = &Path> {
    let glowplug_words = words.iter().filter(|(key, _)| option_name(key).is_some());
    glowplug_words.filter_map(|(_, value)| {
        let value = value.as_deref()?;
        let path = Path::new(value.strip_prefix("file://").unwrap_or(value));
        path.strip_prefix("/").ok()?.strip_prefix(EMBEDDED).ok()
    })
}

/// Returns the files together with any signature beside them and the publisher's key. Without
/// those, an image would be installed unverified.
pub fn with_signatures(paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut with_signatures = paths.to_vec();
    for path in paths {
        let signature = path.with_added_extension("sig");
        let keys = os::systems().filter_map(|system| system.publisher()?.pin());
        let keys = keys.map(|pin| path.with_file_name(pin.key_file_name));
        let is_signed = signature.exists();
        for companion in [signature].into_iter().chain(keys) {
            if is_signed
                && companion.exists()
                && with_signatures
                    .iter()
                    .all(|file| file.file_name() != companion.file_name())
            {
                info!("also embedding {}", companion.display());
                with_signatures.push(companion);
            }
        }
    }
    with_signatures
}

/// Returns the kernel arguments that an ISO boots with. They are checked now, so that mistakes do
/// not first show on a machine's console.
pub fn arguments(lines: &[String], embedded: &[PathBuf]) -> Result<Vec<Parameter>> {
    let mut words: Vec<_> = lines.iter().flat_map(|line| cmdline::split(line)).collect();
    let (parsed, _) = Arguments::parse_with_network(&words)?;
    for path in embedded_paths(&words).filter(|path| !path.as_os_str().is_empty()) {
        ensure!(
            (embedded.iter()).any(|file| Path::new(&files::name_of(file)) == path),
            "a kernel argument names /{EMBEDDED}/{}, which the ISO would lack; add it with --embed",
            path.display()
        );
    }
    if parsed.server.is_some() || parsed.is_inventory {
        return Ok(words);
    }
    let args = &parsed.install.args;
    if parsed.profile.is_none() && args.disk.is_none() && !args.smallest {
        warn!("no --kernel-arg gives glowplug.disk=, so the ISO will only list a machine's disks");
    } else if parsed.profile.is_none() {
        let args = parsed.over(InstallArgs::default())?;
        check_inputs(&args.install(args.source(|_| String::new())?)?, embedded)?;
    }
    if arguments::last_value(&words, "if-installed").is_none() {
        // Without this default, an ISO that stays attached would erase the machine at every boot.
        words.push(("glowplug.if-installed".into(), Some("keep".into())));
        if args.install_id.is_none() {
            info!(
                "the ISO keeps any finished install; to replace one, give glowplug.install-id=NAME"
            );
        }
    }
    Ok(words)
}

/// Checks that the booted machine will find the install's input files. The image itself is checked
/// only by the install.
fn check_inputs(install: &Install, embedded: &[PathBuf]) -> Result<()> {
    let (source, folder) = (&install.source, Path::new("/").join(EMBEDDED));
    let inside = |file: &PathBuf| Location::Path(folder.join(files::name_of(file)));
    let named = [
        &source.image,
        &source.key,
        &install.ignition,
        &install.cloud_config,
        &install.node_config,
    ];
    for location in named.into_iter().flatten().chain(&install.snippets) {
        ensure!(
            !matches!(location, Location::Path(path) if path.is_relative()),
            "the booted machine will not have {location}; embed it, and write /{EMBEDDED}/{}",
            location.file_name()
        );
    }
    let find =
        |location: &Option<Location>| embedded.iter().find(|file| Some(inside(file)) == *location);
    if let Some(config) = find(&install.ignition).filter(|_| install.files_dir.is_none()) {
        let bytes = files::read(config, MAX_CONFIG_BYTES)?;
        Warnings::logged(|warnings| {
            load::load(
                &config.display().to_string(),
                &bytes,
                Default::default(),
                warnings,
            )
        })?;
    }
    let signature = source.image.as_ref().map(Location::signature);
    if find(&source.image).is_some() && find(&signature).is_none() {
        warn!("the image has no signature beside it, so it will not be verified");
    }
    let is_image = |file: &&PathBuf| files::name_of(file).ends_with(".bin.bz2");
    if let Some(image) = embedded
        .iter()
        .find(is_image)
        .filter(|_| source.image.is_none())
    {
        let image = inside(image);
        warn!("the ISO will download its image; to use its own, give glowplug.image={image}");
    }
    Ok(())
}

/// Mounts the ISO if an argument names a file under /embedded. A BMC's virtual drive can take a
/// long time to appear, so this waits for it.
pub fn mount_embedded(words: &[Parameter], timeout: Duration) -> Result<()> {
    let link = Path::new("/").join(EMBEDDED);
    let is_from_iso = arguments::last_value(words, "medium").is_some();
    if !is_from_iso || embedded_paths(words).next().is_none() || link.exists() {
        return Ok(());
    }
    let machine = Machine::this();
    wait::until(timeout, || !machine.boot_media().is_empty());
    let device = machine.boot_media().pop().map(|device| device.path()).context(
        "no drive holds the ISO that this machine booted, so its embedded files cannot be read; \
         leave it attached as a CD or a stick, since a copy that the firmware fetched is gone",
    )?;
    files::make_folders(MOUNT_POINT.as_ref())?;
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(
        Some(&device),
        MOUNT_POINT,
        Some("iso9660"),
        flags,
        None::<&str>,
    )
    .with_context(|| format!("mounting the ISO on {}", device.display()))?;
    info!("{} is on {}", link.display(), device.display());
    Ok(std::os::unix::fs::symlink(
        Path::new(MOUNT_POINT).join(EMBEDDED),
        link,
    )?)
}

/// The contents of the token's file in the ISO that all machines share. In the copy that one machine's
/// BMC reads, the server puts a token of the same length in their place.
pub const NO_TOKEN: &[u8; 64] = b"glowplug-server has put no enrolment token into this copy of it.";

pub(super) fn enrolment_token() -> Option<Vec<u8>> {
    (std::fs::read(glowplug_agent::TOKEN_PATH).ok()).filter(|token| token != NO_TOKEN)
}
