//! Each machine's state, as a pure function of what is stored of it.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;

use super::admission::UNPROVED;
use super::store::installs::{self, Install};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Record};
use super::store::standings::{self, Gap};
use super::store::unknown::{self, Unknown};
use super::store::{Db, Folder, certificates};
use crate::install::report::Phase;
use crate::pki::validity::{OVERDUE_SHARE, Validity};
use crate::text;

/// An installer reports every 15 seconds at least.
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
    /// Empty for an unknown machine, as its domain and role are.
    pub name: String,
    pub mac: String,
    pub state: State,
    pub detail: String,
    pub last_heard: Option<String>,
    pub domain: String,
    pub role: &'static str,
    pub percent: Option<u8>,
    /// Whether it will stay as it is, or get worse, unless somebody acts.
    pub needs_attention: bool,
    /// What it waits for an operator to run.
    pub command: Option<String>,
    /// When the first of its certificates ends.
    pub expires: Option<String>,
    /// Empty unless it is enrolled.
    #[serde(flatten)]
    pub gap: Gap,
    #[serde(skip)]
    pub heard_at: Option<i64>,
    #[serde(skip)]
    pub expires_at: Option<i64>,
}

struct Standing {
    state: State,
    detail: String,
    needs_attention: bool,
    /// The arguments of the command that it waits on.
    arguments: Option<String>,
}

impl Standing {
    fn calm(state: State, detail: impl Into<String>) -> Self {
        Self {
            state,
            detail: detail.into(),
            needs_attention: false,
            arguments: None,
        }
    }

    fn urgent(state: State, detail: String, arguments: Option<String>) -> Self {
        Self {
            state,
            detail,
            needs_attention: true,
            arguments,
        }
    }
}

pub struct Facts<'a> {
    pub record: &'a Record,
    pub keys: &'a [Key],
    pub install: Option<&'a Install>,
    /// Of the certificate that ends first.
    pub validity: Option<Validity>,
    pub gap: Gap,
    pub now: i64,
}

fn describe(gap: &Gap) -> String {
    let lists = [
        ("behind", &gap.behind),
        ("needs reinstall", &gap.needs_reinstall),
    ];
    let lists = lists.iter().filter(|(_, keys)| !keys.is_empty());
    let lists = lists.map(|(what, keys)| format!("; {what}: {}", text::excerpt(&keys.join(", "))));
    lists
        .chain(
            gap.awaits_reboot
                .then(|| "; an update awaits a reboot".to_owned()),
        )
        .collect()
}

pub fn approval(name: &str, fingerprint: &str) -> String {
    format!("approve {name} --key {fingerprint}")
}

impl Facts<'_> {
    pub fn row(&self, folder: &Folder) -> Row {
        let (standing, own) = (self.standing(), &self.record.listing);
        let asked_at = self.waiting().iter().filter_map(|key| key.at).max();
        let heard_at = self
            .record
            .heard_at
            .max(asked_at.filter(|_| standing.state == State::Pending));
        let expires_at = self.validity.map(|validity| validity.not_after);
        let gap = Some(self.gap.clone())
            .filter(|_| standing.state == State::Enrolled)
            .unwrap_or_default();
        Row {
            name: own.name.clone(),
            mac: own.mac.clone(),
            state: standing.state,
            detail: standing.detail + &describe(&gap),
            gap,
            last_heard: heard_at.map(text::date),
            domain: own.domain.clone(),
            role: self.record.role(),
            percent: self
                .install
                .and_then(|own| own.percent)
                .filter(|_| standing.state == State::Installing),
            needs_attention: standing.needs_attention,
            command: standing
                .arguments
                .map(|arguments| folder.command(&arguments)),
            expires: expires_at.map(text::date),
            heard_at,
            expires_at,
        }
    }

    /// The old system's key is of no interest while a reinstall is in force.
    fn waiting(&self) -> Vec<&Key> {
        let is_to_go = self.record.reinstall(self.now).is_some();
        let keys = self.keys.iter().filter(|key| key.is_waiting(self.now));
        keys.filter(|key| !(is_to_go && key.status == Status::Former))
            .collect()
    }

    fn standing(&self) -> Standing {
        let is_at_work =
            |own: &&Install| own.phase == Phase::Installing && self.now - own.at < SILENCE_SECONDS;
        if let Some(at) = self.record.retired_at {
            Standing::calm(State::Retired, format!("since {}", text::date(at)))
        } else if self.keys.iter().any(|key| key.status == Status::Admitted) {
            self.enrolled()
        } else if let Some(install) = self.install.filter(is_at_work) {
            Standing::calm(State::Installing, &install.detail)
        } else {
            self.pending().unwrap_or_else(|| self.without_key())
        }
    }

    fn enrolled(&self) -> Standing {
        let conflict = self.waiting().last().map(|key| {
            format!(
                "conflict: another key, {:.16}, asks from {}",
                key.fingerprint, key.address
            )
        });
        let late = self
            .validity
            .filter(|own| self.now >= own.time_at(OVERDUE_SHARE))
            .map(|own| {
                let verb = if self.now > own.not_after {
                    "expired"
                } else {
                    "is overdue for renewal, and ends"
                };
                format!("a certificate {verb} on {}", text::date(own.not_after))
            });
        let problems: Vec<_> = [conflict, late, self.record.problem.clone()]
            .into_iter()
            .flatten()
            .collect();
        match self.validity {
            _ if !problems.is_empty() => {
                Standing::urgent(State::Enrolled, problems.join("; "), None)
            }
            Some(own) => Standing::calm(
                State::Enrolled,
                format!("certificates until {:.10}", text::date(own.not_after)),
            ),
            None => Standing::calm(State::Enrolled, "its key is admitted"),
        }
    }

    fn pending(&self) -> Option<Standing> {
        let name = &self.record.listing.name;
        let (detail, arguments) = match self.waiting()[..] {
            [] => return None,
            // The proof follows by itself, and an approval now would go round it.
            [key] if key.reason == UNPROVED && key.at > Some(self.now - SILENCE_SECONDS) => {
                return Some(Standing::calm(State::Pending, UNPROVED));
            }
            [key] => (
                format!(
                    "the key {:.16} from {} waits: {}",
                    key.fingerprint, key.address, key.reason
                ),
                approval(name, &key.fingerprint),
            ),
            ref keys => (
                format!(
                    "{} keys wait; compare them with the one that the machine shows",
                    keys.len()
                ),
                format!("show {name}"),
            ),
        };
        Some(Standing::urgent(State::Pending, detail, Some(arguments)))
    }

    fn without_key(&self) -> Standing {
        let record = self.record;
        let reinstall = Some(format!("reinstall {}", record.listing.name));
        let is_to_go = record.reinstall(self.now).is_some();
        if record.is_imported && !is_to_go && self.install.is_none() {
            return Standing::calm(State::Imported, "it runs as it did, until a reinstall");
        }
        let booted = record.booted_at.map(|at| {
            let text = format!(
                "asked for its installer at {}, which has not reported",
                text::date(at)
            );
            Standing {
                needs_attention: self.now - at > SILENCE_SECONDS,
                ..Standing::calm(State::Expected, text)
            }
        });
        match self.install.map(|install| (install.phase, &install.detail)) {
            Some((Phase::Failed | Phase::Occupied, cause)) => {
                Standing::urgent(State::Failed, cause.clone(), None)
            }
            Some((Phase::Installing, step)) => Standing::urgent(
                State::Failed,
                format!("its installer fell silent at: {step}"),
                None,
            ),
            Some((Phase::Untouched, detail)) => Standing::calm(State::Expected, detail),
            None if is_to_go => booted.unwrap_or(Standing::calm(
                State::Expected,
                "it is erased at its next network boot",
            )),
            None if record.install_id.is_some() && record.is_installed => Standing::urgent(
                State::Installed,
                "its reinstall lapsed, and it has no key".to_owned(),
                reinstall,
            ),
            _ if record.is_installed => {
                Standing::calm(State::Installed, "waiting for its first boot to enrol")
            }
            _ if record.listing.always_erases => {
                let detail =
                    "its installer erases whatever the disk holds, so only a reinstall starts it";
                Standing::urgent(State::Expected, detail.to_owned(), reinstall)
            }
            _ => booted.unwrap_or(Standing::calm(
                State::Expected,
                "waiting for a network boot",
            )),
        }
    }
}

