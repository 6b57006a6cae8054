//! The commands that change the state.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use tracing::warn;

use crate::cli::output::print;
use crate::failure::Failure;
use crate::server::store::machines::{self, Record};
use crate::server::store::{self, Folder, backup};
use crate::server::{import, operator, overview};
use crate::text;

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The machine's name, domain or MAC address
    name: String,
    /// The key, as the machine shows it; required if several are pending
    #[arg(long, value_name = "FINGERPRINT")]
    key: Option<String>,
}

#[derive(clap::Args)]
pub struct ConfirmedArgs {
    /// The machine's name, domain or MAC address
    name: String,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct ReinstallArgs {
    #[command(flatten)]
    machine: ConfirmedArgs,
    /// Take back the reinstall of an imported machine
    #[arg(long)]
    cancel: bool,
}

pub fn approve(args: &ApproveArgs, folder: &Folder) -> Result<String> {
    let (key, ends_reinstall) = store::transact(&mut folder.open()?, |db| {
        operator::approve(db, &args.name, args.key.as_deref())
    })?;
    let ending = ends_reinstall.then_some("; that ends its reinstall");
    Ok(format!(
        "admitted the key {} from {}{}\n",
        key.fingerprint,
        key.address,
        ending.unwrap_or_default()
    ))
}

impl ConfirmedArgs {
    fn machine(&self, folder: &Folder, action: &str) -> Result<Record> {
        let record = machines::listed(&folder.open()?, &self.name)?;
        let (name, mac) = (&record.listing.name, &record.listing.mac);
        if record.listing.is_controller {
            warn!(
                "{name} is a controller, and holds a member of etcd; take a snapshot first, and see that the others are healthy with glowplug etcd members"
            );
        }
        ensure!(
            self.yes || confirms(&format!("{action} {name} ({mac})? [y/N] ")),
            "{name} is left as it is; answer yes, or give --yes"
        );
        Ok(record)
    }
}

fn confirms(question: &str) -> bool {
    let _ = std::io::stderr().write_all(question.as_bytes());
    let is_person = std::io::stdin().is_terminal();
    let (answer, answered) = crossbeam_channel::bounded(1);
    let _ = std::thread::Builder::new().spawn(move || answer.send(std::io::stdin().lines().next()));
    let line = answered.recv_timeout(Duration::from_secs(if is_person { 600 } else { 5 }));
    if !is_person {
        let _ = writeln!(std::io::stderr());
    }
    matches!(line, Ok(Some(Ok(line))) if ["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
}

pub fn reinstall(args: &ReinstallArgs, folder: &Folder) -> Result<String> {
    let (args, cancels) = (&args.machine, args.cancel);
    if cancels {
        let cancel = |db: &store::Db| operator::cancel_reinstall(db, &args.name);
        let name = store::transact(&mut folder.open()?, cancel)?;
        return Ok(format!("{name} goes on booting from its disk\n"));
    }
    let record = args.machine(folder, "Forget the key and erase the disk of")?;
    let key = store::transact(&mut folder.open()?, |db| operator::reinstall(db, &record))?;
    let name = &record.listing.name;
    let undoing = match key {
        Some(key) => overview::approval(name, &key.fingerprint),
        None if record.is_imported => format!("reinstall {name} --cancel"),
        None => format!("retire {name}"),
    };
    Ok(format!(
        "{name} is erased and installed again if it boots from the network within a day\n\
         to cancel that, run: {}\n",
        folder.command(&undoing)
    ))
}

pub fn retire(args: &ConfirmedArgs, folder: &Folder) -> Result<String> {
    let record = args.machine(folder, "Sign nothing more for")?;
    let end = store::transact(&mut folder.open()?, |db| operator::retire(db, &record))?;
    let (name, domain) = (&record.listing.name, &record.listing.domain);
    Ok(match end {
        Some(end) => format!(
            "{name} is retired; its last certificate ends on {}\n\
             Kubernetes checks no revocation list, so it can act as {domain} until then\n",
            text::date(end)
        ),
        None => format!("{name} is retired; this server has signed no certificate for it\n"),
    })
}

pub fn import(folder: &Folder, options: &import::Options) -> Result<(), Failure> {
    let own = import::run(folder, options)?;
    let path = text::shell_word(&options.output.to_string_lossy());
    let notes: String = own.notes.iter().map(|own| format!("- {own}\n")).collect();
    print(format_args!(
        "imported {}, with {} machine(s); none was changed\n\n\
         Not carried over, or to be checked:\n{notes}\n\
         Read {path}, then run: {}\n",
        own.name,
        own.machines,
        folder.command(&format!("run {path}"))
    ));
    Ok(())
}

pub fn backup(folder: &Folder, file: &Path) -> Result<(), Failure> {
    backup::take(folder, file)?;
    print(format_args!(
        "wrote {}, which holds the cluster's keys\n",
        file.display()
    ));
    Ok(())
}

pub fn restore(folder: &Folder, file: &Path) -> Result<(), Failure> {
    let restored = backup::restore(folder, file)?;
    warn!("keys that were retired or forgotten since the backup work again; retire them again");
    print(format_args!(
        "restored {}; {} reinstall(s) cancelled\n",
        file.display(),
        restored.cancelled_reinstalls
    ));
    if let Some(earlier) = restored.earlier {
        print(format_args!(
            "the state that it replaced is kept as {}\n",
            earlier.display()
        ));
    }
    Ok(())
}
