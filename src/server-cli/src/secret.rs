//! `glowplug-server secret`.

use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_agent::stored_secrets::MAX_BYTES;
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::names::secret_name;
use glowplug_server::inputs;
use glowplug_server::store::{self, Folder, stored_secrets};

use super::question::ANSWER_TIMEOUT;

#[derive(clap::Subcommand)]
pub enum SecretCommand {
    /// Store a secret, which is read from standard input
    Set {
        /// The name by which the cluster file refers to it
        name: String,
    },
    /// List the secrets' names, and how many machines use each
    List,
    /// Delete a secret that the cluster file no longer names
    Delete {
        /// The secret's name
        name: String,
    },
}

pub fn run(command: SecretCommand, folder: &Folder) -> Result<String> {
    let mut db = folder.open()?;
    // The answers depend on the last edit of the cluster file, if a server is there to load it.
    let _ = inputs::await_loaded(&db, folder);
    match command {
        SecretCommand::Set { name } => {
            let (name, contents) = (secret_name(&name)?, read_input()?);
            let set = |db: &_| stored_secrets::set(db, &name, &contents, text::unix_now());
            Ok(match store::transact(&mut db, set)? {
                None => format!("{name} is unchanged\n"),
                Some(0) => format!("stored {name}\n"),
                Some(count) => format!(
                    "stored {name}, which {count} machine(s) use; running ones get it from: {}\n",
                    folder.command("rollout")
                ),
            })
        }
        SecretCommand::List => {
            let row = |(name, listed): (String, stored_secrets::Listed)| {
                let set_at = listed.set_at.map_or("missing".to_owned(), text::date);
                vec![name, set_at, listed.machine_count.to_string()]
            };
            let rows = stored_secrets::list(&db)?.into_iter().map(row).collect();
            Ok(text::table(&["NAME", "SET", "MACHINES"], rows))
        }
        SecretCommand::Delete { name } => {
            let name = secret_name(&name)?;
            store::transact(&mut db, |db| stored_secrets::delete(db, &name))?;
            Ok(format!("deleted {name}\n"))
        }
    }
}

/// A separate thread reads, because a read from standard input cannot time out.
pub fn read_input() -> Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        info!("type the secret, and then Enter and Ctrl-D");
    }
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let read = move || drop(sender.send(files::read_limited(std::io::stdin(), MAX_BYTES)));
    std::thread::Builder::new().spawn(read)?;
    let contents = (receiver.recv_timeout(ANSWER_TIMEOUT).ok())
        .context("standard input did not end in time")?
        .context("reading the secret")?;
    ensure!(
        !contents.trim_ascii().is_empty(),
        "standard input is empty; give the secret there, as in secret set NAME < FILE"
    );
    Ok(contents)
}
