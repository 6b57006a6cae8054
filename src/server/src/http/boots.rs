//! Tells a machine what to boot, either as an iPXE script or as arguments for a glowplug that is
//! already running.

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
use glowplug_installer::boot::server_arguments::MAX_PORTS;
use glowplug_installer::boot::wipe::disk_id;
use glowplug_installer::install::report::Phase;
use glowplug_installer::os::provisioner::Boot;
use glowplug_provision::cluster_file::Machine;
use glowplug_provision::machine::{self, ServedBoot, Stages};

use super::response::{Answer, Peer, Problem, Shared};
use crate::fleet::Fleet;
use crate::installs::{self, Next};
use crate::shared::Server;
use crate::store::problems::{self, ProblemKind};
use crate::store::{self, architectures, machines};

pub const CHAIN: &str = "#!ipxe\nchain ipxe?uuid=${uuid}&mac=${mac:hexhyp}&arch=${buildarch}\n";
/// Boots from the disk. A BIOS needs `sanboot`, because not every BIOS tries its disk when iPXE
/// exits. UEFI needs a failing exit status, because after a success it may show its menu instead.
const FROM_DISK: &str = "#!ipxe\necho glowplug: booting from the disk\n\
    iseq ${platform} pcbios && sanboot --no-describe --drive 0x80 ||\nexit 1\n";

pub type Labels = Query<Vec<(String, String)>>;

enum BootAction {
    Boot(Boot),
    Disk,
    /// The cluster file does not list the machine.
    Unknown,
    /// The server is reloading the cluster file, after an edit or to apply the machine's
    /// architecture.
    Later,
    /// The machine's first install is blocked for this reason. It has no system to boot meanwhile.
    Held(String),
    Refused(String),
}

fn values<'a>(Query(labels): &'a Labels, wanted: &'a str) -> impl Iterator<Item = &'a str> {
    let matching = labels.iter().filter(move |(name, _)| name == wanted);
    matching.map(|(_, value)| value.as_str())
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
        awaits_cache: !server.assets.is_complete(),
    };
    machine::served(&fleet.cluster, machine, &boot)
}

/// Returns what the machine should boot next, or `Later` while the cluster file is being reloaded.
/// During a reload the row may already belong to another MAC address, whose reinstall must not
/// reach this machine.
pub fn next_boot(server: &Server, fleet: &Fleet, id: i64) -> Result<Next> {
    let next = server.store.read(|db| {
        let snapshot = db.unchecked_transaction()?;
        installs::next_boot(&snapshot, &machines::get(&snapshot, id)?, text::unix_now())
    })?;
    Ok(if server.is_current(fleet) {
        next
    } else {
        Next::Later
    })
}

async fn boot_action(
    server: &Server,
    peer: &Peer,
    mac: Mac,
    labels: &Labels,
) -> Result<BootAction> {
    let (fleet, reported_architecture) = (server.fleet(), label(labels, "arch"));
    let architecture = reported_architecture.and_then(Architecture::from_name);
    let Some((machine, id)) = fleet.with_mac(mac) else {
        server.record_unknown(mac, peer.address);
        return action_for_unknown(server, &fleet, mac, architecture.unwrap_or_default());
    };
    let mac = machine.mac;
    let mut next = next_boot(server, &fleet, id)?;
    let (listed, is_install) = (
        machine.provisioning.os.architecture,
        matches!(next, Next::Installer(_)),
    );
    if let Some(real) = architecture.filter(|&real| real != listed && is_install) {
        return correct_architecture(server, machine, real).await;
    }
    let boot = move |db: &store::Db| installs::boot(db, id, text::unix_now());
    let always_erases = machine.provisioning.os.provisioner.netboot().is_none();
    if always_erases && is_install {
        next = server.store.write(boot).await?;
    } else if !matches!(next, Next::Later) && server.reports.allows(mac) {
        server.store.write_best_effort(move |db| boot(db).map(drop));
    }
    let name = &machine.member.name;
    Ok(match next {
        Next::Disk => BootAction::Disk,
        Next::Later => BootAction::Later,
        Next::Wipe(wipe) => {
            let ids = Vec::from_iter(wipe.disks.iter().map(|line| disk_id(line))).join(",");
            let own = [
                format!("glowplug.wipe={ids}"),
                format!("glowplug.install-id={}", wipe.id),
            ];
            BootAction::Boot(machine::wipe_boot(
                &fleet.cluster,
                machine,
                [&own[..], &wipe.keeping].concat(),
            ))
        }
        Next::Installer(plan) => {
            BootAction::Boot(stages(server, &fleet, machine, Some(&plan))?.boot)
        }
        Next::Held {
            reason,
            is_first_install: true,
        } => BootAction::Held(format!("{name}: {reason}")),
        Next::Held { reason, .. } => BootAction::Refused(format!("{name}: {reason}")),
    })
}

