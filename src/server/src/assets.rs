//! Fills the asset cache in the background, as `glowplug mirror` would. Each release and download
//! is retried on its own thread until it succeeds, so that a slow one does not hold up the others.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, unbounded};
use tracing::{info, warn};

use glowplug_base::failure::Failure;
use glowplug_base::fetch::{Fetcher, Location, without_logins};
use glowplug_base::hash::sha256_of;
use glowplug_installer::media::boot_folder::BootFolder;
use glowplug_provision::cluster_file::Machine;
use glowplug_provision::glowplug_files::GlowplugFiles;
use glowplug_provision::mirror::{self, Cancellation, Part, Wanted};

use super::fleet::Fleet;
use super::inputs::stamp;
use super::iso;
use super::pruning::{self, Downloads};
use super::store::last_load::Stamp;
use super::store::pool::Pool;
use super::store::problems::{self, ProblemKind};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Source {
    pub base_url: Option<String>,
    pub key: Option<Location>,
    /// This fetcher has a short timeout, so that a mirror that is down is soon reported as a
    /// problem.
    pub fetcher: Fetcher,
}

pub struct Assets {
    pub folder: PathBuf,
    source: Source,
    boot_folders: Vec<BootFolder>,
    /// The path prefix of each part that has never been completely downloaded, by the part's name.
    awaited: Mutex<BTreeMap<String, String>>,
    /// The digest of each file that an order has named, and the file's stamp at that time.
    digests: Mutex<HashMap<String, (Stamp, String)>>,
    downloads: Mutex<Downloads>,
    events: (Sender<Event>, Receiver<Event>),
}

enum Event {
    /// These parts replace all those that were wanted before.
    Wanted(Vec<Part>),
    Ended(Arc<Part>, Result<()>),
}

/// A part that is wanted, and has not been fetched since it was last requested.
struct Job {
    part: Arc<Part>,
    state: JobState,
    /// How long to wait after the next failure.
    pause: Duration,
    /// Why the last attempt failed. None if the cache already has an earlier copy of the part.
    problem: Option<String>,
}

enum JobState {
    Due(Instant),
    Running(Cancellation),
}

