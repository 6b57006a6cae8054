//! Judges each machine's health, from what its node reported and from how long it has been silent.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;

use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::protocol::{DoctorFailure, HealthReport, Versions};

use super::store::machines::{self, Record};
pub use super::store::uptime::Uptime;
use super::store::{Db, health_reports, installs, keys, node_status};

/// An enrolled machine that is silent for this long is unreachable.
const SILENCE_SECONDS: i64 = 180;
/// How long a machine may take from the end of its install to its request to enrol. The firmware of
/// a large machine can take several minutes to boot.
const FIRST_BOOT_SECONDS: i64 = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    NotReady,
    Unreachable,
}

impl Health {
    pub const ALL: [Self; 3] = [Self::Ready, Self::NotReady, Self::Unreachable];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::NotReady => "not_ready",
            Self::Unreachable => "unreachable",
        }
    }
}

impl Serialize for Health {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}

/// The default value describes a machine of which nothing is known.
#[derive(Clone, Debug, Default, Serialize)]
pub struct MachineHealth {
    /// None unless the machine is enrolled, and also while its glowplug is too old to report
    /// whether the Node is Ready.
    pub health: Option<Health>,
    /// What is wrong or unknown, on one line. None if there is nothing to say.
    pub health_reason: Option<String>,
    /// This and the next three fields are from the last report, even if the machine is unreachable.
    pub address: Option<IpAddr>,
    pub versions: Versions,
    pub doctor_failure: Option<DoctorFailure>,
    /// For a controller: `serving`, `not_serving`, or the alarm `NOSPACE` or `CORRUPT`.
    pub etcd: Option<&'static str>,
    /// Whether the reason calls for an operator. That can be so for a machine that is ready, and
    /// for one that was installed and has never asked to enrol.
    #[serde(skip)]
    pub needs_attention: bool,
    /// For a machine that is polling, this lags by up to a minute and one poll.
    #[serde(skip)]
    pub heard_at: Option<i64>,
}

/// Returns the health of each machine that the cluster file lists or once listed, by its id.
pub fn every(db: &Db, now: i64) -> Result<HashMap<i64, MachineHealth>> {
    let (uptime, mut reports) = (Uptime::read(db)?, health_reports::every(db)?);
    let with_id = |record: Record| {
        let health = judge(db, &record, reports.remove(&record.id), &uptime, now)?;
        Ok((record.id, health))
    };
    machines::every(db)?.into_iter().map(with_id).collect()
}

/// Returns the machines that are enrolled and poll the server, with a glowplug that reports its health.
pub fn reachable(db: &Db, now: i64) -> Result<HashSet<i64>> {
    let machines = every(db, now)?.into_iter();
    let reachable = machines
        .filter(|(_, machine)| matches!(machine.health, Some(Health::Ready | Health::NotReady)));
    Ok(reachable.map(|(id, _)| id).collect())
}

pub fn of(db: &Db, record: &Record, now: i64) -> Result<MachineHealth> {
    let report = health_reports::get(db, record.id)?;
    judge(db, record, report, &Uptime::read(db)?, now)
}

fn judge(
    db: &Db,
    record: &Record,
    report: Option<HealthReport>,
    uptime: &Uptime,
    now: i64,
) -> Result<MachineHealth> {
    let unknown = MachineHealth {
        heard_at: record.heard_at,
        ..MachineHealth::default()
    };
    match record.state(now) {
        // The server refuses the polls of a machine that has left the file.
        _ if !record.is_listed() => Ok(unknown),
        State::Enrolled => {
            let status = (record.listing.is_controller)
                .then(|| node_status::get(db, record.id))
                .transpose()?;
            let etcd = (status.flatten()).and_then(|status| status.present?.etcd_health);
            Ok(of_enrolled(
                record,
                report,
                etcd,
                is_silent(record, uptime, now),
            ))
        }
        State::Installed { .. } => {
            // Each network boot counts as being heard, so the install's own time is the better one.
            let install = installs::get(db, &record.listing.mac)?;
            let installed_at = install.map(|install| install.at).or(record.heard_at);
            let is_overdue = installed_at
                .is_some_and(|at| uptime.seconds_since(at, now) > FIRST_BOOT_SECONDS)
                && keys::of(db, record.id)?
                    .iter()
                    .all(|key| !key.is_waiting(now));
            let reason = "it was installed more than ten minutes ago, but has not asked to enrol; \
                check on its console that it boots from its disk and reaches this server";
            Ok(MachineHealth {
                health_reason: is_overdue.then(|| reason.to_owned()),
                needs_attention: is_overdue,
                ..unknown
            })
        }
        _ => Ok(unknown),
    }
}

