//! The server under test, the rack around it, and the clock.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fastrand::Rng;
use tempfile::TempDir;

use glowplug_agent::settings::NodeSettings;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::upgrade::{NodeFacts, supports_kubelet};
use glowplug_provision::cluster_file::served::ServedBy;

use super::file::{File, NAMES};
use crate::deadlines;
use crate::fleet::Fleet;
use crate::loader::Loader;
use crate::store::{Db, Folder, machines};

/// What is on one machine's disk.
pub enum Disk {
    Blank,
    /// Somebody else's data.
    Foreign,
    System(Box<System>),
}

pub struct System {
    /// The name of the machine that this system was installed or approved as.
    pub name: String,
    pub settings: NodeSettings,
    pub key: String,
    pub is_on: bool,
    pub has_certificates: bool,
    pub holds_etcd: bool,
    /// Whether the server has admitted the system's key, and no command has revoked it.
    pub is_trusted: bool,
    pub is_retired: bool,
}

/// A `reinstall` that was accepted, and has not lapsed or been cancelled.
pub struct Order {
    pub at: i64,
    /// Whether the machine had a key that a cancellation gives back.
    pub restores_trust: bool,
}

pub struct World {
    seed: u64,
    pub random: Rng,
    scratch: TempDir,
    pub folder: Folder,
    pub db: Db,
    loader: Loader,
    pub fleet: Fleet,
    pub now: i64,
    /// The cluster file on the disk. `loaded_file` is the version that the server last loaded.
    pub file: File,
    pub loaded_file: File,
    pub earlier_files: Vec<File>,
    pub rack: Vec<Disk>,
    pub orders: BTreeMap<String, Order>,
    /// The names of the machines that have joined etcd, and that nobody has removed.
    pub members: BTreeSet<String>,
    pub has_had_etcd: bool,
    /// The keys that were trusted at the last backup.
    pub backup: Option<BTreeSet<String>>,
    /// The operator has abandoned the running control plane, so new machines need not be compatible
    /// with it.
    pub is_given_up: bool,
    /// The state was lost, or a machine was renamed.
    pub has_lost_track: bool,
    pub counts: BTreeMap<&'static str, usize>,
    history: Vec<String>,
}

impl System {
    pub fn facts(&self) -> NodeFacts {
        (self.settings).facts(self.domain(), self.settings.controller.is_some())
    }

    pub fn domain(&self) -> &str {
        self.settings.name.as_deref().unwrap()
    }
}

/// Starts the server as `glowplug-server run` does.
fn start(
    path: &std::path::Path,
    folder: &Folder,
    now: i64,
) -> anyhow::Result<(Db, Loader, Fleet, bool)> {
    let mut loader = Loader::new(
        path,
        ServedBy::USUAL_SERVER,
        [].into(),
        Box::new(|_| Ok(())),
    );
    let (candidate, _claim) = (loader.read(folder), folder.claim()?);
    let mut db = folder.create()?;
    deadlines::store_passed(&mut db, now)?;
    let (fleet, problem) = loader.load_at_start(&mut db, folder, candidate, now)?;
    Ok((db, loader, fleet, problem.is_none()))
}

