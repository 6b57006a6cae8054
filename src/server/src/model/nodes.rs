//! The simulated machines' actions. Each calls the functions that the server's routes call.

use std::time::Duration;

use glowplug_agent::Identity;
use glowplug_agent::issuer::settings::Purpose;
use glowplug_agent::settings::NodeSettings;
use glowplug_base::pki::leaf::Request;
use glowplug_base::yaml;
use glowplug_cluster::protocol::{NodeStatus, Poll, Progress, Stage};
use glowplug_installer::install::report::{Phase, Report};
use glowplug_provision::cluster_file::served::Admission;
use glowplug_provision::machine;

use super::file::mac;
use super::world::{Disk, System, World};
use crate::admission::{self, Claim, Decision, Evidence};
use crate::installs::{self, Next};
use crate::rollout::progress;
use crate::signing::csr::Csr;
use crate::signing::policy::{self, Entitlement, Requester};
use crate::store::certificates::{self, Signed};
use crate::store::keys::Key;
use crate::{reports, store};

/// Every simulated certificate has this key, since making keys is slow.
static SIGNING_REQUEST: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
    let request = Request {
        common_name: "any".to_owned(),
        organisation: None,
        hosts: [].into(),
        profile: glowplug_base::pki::leaf::Profile::Client,
    };
    request.new_key().unwrap().1
});

fn node_status(system: &System) -> NodeStatus {
    NodeStatus {
        settings: system.settings.digests.clone(),
        facts: Some(system.facts()),
        holds_etcd: system
            .settings
            .controller
            .is_some()
            .then_some(system.holds_etcd),
        ..NodeStatus::default()
    }
}

impl World {
    fn system(&mut self, hardware: usize) -> Option<&mut System> {
        match &mut self.rack[hardware] {
            Disk::System(system) if system.is_on => Some(system),
            _ => None,
        }
    }

    /// Switches a machine on or off, and lets enough time pass for the server to notice.
    pub fn switch_power(&mut self, hardware: usize) {
        if let Disk::System(system) = &mut self.rack[hardware] {
            system.is_on ^= true;
            self.log(format!("hardware {hardware} is switched"));
            self.pass_time(301);
            (0..self.rack.len()).for_each(|hardware| self.run_node(hardware));
        }
    }

    pub fn boot_from_network(&mut self, hardware: usize) {
        let (mac, now) = (mac(hardware), self.now);
        let Some((machine, id)) = self.fleet.with_mac(mac.parse().unwrap()) else {
            return;
        };
        let name = machine.member.name.clone();
        let settings = yaml::render(&machine::node_settings(&self.fleet.cluster, machine)).unwrap();
        let install_id =
            match store::transact(&mut self.db, |db| installs::boot(db, id, now)).unwrap() {
                Next::Installer(plan) => plan.install_id.clone(),
                Next::Held { reason, .. } => {
                    self.log(format!("hardware {hardware}: {reason}"));
                    return self.count("install held");
                }
                Next::Disk | Next::Later | Next::Wipe(_) => return,
            };
        if install_id.is_some() {
            assert!(
                self.file == self.loaded_file,
                "{name} is erased under another file"
            );
            assert!(
                self.has_order(&name),
                "{name} is erased, and no reinstall is in force"
            );
            if let Disk::System(old) = &self.rack[hardware] {
                let may_be_erased =
                    self.has_order(&old.name) || old.is_retired || self.has_lost_track;
                // A machine that left the file before it got any certificate no longer belongs to
                // anyone.
                let is_abandoned = !old.has_certificates && !old.is_trusted;
                assert!(
                    may_be_erased || is_abandoned,
                    "the reinstall of {name} erases {}",
                    old.name
                );
            }
        }
        let phase = match (&self.rack[hardware], &install_id) {
            _ if self.random.u8(..10) == 0 => Phase::Failed,
            (Disk::Foreign, None) => Phase::Occupied,
            // The installer keeps a finished install, which the server does not know under this
            // name.
            (Disk::System(old), None) => {
                self.is_given_up |= old.name != name
                    || old.settings.digests
                        != NodeSettings::parse(settings.as_bytes(), None)
                            .unwrap()
                            .digests;
                Phase::Installed
            }
            _ => {
                self.install(hardware, &name, &settings);
                Phase::Installed
            }
        };
        self.log(format!(
            "hardware {hardware} boots as {name}, {install_id:?}: {phase:?}"
        ));
        let run = self.random.u64(..).to_string();
        for phase in [Phase::Installing, phase] {
            let report = Report {
                run: run.clone(),
                install_id: install_id.clone(),
                phase,
                ..Report::default()
            };
            store::transact(&mut self.db, |db| {
                installs::record_report(db, Some(id), &mac, report, now)
            })
            .unwrap();
        }
    }

