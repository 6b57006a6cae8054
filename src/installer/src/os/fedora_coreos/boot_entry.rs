//! The lasting kernel arguments, in the boot loader's entry, and what a platform adds to them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use glowplug_base::sys::files;

use super::console;
use crate::disk::volume::Volume;

pub const FOLDER: &str = "/loader/entries";
const PLATFORMS: &str = "/coreos/platforms.json";
const METAL: &str = "ignition.platform.id=metal";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    grub_commands: Vec<String>,
    kernel_arguments: Vec<String>,
}

/// A console among the arguments takes the place of the platform's.
pub fn edit(boot: &Volume, platform: Option<&str>, arguments: &[String]) -> Result<()> {
    let table = boot.read(PLATFORMS.as_ref())?.unwrap_or(b"{}".into());
    let mut table: HashMap<String, Platform> = serde_json::from_slice(&table).context(PLATFORMS)?;
    let metal = table.remove("metal").unwrap_or_default();
    let (mut wanted, commands) = (
        platform.map(|id| table.remove(id).unwrap_or_default()),
        console::commands(arguments),
    );
    if !commands.is_empty() {
        wanted = Some(Platform {
            grub_commands: commands,
            kernel_arguments: Vec::new(),
        });
    }
    let path = default_entry(boot)?;
    let entry = String::from_utf8(boot.read(&path)?.unwrap_or_default())?;
    let edited = with_options(&entry, |options| {
        if let Some(id) = platform {
            let own = options.iter_mut().find(|own| *own == METAL);
            *own.context("it is not for bare metal")? = METAL.replace("metal", id);
        }
        if let Some(wanted) = &wanted {
            options.retain(|own| !metal.kernel_arguments.contains(own));
            options.extend_from_slice(&wanted.kernel_arguments);
        }
        options.extend_from_slice(arguments);
        Ok(())
    });
    boot.rewrite(
        &path,
        edited
            .with_context(|| path.display().to_string())?
            .as_bytes(),
    )?;
    match wanted.filter(|own| own.grub_commands != metal.grub_commands) {
        Some(own) => console::place(boot, &own.grub_commands),
        None => Ok(()),
    }
}

/// OSTree gives the entry that boots the last name.
fn default_entry(boot: &Volume) -> Result<PathBuf> {
    // The name is left off again, so that links on the way resolve inside the filesystem.
    let (_open, inside) = boot.entry(&Path::new(FOLDER).join("-")).context(FOLDER)?;
    let names = files::entries(files::folder_of(&inside))
        .into_iter()
        .map(|path| files::name_of(&path));
    let last = names.filter(|name| name.ends_with(".conf")).max();
    Ok(Path::new(FOLDER).join(last.context("the image has no boot entry")?))
}

fn with_options(entry: &str, edit: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<String> {
    let mut lines: Vec<_> = entry.lines().map(str::to_owned).collect();
    let mut found = lines.iter_mut().filter(|line| line.starts_with("options "));
    let line = found.next().context("it has no options")?;
    ensure!(found.next().is_none(), "it has two lines of options");
    let mut words = line.split_whitespace().map(str::to_owned).collect();
    edit(&mut words)?;
    *line = words.join(" ");
    Ok(lines.join("\n") + "\n")
}
