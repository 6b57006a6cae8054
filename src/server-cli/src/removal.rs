//! `glowplug-server reinstall` and `retire`.

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_base::failure::Failure;
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_cluster::etcd_copy::EtcdCopy;
use glowplug_cluster::lifecycle::State;
use glowplug_server::inputs;
use glowplug_server::jobs::start::{self, Kind};
use glowplug_server::removal::{self, Removal};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::jobs::{Goal, Stage};
use glowplug_server::store::machines::{self, Record};
use glowplug_server::store::{self, Db, Folder, certificates, cluster_facts, node_status};

use super::jobs::{self, JobArgs, STARTING_ARGUMENTS};
use super::question;

#[derive(clap::Args)]
pub struct RemovalArgs {
    /// The machines' names, domains or MAC addresses
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    pub yes: bool,
    /// Continue even if etcd would lose its quorum or the last copy of its data
    #[arg(long)]
    pub allow_quorum_loss: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("for_now").args(STARTING_ARGUMENTS).multiple(true).requires("now"))]
pub struct ReinstallArgs {
    #[command(flatten)]
    removal: RemovalArgs,
    /// Drain each machine, restart it into the installer, wait until it is ready, and uncordon it
    #[arg(long)]
    now: bool,
    #[command(flatten, next_help_heading = "With --now")]
    job: JobArgs,
    /// Cancel the reinstall, and trust each machine's key again
    #[arg(long, conflicts_with_all = ["allow_quorum_loss", "now"], help_heading = None)]
    cancel: bool,
}

type Find = for<'a> fn(&'a Directory, &str) -> Result<&'a Record>;

impl RemovalArgs {
    pub fn find(&self, db: &Db, find: Find) -> Result<Removal> {
        let directory = Directory::load(db)?;
        Ok(Removal {
            records: directory
                .each(&self.names, find)?
                .into_iter()
                .cloned()
                .collect(),
            allows_quorum_loss: self.allow_quorum_loss,
        })
    }

    pub fn confirm(&self, action: &str, records: &[Record]) -> Result<()> {
        for record in records.iter().filter(|record| record.etcd().may_exist()) {
            warn!(
                "{} is a controller and a member of etcd; take a snapshot first, and run glowplug etcd members to check that the other members are healthy",
                record.listing.name
            );
        }
        let name_and_mac =
            |record: &Record| format!("{} ({})", record.listing.name, record.listing.mac);
        let list = Vec::from_iter(records.iter().map(name_and_mac)).join(", ");
        let names = Vec::from_iter(records.iter().map(|record| record.listing.name.clone()));
        ensure!(
            self.yes || question::confirms(&format!("{action} {list}?"), question::ANSWER_TIMEOUT),
            "not confirmed, so nothing was done to {}; answer yes, or pass --yes",
            text::first_few(&names)
        );
        Ok(())
    }
}

pub fn reinstall(args: &ReinstallArgs, folder: &Folder) -> Result<(), Failure> {
    match args.now || args.job.watch {
        true => jobs::run(Kind::Reinstall, &args.removal, &args.job, folder),
        false => at_next_boot(args, folder)
            .map(print)
            .map_err(Failure::Refused),
    }
}

fn at_next_boot(args: &ReinstallArgs, folder: &Folder) -> Result<String> {
    let (mut db, cancels, args) = (folder.open()?, args.cancel, &args.removal);
    if cancels {
        let records = args.find(&db, Directory::known)?.records;
        return cancel(&mut db, &records);
    }
    inputs::await_loaded(&db, folder)?;
    let removal = args.find(&db, Directory::listed)?;
    // Ask the guard first, so that the operator is not asked to confirm something that is then
    // refused. The guard checks again after the answer.
    removal.plan_reinstall(&db, text::unix_now())?;
    warn_of_assumptions(&db, &removal.records)?;
    args.confirm("Forget the key and erase the disk of", &removal.records)?;
    inputs::await_loaded(&db, folder)?;
    removal.reinstall(&mut db, text::unix_now())?;
    let names: Vec<_> = removal
        .records
        .iter()
        .map(|record| record.listing.name.as_str())
        .collect();
    let line = |name: &&str| {
        format!("{name} will be erased and reinstalled if it boots from the network within a day\n")
    };
    Ok(format!(
        "{}to cancel that, run: {}\n",
        names.iter().map(line).collect::<String>(),
        folder.command(&format!("reinstall {} --cancel", names.join(" ")))
    ))
}