    fn install(&mut self, hardware: usize, name: &str, settings: &str) {
        if !matches!(self.rack[hardware], Disk::Blank) {
            self.count("erase");
        }
        // The operator is expected to switch off the system that had this name on other hardware.
        for old in self.systems_mut().filter(|system| system.name == name) {
            (old.is_retired, old.is_on) = (true, false);
        }
        if let Some(order) = self.orders.get_mut(name) {
            order.restores_trust = false;
        }
        self.rack[hardware] = Disk::System(Box::new(System {
            name: name.to_owned(),
            settings: NodeSettings::parse(settings.as_bytes(), None).unwrap(),
            key: format!("{:064x}", self.random.u128(..)),
            is_on: true,
            has_certificates: false,
            holds_etcd: false,
            is_trusted: false,
            is_retired: false,
        }));
    }

    pub fn note_admitted(&mut self, key: &str, name: &str) {
        let admitted = admission::holder(&self.db, key).unwrap().ok();
        let as_controller = admitted.map(|holder| holder.key.is_controller);
        let mut is_in_doubt = false;
        for system in self.systems_mut().filter(|system| system.key == key) {
            // A new key, or one that a restore forgot, gets the role that the file has now. If the
            // machine was installed in the other role, it needs a reinstall before it can work.
            let has_other_role =
                !system.is_trusted && as_controller == Some(system.settings.controller.is_none());
            is_in_doubt = system.name != name || system.is_retired || has_other_role;
            (system.is_trusted, system.is_retired) = (!has_other_role, false);
            system.name = name.to_owned();
        }
        self.is_given_up |= is_in_doubt;
        self.orders.remove(name);
    }

    /// Returns the system's key, if the server admits it.
    fn enrol(&mut self, hardware: usize) -> Option<Key> {
        let system = self.system(hardware)?;
        let (fingerprint, domain) = (system.key.clone(), system.domain().to_owned());
        let address = system.settings.addresses[0];
        let holder = |world: &Self| admission::holder(&world.db, &fingerprint).unwrap().ok();
        if let Some(holder) = holder(self).filter(|holder| holder.key.domain == domain) {
            return Some(holder.key);
        }
        let (machine, id) = self.fleet.with_domain(&domain)?;
        let evidence = match machine.admission {
            Admission::Address => Evidence::Addresses(machine.node_ips.clone()),
            _ => Evidence::Nothing,
        };
        let (name, now) = (machine.member.name.clone(), self.now);
        let claim = Claim {
            fingerprint: fingerprint.clone(),
            domain,
            address,
            evidence,
        };
        let decision =
            store::transact(&mut self.db, |db| admission::enrol(db, id, &claim, now)).unwrap();
        if let Decision::Admit(_) = decision {
            self.log(format!("hardware {hardware} is admitted as {name}"));
            self.note_admitted(&fingerprint, &name);
        }
        holder(self).map(|holder| holder.key)
    }

    /// Requests every certificate that the system's own settings call for.
    fn renew(&self, system: &System, key: &Key) -> anyhow::Result<()> {
        let (machine, _) = self.fleet.with_id(key.machine).unwrap();
        let entitlement = Entitlement::read(&self.db, key, self.now)?;
        let requester = Requester {
            machine,
            key,
            entitlement: &entitlement,
            listed_addresses: &machine.node_ips,
        };
        let identity = Identity {
            name: system.domain().to_owned(),
            addresses: system.settings.addresses.clone(),
            provider_id: None,
        };
        let mut csr = Csr::parse(&SIGNING_REQUEST)?;
        for purpose in [Purpose::Cluster, Purpose::Etcd] {
            for request in
                glowplug_agent::requests(system.settings.controller.as_ref(), &identity, purpose)?
            {
                csr.common_names = vec![request.common_name.clone()];
                csr.organisations = Vec::from_iter(request.organisation.clone());
                let granted = policy::grant(
                    &self.fleet.cluster,
                    &requester,
                    purpose,
                    &csr,
                    request.hosts,
                )?;
                // Signing is slow, so only the certificates that the server's rules read are signed.
                let is_read = granted.common_name.starts_with("system:node:")
                    || (key.is_controller && !granted.hosts.is_empty());
                if !system.has_certificates && is_read {
                    let year = Duration::from_secs(365 * 86_400);
                    let chain = self.fleet.signer(purpose).sign(&granted, &csr, year)?;
                    certificates::record(&self.db, key.machine, &Signed::read(&chain)?)?;
                }
            }
        }
        Ok(())
    }

