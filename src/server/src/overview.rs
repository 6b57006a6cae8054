//! Computes each machine's displayed state, as a pure function of what is stored about it.

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;

use glowplug_base::pki::validity::{OVERDUE_SHARE, Validity};
use glowplug_base::text;
use glowplug_cluster::identity::role_name;
use glowplug_cluster::lifecycle::State as Lifecycle;
use glowplug_installer::install::report::Phase;

use super::admission::UNPROVED;
use super::approval::PROOF_SECONDS;
use super::cluster_state;
use super::store::installs::{self, Install};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, FirstRun, Record};
use super::store::node_status::{self, Drift};
use super::store::unknown::{self, Unknown};
use super::store::{Db, Folder, certificates};

/// An installer that is silent for this long has failed. It normally reports at least every 15
/// seconds.
const SILENCE_SECONDS: i64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Imported,
    Expected,
    Installing,
    Failed,
    Installed,
    Pending,
    Enrolled,
    Retired,
    Unknown,
}

impl State {
    pub const ALL: [Self; 9] = [
        Self::Imported,
        Self::Expected,
        Self::Installing,
        Self::Failed,
        Self::Installed,
        Self::Pending,
        Self::Enrolled,
        Self::Retired,
        Self::Unknown,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Serialize for State {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.name())
    }
}

#[derive(Serialize)]
pub struct Row {
    /// Empty for an unknown machine, as are `domain` and `role`.
    pub name: String,
    pub mac: String,
    pub state: State,
    pub detail: String,
    pub last_heard: Option<String>,
    pub domain: String,
    pub role: &'static str,
    pub percent: Option<u8>,
    /// Whether the machine is stuck, or will get worse, unless somebody acts.
    pub needs_attention: bool,
    /// The command that an operator needs to run for this machine.
    pub command: Option<String>,
    /// When the first of the machine's certificates expires.
    pub expires: Option<String>,
    /// Empty unless the machine is enrolled.
    #[serde(flatten)]
    pub drift: Drift,
    /// Whether the machine is enrolled, and its node has received its certificates.
    #[serde(skip)]
    pub has_certificates: bool,
    /// Whether the machine's installer has started, and it is expected to enrol without help.
    #[serde(skip)]
    pub is_provisioning: bool,
    #[serde(skip)]
    pub heard_at: Option<i64>,
    #[serde(skip)]
    pub expires_at: Option<i64>,
}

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
    /// Whether a machine that has left the cluster file can still act as a node.
    pub may_still_run: bool,
    pub now: i64,
}

fn describe(drift: &Drift) -> String {
    let lists = [
        ("behind", &drift.behind),
        ("needs reinstall", &drift.needs_reinstall),
    ];
    let lists = lists.iter().filter(|(_, keys)| !keys.is_empty());
    let lists = lists.map(|(what, keys)| format!("; {what}: {}", text::excerpt(&keys.join(", "))));
    lists
        .chain(
            drift
                .awaits_reboot
                .then(|| "; an update awaits a reboot".to_owned()),
        )
        .collect()
}

pub fn approval(name: &str, fingerprint: &str) -> String {
    format!("approve {name} --key {fingerprint}")
}

impl MachineRecords<'_> {
    pub fn row(&self, folder: &Folder) -> Row {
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
            detail: summary.detail + &describe(&drift),
            drift,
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
        }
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
            |run: &&Install| run.phase == Phase::Installing && self.now - run.at < SILENCE_SECONDS;
        match (self.record.state(self.now), self.install.filter(is_running)) {
            (Lifecycle::Retired { at }, _) => {
                StateSummary::normal(State::Retired, format!("since {}", text::date(at)))
            }
            _ if !self.record.is_listed() => self.departed(),
            (Lifecycle::Enrolled, _) => self.enrolled(),
            (_, Some(install)) => StateSummary::normal(State::Installing, &install.detail),
            (state, None) => self.pending().unwrap_or_else(|| self.without_key(state)),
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
        let problems: Vec<_> = [conflict, late, self.record.problem.clone()]
            .into_iter()
            .flatten()
            .collect();
        match self.validity {
            _ if !problems.is_empty() => {
                StateSummary::needing_attention(State::Enrolled, problems.join("; "), None)
            }
            Some(validity) => StateSummary::normal(
                State::Enrolled,
                format!("certificates until {:.10}", text::date(validity.not_after)),
            ),
            None if self.has_certificates() => {
                StateSummary::normal(State::Enrolled, "its key is admitted")
            }
            None => StateSummary::normal(
                State::Enrolled,
                "its key is admitted, and it has no certificates yet",
            ),
        }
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
            .install
            .map(|install| (install.phase, install.detail.clone()));
        let expected = |detail: &str| match state.booted_at() {
            None => StateSummary::normal(State::Expected, detail),
            Some(at) => StateSummary {
                needs_attention: self.now - at > SILENCE_SECONDS,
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
            (Lifecycle::Installed { .. }, _) => {
                StateSummary::normal(State::Installed, "waiting for its first boot to enrol")
            }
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

pub fn unknown_row(unknown: &Unknown, install: Option<&Install>) -> Row {
    let detail = install.map_or("the cluster file does not list it", |install| {
        &install.detail
    });
    Row {
        name: String::new(),
        mac: unknown.mac.clone(),
        state: State::Unknown,
        detail: format!("{detail}; last seen at {}", unknown.address),
        last_heard: Some(text::date(unknown.heard_at)),
        domain: String::new(),
        role: "",
        percent: None,
        needs_attention: false,
        command: None,
        expires: None,
        drift: Drift::default(),
        has_certificates: false,
        is_provisioning: false,
        heard_at: Some(unknown.heard_at),
        expires_at: None,
    }
}

/// Returns the listed machines in the cluster file's order, then those that have left the file and
/// may still run, then the unknown ones.
pub fn rows(db: &Db, folder: &Folder, now: i64) -> Result<Vec<Row>> {
    // The transaction makes every query see the same snapshot.
    let db = &*db.unchecked_transaction()?;
    let (installs, validities) = (installs::every(db)?, certificates::first_to_expire(db)?);
    let (keys, drifts) = (keys::by_machine(db)?, node_status::drifts(db)?);
    let (mut shown, departed): (Vec<_>, Vec<_>) = machines::every(db)?
        .into_iter()
        .partition(Record::is_listed);
    for record in departed {
        shown.extend(cluster_state::may_still_run(db, &record, now)?.then_some(record));
    }
    let row = |record: &Record| {
        let records = MachineRecords {
            record,
            keys: keys.get(&record.id).map_or(&[], Vec::as_slice),
            install: installs.get(&record.listing.mac),
            validity: validities.get(&record.id).copied(),
            drift: drifts.get(&record.id).cloned().unwrap_or_default(),
            may_still_run: true,
            now,
        };
        records.row(folder)
    };
    let mut unknown_machines = unknown::every(db)?;
    let shown_macs: HashSet<_> = shown.iter().map(|record| &record.listing.mac).collect();
    unknown_machines.retain(|machine| !shown_macs.contains(&machine.mac));
    let unknown_machines = unknown_machines
        .iter()
        .map(|machine| unknown_row(machine, installs.get(&machine.mac)));
    Ok(shown.iter().map(row).chain(unknown_machines).collect())
}
