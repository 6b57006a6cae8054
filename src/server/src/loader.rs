//! Reads and loads the cluster file. The loader keeps a copy of the last good file, and falls back
//! to that copy if the file is broken when the server starts.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail};

use glowplug_base::fetch::without_logins;
use glowplug_base::sys::{files, lease};
use glowplug_base::warnings::Warnings;
use glowplug_ignition::Config;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{Cluster, Includes, ReadOptions};
use glowplug_provision::machine;

use super::backup::encryption;
use super::fleet::{Fleet, OtherCluster};
use super::inputs::{self, stamp};
use super::store::good_inputs::{self, Contents};
use super::store::last_load::{self, BinaryDigests, FileStamps};
use super::store::problems::{self, ProblemKind};
use super::store::{self, Db, Folder, cluster_facts, versions};

/// A final check of a cluster file, against things outside the file.
pub type Check = Box<dyn Fn(&Cluster) -> Result<()>>;

pub struct Loader {
    pub path: PathBuf,
    by: ServedBy,
    glowplug: BinaryDigests,
    check: Check,
    /// The files that were last read, whether or not they were valid.
    pub inputs: FileStamps,
}

/// A cluster file that has passed the checks that need no write to the state.
pub struct Candidate {
    pub cluster: Cluster,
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

    /// Creates a loader with the ports and binaries of the server that last ran on this state.
    pub fn like_last_server(db: &Db, path: &Path) -> Result<Self> {
        let (by, glowplug) = last_load::server(db)?;
        Ok(Self::new(path, by, glowplug, Box::new(|_| Ok(()))))
    }

    /// Reads and checks the cluster file, but stores nothing.
    pub fn read(&mut self, folder: &Folder) -> Result<Candidate> {
        let recorder = Recorder::default();
        let cluster = self.parse(folder, &recorder);
        self.inputs = recorder.inputs.take();
        // A half-written file may be valid, but with fewer machines or weaker settings.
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
        let options = ReadOptions {
            by: self.by,
            recorded: recorded.as_ref(),
            includes,
        };
        let cluster = read_cluster(&self.path, &options)?;
        (self.check)(&cluster).map(|()| cluster)
    }

    /// Returns a file from the last read that is open for writing, or has changed since.
    pub fn unfinished_file(&self) -> Option<&Path> {
        let mut inputs = self.inputs.iter();
        let unfinished = inputs.find(|(path, old)| lease::has_writer(path) || stamp(path) != **old);
        unfinished.map(|(path, _)| path.as_path())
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
            let paths = [&self.path].into_iter().chain(self.inputs.keys());
            last_load::set_good_paths(db, &Vec::from_iter(paths.map(|path| name_of(path))))?;
            inputs::record(db, &self.inputs)?;
            problems::set(db, ProblemKind::Cluster, None)?;
            Fleet::reload(db, folder, candidate.cluster, &self.glowplug, now)
        })
    }

    /// Whether the state has a good copy of this file. After a restore the copy is not used,
    /// because it may lack machines that are running.
    pub fn has_last_good(&self, folder: &Folder) -> bool {
        let has_copy = |db: &Db| {
            let is_kept = good_inputs::get(db)?.contains_key(&name_of(&self.path));
            Ok(is_kept && !cluster_facts::get(db)?.is_newly_restored)
        };
        folder
            .peek(has_copy)
            .is_ok_and(|outcome| outcome == Some(true))
    }

    /// Loads the candidate, or else the last good file. In the second case it also returns why the
    /// candidate was refused.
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

    /// Stores and returns the reason why the current files were refused.
    pub fn note_refusal(&self, db: &Db, error: &Error) -> Result<String> {
        let problem = describe_refusal(error);
        problems::set(db, ProblemKind::Cluster, Some(&problem))?;
        inputs::record(db, &self.inputs).map(|()| problem)
    }
}

/// Reads a cluster file, and refuses everything that `render` would refuse.
pub fn read_cluster(path: &Path, options: &ReadOptions<'_>) -> Result<Cluster> {
    let cluster = glowplug_provision::load_cluster(path, options)?;
    Warnings::logged(|warnings| machine::check(&cluster, warnings))
        .with_context(|| path.display().to_string())?;
    if let Some(backups) = cluster
        .served
        .as_ref()
        .and_then(|served| served.backups.as_ref())
    {
        encryption::recipients(&backups.encrypt_to)
            .with_context(|| format!("{}: backups.encrypt_to", path.display()))?;
    }
    Ok(cluster)
}

pub fn describe_refusal(error: &Error) -> String {
    without_logins(&format!(
        "the last good cluster file stays in use: {error:#}"
    ))
}

fn name_of(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.to_string_lossy().into_owned()
}

/// Reads files from the disk, and keeps a copy of each.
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

    /// Keeps the snippet's translation, and not its files, because a snippet may embed whole
    /// folders.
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

/// Reads files from the copies that a `Recorder` kept.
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
