//! Metrics in Prometheus's text format. packaging/glowplug-server.rules.yml has alerts on them.

use anyhow::Result;

use glowplug_base::pki::validity::Validity;
use glowplug_base::text;

use crate::health::Health;
use crate::overview::{Overview, Row, State};
use crate::rollout::status::RolloutStatus;
use crate::rotation::status::RotationStatus;
use crate::shared::Server;
use crate::store::backup_schedule::{self, Schedule};
use crate::store::problems::{self, ProblemKind};
use crate::store::rotations::RotationState;
use crate::store::secrets::{self, CaName};
use crate::store::{Db, certificates, upstream_cas};

type Labels = Vec<(&'static str, String)>;
type Sample = (Labels, i64);

#[derive(Default)]
struct Metrics(String);

impl Metrics {
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
        let kind = match name.ends_with("_total") {
            true => "counter",
            false => "gauge",
        };
        let name = format!("glowplug_server_{name}");
        self.0 += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
        for (labels, value) in samples {
            let pairs = (labels.iter()).map(|(key, value)| format!("{key}=\"{}\"", escape(value)));
            self.0 += &match Vec::from_iter(pairs).join(",").as_str() {
                "" => format!("{name} {value}\n"),
                labels => format!("{name}{{{labels}}} {value}\n"),
            };
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Into<i64>) {
        self.family(name, help, [(Vec::new(), value.into())]);
    }

    /// Adds a family with at most one sample for each machine that the cluster file lists, and that
    /// is not retired.
    fn per_machine(
        &mut self,
        name: &str,
        help: &str,
        rows: &[Row],
        sample: impl Fn(&Row) -> Option<Sample>,
    ) {
        let listed =
            (rows.iter()).filter(|row| !matches!(row.state, State::Unknown | State::Retired));
        let samples = listed.filter_map(|row| {
            let (mut labels, value) = sample(row)?;
            labels.insert(0, ("machine", row.name.clone()));
            Some((labels, value))
        });
        self.family(name, help, samples);
    }
}

/// Escapes a label's value, which may be a node's own text.
fn escape(value: &str) -> String {
    (value.replace('\\', "\\\\").replace('"', "\\\"")).replace('\n', "\\n")
}

fn labelled(key: &'static str, value: impl ToString, number: i64) -> Sample {
    (vec![(key, value.to_string())], number)
}

fn count(rows: &[Row], is_counted: impl Fn(&Row) -> bool) -> i64 {
    rows.iter().filter(|row| is_counted(row)).count() as i64
}

fn health_name(health: Option<Health>) -> &'static str {
    health.map_or("unknown", Health::name)
}

fn add_counts(metrics: &mut Metrics, rows: &[Row]) {
    let in_state =
        |state: State| labelled("state", state.name(), count(rows, |row| row.state == state));
    metrics.family(
        "machines",
        "Machines in each state",
        State::ALL.map(in_state),
    );
    let with_health = |health: Option<Health>| {
        let has_it = |row: &Row| row.state == State::Enrolled && row.health.health == health;
        labelled("health", health_name(health), count(rows, has_it))
    };
    let healths = Health::ALL.map(Some).into_iter().chain([None]);
    metrics.family(
        "enrolled_machines",
        "Enrolled machines by their health",
        healths.map(with_health),
    );
    metrics.single(
        "machines_needing_attention",
        "Machines that wait for an operator",
        count(rows, |row| row.needs_attention),
    );
    metrics.single(
        "machines_behind",
        "Machines that a rollout would change",
        count(rows, |row| !row.drift.behind.is_empty()),
    );
    metrics.single(
        "machines_needing_reinstall",
        "Machines with a change that only a reinstall applies",
        count(rows, |row| !row.drift.needs_reinstall.is_empty()),
    );
    metrics.single(
        "machines_awaiting_reboot",
        "Machines with an update that awaits a reboot",
        count(rows, |row| row.drift.awaits_reboot),
    );
}

fn add_machines(metrics: &mut Metrics, rows: &[Row]) {
    metrics.per_machine(
        "machine_info",
        "A machine's role, address and versions",
        rows,
        |row| {
            let versions = row.health.versions.clone();
            let labels = [
                ("role", Some(row.role.to_owned())),
                ("address", row.addresses.first().map(ToString::to_string)),
                ("system", versions.system),
                ("kubelet", versions.kubelet),
                ("glowplug", versions.glowplug),
            ];
            let known = (labels.into_iter()).filter_map(|(key, value)| Some((key, value?)));
            Some((known.collect(), 1))
        },
    );
    metrics.per_machine(
        "machine_health",
        "An enrolled machine's health",
        rows,
        |row| {
            (row.state == State::Enrolled)
                .then(|| labelled("health", health_name(row.health.health), 1))
        },
    );
    metrics.per_machine(
        "machine_needs_attention",
        "Whether a machine waits for an operator",
        rows,
        |row| Some((Vec::new(), row.needs_attention.into())),
    );
    // What an unreachable machine last reported may no longer be true.
    let is_reachable = |row: &Row| row.health.health != Some(Health::Unreachable);
    metrics.per_machine(
        "machine_doctor_failure",
        "The first check of glowplug doctor that fails on a machine",
        rows,
        |row| {
            let failure = row.health.doctor_failure.as_ref()?;
            is_reachable(row).then(|| labelled("check", &failure.check, 1))
        },
    );
    metrics.per_machine(
        "machine_etcd_state",
        "The state of a controller's etcd",
        rows,
        |row| {
            let state = row.health.etcd?;
            is_reachable(row).then(|| labelled("state", state, 1))
        },
    );
    metrics.per_machine(
        "machine_last_heard_timestamp_seconds",
        "When the server last heard from a machine",
        rows,
        |row| Some((Vec::new(), row.heard_at?)),
    );
    metrics.per_machine(
        "certificate_expiry_timestamp_seconds",
        "When the first of a machine's certificates expires",
        rows,
        |row| Some((Vec::new(), row.expires_at?)),
    );
}

