//! Watches the node's health for `glowplug follow`, and answers diagnostic requests. All of that
//! runs on other threads, and a poll only copies the latest results, so a check that hangs delays
//! neither a poll nor a rollout.

mod programs;
mod readiness;
mod responder;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use glowplug_cluster::protocol::{DoctorFailure, HealthReport, PollResponse, Versions};

use crate::identity::Identity;
use crate::machine_key;
use crate::root::Root;
use crate::settings::NodeSettings;
use crate::system::os;
use programs::Programs;
use readiness::{NodeReader, Readiness};
use responder::Responder;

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
/// Once a poll is this late, `follow` is busy with something else, such as a recovery.
const POLL_DELAY_WHEN_BUSY: Duration = Duration::from_secs(6);

pub struct Monitor {
    programs: Arc<Programs>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The Node's name. Nothing is checked until it is known.
    name: Option<String>,
    /// The address to report until the API gives one.
    own_address: Option<IpAddr>,
    poll_interval: Duration,
    /// When the node last tried to ask the server for diagnostic requests, in a poll or otherwise.
    asked_at: Option<Instant>,
    responder: Option<Responder>,
    is_upgrading: bool,
    readiness: Option<Readiness>,
    reading_since: Option<Instant>,
    versions: Versions,
    node_address: Option<IpAddr>,
    doctor_failure: Option<DoctorFailure>,
    /// `None` if the doctor is due at once.
    doctor_ran_at: Option<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
        let root = root.clone();
        let programs = Arc::new(Programs { config, root });
        let (shared, doctor) = (state.clone(), programs.clone());
        std::thread::Builder::new().spawn(move || watch_doctor(&shared, &doctor))?;
        let shared = state.clone();
        std::thread::Builder::new().spawn(move || fetch_requests_while_busy(&shared))?;
        Ok(Self { programs, state })
    }

    pub(crate) fn set_node(&self, settings: &NodeSettings, identity: &Identity) {
        let mut state = lock(&self.state);
        state.name = Some(identity.name.clone());
        state.own_address = identity.addresses.first().copied();
        state.responder = machine_key::server_settings(settings).map(|server| Responder {
            programs: self.programs.clone(),
            server: server.clone(),
            node_name: identity.name.clone(),
        });
    }

    /// Takes what concerns the monitor from the response to a poll, if there was one.
    pub(crate) fn after_poll(&self, response: Option<&PollResponse>) {
        let mut state = lock(&self.state);
        state.asked_at = Some(Instant::now());
        if let Some(response) = response {
            state.poll_interval = Duration::from_secs(response.ask_again_seconds);
            if let Some(responder) = &state.responder {
                responder.start(response.diagnostics.clone());
            }
        }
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

    fn poll_interval(&self) -> Duration {
        (self.poll_interval).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
    }

    fn read_interval(&self) -> Duration {
        let interval = self.poll_interval();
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
    Some(format!(
        "{} {}",
        os::running_id(root)?,
        os::running_version(root)?
    ))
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

fn watch_doctor(shared: &Mutex<State>, programs: &Programs) {
    loop {
        std::thread::sleep(TICK);
        let mut state = lock(shared);
        if !state.doctor_is_due() {
            continue;
        }
        state.doctor_ran_at = Some(Instant::now());
        drop(state);
        let failure = programs.first_doctor_failure();
        let mut state = lock(shared);
        // Otherwise the node has changed while the doctor ran, and the result is already outdated.
        if state.doctor_ran_at.is_some() {
            (state.doctor_failure, state.doctor_ran_at) = (failure, Some(Instant::now()));
        }
    }
}

/// An operator is most likely to ask for a node's journal while that node is stuck.
fn fetch_requests_while_busy(shared: &Mutex<State>) {
    loop {
        std::thread::sleep(TICK);
        let mut state = lock(shared);
        let interval = state.poll_interval() + POLL_DELAY_WHEN_BUSY;
        if state.asked_at.get_or_insert_with(Instant::now).elapsed() > interval
            && let Some(responder) = state.responder.clone()
        {
            state.asked_at = Some(Instant::now());
            drop(state);
            responder.fetch_requests();
        }
    }
}
