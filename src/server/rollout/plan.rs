//! Which machines a rollout takes, in which order, and whether it may.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use crate::kube::control_plane::Encryption;
use crate::kube::upgrade::{check_no_downgrade, check_step};
use crate::kube::version::Version;
use crate::node::settings::only_reading;
use crate::pki::server::protocol::Limits;
use crate::server::store::keys::{self, Status};
use crate::server::store::standings::{self, Entry};
use crate::server::store::steps::{self, Task};
use crate::server::store::{Db, events, machines, vault};

/// How far a kubelet may be behind the API server, in minor versions.
const MAX_KUBELET_LAG: u16 = 3;

/// An enrolled machine.
pub struct Candidate {
    id: i64,
    pub name: String,
    pub entry: Entry,
    pub is_chosen: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Turn {
    /// Among the candidates.
    pub index: usize,
    /// A controller's second, for what had to wait for the others.
    pub is_second: bool,
    /// It gets `encrypt_secrets: read`, since another could not yet read what it encrypts.
    pub only_reads: bool,
    pub reboots: bool,
}

pub struct Plan {
    /// The controllers, then the workers.
    pub candidates: Vec<Candidate>,
    pub turns: Vec<Turn>,
    /// The machines that are left out for not being enrolled.
    pub absent: Vec<String>,
}

impl Candidate {
    /// What it is behind by. Versions are shown with their values.
    pub fn changes(&self) -> Vec<String> {
        let (from, to) = (
            &self.entry.facts().baseline,
            &self.entry.wanted.facts.baseline,
        );
        let shown = |key: String| match key.as_str() {
            "kubernetes_version" => format!(
                "{key} {} to {}",
                from.kubernetes_version, to.kubernetes_version
            ),
            "defaults" => format!("{key} {} to {}", from.defaults.name(), to.defaults.name()),
            _ => key,
        };
        self.entry.gap().behind.into_iter().map(shown).collect()
    }

    fn is_controller(&self) -> bool {
        self.entry.facts().is_controller()
    }

    fn versions(&self) -> Result<(Version, Version)> {
        Ok((
            self.entry.facts().version()?,
            self.entry.wanted.facts.version()?,
        ))
    }

    /// What it runs once the rollout is over.
    fn last_version(&self) -> Result<Version> {
        self.versions()
            .map(|(from, to)| if self.is_chosen { to } else { from })
    }