fn locked<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Assets {
    /// Creates the cache, and copies glowplug's own files into it.
    pub fn new(folder: PathBuf, source: Source, glowplug_files: GlowplugFiles) -> Result<Self> {
        let assets = Self {
            downloads: Downloads::read(&folder).into(),
            folder,
            source,
            boot_folders: glowplug_files.folders.clone(),
            awaited: Mutex::default(),
            digests: Mutex::default(),
            events: unbounded(),
        };
        let wanted = Wanted {
            glowplug_files: Some(glowplug_files),
            ..Wanted::default()
        };
        mirror::run(&assets.source.fetcher, &wanted, &assets.folder)
            .map_err(Failure::into_error)?;
        Ok(assets)
    }

    /// Requests the files that machines with `cached_install` need. With `--base-url`, it requests
    /// the files of every machine.
    pub fn want(&self, fleet: &Fleet) {
        let cluster = &fleet.cluster;
        for folder in &self.boot_folders {
            if let Err(error) = iso::refresh(cluster, folder, &self.folder) {
                warn!(
                    "the ISO for {} could not be made: {error:#}",
                    folder.architecture
                );
            }
        }
        let Source { base_url, key, .. } = &self.source;
        let is_cached = |machine: &Machine| machine.provisioning.os.is_cached;
        if base_url.is_some() && !cluster.machines.iter().any(is_cached) {
            warn!("no machine has cached_install: true, so none installs from --base-url");
        }
        let mut wanted = Wanted {
            key: key.clone(),
            ..Wanted::default()
        };
        wanted.add_cluster(
            cluster,
            |machine| base_url.is_some() || is_cached(machine),
            base_url,
        );
        for machine in fleet.on_other_release() {
            wanted.add_update(machine, base_url);
        }
        let parts = wanted.into_parts();
        let missing = parts.iter().filter(|part| !part.is_in(&self.folder));
        *locked(&self.awaited) = missing
            .map(|part| (part.name.clone(), part.prefix.clone()))
            .collect();
        let _ = self.events.0.send(Event::Wanted(parts));
    }

    /// Whether this path belongs to a part that has not been downloaded yet.
    pub fn awaits(&self, path: &str) -> bool {
        locked(&self.awaited)
            .values()
            .any(|prefix| path.starts_with(prefix))
    }

    /// Returns a cached file's digest. The file is hashed again only if it has changed.
    pub fn digest_of(&self, path: &str) -> Result<String> {
        let (file, mut digests) = (self.folder.join(path), locked(&self.digests));
        let stamp = stamp(&file);
        if digests.get(path).is_none_or(|(known, _)| *known != stamp) {
            digests.insert(path.to_owned(), (stamp, sha256_of(&file)?));
        }
        Ok(digests[path].1.clone())
    }

    pub fn is_complete(&self) -> bool {
        locked(&self.awaited).is_empty()
    }

    fn fetch(&self, part: &Part, cancellation: &Cancellation) -> Result<()> {
        let (fetcher, cache) = (&self.source.fetcher, &self.folder);
        let begin = |paths: &_| locked(&self.downloads).begin(cache, &part.name, paths);
        let paths = mirror::fetch_part(fetcher, part, cache, cancellation, begin)?;
        locked(&self.downloads).complete(cache, &part.name, paths)?;
        part.mark_complete(cache)
    }

    fn prune(&self, store: &Pool, wanted: &[String]) -> Result<()> {
        let mut downloads = locked(&self.downloads);
        let unneeded = downloads.unneeded(wanted);
        if unneeded.is_empty()
            || store.read(|db| pruning::may_use_older_files(db, &store.folder))?
        {
            return Ok(());
        }
        downloads.delete(&self.folder, &unneeded)
    }

    /// Downloads the wanted parts, and deletes those that are no longer wanted. This function never returns.
    pub fn fill(&self, store: &Pool) {
        let (mut jobs, mut wanted): (Vec<Job>, Option<Vec<String>>) = (Vec::new(), None);
        thread::scope(|scope| {
            loop {
                // The old files stay until the new ones are there, in case the edit was a mistake.
                let is_settled = self.is_complete()
                    && self.events.1.is_empty()
                    && jobs.iter().all(|job| job.due().is_some());
                if let Some(wanted) = wanted.as_ref().filter(|_| is_settled)
                    && let Err(error) = self.prune(store, wanted)
                {
                    warn!("the asset cache could not be pruned: {error:#}");
                }
                let now = Instant::now();
                for job in jobs
                    .iter_mut()
                    .filter(|job| job.due().is_some_and(|due| due <= now))
                {
                    self.start(scope, job);
                }
                let next_due = jobs.iter().filter_map(Job::due).min();
                match self
                    .events
                    .1
                    .recv_deadline(next_due.unwrap_or(now + LONGEST_PAUSE))
                {
                    Ok(Event::Wanted(parts)) => {
                        wanted = Some(parts.iter().map(|part| part.name.clone()).collect());
                        jobs = replace_jobs(std::mem::take(&mut jobs), parts)
                    }
                    Ok(Event::Ended(part, outcome)) => self.end(&mut jobs, &part, outcome),
                    Err(_) => continue,
                }
                let problem = jobs.iter().find_map(|job| job.problem.clone());
                store.write_best_effort(move |db| {
                    problems::set(db, ProblemKind::Assets, problem.as_deref())
                });
            }
        })
    }

    fn start<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, job: &mut Job) {
        let (part, cancellation) = (job.part.clone(), Cancellation::default());
        job.state = JobState::Running(cancellation.clone());
        let work = move || {
            let outcome = self.fetch(&part, &cancellation);
            let _ = self.events.0.send(Event::Ended(part, outcome));
        };
        if let Err(error) = thread::Builder::new()
            .name("asset".into())
            .spawn_scoped(scope, work)
        {
            let error = anyhow::Error::new(error).context("starting a thread");
            let _ = self
                .events
                .0
                .send(Event::Ended(job.part.clone(), Err(error)));
        }
    }

    fn end(&self, jobs: &mut Vec<Job>, part: &Arc<Part>, outcome: Result<()>) {
        // A job that was cancelled is no longer in the list.
        let Some(index) = jobs.iter().position(|job| Arc::ptr_eq(&job.part, part)) else {
            return;
        };
        let Err(error) = outcome else {
            jobs.remove(index);
            locked(&self.awaited).remove(&part.name);
            info!("{} is in the cache", part.name);
            return;
        };
        let (job, error) = (
            &mut jobs[index],
            without_logins(&format!("{}: {error:#}", part.name)),
        );
        warn!("{error}");
        job.problem = (!part.is_in(&self.folder)).then(|| {
            format!(
                "the asset cache lacks {}",
                error.replace(" (--timeout sets this)", "")
            )
        });
        job.state = JobState::Due(Instant::now() + job.pause);
        job.pause = (job.pause * 2).min(LONGEST_PAUSE);
    }
}

impl Job {
    fn due(&self) -> Option<Instant> {
        match self.state {
            JobState::Due(time) => Some(time),
            JobState::Running(_) => None,
        }
    }
}

/// Returns the jobs for a new list of parts. A running download continues if it is still wanted,
/// and is cancelled if not. Every other part is due at once.
fn replace_jobs(mut old_jobs: Vec<Job>, parts: Vec<Part>) -> Vec<Job> {
    let mut jobs = Vec::new();
    for part in parts {
        let is_same = |job: &Job| job.part.name == part.name && job.part.origin == part.origin;
        let old = old_jobs
            .iter()
            .position(is_same)
            .map(|index| old_jobs.swap_remove(index));
        jobs.push(match old {
            Some(job) if job.due().is_none() => Job {
                pause: FIRST_PAUSE,
                ..job
            },
            old => Job {
                part: Arc::new(part),
                state: JobState::Due(Instant::now()),
                pause: FIRST_PAUSE,
                problem: old.and_then(|job| job.problem),
            },
        });
    }
    for job in old_jobs {
        if let JobState::Running(cancellation) = job.state {
            cancellation.cancel();
        }
    }
    jobs
}
