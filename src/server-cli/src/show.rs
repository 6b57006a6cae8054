//! `machines`, `show` and `events`.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tracing::{info, warn};

use glowplug_base::text;
use glowplug_cli::output::{self, print};
use glowplug_server::bmc::Power;
use glowplug_server::details::{self, Details, ShownKey};
use glowplug_server::health::Health;
use glowplug_server::overview::{Overview, Row};
use glowplug_server::rollout::status::RolloutStatus;
use glowplug_server::rotation::status::RotationStatus;
use glowplug_server::store::directory::Directory;
use glowplug_server::store::events::{self, Event};
use glowplug_server::store::rotations::RotationState;
use glowplug_server::store::steps::StepState;
use glowplug_server::store::{Db, Folder, installs, problems};
use glowplug_server::{first_file, power};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const BMC_TIMEOUT: Duration = Duration::from_secs(10);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct OutputFormat {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl OutputFormat {
    fn render<T: Serialize + ?Sized>(
        &self,
        value: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<String> {
        Ok(if self.json {
            serde_json::to_string_pretty(value)? + "\n"
        } else {
            text(value)
        })
    }
}

#[derive(clap::Args)]
pub struct MachinesArgs {
    #[command(flatten)]
    format: OutputFormat,
    /// Print the list again whenever it changes
    #[arg(long)]
    watch: bool,
    /// List only the machines that have booted without being in the cluster file
    #[arg(long)]
    unknown: bool,
    /// Print them as entries to paste under workers
    #[arg(long, requires = "unknown", conflicts_with_all = ["json", "watch"])]
    yaml: bool,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// The machine's name, domain or MAC address
    name: String,
    #[command(flatten)]
    format: OutputFormat,
}

/// Warns about the server's problems, except those in `printed`. Then it stores the current
/// problems in `printed` for the next call.
pub fn warn_of_problems(db: &Db, folder: &Folder, printed: &mut Vec<String>) -> Result<()> {
    let problems = if folder.is_claimed() {
        problems::every(db)?
    } else {
        vec![format!(
            "no server runs on {}, so no machine can boot, enrol or renew; start glowplug-server run",
            folder.0.display()
        )]
    };
    for problem in problems.iter().filter(|problem| !printed.contains(problem)) {
        warn!("{problem}");
    }
    *printed = problems;
    Ok(())
}

pub fn machines(args: &MachinesArgs, folder: &Folder) -> Result<String> {
    let is_screen = args.watch && !args.format.json && std::io::stdout().is_terminal();
    let (mut last_json, mut printed) = (String::new(), Vec::new());
    loop {
        let db = folder.open()?;
        let mut overview = Overview::read(&db, folder, text::unix_now())?;
        overview
            .machines
            .retain(|row| !args.unknown || row.name.is_empty());
        if args.yaml {
            if overview.machines.is_empty() {
                tracing::info!("no unknown machine has booted from the server");
            }
            return overview
                .machines
                .iter()
                .map(|row| unknown_entry(&db, row))
                .collect();
        }
        // Detect changes by comparing the JSON, because the table has relative times that change on
        // their own.
        let json = serde_json::to_string(&overview)?;
        if is_screen {
            print(CLEAR_SCREEN);
            printed.clear();
        }
        if is_screen || json != last_json {
            print(args.format.render(&overview.machines[..], table)?);
            match &overview.rotation {
                Some(rotation) if rotation.state == RotationState::Running => {
                    info!("{}", describe_rotation(rotation))
                }
                Some(rotation) => warn!("{}", describe_rotation(rotation)),
                None => {}
            }
            if let Some(rollout) = &overview.rollout {
                log_rollout(rollout, folder);
            }
        }
        warn_of_problems(&db, folder, &mut printed)?;
        if !args.watch || output::finish().is_err() {
            return Ok(String::new());
        }
        last_json = json;
        drop(db);
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn unknown_entry(db: &Db, row: &Row) -> Result<String> {
    let system = installs::hardware(db, &row.mac)?.map(|hardware| hardware.system);
    let address = row
        .addresses
        .first()
        .map(|address| format!("seen at {address}"));
    let note = Vec::from_iter(address.into_iter().chain(system)).join(", ");
    Ok(first_file::unknown_entry(&row.mac, &note))
}

pub fn describe_rotation(rotation: &RotationStatus) -> String {
    let advice = (rotation.command.as_ref()).map(|command| format!("; to go on, run {command}"));
    format!(
        "{}: {}{}",
        rotation.headline,
        rotation.detail,
        advice.unwrap_or_default()
    )
}

fn log_rollout(rollout: &RolloutStatus, folder: &Folder) {
    let line = format!("{}: {}", rollout.headline, text::one_line(&rollout.detail));
    if rollout.is_stopped {
        let command = folder.command("rollout");
        warn!("{line}; fix the cause and run `{command}` again, or add --cancel to dismiss this");
    } else {
        info!("{line}");
    }
}

fn ago(at: Option<i64>) -> String {
    match at.map(|at| (text::unix_now() - at).max(0)) {
        None => "never".to_owned(),
        Some(seconds @ ..120) => format!("{seconds}s ago"),
        Some(seconds @ ..7200) => format!("{}m ago", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h ago", seconds / 3600),
        Some(seconds) => format!("{}d ago", seconds / 86_400),
    }
}

/// Returns a row's detail on one line, followed by the command that the operator should run, if
/// there is one.
pub fn detail(row: &Row) -> String {
    text::one_line(&detail_lines(row))
}

fn detail_lines(row: &Row) -> String {
    let command = (row.command.as_ref()).map(|command| format!("\nrun: {command}"));
    row.detail.clone() + &command.unwrap_or_default()
}

/// The machine at which a rollout stopped comes first, and then the others that need attention.
fn table(rows: &[Row]) -> String {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| (row.rollout != Some(StepState::Failed), !row.needs_attention));
    let cells = |row: &Row| {
        let name = if row.name.is_empty() { "-" } else { &row.name };
        vec![
            name.to_owned(),
            row.mac.clone(),
            row.state.name(),
            row.health.health.map_or("-", Health::name).to_owned(),
            (row.addresses.first()).map_or("-".to_owned(), ToString::to_string),
            ago(row.heard_at),
            detail(row),
        ]
    };
    text::table(
        &[
            "NAME", "MAC", "STATE", "HEALTH", "ADDRESS", "HEARD", "DETAIL",
        ],
        rows.into_iter().map(cells).collect(),
    )
}

pub fn machine(args: &ShowArgs, folder: &Folder) -> Result<String> {
    let db = folder.open()?;
    if let Ok(record) = Directory::load(&db)?.listed(&args.name) {
        // A failure is stored, and shown below.
        let _ = power::refresh(folder, record.id, BMC_TIMEOUT);
    }
    args.format
        .render(&details::of(&db, folder, &args.name)?, describe)
}

fn event_line(event: &Event) -> String {
    let times = (event.times > 1).then(|| format!(" ({} times)", event.times));
    format!("{}{}", event.text, times.unwrap_or_default())
}

fn describe(details: &Details) -> String {
    let (row, hardware) = (&details.row, details.hardware.clone().unwrap_or_default());
    let key = |key: &ShownKey| {
        let command = key
            .command
            .as_ref()
            .map(|command| format!("\n    {command}"));
        format!(
            "{} from {}: {}{}",
            key.fingerprint,
            key.address,
            key.reason,
            command.unwrap_or_default()
        )
    };
    let (health, versions) = (&row.health, row.health.versions.clone());
    let reason = (health.health_reason.as_deref()).filter(|reason| !row.detail.contains(reason));
    let health_line = Vec::from_iter(health.health.map(Health::name).into_iter().chain(reason));
    let age = match health.health {
        Some(Health::Unreachable) => " (when last heard)",
        _ => "",
    };
    let etcd = health.etcd.map(|state| format!("{state}{age}"));
    let doctor = (health.doctor_failure.as_ref()).map(|failure| {
        format!(
            "{}: {}{age}\n{}",
            failure.check, failure.cause, failure.remedy
        )
    });
    let addresses = Vec::from_iter(row.addresses.iter().map(ToString::to_string));
    let bmc = row.bmc.as_ref();
    let facts = [
        ("Name", row.name.clone()),
        ("Domain", row.domain.clone()),
        ("MAC", row.mac.clone()),
        ("Address", addresses.join(", ")),
        ("Role", row.role.to_owned()),
        ("State", row.state.name()),
        ("Detail", detail_lines(row)),
        ("BMC", bmc.map(|bmc| bmc.address.clone()).unwrap_or_default()),
        ("Power", bmc.map_or("", |bmc| bmc.power.map_or("unknown", Power::name)).to_owned()),
        ("Health", health_line.join(": ")),
        ("Doctor", doctor.unwrap_or_default()),
        ("etcd", etcd.unwrap_or_default()),
        ("OS", versions.system.unwrap_or_default()),
        ("kubelet", versions.kubelet.unwrap_or_default()),
        ("glowplug", versions.glowplug.unwrap_or_default()),
        ("Heard", ago(row.heard_at)),
        ("Admission", details.admission.clone().unwrap_or_default()),
        ("Key", details.key.as_ref().map(key).unwrap_or_default()),
        (
            "Bound TPM",
            details.remembered_tpm.clone().unwrap_or_default(),
        ),
        ("System", hardware.system),
        (
            "TPM",
            hardware
                .tpm_ek_sha256
                .map(|digest| format!("tpm_ek_sha256: {digest} (unverified; compare it with the machine's console)"))
                .unwrap_or_default(),
        ),
    ];
    let current = details
        .certificates
        .iter()
        .filter(|certificate| certificate.current);
    let lists: [(&str, Vec<String>); 7] = [
        (
            "Pending keys",
            details.pending_keys.iter().map(key).collect(),
        ),
        (
            "Certificates",
            current
                .map(|certificate| {
                    format!("until {}  {}", certificate.not_after, certificate.subject)
                })
                .collect(),
        ),
        ("Disks", hardware.disks),
        ("Ports", hardware.ports),
        ("Missing", hardware.missing),
        (
            "Events",
            details
                .events
                .iter()
                .map(|event| format!("{}  {}", event.time, event_line(event)))
                .collect(),
        ),
        ("Install log", details.log.clone()),
    ];
    let mut text = String::new();
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
        let value = value.replace('\n', &format!("\n{:11}", ""));
        text += &format!("{:<11}{value}\n", format!("{name}:"));
    }
    for (title, lines) in lists.iter().filter(|(_, lines)| !lines.is_empty()) {
        text += &format!("\n{title}:\n  {}\n", lines.join("\n  "));
    }
    text
}

pub fn events(format: &OutputFormat, folder: &Folder) -> Result<String> {
    format.render(&events::after(&folder.open()?, 0)?[..], |events| {
        let cells = |event: &Event| {
            let machine = event.machine.clone().unwrap_or_else(|| "-".to_owned());
            vec![
                event.time.clone(),
                machine,
                event.kind.clone(),
                event_line(event),
            ]
        };
        text::table(
            &["TIME", "MACHINE", "KIND", "WHAT"],
            events.iter().map(cells).collect(),
        )
    })
}