    fn check(&self, controllers: &[Version]) -> Result<()> {
        const KEY: &str = "kubernetes_version";
        let (from, to) = self.versions()?;
        let (oldest, newest) = (controllers.iter().min(), controllers.iter().max());
        if self.is_chosen {
            self.entry.facts().check_move(&self.entry.wanted.facts)?;
        }
        match (self.is_controller(), self.is_chosen, oldest, newest) {
            // One that is left out must still be able to follow those that are not.
            (true, _, _, Some(&newest)) if self.is_chosen || newest > from => {
                check_step(KEY, from, if self.is_chosen { to } else { newest })
            }
            // A drained worker may leap to where the controllers are.
            (false, true, Some(oldest), _) => {
                ensure!(
                    to.series() <= oldest.series(),
                    "its kubelet would be newer than a controller's {oldest}; roll out to the controllers first"
                );
                check_no_downgrade(KEY, from, to)
            }
            (false, true, None, _) => check_step(KEY, from, to),
            (false, false, _, Some(newest)) => {
                ensure!(
                    newest.series().1.saturating_sub(from.series().1) <= MAX_KUBELET_LAG,
                    "its kubelet, {from}, would be too old for {newest}; include it, or retire it"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn check(all: &[Candidate]) -> Result<()> {
    let controllers = all.iter().filter(|own| own.is_controller());
    let versions: Vec<_> = controllers
        .map(Candidate::last_version)
        .collect::<Result<_>>()?;
    all.iter()
        .try_for_each(|own| own.check(&versions).context(own.name.clone()))
}

/// Controllers go first. The last of them can take all at once; the others come again for their
/// kubelets, which may not pass any API server, and to start encrypting.
fn order(all: &[Candidate], reboots: bool) -> Result<Vec<Turn>> {
    let is_due = |index: &usize| {
        all[*index].is_chosen && (reboots || !all[*index].entry.gap().behind.is_empty())
    };
    let (controllers, workers): (Vec<_>, Vec<_>) =
        (0..all.len()).partition(|&own| all[own].is_controller());
    let mut cannot_read: HashSet<_> = controllers.iter().copied().collect();
    cannot_read.retain(|&own| all[own].entry.facts().encryption == Encryption::Off);
    let due: Vec<_> = controllers.iter().copied().filter(is_due).collect();
    let (mut turns, mut again) = (Vec::new(), Vec::new());
    for (place, &index) in due.iter().enumerate() {
        cannot_read.remove(&index);
        let only_reads = all[index].entry.wanted.facts.encryption == Encryption::On
            && all[index].entry.facts().encryption != Encryption::On
            && !cannot_read.is_empty();
        let series = all[index].versions()?.1.series();
        let is_older = |&other: &usize| {
            all[other]
                .versions()
                .is_ok_and(|own| own.0.series() < series)
        };
        let comes_again = due[place + 1..]
            .iter()
            .any(|other| is_older(other) || (only_reads && cannot_read.contains(other)));
        again.extend(comes_again.then_some(index));
        turns.push(Turn {
            index,
            is_second: false,
            only_reads,
            reboots: reboots && !comes_again,
        });
    }
    for index in again {
        let only_reads =
            !cannot_read.is_empty() && turns.iter().any(|own| own.index == index && own.only_reads);
        turns.push(Turn {
            index,
            is_second: true,
            only_reads,
            reboots,
        });
    }
    let workers = workers.into_iter().filter(is_due);
    turns.extend(workers.map(|index| Turn {
        index,
        is_second: false,
        only_reads: false,
        reboots,
    }));
    Ok(turns)
}

impl Plan {
    /// With no `names`, for every machine.
    pub fn make(db: &Db, names: &[String], reboots: bool) -> Result<Self> {
        if let Some(problem) = vault::get(db, vault::CLUSTER_PROBLEM)? {
            bail!("mend the cluster file first; {problem}");
        }
        let named = names.iter().map(|name| Ok(machines::listed(db, name)?.id));
        let named: HashSet<_> = named.collect::<Result<_>>()?;
        let admitted = keys::every(db)?
            .into_iter()
            .filter(|key| key.status == Status::Admitted);
        let admitted: HashSet<_> = admitted.map(|key| key.machine).collect();
        let (mut candidates, mut absent) = (Vec::new(), Vec::new());
        for record in machines::every(db)?
            .into_iter()
            .filter(|own| own.listing.position.is_some())
        {
            let (id, name) = (record.id, record.listing.name);
            match standings::get(db, id)?.filter(|_| admitted.contains(&id)) {
                Some(entry) => candidates.push(Candidate {
                    id,
                    name,
                    entry,
                    is_chosen: named.is_empty() || named.contains(&id),
                }),
                None if named.contains(&id) => {
                    bail!("{name} is not enrolled, and gets the cluster file when it is installed")
                }
                None => {
                    absent.extend((named.is_empty() && record.retired_at.is_none()).then_some(name))
                }
            }
        }
        check(&candidates)?;
        Ok(Self {
            turns: order(&candidates, reboots)?,
            candidates,
            absent,
        })
    }

    /// Returns the rollout's number.
    pub fn start(&self, db: &Db, limits: Limits) -> Result<i64> {
        let task = |turn: &Turn| {
            let own = &self.candidates[turn.index];
            let mut settings = machines::settings(db, own.id)?;
            if turn.only_reads {
                settings = only_reading(settings.as_bytes())?;
            }
            let task = Task {
                id: uuid::Uuid::new_v4().to_string(),
                settings,
                cached: own.entry.wanted.cached.clone(),
                limits,
                reboots: turn.reboots,
                boot_id: None,
                starts: 0,
            };
            Ok((own.id, task))
        };
        let tasks: Vec<_> = self.turns.iter().map(task).collect::<Result<_>>()?;
        events::command(
            db,
            events::NO_MACHINE,
            &format!("rollout, of {} step(s)", tasks.len()),
        )?;
        steps::start(db, &tasks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::defaults::{Baseline, Defaults};
    use crate::kube::upgrade::Facts;
    use crate::pki::server::protocol::Standing;
    use crate::server::store::standings::Wanted;

    /// Each word is a name and the minor version that it runs. One in brackets is not chosen.
    fn plan(machines: &str, minor: u16, encrypts: bool, reboots: bool) -> String {
        let facts = |name: &str, minor: &str, is_on: bool| Facts {
            baseline: Baseline {
                defaults: Defaults::Second,
                kubernetes_version: format!("v1.{minor}.0"),
            },
            fixed: [(
                "role".into(),
                if name.starts_with('c') {
                    "controller"
                } else {
                    "worker"
                }
                .into(),
            )]
            .into(),
            encryption: if is_on && name.starts_with('c') {
                Encryption::On
            } else {
                Encryption::Off
            },
        };
        let digests = |facts: &Facts| [("all".into(), format!("{facts:?}"))].into();
        let candidate = |word: &str| {
            let (name, old) = word.trim_matches(['(', ')']).split_once('=').unwrap();
            let (old, new) = (
                facts(name, old, false),
                facts(name, &minor.to_string(), encrypts),
            );
            let wanted = Wanted {
                settings: digests(&new),
                facts: new,
                glowplug: String::new(),
                setup: [].into(),
                cached: Vec::new(),
            };
            let present = Standing {
                settings: digests(&old),
                facts: Some(old),
                ..Standing::default()
            };
            let entry = Entry {
                wanted,
                present: Some(present),
                installed_with: None,
            };
            Candidate {
                id: 0,
                name: name.into(),
                entry,
                is_chosen: !word.starts_with('('),
            }
        };
        let all: Vec<_> = machines.split(' ').map(candidate).collect();
        let word = |turn: &Turn| {
            let marks = [(turn.only_reads, "r"), (turn.reboots, "!")]
                .map(|(is_on, mark)| if is_on { mark } else { "" });
            all[turn.index].name.clone() + &marks.concat()
        };
        match check(&all).and_then(|()| order(&all, reboots)) {
            Ok(turns) => Vec::from_iter(turns.iter().map(word)).join(" "),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn controllers_go_first_and_come_again_for_what_needs_them_all() {
        let all = "c1=33 c2=33 c3=33 w1=33";
        assert_eq!(plan(all, 33, false, false), "");
        assert_eq!(plan(all, 33, false, true), "c1! c2! c3! w1!");
        assert_eq!(plan(all, 34, false, true), "c1 c2 c3! c1! c2! w1!");
        assert_eq!(plan(all, 33, true, false), "c1r c2r c3 c1 c2");
        assert_eq!(plan("c1=33 (c2=33)", 33, true, false), "c1r");
        assert_eq!(plan("c1=34 w1=32", 34, false, false), "w1");
    }

    #[test]
    fn versions_stay_within_kubernetes_skew() {
        for (machines, minor, cause) in [
            (
                "c1=32 w1=32",
                34,
                "c1: kubernetes_version would go from v1.32.0 to v1.34.0, which skips",
            ),
            ("c1=34", 33, "downgrade"),
            ("w1=32", 34, "skips"),
            ("(c1=33) w1=33", 34, "controllers first"),
            ("c1=34 (c2=33)", 35, "c2: "),
            ("c1=33 (w1=30)", 34, "too old"),
        ] {
            let said = plan(machines, minor, false, false);
            assert!(said.contains(cause), "{said}");
        }
    }
}
