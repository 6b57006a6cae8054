//! Reads the cluster file and brings it into force. It keeps a copy of the last good one, which a
//! server that starts beside a broken file loads instead.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail};

use glowplug_base::fetch::without_logins;
use glowplug_base::sys::{files, lease};
use glowplug_ignition::Config;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{Cluster, Includes, ReadOptions};
use glowplug_provision::machine;

use super::fleet::{Fleet, OtherCluster};
use super::inputs::{self, stamp};
use super::store::good_inputs::{self, Contents};
use super::store::last_load::{self, BinaryDigests, FileStamps};
use super::store::problems::{self, ProblemKind};
use super::store::{self, Db, Folder, cluster_facts, versions};

/// A last check of a cluster file, against what lies outside it.
pub type Check = Box<dyn Fn(&Cluster) -> Result<()>>;

pub struct Loader {
    pub path: PathBuf,
    by: ServedBy,
    glowplug: BinaryDigests,
    check: Check,
    /// The files of the last reading, whether that was good or not.
    pub inputs: FileStamps,
}

/// A cluster file that has passed the checks that need no write to the state.
pub struct Candidate {
    cluster: Cluster,
    contents: Contents,
}

impl Loader {
    pub fn new(path: &Path, by: ServedBy, glowplug: BinaryDigests, check: Check) -> Self {
        Self {
            path: path.to_owned(),
            by,
            glowplug,
            check,
            inputs: FileStamps::new(),
        }
    }

    /// With the ports and the binaries of the server that last ran on this state.
    pub fn like_last_server(db: &Db, path: &Path) -> Result<Self> {
        let (by, glowplug) = last_load::server(db)?;
        Ok(Self::new(path, by, glowplug, Box::new(|_| Ok(()))))
    }

    /// Stores nothing.
    pub fn read(&mut self, folder: &Folder) -> Result<Candidate> {
        let recorder = Recorder::default();
        let cluster = self.parse(folder, &recorder);
        self.inputs = recorder.inputs.take();
        // A file that is half written may be a good one with fewer machines or weaker settings.
        if let Some(path) = self.unfinished_file() {
            bail!(
                "{} is still being written; it is loaded once it is closed",
                path.display()
            );
        }
        Ok(Candidate {
            cluster: cluster?,
            contents: recorder.contents.take(),
        })
    }

    fn parse(&self, folder: &Folder, includes: &dyn Includes) -> Result<Cluster> {
        let recorded = versions::of(folder)?;
        let reading = ReadOptions {
            by: self.by,
            recorded: recorded.as_ref(),
            includes,
        };
        let cluster = read_cluster(&self.path, &reading)?;
        (self.check)(&cluster).map(|()| cluster)
    }

    /// A file of the last reading that is open for writing, or has changed since.
    pub fn unfinished_file(&self) -> Option<&Path> {
        let mut inputs = self.inputs.iter();
        let found = inputs.find(|(path, old)| lease::has_writer(path) || stamp(path) != **old);
        found.map(|(path, _)| path.as_path())
    }

    pub fn load(
        &self,
        db: &mut Db,
        folder: &Folder,
        candidate: Candidate,
        now: i64,
    ) -> Result<Fleet> {
        store::transact(db, |db| {
            last_load::set_server(db, self.by, &self.glowplug)?;
            good_inputs::set(db, &candidate.contents)?;
            inputs::record(db, &self.inputs)?;
            problems::set(db, ProblemKind::Cluster, None)?;
            Fleet::reload(db, folder, candidate.cluster, &self.glowplug, now)
        })
    }

    /// Whether this file has been good for this state. After a restore, the copy may lack machines
    /// that run, so it is not used.
    pub fn has_last_good(&self, folder: &Folder) -> bool {
        let has = |db: &Db| {
            let is_kept = good_inputs::get(db)?.contains_key(&name_of(&self.path));
            Ok(is_kept && !cluster_facts::get(db)?.is_newly_restored)
        };
        folder.peek(has).is_ok_and(|found| found == Some(true))
    }

    /// Loads what `read` gave, or else the last good file. Then it also returns the problem.
    pub fn load_at_start(
        &self,
        db: &mut Db,
        folder: &Folder,
        candidate: Result<Candidate>,
        now: i64,
    ) -> Result<(Fleet, Option<String>)> {
        let refusal = match candidate.and_then(|candidate| self.load(db, folder, candidate, now)) {
            Ok(fleet) => return Ok((fleet, None)),
            Err(error) if error.is::<OtherCluster>() || !self.has_last_good(folder) => {
                return Err(error);
            }
            Err(error) => error,
        };
        let mut fall_back = || {
            let cluster = self.parse(folder, &Replay(good_inputs::get(db)?))?;
            store::transact(db, |db| {
                let problem = self.note_refusal(db, &refusal)?;
                let fleet = Fleet::reload(db, folder, cluster, &self.glowplug, now)?;
                Ok((fleet, Some(problem)))
            })
        };
        fall_back().map_err(|_| refusal)
    }

    /// Stores why the files as they are now are not in force, and returns that.
    pub fn note_refusal(&self, db: &Db, error: &Error) -> Result<String> {
        let problem = describe_refusal(error);
        problems::set(db, ProblemKind::Cluster, Some(&problem))?;
        inputs::record(db, &self.inputs).map(|()| problem)
    }
}

/// Refuses all that `render` would.
pub fn read_cluster(path: &Path, reading: &ReadOptions<'_>) -> Result<Cluster> {
    let cluster = glowplug_provision::load_cluster(path, reading)?;
    machine::all(&cluster, |_, _| ()).with_context(|| path.display().to_string())?;
    Ok(cluster)
}

pub fn describe_refusal(error: &Error) -> String {
    without_logins(&format!(
        "the last good cluster file stays in force: {error:#}"
    ))
}

fn name_of(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.to_string_lossy().into_owned()
}

/// Reads from the disk, and keeps what it has read.
#[derive(Default)]
struct Recorder {
    inputs: RefCell<FileStamps>,
    contents: RefCell<Contents>,
    note_count: Cell<usize>,
}

impl Includes for Recorder {
    fn note(&self, path: &Path) {
        self.note_count.set(self.note_count.get() + 1);
        (self.inputs.borrow_mut().entry(path.to_owned())).or_insert_with(|| stamp(path));
    }

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        self.note(path);
        let bytes = files::read(path, limit)?;
        self.contents
            .borrow_mut()
            .insert(name_of(path), bytes.clone());
        Ok(bytes)
    }

    /// A snippet may embed whole folders, so what is kept is its translation.
    fn snippet(
        &self,
        name: &dyn Fn() -> String,
        translate: &dyn Fn() -> Result<Config>,
    ) -> Result<Config> {
        let notes_before = self.note_count.get();
        let config = translate()?;
        if self.note_count.get() > notes_before {
            (self.contents.borrow_mut()).insert(name(), config.to_string().into_bytes());
        }
        Ok(config)
    }
}

/// Reads from what a `Recorder` kept.
struct Replay(Contents);

impl Includes for Replay {
    fn read(&self, path: &Path, _limit: u64) -> Result<Vec<u8>> {
        let kept = self.0.get(&name_of(path)).cloned();
        kept.with_context(|| format!("no copy of {} was kept", path.display()))
    }

    fn snippet(
        &self,
        name: &dyn Fn() -> String,
        translate: &dyn Fn() -> Result<Config>,
    ) -> Result<Config> {
        (self.0.get(&name())).map_or_else(translate, |json| glowplug_ignition::parse(json))
    }
}
