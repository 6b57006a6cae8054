//! Builds the PXE initramfs. The build does not need root, and the same inputs produce the same
//! bytes.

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

/// The file that records the architecture. It comes early in the archive, so that little has to be
/// decompressed to find it.
const ARCHITECTURE_PATH: &str = "/etc/glowplug/architecture";

#[derive(clap::Args)]
pub struct Contents {
    /// The module folder of the kernel to boot, such as /lib/modules/6.1.0-40-amd64 [default: the
    /// running kernel's]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// Add the firmware that the modules request, and its licences, from this folder; may be
    /// repeated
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
    /// Add a kernel module beyond the default storage and network modules; may be repeated
    #[arg(long = "module", value_name = "NAME")]
    extra_modules: Vec<String>,
    /// The glowplug binary to include, such as one for another architecture [default: this binary]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Take the --with programs and their libraries from this unpacked root filesystem
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

fn architecture_line(architecture: Architecture) -> String {
    format!("glowplug for {architecture}\n")
}

/// Reads the architecture from the start of an initramfs, if `build` created it.
pub fn architecture_of(head: &[u8]) -> Option<Architecture> {
    let mut start = Vec::new();
    let _ = (flate2::read::GzDecoder::new(head).take(2048)).read_to_end(&mut start);
    let start = String::from_utf8_lossy(&start);
    (Architecture::ALL.into_iter())
        .find(|&architecture| start.contains(&architecture_line(architecture)))
}

/// Builds an archive to append to an initramfs. It is not compressed, so that a file's contents can
/// be replaced in place.
pub fn overlay(files: Vec<(&str, Vec<u8>)>) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    for (path, contents) in files {
        archive.file(path, contents, 0o600);
    }
    archive.write_to(Vec::new())
}

pub fn build(contents: &Contents) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    for (index, path) in contents.key.iter().enumerate() {
        let key = files::read(path, MAX_KEY_BYTES)?;
        keys::parse(&key).with_context(|| format!("--key {}", path.display()))?;
        archive.file(format!("{KEY_FOLDER}/{index}.asc"), key, 0o644);
    }
    for (index, path) in contents.ca_file.iter().enumerate() {
        // Copy only the certificates, because the file may also hold a private key, and the
        // initramfs is served to anyone.
        let certificates = pem::certificates(&files::read(path, MAX_CA_BYTES)?)
            .with_context(|| format!("--ca-file {}", path.display()))?;
        archive.file(
            format!("{CA_FOLDER}/{index}.pem"),
            pem::encode(&certificates).into_bytes(),
            0o644,
        );
    }
    // A dynamically linked glowplug needs its libraries, like any other program.
    let current_exe =
        std::env::current_exe().context("finding the path of the running glowplug binary")?;
    let binary = contents.binary.as_ref().unwrap_or(&current_exe);
    let system = System::of(binary, &contents.root)?;
    system.add(&mut archive, "glowplug", binary)?;
    archive.file(
        ARCHITECTURE_PATH,
        architecture_line(system.architecture).into_bytes(),
        0o644,
    );
    archive.link("/init", "usr/bin/glowplug");
    // The kernel runs modprobe when a driver requests another module.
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
