//! Builds the PXE initramfs. It needs no root, and the same inputs give the same bytes.

mod archive;
mod drivers;
mod programs;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use glowplug_base::fetch::{CA_FOLDER, MAX_CA_BYTES, pem};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::files;

use crate::image::keys::{self, MAX_KEY_BYTES};
use crate::image::trust::KEY_FOLDER;
use archive::Archive;
use programs::System;

/// It comes early in the archive, so that little has to be unpacked to find it.
const MARK_PATH: &str = "/etc/glowplug/architecture";

#[derive(clap::Args)]
pub struct Contents {
    /// One kernel's module folder, such as /lib/modules/6.1.0-40-amd64 [default: the running
    /// kernel's]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// Add the firmware that the modules name, and its licences, from this folder; may be repeated
    #[arg(long, value_name = "DIR")]
    firmware: Vec<PathBuf>,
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
    /// The glowplug to pack, for another architecture [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Take the programs of --with, and their libraries, from this unpacked system
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

fn mark(architecture: Architecture) -> String {
    format!("glowplug for {architecture}\n")
}

/// From the start of an initramfs, if `build` made it.
pub fn architecture_of(head: &[u8]) -> Option<Architecture> {
    let mut start = Vec::new();
    let _ = (flate2::read::GzDecoder::new(head).take(2048)).read_to_end(&mut start);
    let start = String::from_utf8_lossy(&start);
    (Architecture::ALL.into_iter()).find(|&own| start.contains(&mark(own)))
}

/// An archive of one file, to be put after an initramfs.
pub fn overlay(path: &str, contents: Vec<u8>) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    archive.file(path, contents, 0o644);
    archive.into_bytes()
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
    let own = std::env::current_exe().context("finding glowplug's own file")?;
    let binary = contents.binary.as_ref().unwrap_or(&own);
    let system = System::of(binary, &contents.root)?;
    system.add(&mut archive, "glowplug", binary)?;
    archive.file(MARK_PATH, mark(system.architecture).into_bytes(), 0o644);
    archive.link("/init", "usr/bin/glowplug");
    // The kernel runs this when a driver asks for another module.
    archive.link("/sbin/modprobe", "../usr/bin/glowplug");
    archive.file(
        "/etc/hosts",
        b"127.0.0.1 localhost\n::1 localhost\n".to_vec(),
        0o644,
    );
    for program in &contents.programs {
        let added = (system.locate(program))
            .and_then(|path| system.add(&mut archive, &files::name_of(program), &path));
        added.with_context(|| format!("--with {}", program.display()))?;
    }
    let running = Path::new("/lib/modules").join(nix::sys::utsname::uname()?.release());
    drivers::add(
        &mut archive,
        contents.modules.as_deref().unwrap_or(&running),
        system.architecture,
        &contents.firmware,
        &contents.extra_modules,
    )?;
    archive.into_bytes()
}