/// Returns an iPXE command that prints the text, without the characters that iPXE would run or
/// expand.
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

/// Handles a machine that reports another architecture than the server expected. The report is not
/// authenticated, so call this only for a machine that is about to be installed.
async fn correct_architecture(
    server: &Server,
    machine: &Machine,
    real: Architecture,
) -> Result<BootAction> {
    let (provisioning, mac) = (&machine.provisioning, machine.mac);
    if !provisioning.may_be_any_architecture() {
        let [real, listed] = [real, provisioning.os.architecture].map(Architecture::short_name);
        let problem = format!(
            "{} is {real}, and its os or architecture in the cluster file is for {listed}; change that",
            machine.member.name
        );
        let stored = problem.clone();
        (server.store)
            .write_best_effort(move |db| problems::set(db, ProblemKind::Boot, Some(&stored)));
        return Ok(BootAction::Refused(problem));
    }
    if server.reports.allows(mac) {
        let record = move |db: &store::Db| architectures::record(db, mac, real);
        server.store.write(record).await?;
        server.mark_stale();
    }
    Ok(BootAction::Later)
}

fn action_for_unknown(
    server: &Server,
    fleet: &Fleet,
    mac: Mac,
    architecture: Architecture,
) -> Result<BootAction> {
    let last_install = || (server.store).read(|db| store::installs::get(db, &mac.to_string()));
    let is_done = |phase: Phase| matches!(phase, Phase::Untouched | Phase::Installed);
    if fleet.takes_inventory && !last_install()?.is_some_and(|install| is_done(install.phase)) {
        let boot = machine::inventory_boot(&fleet.cluster, mac, architecture);
        return Ok(BootAction::Boot(boot));
    }
    Ok(BootAction::Unknown)
}

pub async fn ipxe(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
) -> Answer {
    let script = match boot_action(&server, &peer, mac_in(&labels)?, &labels).await? {
        BootAction::Boot(boot) => {
            let (kernel, arguments) = (&boot.kernel, boot.arguments.join(" "));
            let initrd = &boot.initrd;
            format!("#!ipxe\nkernel {kernel} {arguments}\ninitrd {initrd}\nboot\n")
        }
        BootAction::Disk | BootAction::Unknown => FROM_DISK.to_owned(),
        BootAction::Later => CHAIN.replace("chain", "sleep 2\nchain --replace"),
        BootAction::Held(reason) => CHAIN.replace(
            "chain",
            &format!("{}\nsleep 30\nchain --replace", echo(&reason)),
        ),
        BootAction::Refused(reason) => {
            FROM_DISK.replacen("echo", &format!("{}\necho", echo(&reason)), 1)
        }
    };
    Ok(script.into_response())
}

/// Returns the installer's arguments, or an empty body if there is nothing to install. The query
/// lists the MAC address of each of the machine's network ports.
pub async fn arguments(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
) -> Answer {
    let (first, fleet) = (mac_in(&labels)?, server.fleet());
    let mut macs = values(&labels, "mac").take(MAX_PORTS);
    let listed = macs.find_map(|mac| fleet.with_mac(mac.parse().ok()?));
    let refuse = |reason: String| Err(Problem::new(StatusCode::CONFLICT, reason));
    let mac = listed.map_or(first, |(machine, _)| machine.mac);
    if let Some((machine, _)) = listed.filter(|(machine, _)| !machine.provisioning.boots_glowplug())
    {
        let name = &machine.member.name;
        return refuse(format!(
            "{name} uses an installer other than glowplug, which only iPXE can boot"
        ));
    }
    let line = match boot_action(&server, &peer, mac, &labels).await? {
        BootAction::Boot(boot) => boot.arguments.join(" "),
        BootAction::Disk => String::new(),
        BootAction::Refused(reason) => return refuse(reason),
        BootAction::Unknown => {
            let reason = "the cluster file has no machine with one of these MAC addresses";
            return Err(Problem::not_found(reason));
        }
        BootAction::Later => {
            let reason = "the server is reloading the cluster file, after an edit or to apply this machine's architecture";
            return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        BootAction::Held(reason) => {
            return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
    };
    let hyphenated = mac.to_string().replace(':', "-");
    match line
        .replace("${mac:hexhyp}", &hyphenated)
        .replace("${uuid}", "")
    {
        line if line.contains("${") => {
            refuse("its kernel_args have an iPXE variable, which only iPXE can expand; write the value out".to_owned())
        }
        line => Ok(line.into_response()),
    }
}
