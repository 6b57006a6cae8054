//! Hands `-c` to cloud-init, as a NoCloud seed in its /var.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use glowplug_base::sys::files;

use crate::disk::gpt::{Partition, Table};
use crate::disk::target::Target;
use crate::disk::volume::{self, Attributes, Volume};
use crate::storage::Layout;

pub const FOLDER: &str = "lib/cloud/seed/nocloud";
/// The type of a /var partition in the Discoverable Partitions Specification.
const VAR_PARTITION: uuid::Uuid = uuid::uuid!("4d21b016-b534-45c2-a9fb-5c16e091fd2d");

/// Only a verified image may be looked into, so its /var is found after the write.
pub fn place(target: &Target, table: &Table, layout: &Layout, user_data: &[u8]) -> Result<()> {
    let (partition, var) = find_var(target, table, layout).context("-c")?;
    let folder = var.join(FOLDER);
    info!(
        "adding a NoCloud seed at {} on partition {partition}",
        folder.display()
    );
    // cloud-init runs its once-per-instance steps only for an id that it has not seen.
    let meta_data = format!("instance-id: glowplug-{}\n", uuid::Uuid::new_v4());
    volume::edit(target, &layout.part(partition), |volume| {
        volume.write(
            &folder.join("user-data"),
            user_data,
            Attributes::root(0o600),
        )?;
        volume.write(
            &folder.join("meta-data"),
            meta_data.as_bytes(),
            Attributes::root(0o644),
        )
    })
}

fn find_var<'a>(
    target: &Target,
    table: &'a Table,
    layout: &Layout,
) -> Result<(&'a Partition, PathBuf)> {
    if let Some(own) = table
        .partitions
        .iter()
        .find(|partition| partition.kind == VAR_PARTITION)
    {
        return Ok((own, "/".into()));
    }
    let mut by_size: Vec<_> = table.partitions.iter().collect();
    by_size.sort_by_key(|partition| std::cmp::Reverse(partition.range.end - partition.range.start));
    let mut largest = None;
    for partition in by_size {
        match volume::inspect(target, &layout.part(partition), |volume| {
            Ok(var_of_system(volume))
        }) {
            Ok(Some(var)) => return Ok((partition, var?)),
            Ok(None) => largest = largest.or(Some(partition)),
            Err(_) => {}
        }
    }
    let largest = largest
        .context("the image has no ext4, xfs or btrfs filesystem that can be mounted here")?;
    warn!("no partition has an /etc, so the largest is taken for the root");
    Ok((largest, "/var".into()))
}

/// Where /var lies, if the filesystem holds a system: plain, in OSTree's layout, or in subvolumes as Fedora's is.
fn var_of_system(volume: &Volume) -> Option<Result<PathBuf>> {
    if let Ok((_folder, deployments)) = volume.entry(Path::new("/ostree/deploy"))
        && let [only] = &files::entries(&deployments)[..]
    {
        return Some(Ok(Path::new("/ostree/deploy")
            .join(files::name_of(only))
            .join("var")));
    }
    let root = ["/", "/root", "/@"]
        .map(Path::new)
        .into_iter()
        .find(|root| volume.exists(&root.join("etc")))?;
    Some(var_beside(volume, root))
}

fn var_beside(volume: &Volume, root: &Path) -> Result<PathBuf> {
    if !volume.exists(&root.join("etc/cloud")) {
        warn!("the image has no /etc/cloud, so it may lack cloud-init and ignore -c");
    }
    let table = volume.read(&root.join("etc/fstab"))?.unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let Some(mount) = table
        .lines()
        .find(|line| !line.starts_with('#') && line.split_whitespace().nth(1) == Some("/var"))
    else {
        return Ok(root.join("var"));
    };
    let subvolume = mount
        .split([' ', '\t', ','])
        .find_map(|option| option.strip_prefix("subvol="))
        .map(|name| Path::new("/").join(name));
    ensure!(
        subvolume.as_ref().is_some_and(|path| volume.exists(path)),
        "the image mounts /var from a partition that is not marked as one; give it the type {VAR_PARTITION}"
    );
    Ok(subvolume.unwrap_or_default())
}
