//! Passes the file given with `-c` to cloud-init, as a NoCloud seed in the image's /var.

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

/// Writes the seed. Only a verified image may be mounted, so /var is searched for after the image
/// has been written.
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
    if let Some(var_partition) = table
        .partitions
        .iter()
        .find(|partition| partition.kind == VAR_PARTITION)
    {
        return Ok((var_partition, "/".into()));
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
    warn!("no partition has an /etc, so the largest is assumed to be the root");
    Ok((largest, "/var".into()))
}

/// Returns the path of /var, if the filesystem holds an operating system. The layout may be plain,
/// OSTree's, or made of subvolumes as Fedora's is.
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
    Some(var_of_root(volume, root))
}

fn var_of_root(volume: &Volume, root: &Path) -> Result<PathBuf> {
    if !volume.exists(&root.join("etc/cloud")) {
        warn!("the image has no /etc/cloud, so it may lack cloud-init and ignore -c");
    }
    let fstab = volume.read(&root.join("etc/fstab"))?.unwrap_or_default();
    let fstab = String::from_utf8_lossy(&fstab);
    let Some(mount) = fstab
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
        "the image mounts /var from a partition that is not marked as a /var partition; give that partition the type {VAR_PARTITION}"
    );
    Ok(subvolume.unwrap_or_default())
}
