//! The simulated operator's actions.

use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::protocol::Limits;

use super::file::NAMES;
use super::world::{Order, World};
use crate::removal::{self, Removal};
use crate::rollout::start::{self, Request};
use crate::store::directory::Directory;
use crate::store::machines::{self, Record};
use crate::{approval, inputs, restore};
use crate::{backup, store};

impl World {
    /// Edits the cluster file, often by reverting it. The server may see the edit only later.
    pub fn edit(&mut self) {
        let running = self
            .systems()
            .map(|system| system.facts())
            .find(NodeFacts::is_controller);
        let file = match (self.random.u8(..8), running) {
            (0, _) => self.earlier_files[self.random.usize(..self.earlier_files.len())].clone(),
            (1 | 2, Some(facts)) => self.file.matching(&facts),
            _ => self.file.edited(&mut self.random),
        };
        self.earlier_files.push(self.file.clone());
        self.write_file(file);
        if self.random.u8(..5) > 0 {
            self.load_file();
        }
    }

    /// Loads the last edit, because a real command waits for the server to do that.
    fn await_loaded(&mut self) {
        if !inputs::are_loaded(&self.db).unwrap() {
            self.load_file();
        }
    }

    fn some_machines(&mut self, must_be_listed: bool) -> Vec<Record> {
        let count = [1, 1, 1, 1, 2, 3][self.random.usize(..6)];
        let listed = &self.loaded_file.machines;
        let mut pick = || match must_be_listed {
            true => listed[self.random.usize(..listed.len())].name,
            false => NAMES[self.random.usize(..NAMES.len())],
        };
        let names: Vec<_> = (0..count).map(|_| pick().to_owned()).collect();
        let directory = Directory::load(&self.db).unwrap();
        let find = if must_be_listed {
            Directory::listed
        } else {
            Directory::known
        };
        directory
            .each(&names, find)
            .unwrap_or_default()
            .into_iter()
            .cloned()
            .collect()
    }

    fn removal(&mut self, must_be_listed: bool) -> (Removal, Vec<String>) {
        let records = self.some_machines(must_be_listed);
        let names = records
            .iter()
            .map(|record| record.listing.name.clone())
            .collect();
        let allows_quorum_loss = self.random.u8(..15) == 0;
        (
            Removal {
                records,
                allows_quorum_loss,
            },
            names,
        )
    }

    pub fn reinstall(&mut self) {
        self.await_loaded();
        let (removal, names) = self.removal(true);
        let outcome = removal.reinstall(&mut self.db, self.now);
        self.log(
            format!(
                "reinstall {names:?}, {}: {outcome:?}",
                removal.allows_quorum_loss
            )
            .replace('\n', " "),
        );
        if !self.check_removal(&removal, &names, outcome) {
            return;
        }
        assert!(
            self.file == self.loaded_file,
            "a reinstall was accepted under another file"
        );
        let replaces_cluster = |record: &Record| matches!(record.state(self.now), State::Reinstalling(order) if order.replaces_cluster);
        self.is_given_up |= machines::every(&self.db)
            .unwrap()
            .iter()
            .any(replaces_cluster);
        for name in names {
            let mut restores_trust = self
                .orders
                .get(&name)
                .is_some_and(|order| order.restores_trust);
            for system in self.systems_mut().filter(|system| system.name == name) {
                restores_trust |= std::mem::take(&mut system.is_trusted);
            }
            self.orders.insert(
                name,
                Order {
                    at: self.now,
                    restores_trust,
                },
            );
        }
    }

    /// Reinstalls machines and then boots them, sometimes with an edit in between.
    pub fn reinstall_and_boot(&mut self) {
        self.reinstall();
        if self.random.u8(..3) == 0 {
            self.edit();
        }
        self.settle();
    }

    pub fn retire(&mut self) {
        let (removal, names) = self.removal(false);
        let outcome = removal.retire(&mut self.db, self.now);
        self.log(
            format!(
                "retire {names:?}, {}: {outcome:?}",
                removal.allows_quorum_loss
            )
            .replace('\n', " "),
        );
        if self.check_removal(&removal, &names, outcome) {
            self.orders.retain(|name, _| !names.contains(name));
            for system in self
                .systems_mut()
                .filter(|system| names.contains(&system.name))
            {
                (system.is_trusted, system.is_retired) = (false, true);
            }
        }
    }

