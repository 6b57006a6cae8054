//! Takes snapshots of etcd, and restores them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::{files, process};
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::ETCD;

use super::database;
use super::local::{self, LocalMember};
use super::origin::Origin;
use super::snapshot_tool::SnapshotTool;
use crate::root;

pub const FOLDER: &str = "/var/lib/etcd-snapshots";
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(1200);
const DIGEST_BYTES: u64 = 32;
const SCRATCH_PREFIX: &str = ".glowplug-etcd-";

/// Returns how far a restore advances etcd's revision. The amount is more than a busy cluster uses
/// between a snapshot and its restore. It grows with time, so that a second restore also gets past
/// the revisions of the first.
fn revision_bump() -> i64 {
    const START_OF_2026: i64 = 1_767_225_600;
    ((text::unix_now() - START_OF_2026) * 1000).max(1_000_000_000)
}

pub fn check_digest(path: &Path) -> Result<()> {
    let file = File::open(path)?;
    ensure!(!path.is_dir(), "it is a folder; name one of its files");
    check_stream(&file, file.metadata()?.len())
}

/// Verifies the checksum of a snapshot of `size` bytes. A snapshot is a database of whole pages,
/// followed by its SHA-256.
pub fn check_stream(input: impl Read, size: u64) -> Result<()> {
    ensure!(
        size > DIGEST_BYTES && size % 512 == DIGEST_BYTES,
        "it is truncated, compressed, or not an etcd snapshot; a member's own database needs --skip-hash-check"
    );
    let mut input = io::BufReader::with_capacity(1 << 20, input);
    let (mut hasher, mut digest) = (Sha256::new(), [0; DIGEST_BYTES as usize]);
    io::copy(&mut (&mut input).take(size - DIGEST_BYTES), &mut hasher)?;
    input.read_exact(&mut digest)?;
    ensure!(
        hasher.finalize()[..] == digest,
        "it is damaged: it does not match its checksum"
    );
    Ok(())
}

fn check_contents(local: &LocalMember, path: &Path) -> Result<()> {
    // A controller that release 0.1 installed may have no program for this check.
    let Ok(tool) = SnapshotTool::find(local) else {
        return Ok(());
    };
    process::run_for_stdout(
        tool.command()?.args(["snapshot", "status"]).arg(path),
        PROGRAM_TIMEOUT,
    )
    .map(drop)
}

/// Creates a private scratch folder in `folder`, and locks `folder` against other runs. Scratch
/// folders that a killed run left behind are removed first.
fn scratch_in(folder: &Path) -> Result<(tempfile::TempDir, File)> {
    let make = || {
        let lock = File::open(folder)?;
        files::lock(&lock, Duration::from_secs(600))?;
        let leftovers = files::entries(folder).into_iter();
        leftovers
            .filter(|path| files::name_of(path).starts_with(SCRATCH_PREFIX))
            .try_for_each(|path| files::remove_folder(&path))?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(SCRATCH_PREFIX);
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        anyhow::Ok((builder.tempdir_in(folder)?, lock))
    };
    make().with_context(|| format!("the folder {}", folder.display()))
}

/// Returns the origin of the snapshot at `path`, or `None` if the path is missing or an empty file.
/// Fails if anything else is there, because replacing that would lose data.
fn origin_at(path: &Path) -> Result<Option<Origin>> {
    let metadata = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| path.display().to_string())?,
    };
    if metadata.is_file() && metadata.len() == 0 {
        return Ok(None);
    }
    ensure!(
        metadata.is_file() && check_digest(path).is_ok(),
        "{} exists and is not a snapshot, or is a damaged one",
        path.display()
    );
    let origin = File::open(path).and_then(Origin::of);
    Ok(Some(origin.with_context(|| path.display().to_string())?))
}

fn check_same_cluster(path: &Path, earlier: Option<Origin>, later: &Origin) -> Result<()> {
    ensure!(
        earlier.is_none_or(|earlier| later.continues(&earlier)),
        "{} is a snapshot of another cluster",
        path.display()
    );
    Ok(())
}

/// Writes a snapshot to `path`. It may replace an earlier snapshot of this cluster, but no other
/// file.
pub fn take(local: &LocalMember, path: &Path) -> Result<(), Failure> {
    save(local, path).map(drop)
}

/// Does the work of `take`, and returns the new snapshot's origin.
fn save(local: &LocalMember, path: &Path) -> Result<Origin, Failure> {
    let occupied = |error| Refused(anyhow!("{error:#}; move it away, or name another file"));
    let prepare = || {
        ensure!(
            path != Path::new("-") && !path.is_dir(),
            "a snapshot cannot be written to standard output or replace a folder; name a file, or a folder with --keep"
        );
        ensure!(
            local::is_listening(&local.client_url)?,
            "etcd is not running here; take the snapshot on another controller"
        );
        Ok((local.etcdctl()?, scratch_in(files::folder_of(path))?))
    };
    let (mut etcdctl, (scratch, _lock)) = prepare().map_err(Refused)?;
    let earlier = origin_at(path).map_err(occupied)?;
    let failed =
        |error: anyhow::Error| Failed(error.context(format!("the snapshot {}", path.display())));
    let mut write_draft = || {
        let draft = std::path::absolute(scratch.path().join("snapshot.db"))?;
        process::run_for_stdout(
            etcdctl.args(["snapshot", "save"]).arg(&draft),
            PROGRAM_TIMEOUT,
        )?;
        check_digest(&draft).and_then(|()| check_contents(local, &draft))?;
        let file = File::open(&draft)?;
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        file.sync_all()?;
        anyhow::Ok((draft, Origin::of(file)?))
    };
    let (draft, origin) = write_draft().map_err(failed)?;
    check_same_cluster(path, earlier, &origin).map_err(occupied)?;
    let published = fs::rename(&draft, path).and_then(|()| files::sync_folder_of(path));
    published.map_err(|error| failed(error.into()))?;
    Ok(origin)
}

