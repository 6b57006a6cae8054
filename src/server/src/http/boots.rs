//! What a machine is to boot: as a script for iPXE, or as arguments for a glowplug that is running.

use anyhow::Result;
use axum::Extension;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::install::InstallPlan;
use glowplug_installer::boot::served::MAX_PORTS;
use glowplug_installer::install::report::Phase;
use glowplug_installer::os::provisioner::Boot;
use glowplug_provision::cluster_file::Machine;
use glowplug_provision::machine::{self, ServedBoot, Stages};

use super::answer::{Answer, Peer, Problem, Shared};
use crate::fleet::Fleet;
use crate::installs::{self, Next};
use crate::shared::Server;
use crate::store::problems::{self, ProblemKind};
use crate::store::{self, architectures, machines};

pub const CHAIN: &str = "#!ipxe\nchain ipxe?uuid=${uuid}&mac=${mac:hexhyp}&arch=${buildarch}\n";
/// Not every BIOS goes on to its disk when iPXE exits. UEFI does, but after a success it may show
/// its menu instead.
const FROM_DISK: &str = "#!ipxe\necho glowplug: booting from the disk\n\
    iseq ${platform} pcbios && sanboot --no-describe --drive 0x80 ||\nexit 1\n";

pub type Labels = Query<Vec<(String, String)>>;

enum Step {
    Boot(Boot),
    Disk,
    /// The cluster file lacks it.
    Unknown,
    /// The server is taking up an edit, or the machine's architecture.
    Later,
    /// Its first install must wait, for this reason. It has no system to boot meanwhile.
    Held(String),
    Refused(String),
}

fn values<'a>(Query(labels): &'a Labels, wanted: &'a str) -> impl Iterator<Item = &'a str> {
    let found = labels.iter().filter(move |(name, _)| name == wanted);
    found.map(|(_, value)| value.as_str())
}

pub fn label<'a>(labels: &'a Labels, wanted: &'a str) -> Option<&'a str> {
    values(labels, wanted).next()
}

pub fn mac_in(labels: &Labels) -> Result<Mac, Problem> {
    let mac = label(labels, "mac").unwrap_or_default().parse();
    mac.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, format!("the query's mac: {error}")))
}

pub fn stages(
    server: &Server,
    fleet: &Fleet,
    machine: &Machine,
    plan: Option<&Approved<InstallPlan>>,
) -> Result<Stages> {
    let boot = ServedBoot {
        endpoint: &fleet.cluster.endpoint,
        mac: machine.mac,
        install_id: plan.and_then(|plan| plan.install_id.as_deref()),
        awaits_cache: !server.assets.is_whole(),
    };
    // Its warnings were given when the file was read.
    tracing::dispatcher::with_default(&tracing::Dispatch::none(), || {
        machine::served(&fleet.cluster, machine, &boot)
    })
}

/// Just after an edit the row may be another MAC's already, and its reinstall is not for this one.
pub fn next_boot(server: &Server, fleet: &Fleet, id: i64) -> Result<Next> {
    let next = server.store.read(|db| {
        let moment = db.unchecked_transaction()?;
        installs::next_boot(&moment, &machines::get(&moment, id)?, text::unix_now())
    })?;
    Ok(if server.is_in_force(fleet) {
        next
    } else {
        Next::Later
    })
}

async fn step(server: &Server, peer: &Peer, mac: Mac, labels: &Labels) -> Result<Step> {
    let (fleet, said) = (server.fleet(), label(labels, "arch"));
    let architecture = said.and_then(Architecture::named);
    let Some((machine, id)) = fleet.with_mac(mac) else {
        server.hear_unknown(mac, peer.address);
        return stranger(server, &fleet, mac, architecture.unwrap_or_default());
    };
    let mac = machine.mac;
    let mut next = next_boot(server, &fleet, id)?;
    let (listed, is_install) = (
        machine.provisioning.os.architecture,
        matches!(next, Next::Installer(_)),
    );
    if let Some(real) = architecture.filter(|&real| real != listed && is_install) {
        return correct(server, machine, real).await;
    }
    let boot = move |db: &store::Db| installs::boot(db, id, text::unix_now());
    let always_erases = machine.provisioning.os.provisioner.netboot().is_none();
    if always_erases && is_install {
        next = server.store.write(boot).await?;
    } else if !matches!(next, Next::Later) && server.reports.allows(mac) {
        server.store.note(move |db| boot(db).map(drop));
    }
    let name = &machine.member.name;
    Ok(match next {
        Next::Disk => Step::Disk,
        Next::Later => Step::Later,
        Next::Installer(plan) => Step::Boot(stages(server, &fleet, machine, Some(&plan))?.boot),
        Next::Held {
            reason,
            is_first_install: true,
        } => Step::Held(format!("{name}: {reason}")),
        Next::Held { reason, .. } => Step::Refused(format!("{name}: {reason}")),
    })
}

