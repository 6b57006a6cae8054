//! Edits the boot loader's entry to add the permanent kernel arguments and those of the platform.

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

/// Sets the platform and adds `arguments`. A `console=` among them replaces the platform's
/// consoles.
pub fn edit(boot: &Volume, platform: Option<&str>, arguments: &[String]) -> Result<()> {
    let platforms = boot.read(PLATFORMS.as_ref())?.unwrap_or(b"{}".into());
    let mut platforms: HashMap<String, Platform> =
        serde_json::from_slice(&platforms).context(PLATFORMS)?;
    let metal = platforms.remove("metal").unwrap_or_default();
    let (mut wanted, commands) = (
        platform.map(|id| platforms.remove(id).unwrap_or_default()),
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
            let platform_option = options.iter_mut().find(|option| *option == METAL);
            *platform_option.context("the boot entry is not for bare metal")? =
                METAL.replace("metal", id);
        }
        if let Some(wanted) = &wanted {
            options.retain(|option| !metal.kernel_arguments.contains(option));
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
    match wanted.filter(|settings| settings.grub_commands != metal.grub_commands) {
        Some(settings) => console::place(boot, &settings.grub_commands),
        None => Ok(()),
    }
}

/// Returns the path of the default boot entry. OSTree gives that entry the name that sorts last.
pub fn default_entry(boot: &Volume) -> Result<PathBuf> {
    // Resolving a dummy name inside the folder makes every link on the way resolve within the
    // mounted filesystem. The dummy name is then dropped.
    let (_open, inside) = boot.entry(&Path::new(FOLDER).join("-")).context(FOLDER)?;
    let names = files::entries(files::folder_of(&inside))
        .into_iter()
        .map(|path| files::name_of(&path));
    let last = names.filter(|name| name.ends_with(".conf")).max();
    Ok(Path::new(FOLDER).join(last.context("the image has no boot entry")?))
}

fn with_options(entry: &str, edit: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<String> {
    let mut lines: Vec<_> = entry.lines().map(str::to_owned).collect();
    let mut option_lines = lines.iter_mut().filter(|line| line.starts_with("options "));
    let line = option_lines
        .next()
        .context("the boot entry has no options line")?;
    ensure!(
        option_lines.next().is_none(),
        "the boot entry has more than one options line"
    );
    let mut words = line.split_whitespace().map(str::to_owned).collect();
    edit(&mut words)?;
    *line = words.join(" ");
    Ok(lines.join("\n") + "\n")
}
