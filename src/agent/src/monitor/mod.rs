//! Watches the node's health for `glowplug follow`. Every check runs on a thread of its own, and a
//! poll only copies the latest results, so a check that hangs delays neither a poll nor a rollout.

mod programs;
mod readiness;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::protocol::{DoctorFailure, HealthReport, Versions};

use crate::identity::Identity;
use crate::root::Root;
use programs::Doctor;
use readiness::{NodeReader, Readiness};

/// How often each thread looks whether its check is due.
const TICK: Duration = Duration::from_millis(500);
/// A Node is read once in each poll interval while it is not ready, and once in this many while it
/// is. The server lengthens that interval as the fleet grows, which also spares the API server.
const POLLS_BETWEEN_READS: u32 = 3;
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(3);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
/// Once a read of the Node has taken this long, the previous result is no longer reported.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const DOCTOR_INTERVAL_WHEN_WELL: Duration = Duration::from_secs(300);
const DOCTOR_INTERVAL_WHEN_UNWELL: Duration = Duration::from_secs(30);

pub struct Monitor {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The Node's name. Nothing is checked until it is known.
    name: Option<String>,
    /// The address to report until the API gives one.
    own_address: Option<IpAddr>,
    poll_interval: Duration,
    is_upgrading: bool,
    readiness: Option<Readiness>,
    reading_since: Option<Instant>,
    versions: Versions,
    node_address: Option<IpAddr>,
    doctor_failure: Option<DoctorFailure>,
    /// `None` if the doctor is due at once.
    doctor_ran_at: Option<Instant>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Monitor {
    /// Starts the threads, which run until the process ends. `version` is this glowplug's.
    pub fn start(config: PathBuf, root: &Root, version: &str) -> Result<Self> {
        let state = Arc::new(Mutex::new(State {
            versions: Versions {
                system: system_version(root),
                kubelet: None,
                glowplug: Some(version.to_owned()),
            },
            ..State::default()
        }));
        let (shared, reader) = (state.clone(), NodeReader::new(root.clone()));
        std::thread::Builder::new().spawn(move || watch_node(&shared, reader))?;
        let (shared, root) = (state.clone(), root.clone());
        std::thread::Builder::new()
            .spawn(move || watch_doctor(&shared, &Doctor { config, root }))?;
        Ok(Self { state })
    }

    pub(crate) fn set_identity(&self, identity: &Identity) {
        let mut state = lock(&self.state);
        state.name = Some(identity.name.clone());
        state.own_address = identity.addresses.first().copied();
    }

    pub(crate) fn set_poll_interval(&self, interval: Duration) {
        lock(&self.state).poll_interval = interval;
    }

    /// The doctor pauses during an upgrade, because it would find the files half replaced. It runs
    /// as soon as the upgrade ends.
    pub(crate) fn set_upgrading(&self, is_upgrading: bool) {
        let mut state = lock(&self.state);
        (state.is_upgrading, state.doctor_ran_at) = (is_upgrading, None);
    }

    pub(crate) fn report(&self) -> HealthReport {
        let state = lock(&self.state);
        let is_stuck = (state.reading_since).is_some_and(|since| since.elapsed() > READ_TIMEOUT);
        let (is_ready, reason) = match &state.readiness {
            _ if is_stuck => (Some(false), "the API does not answer".to_owned()),
            Some(Readiness::Ready) => (Some(true), String::new()),
            Some(Readiness::NotReady(reason)) => (Some(false), reason.clone()),
            None => (None, String::new()),
        };
        let report = HealthReport {
            is_ready,
            reason,
            address: state.node_address.or(state.own_address),
            versions: state.versions.clone(),
            doctor_failure: state.doctor_failure.clone(),
        };
        report.sanitised()
    }
}

impl State {
    fn is_ready(&self) -> bool {
        self.readiness == Some(Readiness::Ready)
    }

    fn read_interval(&self) -> Duration {
        let interval = (self.poll_interval).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        match self.is_ready() {
            true => interval * POLLS_BETWEEN_READS,
            false => interval,
        }
    }

    fn doctor_is_due(&self) -> bool {
        let interval = match self.is_ready() && self.doctor_failure.is_none() {
            true => DOCTOR_INTERVAL_WHEN_WELL,
            false => DOCTOR_INTERVAL_WHEN_UNWELL,
        };
        self.readiness.is_some()
            && !self.is_upgrading
            && self.doctor_ran_at.is_none_or(|at| at.elapsed() >= interval)
    }
}

fn system_version(root: &Root) -> Option<String> {
    let release = (root.read("/etc/os-release")).or_else(|| root.read("/usr/lib/os-release"))?;
    let value = |key| text::assignment(text::decode(&release).ok()?, key);
    // Fedora CoreOS's VERSION_ID is only Fedora's major version.
    let version = value("OSTREE_VERSION").or_else(|| value("VERSION_ID"))?;
    Some(format!("{} {version}", value("ID")?))
}

fn watch_node(shared: &Mutex<State>, mut reader: NodeReader) {
    loop {
        let Some(name) = lock(shared).name.clone() else {
            std::thread::sleep(TICK / 10);
            continue;
        };
        lock(shared).reading_since = Some(Instant::now());
        let (readiness, node) = reader.read(&name);
        let mut state = lock(shared);
        if state.is_ready() != (readiness == Readiness::Ready) {
            // What the doctor found has probably just been cured, or has a new cause.
            (state.doctor_failure, state.doctor_ran_at) = (None, None);
        }
        (state.readiness, state.reading_since) = (Some(readiness), None);
        if let Some(node) = node {
            state.node_address = node.internal_ip();
            let kubelet = node.status.node_info.kubelet_version;
            state.versions.kubelet = Some(kubelet).filter(|version| !version.is_empty());
        }
        // The jitter spreads the requests of nodes that were started together.
        let pause = state.read_interval().mul_f64(0.8 + 0.2 * fastrand::f64());
        drop(state);
        std::thread::sleep(pause);
    }
}

fn watch_doctor(shared: &Mutex<State>, doctor: &Doctor) {
    loop {
        std::thread::sleep(TICK);
        let mut state = lock(shared);
        if !state.doctor_is_due() {
            continue;
        }
        state.doctor_ran_at = Some(Instant::now());
        drop(state);
        let failure = doctor.first_failure();
        let mut state = lock(shared);
        // Otherwise the node has changed while the doctor ran, and the result is already outdated.
        if state.doctor_ran_at.is_some() {
            (state.doctor_failure, state.doctor_ran_at) = (failure, Some(Instant::now()));
        }
    }
}