pub fn warn_of_assumptions(db: &Db, records: &[Record]) -> Result<()> {
    let is_imported = |record: &Record| record.state(text::unix_now()).is_imported();
    let has_imported_controller = records
        .iter()
        .any(|record| record.listing.is_controller && is_imported(record));
    let assumed = cluster_facts::assumed_settings(db)?
        .filter(|keys| !keys.is_empty() && has_imported_controller);
    if let Some(keys) = assumed {
        warn!(
            "the import assumed values for {keys}; check them first, because a controller with wrong values breaks the cluster"
        );
    }
    Ok(())
}

fn cancel(db: &mut Db, records: &[Record]) -> Result<String> {
    let cancel = |db: &Db, record: &Record| {
        let name = &record.listing.name;
        let job =
            store::jobs::of(db, record.id)?.filter(|job| matches!(job.order.goal, Goal::Reinstall));
        let stage = job
            .map(|_| start::cancel(db, record.id, text::unix_now()))
            .transpose()?
            .flatten();
        let is_ordered = matches!(
            record.state(text::unix_now()),
            State::Reinstalling(_) | State::Lapsed { .. }
        );
        if stage.is_some_and(|stage| stage != Stage::Done) && !is_ordered {
            return Ok(format!(
                "the job that reinstalls {name} is stopped, and no longer shown\n"
            ));
        }
        let had_booted = removal::cancel_reinstall(db, record.id, text::unix_now())?;
        let mut line = format!("{name} will keep booting from its disk");
        line.extend(
            machines::get(db, record.id)?
                .is_retired()
                .then_some(", and stays retired"),
        );
        line.extend(
            had_booted
                .then_some("; its installer had already started, and may have erased that disk"),
        );
        Ok(line + "\n")
    };
    store::transact(db, |db| {
        records.iter().map(|record| cancel(db, record)).collect()
    })
}

/// Retires machines. This works even if the cluster file is invalid, because retiring a stolen
/// machine cannot wait for an edit.
pub fn retire(args: &RemovalArgs, folder: &Folder) -> Result<String> {
    let mut db = folder.open()?;
    let removal = args.find(&db, Directory::known)?;
    removal.plan_retirement(&db, text::unix_now())?;
    args.confirm("Stop signing certificates for", &removal.records)?;
    removal.retire(&mut db, text::unix_now())?;
    let mut lines = String::new();
    for record in &removal.records {
        let (name, domain) = (&record.listing.name, &record.listing.domain);
        lines += &match certificates::last_expiry(&db, record.id)? {
            Some(end) => format!(
                "{name} is retired; its last certificate expires on {}\n\
                 Kubernetes does not check for revoked certificates, so the machine can act as {domain} until then\n",
                text::date(end)
            ),
            None => {
                format!("{name} is retired; this server has not signed any certificate for it\n")
            }
        };
        lines += &leak_advice(&db, record, folder)?;
        if record.etcd() != EtcdCopy::Absent {
            lines += &format!(
                "if {name} is gone for good, run glowplug etcd remove {name} on another controller, and remove {name} from the cluster file\n"
            );
        }
    }
    Ok(lines)
}

/// Says which keys the machine held, and how to void them.
fn leak_advice(db: &Db, record: &Record, folder: &Folder) -> Result<String> {
    let Some(status) = node_status::get(db, record.id)?.filter(|_| record.heard_at.is_some())
    else {
        return Ok(String::new());
    };
    let (held, keys) = match status.identity().is_controller {
        true => (
            "an administrator's certificate, certificates for the API and etcd, the front proxy's key, the service-account key, any encryption key, and etcd's data",
            "all",
        ),
        false => (
            "its kubelet's certificates, and the tokens and Secrets of its pods",
            "ca service-account-key",
        ),
    };
    let stored = Vec::from_iter(
        status
            .present
            .iter()
            .flat_map(|present| present.secrets.keys().cloned()),
    );
    let name = &record.listing.name;
    let mut advice = format!(
        "{name} held {held}\nif it may be in other hands, void its certificates and keys with: {}\n",
        folder.command(&format!("rotate {keys}"))
    );
    if !stored.is_empty() {
        advice += &format!(
            "{name} also held these stored secrets, which only you can change: {}\n",
            stored.join(", ")
        );
    }
    Ok(advice)
}
