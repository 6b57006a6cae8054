//! The routes by which a controller sends or fetches a snapshot of etcd, one piece at a time. Both are
//! open only to a controller that is working on a task which names that transfer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use axum::Extension;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;

use glowplug_base::text;
use glowplug_cluster::node_task::NodeTask;
use glowplug_cluster::protocol::SNAPSHOT_PIECE_BYTES;

use super::response::{Answer, Peer, Problem, Shared, blocking, fingerprint};
use crate::admission;
use crate::shared::Server;
use crate::store::diagnostics;

/// etcd's largest recommended database has 8 GiB.
const MAX_SNAPSHOT_BYTES: u64 = 32 << 30;
/// A snapshot shares the database's disk, and must leave it this much room.
const RESERVED_BYTES: u64 = 64 << 20;

type Piece = Path<(String, u64, u64)>;

/// Returns the file in the state folder that `is_meant` finds among the sender's open tasks.
fn file_of(
    server: &Server,
    peer: &Peer,
    name: &str,
    is_meant: impl Fn(&NodeTask) -> bool,
) -> Result<PathBuf, Problem> {
    let fingerprint = fingerprint(peer)?;
    let tasks = server
        .store
        .read(|db| match admission::holder(db, fingerprint)? {
            Ok(holder) if holder.key.is_controller => diagnostics::open_tasks(db, holder.record.id),
            _ => Ok(Vec::new()),
        })?;
    match tasks.iter().any(is_meant) {
        true => Ok(server.store.folder.0.join(name)),
        false => Err(Problem::new(
            StatusCode::FORBIDDEN,
            "the server has not asked this machine for this transfer",
        )),
    }
}

pub async fn receive(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path((name, offset, size)): Piece,
    body: Body,
) -> Answer {
    let is_meant =
        |task: &NodeTask| matches!(task, NodeTask::SendSnapshot { transfer } if *transfer == name);
    let path = file_of(&server, &peer, &name, is_meant)?;
    let piece = to_bytes(body, SNAPSHOT_PIECE_BYTES).await;
    let piece = piece.map_err(|error| Problem::new(StatusCode::PAYLOAD_TOO_LARGE, error))?;
    let store = move || {
        ensure!(
            size <= MAX_SNAPSHOT_BYTES && offset.saturating_add(piece.len() as u64) <= size,
            "a snapshot may have at most {}",
            text::size(MAX_SNAPSHOT_BYTES)
        );
        let file = File::options().write(true).open(path)?;
        let disk = nix::sys::statvfs::fstatvfs(&file)?;
        ensure!(
            disk.blocks_available() * disk.fragment_size() >= size - offset + RESERVED_BYTES,
            "the server's state folder has no room for a snapshot of {}",
            text::size(size)
        );
        Ok(file.write_all_at(&piece, offset)?)
    };
    let stored = blocking(store).await;
    stored.map_err(|error| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, error))?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn send(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path((name, offset, size)): Piece,
) -> Answer {
    let is_meant = |task: &NodeTask| matches!(task, NodeTask::RestoreSnapshot { transfer, .. } if *transfer == name);
    let path = file_of(&server, &peer, &name, is_meant)?;
    let read = move || {
        let mut piece =
            vec![0; size.saturating_sub(offset).min(SNAPSHOT_PIECE_BYTES as u64) as usize];
        (File::open(path)?.read_exact_at(&mut piece, offset)).context("reading the snapshot")?;
        Ok(piece)
    };
    Ok(blocking(read).await?.into_response())
}
