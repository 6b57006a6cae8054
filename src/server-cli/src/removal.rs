//! `glowplug-server reinstall` and `retire`.

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdCopy;
use glowplug_server::inputs;
use glowplug_server::removal::{self, Removal};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::machines::{self, Record};
use glowplug_server::store::{self, Db, Folder, certificates, vault};

use super::question;

#[derive(clap::Args)]
pub struct RemovalArgs {
    /// The machines' names, domains or MAC addresses
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// Go ahead even if etcd loses its quorum or its last copy
    #[arg(long)]
    allow_quorum_loss: bool,
}

#[derive(clap::Args)]
pub struct ReinstallArgs {
    #[command(flatten)]
    removal: RemovalArgs,
    /// Take the reinstall back, and give each machine its key again
    #[arg(long, conflicts_with = "allow_quorum_loss")]
    cancel: bool,
}

type Find = for<'a> fn(&'a Directory, &str) -> Result<&'a Record>;

impl RemovalArgs {
    fn find(&self, db: &Db, find: Find) -> Result<Removal> {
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

    fn confirm(&self, action: &str, records: &[Record]) -> Result<()> {
        for record in records.iter().filter(|record| record.etcd().may_exist()) {
            warn!(
                "{} is a controller, and holds a member of etcd; take a snapshot first, and see that the others are healthy with glowplug etcd members",
                record.listing.name
            );
        }
        let shown = |record: &Record| format!("{} ({})", record.listing.name, record.listing.mac);
        let list = Vec::from_iter(records.iter().map(shown)).join(", ");
        let names = Vec::from_iter(records.iter().map(|record| record.listing.name.clone()));
        ensure!(
            self.yes || question::confirms(&format!("{action} {list}?"), question::PATIENCE),
            "{} is left as it is; answer yes, or give --yes",
            text::first_few(&names)
        );
        Ok(())
    }
}

pub fn reinstall(args: &ReinstallArgs, folder: &Folder) -> Result<String> {
    let (mut db, cancels, args) = (folder.open()?, args.cancel, &args.removal);
    if cancels {
        let records = args.find(&db, Directory::known)?.records;
        return cancel(&mut db, &records);
    }
    inputs::await_loaded(&db, folder)?;
    let removal = args.find(&db, Directory::listed)?;
    // A refusal comes before the question. The guard is asked again after the answer.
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

fn warn_of_assumptions(db: &Db, records: &[Record]) -> Result<()> {
    let is_imported = |record: &Record| record.state(text::unix_now()).is_imported();
    let moves_controller = records
        .iter()
        .any(|it| it.listing.is_controller && is_imported(it));
    let assumed =
        vault::get(db, vault::IMPORTED)?.filter(|keys| !keys.is_empty() && moves_controller);
    if let Some(keys) = assumed {
        warn!(
            "import assumed {keys}; a controller with wrong ones breaks the cluster, so check them first"
        );
    }
    Ok(())
}

fn cancel(db: &mut Db, records: &[Record]) -> Result<String> {
    let cancel = |db: &Db, record: &Record| {
        let name = &record.listing.name;
        let had_booted = removal::cancel_reinstall(db, record.id, text::unix_now())?;
        let mut line = format!("{name} goes on booting from its disk");
        line.extend(
            machines::get(db, record.id)?
                .is_retired()
                .then_some(", and stays retired"),
        );
        line.extend(
            had_booted.then_some("; its installer had started, and may have erased that disk"),
        );
        Ok(line + "\n")
    };
    store::transact(db, |db| {
        records.iter().map(|record| cancel(db, record)).collect()
    })
}

/// It works whatever the cluster file holds, since a stolen machine cannot wait for an edit.
pub fn retire(args: &RemovalArgs, folder: &Folder) -> Result<String> {
    let mut db = folder.open()?;
    let removal = args.find(&db, Directory::known)?;
    removal.plan_retirement(&db, text::unix_now())?;
    args.confirm("Sign nothing more for", &removal.records)?;
    removal.retire(&mut db, text::unix_now())?;
    let mut lines = String::new();
    for record in &removal.records {
        let (name, domain) = (&record.listing.name, &record.listing.domain);
        lines += &match certificates::last_end(&db, record.id)? {
            Some(end) => format!(
                "{name} is retired; its last certificate ends on {}\n\
                 Kubernetes checks no revocation list, so it can act as {domain} until then\n",
                text::date(end)
            ),
            None => format!("{name} is retired; this server has signed no certificate for it\n"),
        };
        if record.etcd() != EtcdCopy::Absent {
            lines += &format!(
                "if {name} is gone for good, run glowplug etcd remove {name} on another controller, and take it out of the cluster file\n"
            );
        }
    }
    Ok(lines)
}