    /// Simulates one run of `glowplug node`, and of the units that run with it.
    pub fn run_node(&mut self, hardware: usize) {
        let key = self.enrol(hardware);
        let Disk::System(system) = &self.rack[hardware] else {
            return;
        };
        if !system.is_on {
            return;
        }
        let (name, renewal) = (
            system.name.clone(),
            key.as_ref().map(|key| self.renew(system, key)),
        );
        let must_renew = system.is_trusted && system.has_certificates && self.is_listed(&name);
        assert!(
            !(system.is_retired && key.is_some()),
            "{name} is retired, and its key works"
        );
        let (Some(key), Some(Ok(()))) = (key, &renewal) else {
            assert!(
                !must_renew || self.has_lost_track,
                "{name} cannot renew: {renewal:?}"
            );
            return;
        };
        let (machine, _) = self.fleet.with_id(key.machine).unwrap();
        let is_behind =
            machine.node_ips != system.settings.addresses || machine.member.domain != key.domain;
        let (status, needs_etcd) = (
            node_status(system),
            system.settings.controller.is_some() && !system.holds_etcd,
        );
        let now = self.now;
        store::transact(&mut self.db, |db| {
            reports::record_status(db, key.machine, status, now)
        })
        .unwrap();
        self.system(hardware).unwrap().has_certificates = true;
        if is_behind {
            self.count("renewal while behind");
        }
        if needs_etcd {
            self.join_etcd(hardware, key.machine, name);
        }
        self.poll_and_upgrade(hardware);
    }

    /// Starts or joins etcd. The node tells the server that it has joined only at its next run.
    fn join_etcd(&mut self, hardware: usize, id: i64, name: String) {
        let now = self.now;
        let answer =
            store::transact(&mut self.db, |db| reports::answer_about_etcd(db, id, now)).unwrap();
        let holders = || self.systems().filter(|system| system.holds_etcd);
        let others = self
            .members
            .iter()
            .filter(|member| **member != name)
            .count();
        let joins = match answer {
            Some(true) => 2 * holders().filter(|system| system.is_on).count() > others,
            _ => {
                // Controllers that start together form one cluster, while the first still runs.
                let can_meet =
                    holders().any(|system| !system.is_retired && self.is_listed(&system.name));
                assert!(
                    !self.has_had_etcd || can_meet,
                    "{name} may start a second etcd: {answer:?}"
                );
                true
            }
        };
        self.log(format!(
            "{name} asks about etcd: {answer:?}, and joins: {joins}"
        ));
        if joins {
            if !std::mem::replace(&mut self.has_had_etcd, true) {
                self.count("etcd started");
            }
            self.members.insert(name);
            self.system(hardware).unwrap().holds_etcd = true;
        }
    }

    /// Simulates one poll of `glowplug follow`, and the upgrade that the server orders, if any.
    pub fn poll_and_upgrade(&mut self, hardware: usize) {
        let Some(fingerprint) = self.system(hardware).map(|system| system.key.clone()) else {
            return;
        };
        let Ok(holder) = admission::holder(&self.db, &fingerprint).unwrap() else {
            return;
        };
        let poll = |world: &mut Self, progress| {
            let status = node_status(world.system(hardware).unwrap());
            let (poll, now) = (
                Poll {
                    standing: status,
                    takes_orders: true,
                    progress,
                    health: None,
                    prefetched_step: None,
                },
                world.now,
            );
            store::transact(&mut world.db, |db| {
                progress::handle_poll(db, holder.record.id, poll, true, now)
            })
            .unwrap()
        };
        let Some(task) = poll(self, None) else {
            return;
        };
        let stage = if self.random.u8(..10) == 0 {
            Stage::Failed
        } else {
            Stage::Done
        };
        if stage == Stage::Done {
            self.system(hardware).unwrap().settings =
                NodeSettings::parse(task.settings.as_bytes(), None).unwrap();
            self.count("upgrade");
        }
        self.log(format!(
            "hardware {hardware} takes its turn, and succeeds: {}",
            stage == Stage::Done
        ));
        poll(
            self,
            Some(Progress {
                order: task.id,
                stage,
                text: String::new(),
            }),
        );
    }
}
