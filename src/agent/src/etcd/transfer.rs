//! Sends a snapshot to glowplug-server for its backups, and restores one from there. A snapshot
//! travels in pieces, so that neither side holds it in memory.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use glowplug_base::failure::Failure;
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_cluster::protocol::SNAPSHOT_PIECE_BYTES;

use super::local::LocalMember;
use super::{join, snapshot};
use crate::identity::Identity;
use crate::issuer::server::Client;
use crate::options::Options;
use crate::{machine_key, record};

fn server(config: &Path, options: &Options) -> Result<Client> {
    let settings = record::load_settings(config, &options.root)?;
    let name = Identity::find(&settings, options)?.name;
    machine_key::server(&settings, &options.root, &name)?.context("the settings name no server")
}

/// Takes a snapshot, verifies it, and sends it.
pub fn send(transfer: &str, config: &Path, options: &Options) -> Result<()> {
    let (server, local) = (server(config, options)?, LocalMember::open(&options.root)?);
    let folder = options.root.path(snapshot::FOLDER)?;
    files::make_folders(&folder)?;
    let path = folder.join(format!("for-server-{}.db", std::process::id()));
    snapshot::take(&local, &path).map_err(Failure::into_error)?;
    let mut file = File::open(&path)?;
    // The open file keeps its data, and nothing is left if this process is killed.
    fs::remove_file(&path)?;
    let size = file.metadata()?.len();
    for offset in (0..size).step_by(SNAPSHOT_PIECE_BYTES) {
        let mut piece = Vec::with_capacity(SNAPSHOT_PIECE_BYTES);
        ((&mut file).take(SNAPSHOT_PIECE_BYTES as u64)).read_to_end(&mut piece)?;
        server.send_snapshot_piece(transfer, offset, size, piece)?;
    }
    Ok(())
}

/// Fetches the server's snapshot, and starts a new etcd cluster from it.
pub fn restore(transfer: &str, size: u64, config: &Path, options: &Options) -> Result<()> {
    let (server, local) = (server(config, options)?, LocalMember::open(&options.root)?);
    let path = options.root.path(snapshot::FOLDER)?.join("from-server.db");
    let mut download = TemporaryFile::new(&path, 0o600)?;
    for offset in (0..size).step_by(SNAPSHOT_PIECE_BYTES) {
        download.write(&server.snapshot_piece(transfer, offset, size)?)?;
    }
    // A temporary file is locked, and etcdutl would wait for that lock.
    download.publish()?;
    let restored = snapshot::restore(&local, &path, true).map_err(Failure::into_error);
    files::remove_if_present(&path).and(restored)?;
    match local.is_systemd_service() {
        true => join::promote(&local, options.timeout),
        false => Ok(()),
    }
}
