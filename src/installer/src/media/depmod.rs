//! Reads one kernel's depmod tables and module files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::files;
use glowplug_base::text;

use crate::image::decompress::{Budget, decompress};

/// A table that glowplug adds to depmod's. Each line has a module's name, or `-` for the kernel
/// itself, and the path of a firmware file that it uses.
pub const FIRMWARE_TABLE: &str = "modules.firmware";
const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_MODULE_BYTES: u64 = 256 << 20;

pub struct Module {
    /// The path relative to the kernel's module folder.
    pub path: String,
    pub dependencies: Vec<String>,
    /// The names or aliases of modules that should be loaded first, if they exist.
    pub soft_dependencies: Vec<String>,
}

impl Module {
    /// Whether the module is needed only on machines that have a particular piece of hardware.
    pub fn is_for_device(&self) -> bool {
        let for_all = ["/md/", "/bonding/", "/loop.ko"];
        self.path.contains("/drivers/") && !for_all.iter().any(|part| self.path.contains(part))
    }

    pub fn is_for_network(&self) -> bool {
        self.path.contains("/net/")
    }
}

pub struct Index {
    pub folder: PathBuf,
    pub modules: BTreeMap<String, Module>,
    /// Each alias pattern, with the name of the module that it refers to.
    pub aliases: Vec<(String, String)>,
}

/// Converts a module's path to its name. For example, `kernel/drivers/md/dm-mod.ko.xz` becomes
/// `dm_mod`.
pub fn name_of(path: &str) -> String {
    path.rsplit('/')
        .next()
        .and_then(|file| file.split('.').next())
        .unwrap_or_default()
        .replace('-', "_")
}

impl Index {
    pub fn read(folder: &Path) -> Result<Self> {
        let table = |name: &str| -> Result<String> {
            Ok(String::from_utf8_lossy(
                &files::read_if_present(&folder.join(name), MAX_TABLE_BYTES)?.unwrap_or_default(),
            )
            .into_owned())
        };
        ensure!(
            folder.join("modules.dep").exists(),
            "{} has no modules.dep; name one kernel's module folder, and run depmod on it",
            folder.display()
        );
        let mut modules = BTreeMap::new();
        for (path, needs) in table("modules.dep")?
            .lines()
            .filter_map(|line| line.split_once(':'))
        {
            let dependencies = needs.split_whitespace().map(name_of).collect();
            modules.insert(
                name_of(path),
                Module {
                    path: path.to_owned(),
                    dependencies,
                    soft_dependencies: Vec::new(),
                },
            );
        }
        add_soft_dependencies(&mut modules, &table("modules.softdep")?);
        let alias = |line: &str| {
            let (pattern, name) = line.strip_prefix("alias ")?.rsplit_once(' ')?;
            Some((pattern.to_owned(), name_of(name)))
        };
        Ok(Self {
            folder: folder.to_owned(),
            modules,
            aliases: table("modules.alias")?.lines().filter_map(alias).collect(),
        })
    }

    /// Returns the modules that match a name or an alias.
    pub fn find<'a>(&'a self, wanted: &str) -> BTreeSet<&'a str> {
        if let Some((name, _)) = self.modules.get_key_value(&wanted.replace('-', "_")) {
            return BTreeSet::from([name.as_str()]);
        }
        let matches = |pattern: &str| text::glob_matches(pattern, wanted);
        self.aliases
            .iter()
            .filter(|(pattern, _)| matches(pattern))
            .map(|(_, name)| name.as_str())
            .collect()
    }

    /// Appends a module to `order`, after all of its dependencies. Modules in `seen` are skipped.
    pub fn add_with_dependencies<'a>(
        &'a self,
        name: &str,
        seen: &mut HashSet<&'a str>,
        order: &mut Vec<&'a str>,
    ) {
        let Some((name, module)) = self
            .modules
            .get_key_value(name)
            .filter(|(name, _)| seen.insert(name.as_str()))
        else {
            return;
        };
        let soft = module
            .soft_dependencies
            .iter()
            .flat_map(|wanted| self.find(wanted));
        for needed in soft.chain(module.dependencies.iter().rev().map(String::as_str)) {
            self.add_with_dependencies(needed, seen, order);
        }
        order.push(name);
    }

    /// Returns a module's ELF file, decompressed if necessary.
    pub fn contents(&self, module: &Module) -> Result<Vec<u8>> {
        unpack(&self.folder.join(&module.path))
    }
}

fn add_soft_dependencies(modules: &mut BTreeMap<String, Module>, table: &str) {
    for line in table.lines() {
        if let ["softdep", name, "pre:", ref wanted @ ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && let Some(module) = modules.get_mut(&name_of(name))
        {
            module.soft_dependencies.extend(
                wanted
                    .iter()
                    .take_while(|&&word| word != "post:")
                    .map(|&word| word.to_owned()),
            );
        }
    }
}

/// Reads a module or a firmware file, and decompresses it if necessary.
pub fn unpack(path: &Path) -> Result<Vec<u8>> {
    let mut file = fs::File::open(path)
        .with_context(|| format!("opening {}", path.display()))?
        .take(MAX_MODULE_BYTES);
    let mut bytes = Vec::new();
    let unpacked = decompress(&mut file, Budget::ONE_THREAD, &mut |piece| {
        ensure!(
            bytes.len() as u64 + piece.len() <= MAX_MODULE_BYTES,
            "it is too large"
        );
        piece.append_to(&mut bytes);
        Ok(ControlFlow::Continue(()))
    });
    unpacked
        .with_context(|| format!("unpacking {}", path.display()))
        .map(|_| bytes)
}