/// A command for iPXE that prints the text. iPXE would run or expand some words and characters.
fn echo(text: &str) -> String {
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || " .,:-_/()".contains(*letter);
    let plain: String = text
        .replace(';', ",")
        .replace('\n', " ")
        .chars()
        .filter(is_plain)
        .collect();
    format!("echo glowplug: {}", text::shorten(&plain, 600))
}

/// Only a machine that is about to be installed is taken at its word.
async fn correct(server: &Server, machine: &Machine, real: Architecture) -> Result<Step> {
    let (own, mac) = (&machine.provisioning, machine.mac);
    if !own.may_be_any_architecture() {
        let [real, listed] = [real, own.os.architecture].map(Architecture::short_name);
        let problem = format!(
            "{} is {real}, and its os or architecture in the cluster file is for {listed}; change that",
            machine.member.name
        );
        let stored = problem.clone();
        (server.store).note(move |db| problems::set(db, ProblemKind::Boot, Some(&stored)));
        return Ok(Step::Refused(problem));
    }
    if server.reports.allows(mac) {
        let record = move |db: &store::Db| architectures::record(db, mac, real);
        server.store.write(record).await?;
        server.mark_stale();
    }
    Ok(Step::Later)
}

fn stranger(server: &Server, fleet: &Fleet, mac: Mac, architecture: Architecture) -> Result<Step> {
    let last = || (server.store).read(|db| store::installs::get(db, &mac.to_string()));
    let is_done = |phase: Phase| matches!(phase, Phase::Untouched | Phase::Installed);
    if fleet.takes_inventory && !last()?.is_some_and(|own| is_done(own.phase)) {
        let boot = machine::inventory_boot(&fleet.cluster, mac, architecture);
        return Ok(Step::Boot(boot));
    }
    Ok(Step::Unknown)
}

pub async fn ipxe(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
) -> Answer {
    let script = match step(&server, &peer, mac_in(&labels)?, &labels).await? {
        Step::Boot(boot) => {
            let (kernel, arguments) = (&boot.kernel, boot.arguments.join(" "));
            let initrd = &boot.initrd;
            format!("#!ipxe\nkernel {kernel} {arguments}\ninitrd {initrd}\nboot\n")
        }
        Step::Disk | Step::Unknown => FROM_DISK.to_owned(),
        Step::Later => CHAIN.replace("chain", "sleep 2\nchain --replace"),
        Step::Held(why) => CHAIN.replace(
            "chain",
            &format!("{}\nsleep 30\nchain --replace", echo(&why)),
        ),
        Step::Refused(why) => FROM_DISK.replacen("echo", &format!("{}\necho", echo(&why)), 1),
    };
    Ok(script.into_response())
}

/// The query has the address of each port. The answer is empty if there is nothing to install.
pub async fn arguments(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
) -> Answer {
    let (first, fleet) = (mac_in(&labels)?, server.fleet());
    let mut macs = values(&labels, "mac").take(MAX_PORTS);
    let listed = macs.find_map(|mac| fleet.with_mac(mac.parse().ok()?));
    let refuse = |why: String| Err(Problem::new(StatusCode::CONFLICT, why));
    let mac = listed.map_or(first, |(machine, _)| machine.mac);
    if let Some((machine, _)) = listed.filter(|(own, _)| !own.provisioning.boots_glowplug()) {
        let name = &machine.member.name;
        return refuse(format!(
            "{name} has another installer, which only iPXE can boot"
        ));
    }
    let line = match step(&server, &peer, mac, &labels).await? {
        Step::Boot(boot) => boot.arguments.join(" "),
        Step::Disk => String::new(),
        Step::Refused(why) => return refuse(why),
        Step::Unknown => {
            let why = "the cluster file has no machine with one of these MAC addresses";
            return Err(Problem::not_found(why));
        }
        Step::Later => {
            let why = "the server is taking up an edit, or this machine's architecture";
            return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
        }
        Step::Held(why) => return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)),
    };
    let hyphenated = mac.to_string().replace(':', "-");
    match line
        .replace("${mac:hexhyp}", &hyphenated)
        .replace("${uuid}", "")
    {
        line if line.contains("${") => {
            refuse("its kernel_args have a variable of iPXE's; write the value out".to_owned())
        }
        line => Ok(line.into_response()),
    }
}
