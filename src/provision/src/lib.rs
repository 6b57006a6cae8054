//! Reads the cluster file, works out what each machine boots, and fills the two folders that
//! Matchbox serves.
//!
//! `load_cluster` reads the file, `render::render` writes Matchbox's data folder, and `mirror::run`
//! fills its assets folder. This crate never contacts a machine, and knows operating systems only
//! through `os::provisioner`.

mod cache;
pub mod changes;
pub mod cluster_file;
pub mod glowplug_files;
pub mod install;
mod ledger;
pub mod machine;
mod matchbox;
pub mod mirror;
mod output;
pub mod render;
pub mod secrets;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use glowplug_base::sys::files;
use glowplug_base::warnings;

use cluster_file::{Cluster, MAX_CLUSTER_BYTES, ReadOptions};

/// Reads the cluster file, and logs its warnings.
pub fn load_cluster(path: &Path, reading: &ReadOptions<'_>) -> Result<Cluster> {
    let bytes = reading.includes.read(path, MAX_CLUSTER_BYTES)?;
    let cluster = Cluster::parse(&bytes, files::folder_of(path), reading)
        .with_context(|| path.display().to_string())?;
    warnings::log(&cluster.warnings);
    Ok(cluster)
}

/// Creates the folder and locks it against other runs, until the returned file is dropped.
fn lock_folder(folder: &Path) -> Result<std::fs::File> {
    files::make_folders(folder)?;
    let handle =
        std::fs::File::open(folder).with_context(|| format!("opening {}", folder.display()))?;
    files::lock(&handle, Duration::from_secs(60)).with_context(|| folder.display().to_string())?;
    Ok(handle)
}
