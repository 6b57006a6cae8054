//! Computes a machine's displayed state, as a pure function of what is stored about it.

use std::net::IpAddr;

use glowplug_base::pki::validity::{OVERDUE_SHARE, Validity};
use glowplug_base::text;
use glowplug_cluster::identity::role_name;
use glowplug_cluster::lifecycle::State as Lifecycle;
use glowplug_installer::install::report::Phase;

use super::{Row, State};
use crate::admission::UNPROVED;
use crate::approval::PROOF_SECONDS;
use crate::health::{Health, MachineHealth, Uptime};
use crate::rollout::status::RolloutStatus;
use crate::store::Folder;
use crate::store::installs::Install;
use crate::store::keys::{Key, Status};
use crate::store::machines::{FirstRun, Record};
use crate::store::node_status::Drift;
use crate::store::steps::StepState;

/// An installer that is silent for this long has failed. It normally reports at least every 15
/// seconds.
const SILENCE_SECONDS: i64 = 300;

struct StateSummary {
    state: State,
    detail: String,
    needs_attention: bool,
    /// The arguments of the command that an operator needs to run.
    arguments: Option<String>,
}

impl StateSummary {
    fn normal(state: State, detail: impl Into<String>) -> Self {
        Self {
            state,
            detail: detail.into(),
            needs_attention: false,
            arguments: None,
        }
    }

    fn needing_attention(state: State, detail: String, arguments: Option<String>) -> Self {
        Self {
            state,
            detail,
            needs_attention: true,
            arguments,
        }
    }
}

pub struct MachineRecords<'a> {
    pub record: &'a Record,
    pub keys: &'a [Key],
    pub install: Option<&'a Install>,
    /// The validity of the certificate that expires first.
    pub validity: Option<Validity>,
    pub drift: Drift,
    pub health: MachineHealth,
    pub fixed_addresses: Vec<IpAddr>,
    pub rollout: Option<&'a RolloutStatus>,
    /// Whether a machine that has left the cluster file can still act as a node.
    pub may_still_run: bool,
    pub uptime: &'a Uptime,
    pub now: i64,
}

fn describe(drift: &Drift) -> Vec<String> {
    let lists = [
        ("behind", &drift.behind),
        ("needs reinstall", &drift.needs_reinstall),
    ];
    let lists = lists.iter().filter(|(_, keys)| !keys.is_empty());
    let lists = lists.map(|(what, keys)| format!("{what}: {}", text::excerpt(&keys.join(", "))));
    lists
        .chain(
            drift
                .awaits_reboot
                .then(|| "an update awaits a reboot".to_owned()),
        )
        .collect()
}

pub fn approval(name: &str, fingerprint: &str) -> String {
    format!("approve {name} --key {fingerprint}")
}

