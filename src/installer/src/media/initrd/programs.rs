//! Adds programs and the shared libraries that they need, which are found without running anything.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::{files, process};

use super::archive::Archive;

const MAX_PROGRAM_BYTES: u64 = 512 << 20;

/// The root filesystem that programs and libraries are taken from.
pub struct System {
    root: PathBuf,
    pub architecture: Architecture,
}

impl System {
    /// Describes the system at `root`, with the architecture that `binary` was built for.
    pub fn of(binary: &Path, root: &Path) -> Result<Self> {
        let architecture = Architecture::of_program(&files::read(binary, MAX_PROGRAM_BYTES)?);
        Ok(Self {
            root: root.canonicalize().context("--root")?,
            architecture: architecture
                .context("--binary is not a program for x86_64 or aarch64")?,
        })
    }

    fn host_path(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn locate(&self, program: &Path) -> Result<PathBuf> {
        let located = match self.root.parent() {
            _ if program.components().count() > 1 => Some(program.to_owned()),
            None => process::find(&program.to_string_lossy()),
            Some(_) => (["usr/sbin", "usr/bin", "sbin", "bin"].into_iter())
                .map(|folder| self.root.join(folder).join(program))
                .find(|path| path.is_file()),
        };
        located.context("it is not on PATH; install it, or give its path")
    }

    /// Adds the program as `/usr/bin/NAME`. Its libraries keep their original paths.
    pub fn add(&self, archive: &mut Archive, name: &str, path: &Path) -> Result<()> {
        let bytes = files::read(path, MAX_PROGRAM_BYTES)?;
        let real = path.canonicalize()?;
        let real = Path::new("/").join(real.strip_prefix(&self.root).unwrap_or(&real));
        let needs = Dependencies::of(&bytes, &real)
            .context("it is not an ELF program; a script cannot run without a shell")?;
        ensure!(
            Architecture::of_program(&bytes) == Some(self.architecture),
            "it is not for {}, which is glowplug's architecture; name a system of that architecture with --root",
            self.architecture
        );
        let in_bin = Path::new("/usr/bin").join(name);
        if needs.uses_origin && real != in_bin {
            archive.file(&real, bytes, 0o755);
            archive.link(in_bin, real);
        } else {
            archive.file(in_bin, bytes, 0o755);
        }
        let mut pending = self.libraries(&needs, &[])?;
        // glibc loads this library at run time when a thread exits early, as cryptsetup's threads
        // do.
        let unwinder = self.find_library("libgcc_s.so.1", &[]);
        pending.extend(unwinder.filter(|_| !needs.libraries.is_empty()));
        while let Some(library) = pending.pop() {
            if !archive.has(&library) {
                let path = self.host_path(&library);
                let bytes = files::read(&path, MAX_PROGRAM_BYTES)?;
                let library_needs = Dependencies::of(&bytes, &library)
                    .with_context(|| format!("{} is not an ELF library", path.display()))?;
                pending.extend(self.libraries(&library_needs, &needs.folders)?);
                archive.file(library, bytes, 0o755);
            }
        }
        Ok(())
    }

    fn libraries(&self, needs: &Dependencies, inherited: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let folders = [&needs.folders[..], inherited].concat();
        let paths = needs.libraries.iter().map(|name| {
            self.find_library(name, &folders)
                .with_context(|| format!("its library {name} cannot be found"))
        });
        paths.chain(needs.interpreter.clone().map(Ok)).collect()
    }

    /// Searches only the folders that the dynamic loader will search, because the initramfs has no
    /// ld.so.cache.
    fn find_library(&self, name: &str, first: &[PathBuf]) -> Option<PathBuf> {
        let multiarch = format!("{}-linux-gnu", self.architecture);
        let usual = [format!("/lib/{multiarch}"), format!("/usr/lib/{multiarch}")]
            .into_iter()
            .chain(["/lib64", "/usr/lib64", "/usr/lib", "/lib"].map(String::from));
        first
            .iter()
            .cloned()
            .chain(usual.map(PathBuf::from))
            .map(|folder| folder.join(name))
            .find(|path| self.host_path(path).is_file())
    }
}

#[derive(Default)]
struct Dependencies {
    interpreter: Option<PathBuf>,
    libraries: Vec<String>,
    folders: Vec<PathBuf>,
    /// Whether the file finds libraries relative to its own location ($ORIGIN).
    uses_origin: bool,
}

impl Dependencies {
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
        let origin = path.parent()?.to_string_lossy();
        for entry in entries.iter() {
            let text = || strings.get(entry.d_val() as usize).ok();
            match entry.d_tag {
                abi::DT_NEEDED => needs.libraries.push(text()?.to_owned()),
                abi::DT_RUNPATH | abi::DT_RPATH => {
                    needs.uses_origin |= text()?.contains("ORIGIN");
                    needs.folders.extend(text()?.split(':').map(|folder| {
                        normalise_path(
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
}

fn normalise_path(folder: &str) -> PathBuf {
    let mut path = PathBuf::from("/");
    for part in Path::new(folder).components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
    }
    path
}