fn is_silent(record: &Record, uptime: &Uptime, now: i64) -> bool {
    // A time in the future dates from before the clock was set back.
    let is_long_ago =
        |at: i64| at > now + SILENCE_SECONDS || uptime.seconds_since(at, now) > SILENCE_SECONDS;
    !record.is_polling && record.heard_at.is_none_or(is_long_ago)
}

fn of_enrolled(
    record: &Record,
    report: Option<HealthReport>,
    etcd: Option<EtcdHealth>,
    is_silent: bool,
) -> MachineHealth {
    let etcd_problem = etcd.and_then(|etcd| match etcd {
        EtcdHealth::Serving { .. } => None,
        EtcdHealth::NotServing => Some("its etcd is not serving".to_owned()),
        EtcdHealth::Alarm(alarm) => Some(format!("etcd has raised the {} alarm", alarm.name())),
    });
    let (health, reason, needs_attention) = match &report {
        _ if is_silent => {
            let since = record
                .heard_at
                .map(|at| format!(" since {}", text::date(at)));
            let reason = format!(
                "it has not contacted the server{}; check that it is up and runs glowplug-follow.service",
                since.unwrap_or_default()
            );
            (Some(Health::Unreachable), Some(reason), true)
        }
        None if etcd_problem.is_some() => (None, etcd_problem, true),
        None => {
            let reason = "its glowplug is too old to report its health; a rollout upgrades it";
            (None, Some(reason.to_owned()), false)
        }
        Some(HealthReport { is_ready: None, .. }) => {
            let reason = "it has not yet reported whether its Node is Ready";
            (Some(Health::NotReady), Some(reason.to_owned()), false)
        }
        Some(report) => {
            let is_ready = report.is_ready == Some(true);
            let reason = describe_problems(report, etcd_problem);
            let needs_attention = !is_ready || reason.is_some();
            let health = if is_ready {
                Health::Ready
            } else {
                Health::NotReady
            };
            (Some(health), reason, needs_attention)
        }
    };
    let report = report.unwrap_or_default();
    MachineHealth {
        health,
        health_reason: reason,
        address: report.address,
        versions: report.versions,
        doctor_failure: report.doctor_failure,
        etcd: etcd.map(|etcd| match etcd {
            EtcdHealth::Serving { .. } => "serving",
            EtcdHealth::NotServing => "not_serving",
            EtcdHealth::Alarm(alarm) => alarm.name(),
        }),
        needs_attention,
        heard_at: record.heard_at,
    }
}

/// Names the most likely cause. The doctor's checks run from causes to effects, so its first failure
/// says more than the Node's condition does.
fn describe_problems(report: &HealthReport, etcd_problem: Option<String>) -> Option<String> {
    let from_doctor = (report.doctor_failure.as_ref())
        .map(|failure| format!("{}: {}", failure.check, failure.cause));
    let from_node = (report.is_ready != Some(true)).then(|| match report.reason.as_str() {
        "" => "its Node is not Ready".to_owned(),
        reason => reason.to_owned(),
    });
    let problems = Vec::from_iter(etcd_problem.into_iter().chain(from_doctor.or(from_node)));
    (!problems.is_empty()).then(|| problems.join("; "))
}
