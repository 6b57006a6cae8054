//! `glowplug-server backup`, `restore` and `restore-etcd`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::backup::archive::Manifest;
use glowplug_server::backup::{self, STANDARD_STREAM, encryption, snapshot};
use glowplug_server::restore;
use glowplug_server::store::Folder;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The file to write, or - for standard output. An earlier backup of this cluster is replaced
    file: PathBuf,
    /// Encrypt it for this age public key; may be repeated
    #[arg(long, value_name = "RECIPIENT")]
    encrypt_to: Vec<String>,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A backup, or - for standard input
    file: PathBuf,
    /// The file with the age private key, for an encrypted backup
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Check the whole backup and say what it holds, but change nothing
    #[arg(long)]
    dry_run: bool,
}

/// Describes what a backup holds besides the state.
fn contents(manifest: Option<&Manifest>) -> [String; 2] {
    let files = match manifest.and_then(|manifest| {
        Some((
            manifest.cluster_file.as_ref(),
            manifest.file_count.checked_sub(1)?,
        ))
    }) {
        Some((Some(path), others)) => format!(
            "the cluster file {}, and {others} file(s) that it names",
            path.display()
        ),
        Some((None, others)) => format!("the cluster file, and {others} file(s) that it names"),
        None => "no cluster file".to_owned(),
    };
    let snapshot = match manifest.and_then(|manifest| manifest.snapshot) {
        Some(snapshot) => format!(
            "a snapshot of etcd from {}, of {}",
            text::date(snapshot.taken_at),
            text::size(snapshot.bytes)
        ),
        None => "no snapshot of etcd".to_owned(),
    };
    [files, snapshot]
}

fn warn_without_snapshot(manifest: Option<&Manifest>) {
    if manifest.is_none_or(|manifest| manifest.snapshot.is_none()) {
        warn!("with no snapshot of etcd, this backup cannot bring back the cluster's objects");
    }
}

pub fn backup(args: &BackupArgs, folder: &Folder) -> Result<(), Failure> {
    let recipients = encryption::recipients(&args.encrypt_to).context("--encrypt-to");
    let manifest = backup::take(folder, &args.file, &recipients.map_err(Refused)?)?;
    let [files, snapshot] = contents(Some(&manifest));
    info!("the backup has the state; {files}; and {snapshot}");
    warn_without_snapshot(Some(&manifest));
    let protection = if args.encrypt_to.is_empty() {
        "unencrypted"
    } else {
        "encrypted"
    };
    if args.file != Path::new(STANDARD_STREAM) {
        print(format_args!(
            "wrote {}, which holds the cluster's keys, {protection}\n",
            args.file.display()
        ));
    }
    Ok(())
}

pub fn restore(args: &RestoreArgs, folder: &Folder) -> Result<(), Failure> {
    let (file, identity, now) = (&args.file, args.identity.as_deref(), text::unix_now());
    if args.dry_run {
        let found = restore::inspect(file, identity, now).map_err(Refused)?;
        let taken = (found.manifest.as_ref())
            .map(|manifest| format!(", from {}", text::date(manifest.taken_at)));
        let [files, snapshot] = contents(found.manifest.as_ref());
        print(format_args!(
            "the backup of {}{} is intact. It has:\n- the state, with the cluster's keys and {} enrolled machine(s)\n- {files}\n- {snapshot}\n",
            found.cluster,
            taken.unwrap_or_default(),
            found.enrolled
        ));
        warn_without_snapshot(found.manifest.as_ref());
        return Ok(());
    }
    let restored = restore::run(folder, file, identity, now)?;
    if !restored.keeps_retirements {
        warn!(
            "there was no existing state to copy retirements from, so any machine that was retired after the backup is trusted again; retire those machines again"
        );
    }
    if restored.keeps_newer_keys {
        info!("keys were rotated after the backup, so the newer keys are kept");
    }
    let mut lines = vec![format!(
        "restored {}; {} reinstall(s) cancelled",
        file.display(),
        restored.cancelled_reinstalls
    )];
    lines.extend(
        (restored.earlier).map(|path| format!("the previous state is kept as {}", path.display())),
    );
    lines.extend((restored.cluster_file).map(|path| {
        format!(
            "the cluster file is unpacked as {}, with the files that it names",
            path.display()
        )
    }));
    if restored.has_snapshot {
        lines.push(format!(
            "if every controller is lost too, install new ones, and then run: {}",
            folder.command("restore-etcd")
        ));
    }
    print(lines.join("\n") + "\n");
    Ok(())
}

pub fn restore_etcd(name: Option<&str>, folder: &Folder) -> Result<(), Failure> {
    let db = folder.open().map_err(Refused)?;
    let plan = snapshot::plan_restore(&db, folder, name, text::unix_now()).map_err(Refused)?;
    let (name, taken_at) = (
        &plan.controller.listing.name,
        text::date(plan.snapshot.taken_at),
    );
    info!(
        "sending {name} the snapshot from {taken_at}, of {}",
        text::size(plan.snapshot.bytes)
    );
    snapshot::restore(&db, folder, &plan)?;
    if plan.may_predate_rotation {
        warn!(
            "the snapshot may be older than the keys in use; to read its Secrets and renew its tokens, let any rotation finish, and then run {}",
            folder.command("rotate all")
        );
    }
    print(format_args!(
        "{name} has etcd's data as of {taken_at}, and the other controllers join it by themselves\n"
    ));
    Ok(())
}