/// Writes a snapshot into `folder`, named after the current time. Then removes this cluster's
/// oldest snapshots with such names until `keep` are left.
pub fn take_into(local: &LocalMember, folder: &Path, keep: u8) -> Result<PathBuf, Failure> {
    let created = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder);
    created
        .with_context(|| format!("creating {}", folder.display()))
        .map_err(Refused)?;
    let name = |time: i64| format!("etcd-{}.db", text::date(time).replace([':', '-'], ""));
    let path = folder.join(name(text::unix_now()));
    let origin = save(local, &path)?;
    let shape = |name: String| name.replace(|letter: char| letter.is_ascii_digit(), "0");
    let mut older = files::entries(folder);
    // The new snapshot is kept even if the clock was set back.
    older.retain(|entry| shape(files::name_of(entry)) == shape(name(0)) && *entry != path);
    older.retain(|old| {
        let checked = origin_at(old).and_then(|earlier| check_same_cluster(old, earlier, &origin));
        checked
            .inspect_err(|error| warn!("{error:#}, so it stays until you remove it"))
            .is_ok()
    });
    for old in older.iter().rev().skip(usize::from(keep).saturating_sub(1)) {
        let removed = fs::remove_file(old).with_context(|| format!("removing {}", old.display()));
        removed.map_err(Failed)?;
    }
    Ok(path)
}

/// Restores a snapshot as a new one-member cluster, which the other controllers then join. Returns
/// where this member's old data is kept. `has_digest` is false for a copy of a member's database,
/// which has no checksum.
pub fn restore(
    local: &LocalMember,
    path: &Path,
    has_digest: bool,
) -> Result<Option<PathBuf>, Failure> {
    let prepare = || {
        let path = std::path::absolute(path)?;
        let check = || match has_digest {
            true => check_digest(&path).and_then(|()| check_contents(local, &path)),
            false => Ok(File::open(&path).map(drop)?),
        };
        check().with_context(|| format!("the snapshot {}", path.display()))?;
        ensure!(
            local.wal.is_none(),
            "etcd uses a separate wal-dir; restore with etcdutl, or remove that flag"
        );
        let tool = SnapshotTool::find(local)?;
        local.check_can_stop()?;
        local.check_no_quorum_elsewhere()?;
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&local.data)?;
        Ok((path, tool, scratch_in(&local.data)?))
    };
    let (path, tool, (scratch, _lock)) = prepare().map_err(Refused)?;
    let replace = || {
        let (mut command, new) = (tool.command()?, scratch.path().join("data"));
        command
            .args(["snapshot", "restore"])
            .arg(&path)
            .arg("--data-dir")
            .arg(&new);
        command.args([
            format!("--name={}", local.name),
            format!("--initial-cluster={}={}", local.name, local.peer_url),
            format!("--initial-advertise-peer-urls={}", local.peer_url),
            // A new token gives the cluster a new id, so that no member of the old cluster can talk
            // to it.
            format!("--initial-cluster-token={}", uuid::Uuid::new_v4()),
        ]);
        command.args((!has_digest).then_some("--skip-hash-check"));
        if tool.can_bump_revision() {
            // Without these flags, Kubernetes's watchers would not notice that the data was rolled
            // back.
            command.args([
                &format!("--bump-revision={}", revision_bump()),
                "--mark-compacted",
            ]);
        } else {
            warn!(
                "this etcd is too old to make Kubernetes notice a restore, so reboot every node afterwards"
            );
        }
        local.stop()?;
        process::run_for_stdout(&mut command, PROGRAM_TIMEOUT)?;
        if let Err(error) = make_writable(&tool, &new) {
            warn!("the restored etcd may have an alarm; see glowplug etcd members: {error:#}");
        }
        give_to_etcd(&new)?;
        nix::unistd::syncfs(File::open(&new)?).context("flushing the data")?;
        let kept = local.set_data_aside()?;
        local.mark(None)?;
        let (owner, member) = (
            root::owner_if_root(Some(ETCD.owner)),
            local.data.join("member"),
        );
        std::os::unix::fs::chown(&local.data, owner, owner)?;
        fs::rename(new.join("member"), &member)?;
        anyhow::Ok(files::sync_folder_of(&member).map(|()| kept)?)
    };
    let replaced = replace();
    drop(scratch);
    let started = local.start();
    replaced
        .and_then(|kept| started.map(|()| kept))
        .map_err(Failed)
}

/// Removes what would make the restored data in `folder` refuse writes: the old cluster's alarms,
/// and the unused space that may have filled its quota.
fn make_writable(tool: &SnapshotTool<'_>, folder: &Path) -> Result<()> {
    if database::clear_alarms(&folder.join("member/snap/db"))? {
        info!("etcd had an alarm when the snapshot was taken, and the alarm is not restored");
    }
    let mut command = tool.command()?;
    command.args(["defrag", "--data-dir"]).arg(folder);
    process::run_for_stdout(&mut command, PROGRAM_TIMEOUT).map(drop)
}

fn give_to_etcd(path: &Path) -> Result<()> {
    let owner = root::owner_if_root(Some(ETCD.owner));
    std::os::unix::fs::lchown(path, owner, owner).with_context(|| path.display().to_string())?;
    files::entries(path)
        .iter()
        .try_for_each(|entry| give_to_etcd(entry))
}
