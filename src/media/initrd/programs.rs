//! Adds programs with the shared libraries that they need, found without running anything.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

use super::archive::Archive;
use crate::sys::{files, process};

const MAX_PROGRAM_BYTES: u64 = 512 << 20;

pub fn locate(program: &Path) -> Result<PathBuf> {
    if program.components().count() > 1 {
        return Ok(program.to_owned());
    }
    process::find(&program.to_string_lossy())
        .context("it is not on PATH; install it, or give its path")
}

/// The program becomes `/usr/bin/NAME`, and libraries keep their paths.
pub fn add(archive: &mut Archive, name: &str, path: &Path) -> Result<()> {
    let bytes = files::read(path, MAX_PROGRAM_BYTES)?;
    let needs = Needs::of(&bytes, path)
        .context("it is not an ELF program; a script cannot run without a shell")?;
    let in_bin = Path::new("/usr/bin").join(name);
    let real = path.canonicalize()?;
    if needs.is_relative && real != in_bin {
        archive.file(&real, bytes, 0o755);
        archive.link(in_bin, real);
    } else {
        archive.file(in_bin, bytes, 0o755);
    }
    let mut pending = needs.paths(&[])?;
    // glibc opens this one by itself when a thread ends early, as cryptsetup's do.
    pending.extend(find_library("libgcc_s.so.1", &[]).filter(|_| !needs.libraries.is_empty()));
    while let Some(library) = pending.pop() {
        if !archive.has(&library) {
            let bytes = files::read(&library, MAX_PROGRAM_BYTES)?;
            pending.extend(
                Needs::of(&bytes, &library)
                    .with_context(|| format!("{} is not an ELF library", library.display()))?
                    .paths(&needs.folders)?,
            );
            archive.file(library, bytes, 0o755);
        }
    }
    Ok(())
}

#[derive(Default)]
struct Needs {
    interpreter: Option<PathBuf>,
    libraries: Vec<String>,
    folders: Vec<PathBuf>,
    /// Whether it finds libraries from where it lies itself.
    is_relative: bool,
}

impl Needs {
    fn of(bytes: &[u8], path: &Path) -> Option<Self> {
        let file = ElfBytes::<AnyEndian>::minimal_parse(bytes).ok()?;
        let mut needs = Self::default();
        if let Some(segment) = file
            .segments()?
            .iter()
            .find(|segment| segment.p_type == abi::PT_INTERP)
        {
            needs.interpreter = Some(
                str::from_utf8(file.segment_data(&segment).ok()?)
                    .ok()?
                    .trim_end_matches('\0')
                    .into(),
            );
        }
        let Some((entries, (_, strings))) =
            file.dynamic().ok()?.zip(file.dynamic_symbol_table().ok()?)
        else {
            return Some(needs);
        };
        let origin = path
            .canonicalize()
            .ok()?
            .parent()?
            .to_string_lossy()
            .into_owned();
        for entry in entries.iter() {
            let text = || strings.get(entry.d_val() as usize).ok();
            match entry.d_tag {
                abi::DT_NEEDED => needs.libraries.push(text()?.to_owned()),
                abi::DT_RUNPATH | abi::DT_RPATH => {
                    needs.is_relative |= text()?.contains("ORIGIN");
                    needs.folders.extend(text()?.split(':').map(|folder| {
                        clean(
                            &folder
                                .replace("${ORIGIN}", &origin)
                                .replace("$ORIGIN", &origin),
                        )
                    }));
                }
                _ => {}
            }
        }
        Some(needs)
    }

    fn paths(&self, inherited: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let folders = [&self.folders[..], inherited].concat();
        let found = self.libraries.iter().map(|name| {
            find_library(name, &folders)
                .with_context(|| format!("its library {name} cannot be found"))
        });
        found.chain(self.interpreter.clone().map(Ok)).collect()
    }
}

/// Looks only where the loader will, since the initramfs has no ld.so.cache.
fn find_library(name: &str, first: &[PathBuf]) -> Option<PathBuf> {
    let multiarch = format!("{}-linux-gnu", std::env::consts::ARCH);
    let usual = [format!("/lib/{multiarch}"), format!("/usr/lib/{multiarch}")]
        .into_iter()
        .chain(["/lib64", "/usr/lib64", "/usr/lib", "/lib"].map(String::from));
    first
        .iter()
        .cloned()
        .chain(usual.map(PathBuf::from))
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

fn clean(folder: &str) -> PathBuf {
    let mut path = PathBuf::from("/");
    for part in Path::new(folder).components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
    }
    path
}