fn add_rollout(metrics: &mut Metrics, rollout: Option<&RolloutStatus>) {
    metrics.single(
        "rollout_running",
        "Whether a rollout is running",
        rollout.is_some_and(|rollout| !rollout.is_stopped),
    );
    metrics.single(
        "rollout_stopped",
        "Whether the last rollout stopped because a machine failed",
        rollout.is_some_and(|rollout| rollout.is_stopped),
    );
    metrics.single(
        "rollout_steps",
        "The steps of the running or stopped rollout",
        rollout.map_or(0, |rollout| rollout.total as i64),
    );
    metrics.single(
        "rollout_steps_done",
        "The steps that the running or stopped rollout has done",
        rollout.map_or(0, |rollout| rollout.done as i64),
    );
    metrics.family(
        "rollout_current_machine",
        "The machine that the rollout has reached, or at which it stopped",
        rollout.map(|rollout| labelled("machine", &rollout.machine, 1)),
    );
}

fn add_rotation(metrics: &mut Metrics, rotation: Option<&RotationStatus>) {
    metrics.single(
        "rotation_phase",
        "The phase of the unfinished rotation, from 1 to 3, or 0 if there is none",
        rotation.map_or(0, |rotation| rotation.phase.number() as i64),
    );
    metrics.single(
        "rotation_blocked",
        "Whether the rotation has stopped or is waiting",
        rotation.is_some_and(|rotation| rotation.state != RotationState::Running),
    );
}

/// These have no samples unless the cluster file has `backups`.
fn add_backups(metrics: &mut Metrics, schedule: Option<&Schedule>) {
    let unlabelled = |value: Option<i64>| value.map(|value| (Vec::new(), value));
    metrics.family(
        "backup_ok",
        "Whether the scheduled backups are neither failing nor late",
        unlabelled(schedule.map(|schedule| schedule.problem(text::unix_now()).is_none().into())),
    );
    metrics.family(
        "backup_last_success_timestamp_seconds",
        "When the last complete scheduled backup was written",
        unlabelled(schedule.and_then(|schedule| schedule.succeeded_at)),
    );
}

fn ca_expiries(db: &Db) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for name in [CaName::Cluster, CaName::Etcd, CaName::Server] {
        let bundle = upstream_cas::get(db, name)?.or(secrets::get(db, &name.certificate_file())?);
        let validities = Validity::in_pem(bundle.unwrap_or_default().as_bytes());
        let end = validities.iter().map(|validity| validity.not_after).min();
        samples.extend(end.map(|end| labelled("ca", name, end)));
    }
    Ok(samples)
}

fn add_server(metrics: &mut Metrics, server: &Server, db: &Db) -> Result<()> {
    metrics.family(
        "ca_expiry_timestamp_seconds",
        "When a CA expires",
        ca_expiries(db)?,
    );
    metrics.single(
        "signatures_total",
        "Certificates signed",
        certificates::count(db)?,
    );
    metrics.single(
        "cluster_file_ok",
        "Whether the last edit of the cluster file was loaded",
        problems::get(db, ProblemKind::Cluster)?.is_none(),
    );
    metrics.single(
        "assets_ok",
        "Whether the asset cache is complete",
        server.assets.is_complete(),
    );
    metrics.single(
        "state_ok",
        "Whether the state is undamaged and can be written",
        server.state_problem().is_none(),
    );
    Ok(())
}

pub fn text(server: &Server, db: &Db) -> Result<String> {
    let overview = Overview::read(db, &server.store.folder, text::unix_now())?;
    let mut metrics = Metrics::default();
    add_counts(&mut metrics, &overview.machines);
    add_machines(&mut metrics, &overview.machines);
    add_rollout(&mut metrics, overview.rollout.as_ref());
    add_rotation(&mut metrics, overview.rotation.as_ref());
    add_backups(&mut metrics, backup_schedule::get(db)?.as_ref());
    add_server(&mut metrics, server, db)?;
    Ok(metrics.0)
}
