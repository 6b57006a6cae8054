//! `glowplug-server check`, `plan` and `images`.

use std::path::Path;

use anyhow::Result;
use tracing::{info, warn};

use glowplug_base::text;
use glowplug_server::preview;
use glowplug_server::store::Folder;

pub fn check(file: &Path) -> Result<String> {
    let cluster = preview::check(file)?;
    Ok(format!(
        "{} is valid: the cluster {}, with {} machine(s)\n",
        file.display(),
        cluster.name,
        cluster.machines.len()
    ))
}

pub fn plan(file: &Path, folder: &Folder) -> Result<String> {
    let summary = preview::plan(file, folder, text::unix_now())?;
    summary
        .warnings
        .iter()
        .for_each(|warning| warn!("{warning}"));
    summary.notes.iter().for_each(|note| info!("{note}"));
    Ok(match summary.lines.is_empty() {
        true => "no machine would change\n".to_owned(),
        false => summary.lines.join("\n") + "\n",
    })
}

pub fn images(file: &Path, folder: &Folder) -> Result<String> {
    let images = preview::images(file, folder)?;
    Ok(images.iter().map(|image| format!("{image}\n")).collect())
}
