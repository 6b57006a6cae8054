//! Builds the PXE initramfs. It needs no root, and the same inputs give the same bytes.

mod archive;
mod drivers;
mod programs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::fetch::{CA_FOLDER, MAX_CA_BYTES, pem};
use crate::image::keys::{self, MAX_KEY_BYTES};
use crate::image::trust::KEY_FOLDER;
use crate::sys::files;
use archive::Archive;

#[derive(clap::Args)]
pub struct Contents {
    /// One kernel's module folder, such as /lib/modules/6.1.0-40-amd64 [default: the running
    /// kernel's]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// Add the firmware that the modules name, from this folder
    #[arg(long, value_name = "DIR")]
    firmware: Option<PathBuf>,
    /// Also trust this OpenPGP key for images; may be repeated
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
    /// Also trust the CAs in this PEM file for HTTPS; may be repeated
    #[arg(long, value_name = "FILE")]
    ca_file: Vec<PathBuf>,
    /// Add a program, by name or path, with its libraries; may be repeated
    #[arg(long = "with", value_name = "PROGRAM")]
    programs: Vec<PathBuf>,
    /// Add a module that is not among the usual storage and network ones; may be repeated
    #[arg(long = "module", value_name = "NAME")]
    extra_modules: Vec<String>,
}

pub fn build(contents: &Contents) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    for (index, path) in contents.key.iter().enumerate() {
        let key = files::read(path, MAX_KEY_BYTES)?;
        keys::parse(&key).with_context(|| format!("--key {}", path.display()))?;
        archive.file(format!("{KEY_FOLDER}/{index}.asc"), key, 0o644);
    }
    for (index, path) in contents.ca_file.iter().enumerate() {
        // Only the certificates: the file may hold a key too, and the initramfs is served to
        // anyone.
        let certificates = pem::certificates(&files::read(path, MAX_CA_BYTES)?)
            .with_context(|| format!("--ca-file {}", path.display()))?;
        archive.file(
            format!("{CA_FOLDER}/{index}.pem"),
            pem::encode(&certificates).into_bytes(),
            0o644,
        );
    }
    // A build that is not static needs its libraries like any other program.
    programs::add(
        &mut archive,
        "glowplug",
        &std::env::current_exe().context("finding glowplug's own file")?,
    )?;
    archive.link("/init", "usr/bin/glowplug");
    // The kernel runs this when a driver asks for another module.
    archive.link("/sbin/modprobe", "../usr/bin/glowplug");
    archive.file(
        "/etc/hosts",
        b"127.0.0.1 localhost\n::1 localhost\n".to_vec(),
        0o644,
    );
    for program in &contents.programs {
        let added = programs::locate(program)
            .and_then(|path| programs::add(&mut archive, &files::name_of(program), &path));
        added.with_context(|| format!("--with {}", program.display()))?;
    }
    let running = Path::new("/lib/modules").join(nix::sys::utsname::uname()?.release());
    drivers::add(
        &mut archive,
        contents.modules.as_deref().unwrap_or(&running),
        contents.firmware.as_deref(),
        &contents.extra_modules,
    )?;
    archive.into_bytes()
}