pub fn unknown_row(unknown: &Unknown, install: Option<&Install>) -> Row {
    let said = install.map_or("the cluster file lacks it", |install| &install.detail);
    Row {
        name: String::new(),
        mac: unknown.mac.clone(),
        state: State::Unknown,
        detail: format!("{said}; heard from {}", unknown.address),
        last_heard: Some(text::date(unknown.heard_at)),
        domain: String::new(),
        role: "",
        percent: None,
        needs_attention: false,
        command: None,
        expires: None,
        gap: Gap::default(),
        heard_at: Some(unknown.heard_at),
        expires_at: None,
    }
}

/// In the cluster file's order, then the unknown ones.
pub fn rows(db: &Db, folder: &Folder) -> Result<Vec<Row>> {
    // All from one moment.
    let db = &*db.unchecked_transaction()?;
    let (installs, validities) = (installs::every(db)?, certificates::first_to_end(db)?);
    let (mut keys, now) = (HashMap::<i64, Vec<Key>>::new(), text::unix_now());
    for key in keys::every(db)? {
        keys.entry(key.machine).or_default().push(key);
    }
    let gaps = standings::gaps(db)?;
    let row = |record: &Record| {
        let facts = Facts {
            record,
            keys: keys.get(&record.id).map_or(&[], Vec::as_slice),
            install: installs.get(&record.listing.mac),
            validity: validities.get(&record.id).copied(),
            gap: gaps.get(&record.id).cloned().unwrap_or_default(),
            now,
        };
        facts.row(folder)
    };
    let (records, unknown) = (machines::every(db)?, unknown::every(db)?);
    let listed = records.iter().filter(|own| own.listing.position.is_some());
    let unknown = unknown
        .iter()
        .map(|own| unknown_row(own, installs.get(&own.mac)));
    Ok(listed.map(row).chain(unknown).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_alone_turns_silence_and_a_late_renewal_into_trouble() {
        let (record, install) = (Record::default(), Install::default());
        let key = Key {
            machine: 0,
            fingerprint: "ab".into(),
            status: Status::Admitted,
            address: "192.0.2.1".into(),
            at: Some(0),
            reason: String::new(),
        };
        let at = |now, keys: &[Key]| {
            let validity = Some(Validity {
                not_before: 0,
                not_after: 1000,
            });
            let own = Facts {
                record: &record,
                keys,
                install: Some(&install),
                validity,
                gap: Gap::default(),
                now,
            }
            .standing();
            (own.state, own.needs_attention)
        };
        assert_eq!(at(299, &[]), (State::Installing, false));
        assert_eq!(at(300, &[]), (State::Failed, true));
        let keys = [key];
        assert_eq!(at(799, &keys), (State::Enrolled, false));
        assert_eq!(at(800, &keys), (State::Enrolled, true));
    }
}