impl MachineRecords<'_> {
    pub fn into_row(self, folder: &Folder) -> Row {
        let (summary, listing) = (self.summary(), &self.record.listing);
        let asked_at = self.waiting().iter().filter_map(|key| key.at).max();
        let heard_at = self
            .record
            .heard_at
            .max(asked_at.filter(|_| summary.state == State::Pending));
        let expires_at = self.validity.map(|validity| validity.not_after);
        let drift = Some(self.drift.clone())
            .filter(|_| summary.state == State::Enrolled)
            .unwrap_or_default();
        let separator = if summary.needs_attention { "\n" } else { "; " };
        Row {
            has_certificates: summary.state == State::Enrolled && self.has_certificates(),
            is_provisioning: match summary.state {
                State::Installing | State::Installed | State::Pending => !summary.needs_attention,
                State::Expected => {
                    self.record.state(self.now).booted_at().is_some() && !summary.needs_attention
                }
                _ => false,
            },
            name: listing.name.clone(),
            mac: listing.mac.clone(),
            state: summary.state,
            detail: [vec![summary.detail], describe(&drift)]
                .concat()
                .join(separator),
            drift,
            addresses: self.addresses(),
            rollout: self.step_state(),
            bmc: None,
            job: None,
            last_heard: heard_at.map(text::date),
            domain: listing.domain.clone(),
            role: role_name(listing.is_controller),
            percent: self
                .install
                .and_then(|install| install.percent)
                .filter(|_| summary.state == State::Installing),
            needs_attention: summary.needs_attention,
            command: summary
                .arguments
                .map(|arguments| folder.command(&arguments)),
            expires: expires_at.map(text::date),
            heard_at,
            expires_at,
            health: self.health,
        }
    }

    fn admitted_key(&self) -> Option<&Key> {
        self.keys.iter().find(|key| key.status == Status::Admitted)
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let reported = self.health.address;
        let fixed = self.fixed_addresses.iter().copied();
        let others = fixed.filter(|&address| Some(address) != reported);
        let mut addresses = Vec::from_iter(reported.into_iter().chain(others));
        if addresses.is_empty() {
            addresses.extend(
                self.admitted_key()
                    .and_then(|key| key.address.parse::<IpAddr>().ok()),
            );
        }
        addresses
    }

    /// A step says nothing about a machine that has been retired or reinstalled since.
    fn step_state(&self) -> Option<StepState> {
        let step = self.rollout?.step_of(self.record.id)?;
        let is_same_system = self.record.is_listed() && self.admitted_key()?.at <= Some(step.at);
        is_same_system.then_some(step.state)
    }

    /// The time for which the server was down is not held against an installer.
    fn is_long_ago(&self, at: i64) -> bool {
        self.uptime.seconds_since(at, self.now) >= SILENCE_SECONDS
    }

    /// Returns the installer's last report, unless the machine has asked for another installer since.
    fn current_install(&self) -> Option<&Install> {
        let state = self.record.state(self.now);
        self.install.filter(|install| {
            // The end of a first install clears `booted_at`, so no times need to be compared.
            let has_ended =
                matches!(state, Lifecycle::Listed { .. }) && install.phase != Phase::Installing;
            (state.booted_at()).is_none_or(|booted_at| !has_ended && booted_at <= install.at)
        })
    }

    /// A machine that moved from cfssl counts too, although this server did not sign its
    /// certificates.
    fn has_certificates(&self) -> bool {
        match (self.record.first_run, self.validity) {
            (FirstRun::Failed, _) => false,
            (_, Some(validity)) => self.now < validity.not_after,
            (first_run, None) => first_run == FirstRun::Succeeded,
        }
    }

    /// Returns the pending keys. The old system's key is left out until its reinstall is over.
    fn waiting(&self) -> Vec<&Key> {
        let is_being_replaced = matches!(
            self.record.state(self.now),
            Lifecycle::Reinstalling(_) | Lifecycle::Lapsed { .. }
        );
        let keys = self.keys.iter().filter(|key| key.is_waiting(self.now));
        keys.filter(|key| !(is_being_replaced && key.status == Status::Former))
            .collect()
    }

    fn summary(&self) -> StateSummary {
        let is_running =
            |run: &&Install| run.phase == Phase::Installing && !self.is_long_ago(run.at);
        match (
            self.record.state(self.now),
            self.current_install().filter(is_running),
        ) {
            (Lifecycle::Retired { at }, _) => {
                StateSummary::normal(State::Retired, format!("since {}", text::date(at)))
            }
            _ if !self.record.is_listed() => self.departed(),
            (Lifecycle::Enrolled, _) => self.enrolled(),
            (_, Some(install)) => StateSummary::normal(State::Installing, &install.detail),
            (state, None) => match self.pending() {
                Some(pending) => self.with_install_failure(&state, pending),
                None => self.without_key(state),
            },
        }
    }

    /// Anyone can add a pending key, so it must not hide that the install has failed.
    fn with_install_failure(&self, state: &Lifecycle, pending: StateSummary) -> StateSummary {
        match self.current_install() {
            Some(install) if install.phase == Phase::Failed => StateSummary::needing_attention(
                State::Failed,
                format!("{}\n{}", install.detail, pending.detail),
                Some(format!("show {}", self.record.listing.name)),
            ),
            // The key may belong to the system that the installer found, and rightly kept.
            Some(install) if *state == Lifecycle::Occupied => StateSummary::needing_attention(
                State::Pending,
                format!("{}\nits install failed: {}", pending.detail, install.detail),
                pending.arguments,
            ),
            _ => pending,
        }
    }

    fn departed(&self) -> StateSummary {
        let detail = "it has left the cluster file".to_owned();
        if !self.may_still_run {
            return StateSummary::normal(State::Unknown, detail);
        }
        let until = self
            .validity
            .map(|validity| format!(" until {:.10}", text::date(validity.not_after)));
        StateSummary::needing_attention(
            State::Unknown,
            format!(
                "{detail}, and gets no new certificates, but can act as a node{}; list it again, or retire it",
                until.unwrap_or_default()
            ),
            Some(format!("retire {}", self.record.listing.name)),
        )
    }

    fn enrolled(&self) -> StateSummary {
        let conflict = self.waiting().last().map(|key| {
            format!(
                "conflict: another key, {:.16}, asks from {}",
                key.fingerprint, key.address
            )
        });
        let late = self
            .validity
            .filter(|validity| self.now >= validity.time_at(OVERDUE_SHARE))
            .map(|validity| {
                let verb = if self.now > validity.not_after {
                    "expired"
                } else {
                    "is overdue for renewal, and expires"
                };
                format!("a certificate {verb} on {}", text::date(validity.not_after))
            });
        let step_in = |wanted: StepState| {
            let step = self.rollout?.step_of(self.record.id)?;
            (self.step_state() == Some(wanted)).then_some(self.rollout?.describe(step))
        };
        let (failure, activity) = (step_in(StepState::Failed), step_in(StepState::Working));
        // An upgrade restarts the node's services, and watches their health itself.
        let is_excused = activity.is_some() && self.health.health != Some(Health::Unreachable);
        let unwell = self.health_problem().filter(|_| !is_excused);
        let problems = [failure, unwell, conflict, late, self.record.problem.clone()];
        let mut problems = Vec::from_iter(problems.into_iter().flatten());
        if !problems.is_empty() {
            problems.extend(activity);
            return StateSummary::needing_attention(State::Enrolled, problems.join("\n"), None);
        }
        let detail = activity.unwrap_or_else(|| match self.validity {
            Some(validity) => format!("certificates until {:.10}", text::date(validity.not_after)),
            None if self.has_certificates() => "its key is admitted".to_owned(),
            None => "its key is admitted, and it has no certificates yet".to_owned(),
        });
        StateSummary::normal(State::Enrolled, detail)
    }

    fn health_problem(&self) -> Option<String> {
        (self.health.health_reason.clone()).filter(|_| self.health.needs_attention)
    }

    fn pending(&self) -> Option<StateSummary> {
        let name = &self.record.listing.name;
        let (detail, arguments) = match self.waiting()[..] {
            [] => return None,
            // The proof follows automatically, and an approval now would bypass it.
            [key] if key.reason == UNPROVED && key.at > Some(self.now - PROOF_SECONDS) => {
                return Some(StateSummary::normal(State::Pending, UNPROVED));
            }
            [key] => (
                format!(
                    "the key {:.16} from {} is pending: {}",
                    key.fingerprint, key.address, key.reason
                ),
                approval(name, &key.fingerprint),
            ),
            ref keys => (
                format!(
                    "{} keys are pending; compare them with the one that the machine shows",
                    keys.len()
                ),
                format!("show {name}"),
            ),
        };
        Some(StateSummary::needing_attention(
            State::Pending,
            detail,
            Some(arguments),
        ))
    }

    fn without_key(&self, state: Lifecycle) -> StateSummary {
        let (record, name) = (self.record, &self.record.listing.name);
        let reinstall = Some(format!("reinstall {name}"));
        let last_report = self
            .current_install()
            .map(|install| (install.phase, install.detail.clone()));
        let expected = |detail: &str| match state.booted_at() {
            None => StateSummary::normal(State::Expected, detail),
            Some(at) => StateSummary {
                needs_attention: self.is_long_ago(at),
                ..StateSummary::normal(
                    State::Expected,
                    format!(
                        "asked for its installer at {}, but the installer has not reported",
                        text::date(at)
                    ),
                )
            },
        };
        match (&state, last_report) {
            (Lifecycle::Lapsed { .. }, _) => StateSummary::needing_attention(
                State::Installed,
                "its reinstall lapsed, and it has no key; reinstall it again, or give it its key back".to_owned(),
                Some(format!("reinstall {name} --cancel")),
            ),
            (Lifecycle::Occupied, report) => {
                let contents = report.map_or("its disk is not blank".to_owned(), |(_, detail)| detail);
                StateSummary::needing_attention(State::Failed, contents, reinstall)
            }
            (Lifecycle::Installed { .. }, _) => match self.health_problem() {
                Some(problem) => StateSummary::needing_attention(State::Installed, problem, None),
                None => StateSummary::normal(State::Installed, "waiting for its first boot to enrol"),
            },
            _ if let Some(reason) = &record.problem => StateSummary::needing_attention(State::Expected, reason.clone(), None),
            (_, Some((Phase::Failed | Phase::Occupied, cause))) => StateSummary::needing_attention(State::Failed, cause, None),
            (_, Some((Phase::Installing, step))) => {
                StateSummary::needing_attention(State::Failed, format!("its installer stopped reporting at: {step}"), None)
            }
            (_, Some((Phase::Untouched, detail))) => StateSummary::normal(State::Expected, detail),
            (Lifecycle::Imported, _) => StateSummary::normal(State::Imported, "it keeps running its old system until a reinstall"),
            (Lifecycle::Reinstalling(_), _) => expected("will be erased at its next network boot"),
            _ if record.listing.always_erases => {
                let detail = "its installer erases whatever the disk holds, so only a reinstall starts it";
                StateSummary::needing_attention(State::Expected, detail.to_owned(), reinstall)
            }
            _ => expected("waiting for a network boot"),
        }
    }
}
