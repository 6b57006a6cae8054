//! `glowplug-server approve`, and the question that `wait` asks on a terminal.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracing::{info, warn};

use glowplug_base::text;
use glowplug_cluster::identity::role_name;
use glowplug_server::approval::{self, Approval, Claimant};
use glowplug_server::overview::{Row, State};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::{self, Db, Folder};

use super::question;

/// With no other machine on its way, the question comes when no new key has for this long.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// The same while other machines are still being installed.
const STRAGGLER_TIME: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The machines' names, domains or MAC addresses
    #[arg(value_name = "NAME", required_unless_present = "all")]
    names: Vec<String>,
    /// Admit each key that is its machine's only claimant and comes from that machine's address
    #[arg(long, conflicts_with_all = ["names", "key"])]
    all: bool,
    /// The key, as the machine shows it; required if several are pending, or to replace one
    #[arg(long, value_name = "FINGERPRINT")]
    key: Option<String>,
}

pub fn run(args: &ApproveArgs, folder: &Folder) -> Result<String> {
    let (mut db, now) = (folder.open()?, text::unix_now());
    let approvals = if args.all {
        let waiting = approval::waiting(&db, now)?;
        for reason in &waiting.doubted {
            warn!("{reason}; check the key that the machine shows, and approve it by name");
        }
        store::transact(&mut db, |db| {
            approval::approve_all(db, &waiting.undoubted, now)
        })?
    } else {
        let directory = Directory::load(&db)?;
        let records = directory.each(&args.names, Directory::listed)?;
        ensure!(
            args.key.is_none() || records.len() == 1,
            "--key is one machine's; name only that machine"
        );
        store::transact(&mut db, |db| {
            let approve = |record: &&_| approval::approve(db, record, args.key.as_deref(), now);
            records.iter().map(approve).collect()
        })?
    };
    Ok(match approvals.is_empty() {
        true => "admitted no key\n".to_owned(),
        false => approvals
            .iter()
            .map(|approval| describe(approval) + "\n")
            .collect(),
    })
}

fn describe(approval: &Approval) -> String {
    let Approval { name, key, .. } = approval;
    let mut line = format!(
        "admitted the key {} from {} for {name}",
        key.fingerprint, key.address
    );
    line.extend(
        approval
            .replaced
            .iter()
            .map(|old| format!(", in place of {old}")),
    );
    line.extend(
        approval
            .ends_reinstall
            .then_some("; that ends its reinstall"),
    );
    line.extend(key.tpm.is_some().then_some("; its TPM is remembered"));
    line
}

/// Gathers the keys that wait, and asks once for all of them.
pub struct Prompt {
    /// The fingerprints that the operator has been asked about.
    asked: HashSet<String>,
    /// The pending machines and their keys as they were last seen, and since when they have been so.
    seen: (Vec<(String, String)>, Instant),
    /// Whether the keys that were last seen have been dealt with.
    is_answered: bool,
}

impl Prompt {
    pub fn on_terminal() -> Option<Self> {
        (std::io::stdin().is_terminal() && std::io::stderr().is_terminal()).then(|| Self {
            asked: HashSet::new(),
            seen: (Vec::new(), Instant::now()),
            is_answered: true,
        })
    }

    /// `rows` are the machines that are awaited until `deadline`.
    pub fn offer(&mut self, db: &mut Db, rows: &[Row], deadline: Instant) -> Result<()> {
        let pending = rows
            .iter()
            .filter(|row| row.state == State::Pending && row.needs_attention);
        let pending: Vec<_> = pending
            .map(|row| (row.name.clone(), row.detail.clone()))
            .collect();
        if pending != self.seen.0 {
            (self.is_answered, self.seen) = (pending.is_empty(), (pending, Instant::now()));
        }
        let time_left = deadline.saturating_duration_since(Instant::now());
        let delay = match rows.iter().any(|row| row.is_on_its_way) {
            true => STRAGGLER_TIME.min(time_left),
            false => SETTLING_TIME,
        };
        if self.is_answered || self.seen.1.elapsed() < delay {
            return Ok(());
        }
        self.is_answered = true;
        let awaited: HashSet<_> = rows.iter().map(|row| &row.name).collect();
        let mut claimants = approval::waiting(db, text::unix_now())?.undoubted;
        claimants.retain(|it| {
            awaited.contains(&it.record.listing.name)
                && self.asked.insert(it.key.fingerprint.clone())
        });
        if claimants.is_empty() {
            return Ok(());
        }
        let question = format!(
            "\nThese keys wait for approval. Each machine's console shows its own.\n\n{}\nAdmit all {} of them?",
            table(&claimants),
            claimants.len()
        );
        if question::confirms(&question, time_left) {
            let approve = |db: &Db| approval::approve_all(db, &claimants, text::unix_now());
            for approval in store::transact(db, approve)? {
                info!("{}", describe(&approval));
            }
        }
        Ok(())
    }
}

fn table(claimants: &[Claimant]) -> String {
    let cells = |Claimant { record, key }: &Claimant| {
        vec![
            record.listing.name.clone(),
            role_name(record.listing.is_controller).to_owned(),
            key.address.clone(),
            key.fingerprint.clone(),
        ]
    };
    text::table(
        &["NAME", "ROLE", "ADDRESS", "KEY"],
        claimants.iter().map(cells).collect(),
    )
}