    /// Checks that the command kept etcd's quorum. Returns whether the command was carried out.
    fn check_removal(
        &mut self,
        removal: &Removal,
        names: &[String],
        outcome: anyhow::Result<()>,
    ) -> bool {
        if let Err(error) = outcome {
            if error.to_string().contains("--allow-quorum-loss") {
                self.count("refusal for quorum");
            }
            return false;
        }
        let holders = self
            .systems()
            .filter(|system| system.holds_etcd && !system.is_retired);
        let (going, staying): (Vec<_>, Vec<_>) = (holders
            .filter(|system| !self.has_order(&system.name)))
        .partition(|system| names.contains(&system.name));
        if !going.is_empty() && !removal.allows_quorum_loss && !self.has_lost_track {
            let available = staying.iter().filter(|system| system.is_on).count();
            assert!(
                2 * available > self.members.len(),
                "only {available} of {:?} are left",
                self.members
            );
            self.count("reinstall of a member");
        }
        true
    }

    pub fn cancel_reinstall(&mut self) {
        let name = self
            .orders
            .keys()
            .nth(self.random.usize(..self.orders.len().max(1)))
            .cloned();
        let directory = Directory::load(&self.db).unwrap();
        let Some(record) = name.as_ref().and_then(|name| directory.known(name).ok()) else {
            return;
        };
        let now = self.now;
        let outcome = store::transact(&mut self.db, |db| {
            removal::cancel_reinstall(db, record.id, now)
        });
        self.log(format!("cancel {name:?}: {outcome:?}"));
        let order = self.orders.remove(&record.listing.name).unwrap();
        for system in self
            .systems_mut()
            .filter(|system| Some(&system.name) == name.as_ref())
        {
            system.is_trusted |= order.restores_trust && outcome.is_ok();
        }
    }

    /// Runs `approve --all`.
    pub fn approve(&mut self) {
        let (now, waiting) = (self.now, approval::waiting(&self.db, self.now).unwrap());
        let approve = |db: &store::Db| approval::approve_all(db, &waiting.approvable, now);
        for approval in store::transact(&mut self.db, approve).unwrap() {
            self.log(format!(
                "{} is approved for {}",
                approval.key.fingerprint, approval.name
            ));
            self.note_admitted(&approval.key.fingerprint, &approval.name);
        }
    }

    pub fn roll_out(&mut self) {
        self.await_loaded();
        let named = if self.random.bool() {
            self.some_machines(true)
        } else {
            Vec::new()
        };
        let names: Vec<_> = named
            .into_iter()
            .map(|record| record.listing.name)
            .collect();
        let limits = Limits {
            health_seconds: 1,
            drain_seconds: 1,
            skips_drain: true,
        };
        let request = Request {
            names: &names,
            limits,
            ..Request::default()
        };
        let outcome = start::start(&mut self.db, &self.folder, &request, self.now);
        let outcome = outcome
            .map(|(summary, _)| summary.lines)
            .map_err(|error| format!("{error:#}"));
        self.log(format!("rollout {names:?}: {outcome:?}"));
        // Some rollouts run to their end at once. In the others, further events happen between the
        // steps.
        for _ in 0..self.random.usize(..4) {
            for hardware in 0..self.rack.len() {
                self.poll_and_upgrade(hardware);
                self.check_compatibility();
            }
        }
    }

    pub fn back_up(&mut self) {
        backup::take(&self.folder, &self.path("backup"), &[])
            .map_err(|failure| failure.into_error())
            .unwrap();
        let trusted = self.systems().filter(|system| system.is_trusted);
        self.backup = Some(trusted.map(|system| system.key.clone()).collect());
        self.log("backup".to_owned());
    }

    pub fn restore(&mut self) {
        let Some(trusted) = self.backup.clone() else {
            return;
        };
        let loses_state = self.random.u8(..5) == 0;
        self.restart_after(|world| {
            if loses_state {
                std::fs::remove_dir_all(&world.folder.0).unwrap();
            }
            let restored = restore::run(&world.folder, &world.path("backup"), None, world.now);
            restored.map_err(|failure| failure.into_error()).unwrap();
            world.log(format!("restore, with the state lost: {loses_state}"));
        });
        self.count("restore");
        if loses_state {
            self.lose_track();
        }
        self.orders.clear();
        for system in self.systems_mut() {
            system.is_trusted &= trusted.contains(&system.key);
            // No record of the retirement is left.
            system.is_retired &= !loses_state;
        }
    }

    /// Brings every machine up that can come up.
    pub fn settle(&mut self) {
        let all = 0..self.rack.len();
        all.clone()
            .for_each(|hardware| self.boot_from_network(hardware));
        all.clone().for_each(|hardware| self.run_node(hardware));
        self.approve();
        all.clone()
            .chain(all)
            .for_each(|hardware| self.run_node(hardware));
    }
}
