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

/// If no other machine is being installed, the prompt appears once the pending keys have not
/// changed for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(2);
/// How long the prompt waits for more keys while other machines are still being installed.
const QUIET_PERIOD_WHILE_INSTALLING: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The machines' names, domains or MAC addresses
    #[arg(value_name = "NAME", required_unless_present = "all")]
    names: Vec<String>,
    /// Approve every key that is the only one pending for its machine and that comes from that
    /// machine's address
    #[arg(long, conflicts_with_all = ["names", "key"])]
    all: bool,
    /// The key's fingerprint, as the machine's console shows it. Required if several keys are
    /// pending, or to replace an admitted key
    #[arg(long, value_name = "FINGERPRINT")]
    key: Option<String>,
}

pub fn run(args: &ApproveArgs, folder: &Folder) -> Result<String> {
    let (mut db, now) = (folder.open()?, text::unix_now());
    let approvals = if args.all {
        let waiting = approval::waiting(&db, now)?;
        for reason in &waiting.needs_review {
            warn!("{reason}; check the key that the machine shows, and approve it by name");
        }
        store::transact(&mut db, |db| {
            approval::approve_all(db, &waiting.approvable, now)
        })?
    } else {
        let directory = Directory::load(&db)?;
        let records = directory.each(&args.names, Directory::listed)?;
        ensure!(
            args.key.is_none() || records.len() == 1,
            "--key applies to a single machine; name only that machine"
        );
        store::transact(&mut db, |db| {
            let approve = |record: &&_| approval::approve(db, record, args.key.as_deref(), now);
            records.iter().map(approve).collect()
        })?
    };
    Ok(match approvals.is_empty() {
        true => "no key was admitted\n".to_owned(),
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
            .then_some("; this ends its pending reinstall"),
    );
    line.extend(key.tpm.is_some().then_some("; its TPM has been recorded"));
    line
}

/// Collects pending keys, and asks the operator about all of them in one question.
pub struct Prompt {
    /// The fingerprints that the operator has been asked about.
    asked: HashSet<String>,
    /// The last list of pending machines and their keys, and the time when that list last changed.
    seen: (Vec<(String, String)>, Instant),
    /// Whether the keys in `seen` need no further question.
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

    /// Asks the operator to approve the pending keys, if it is time to. `rows` are the machines
    /// that `wait` is waiting for, and `deadline` is when it gives up.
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
        let delay = match rows.iter().any(|row| row.is_provisioning) {
            true => QUIET_PERIOD_WHILE_INSTALLING.min(time_left),
            false => QUIET_PERIOD,
        };
        if self.is_answered || self.seen.1.elapsed() < delay {
            return Ok(());
        }
        self.is_answered = true;
        let awaited: HashSet<_> = rows.iter().map(|row| &row.name).collect();
        let mut claimants = approval::waiting(db, text::unix_now())?.approvable;
        claimants.retain(|claimant| {
            awaited.contains(&claimant.record.listing.name)
                && self.asked.insert(claimant.key.fingerprint.clone())
        });
        if claimants.is_empty() {
            return Ok(());
        }
        let question = format!(
            "\nThese keys are waiting for approval. Each machine shows its key on its console.\n\n{}\nAdmit all {} of them?",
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