/// Writes the cluster file. Each version gets a new inode, so that its stamp differs however soon
/// it follows the last.
fn write(path: &std::path::Path, file: &File, version: usize) {
    let draft = path.with_extension(version.to_string());
    std::fs::write(&draft, file.text()).unwrap();
    std::fs::hard_link(&draft, path.with_extension("new")).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), text::unix_now());
        // Every commit is flushed, which on a disk would take most of the test's time.
        let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
        let (file, folder) = (File::new(&mut random), Folder(scratch.path().join("state")));
        let path = scratch.path().join("cluster.yaml");
        write(&path, &file, 0);
        let (db, loader, fleet, _) = start(&path, &folder, now).unwrap();
        let disk = |place| {
            if place == 6 {
                Disk::Foreign
            } else {
                Disk::Blank
            }
        };
        Self {
            seed,
            random,
            scratch,
            folder,
            db,
            loader,
            fleet,
            now,
            loaded_file: file.clone(),
            earlier_files: vec![file.clone()],
            file,
            rack: (0..NAMES.len()).map(disk).collect(),
            orders: BTreeMap::new(),
            members: BTreeSet::new(),
            has_had_etcd: false,
            backup: None,
            is_given_up: false,
            has_lost_track: false,
            counts: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    pub fn log(&mut self, line: String) {
        self.history.push(line);
    }

    pub fn count(&mut self, event: &'static str) {
        *self.counts.entry(event).or_default() += 1;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn systems(&self) -> impl Iterator<Item = &System> {
        self.rack.iter().filter_map(|disk| match disk {
            Disk::System(system) => Some(&**system),
            _ => None,
        })
    }

    pub fn systems_mut(&mut self) -> impl Iterator<Item = &mut System> {
        self.rack.iter_mut().filter_map(|disk| match disk {
            Disk::System(system) => Some(&mut **system),
            _ => None,
        })
    }

    pub fn is_listed(&self, name: &str) -> bool {
        self.loaded_file
            .machines
            .iter()
            .any(|entry| entry.name == name)
    }

    pub fn write_file(&mut self, file: File) {
        write(&self.path("cluster.yaml"), &file, self.history.len() + 1);
        self.log(format!(
            "the file becomes:\n{}",
            file.text().split_once("admission").unwrap().1
        ));
        self.file = file;
    }

    /// Reloads the cluster file, as the running server does when it sees an edit.
    pub fn load_file(&mut self) {
        let before = machines::every(&self.db).unwrap();
        let candidate = self.loader.read(&self.folder);
        match candidate.and_then(|candidate| {
            self.loader
                .load(&mut self.db, &self.folder, candidate, self.now)
        }) {
            Ok(fleet) => {
                self.fleet = fleet;
                self.log("the file is loaded".to_owned());
                self.note_loaded(&before);
            }
            Err(error) => {
                let problem = self.loader.note_refusal(&self.db, &error).unwrap();
                self.log(problem);
            }
        }
    }

    /// Updates the model after a load. A new name for a network card renames its machine, and a
    /// name that returns with another card is a new machine. The model identifies machines by name,
    /// so it loses track in both cases.
    fn note_loaded(&mut self, before: &[machines::Record]) {
        self.loaded_file = self.file.clone();
        let after = machines::every(&self.db).unwrap();
        let is_other = |old: &machines::Record| {
            (after.iter()).any(|new| (new.id == old.id) != (new.listing.name == old.listing.name))
        };
        if before.iter().any(is_other) {
            self.lose_track();
        }
        // The manual has the operator remove a member from etcd before it leaves the file for good.
        let is_controller = |name: &String| {
            (self.loaded_file.machines.iter())
                .any(|entry| entry.name == name && entry.is_controller)
        };
        let is_alive = |name: &String| {
            self.systems()
                .any(|system| system.name == *name && system.holds_etcd && !system.is_retired)
        };
        let members = self
            .members
            .iter()
            .filter(|name| is_controller(name) || is_alive(name));
        self.members = members.cloned().collect();
    }

    /// Turns off the checks that depend on knowing which machine is which.
    pub fn lose_track(&mut self) {
        if !std::mem::replace(&mut self.has_lost_track, true) {
            self.count("seeds in which the model lost track");
        }
        self.is_given_up = true;
    }

    pub fn restart(&mut self) {
        self.restart_after(|_| ());
    }

    /// Stops the server, runs `while_stopped`, and starts it again.
    pub fn restart_after(&mut self, while_stopped: impl FnOnce(&mut Self)) {
        self.db = Db::open_in_memory().unwrap();
        while_stopped(self);
        let before = self.folder.peek(machines::every).unwrap().unwrap();
        let path = self.path("cluster.yaml");
        let started = start(&path, &self.folder, self.now).or_else(|error| {
            // The server refuses to start with a bad file only after a restore.
            assert!(
                self.history.last().unwrap().starts_with("restore"),
                "{error:#}"
            );
            let files = [self.loaded_file.clone(), self.earlier_files[0].clone()];
            let mut try_file = |file: File| {
                self.write_file(file);
                start(&path, &self.folder, self.now).ok()
            };
            files.into_iter().find_map(&mut try_file).ok_or(error)
        });
        let is_loaded;
        (self.db, self.loader, self.fleet, is_loaded) = started.unwrap();
        self.log(format!(
            "the server restarts, with the present file: {is_loaded}"
        ));
        match is_loaded {
            true => self.note_loaded(&before),
            false => self.count("start with the last good file"),
        }
    }

    pub fn jump_clock(&mut self) {
        let seconds = [-7200, 600, 3 * 3600, 90_000, 200_000][self.random.usize(..5)];
        self.pass_time(seconds);
    }

    pub fn pass_time(&mut self, seconds: i64) {
        self.now += seconds;
        self.log(format!("the clock moves by {seconds} s"));
        deadlines::store_passed(&mut self.db, self.now).unwrap();
        let now = self.now;
        for order in self
            .orders
            .values_mut()
            .filter(|order| now - order.at >= 86_400)
        {
            order.at = i64::MIN / 2;
        }
    }

    pub fn has_order(&self, name: &str) -> bool {
        self.orders
            .get(name)
            .is_some_and(|order| self.now - order.at < 86_400)
    }

    /// Checks that every machine that can join the cluster is compatible with every controller.
    pub fn check_compatibility(&self) {
        if self.is_given_up {
            return;
        }
        let nodes = || self.systems().filter(|system| !system.is_retired);
        let controllers = || nodes().filter(|system| system.settings.controller.is_some());
        // A cluster's first controller does not wait for workers that are due to be reinstalled.
        let is_only_controller = controllers().count() == 1;
        for controller in controllers() {
            let api = controller.facts();
            for node in nodes().filter(|node| node.has_certificates || self.is_listed(&node.name)) {
                if !controller.has_certificates && !self.is_listed(&controller.name) {
                    continue;
                }
                let (facts, pair) = (
                    node.facts(),
                    format!("{} and {}", controller.name, node.name),
                );
                let (api_version, version) = (api.version().unwrap(), facts.version().unwrap());
                if facts.is_controller() {
                    assert!(
                        api_version
                            .major_minor()
                            .1
                            .abs_diff(version.major_minor().1)
                            <= 1,
                        "skew of {pair}"
                    );
                    assert_eq!(
                        api.fixed["service_cidr"], facts.fixed["service_cidr"],
                        "{pair}"
                    );
                    let is_unreadable =
                        (api.encryption, facts.encryption) == (Encryption::On, Encryption::Off);
                    assert!(!is_unreadable, "encryption of {pair}");
                } else if !(is_only_controller && self.has_order(&node.name)) {
                    assert!(supports_kubelet(api_version, version), "skew of {pair}");
                }
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}\nThat was seed {}.", self.history.join("\n"), self.seed);
        }
    }
}
