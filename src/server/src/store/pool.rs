//! The running server's access to the database. One thread does all the writing, and commits the
//! waiting writes together, so that a thousand machines do not wait for a thousand flushes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender, bounded};
use tokio::sync::oneshot;
use tracing::{error, info};

use super::{Db, Folder, transact};

const MAX_WAITING: usize = 8192;
const BACKLOG_THRESHOLD: usize = 1024;
const MAX_BATCH: usize = 512;

/// A write. It returns whether it succeeded, and a callback for when the commit has been attempted.
type Job = Box<dyn FnOnce(&Db) -> (bool, OnCommit) + Send>;
/// A callback that receives whether the commit succeeded.
type OnCommit = Box<dyn FnOnce(bool)>;

pub struct Pool {
    pub folder: Folder,
    jobs: Sender<Job>,
    readers: Mutex<Vec<Db>>,
    is_failing: Arc<AtomicBool>,
}

impl Pool {
    pub fn start(folder: Folder) -> Result<Self> {
        let (db, (jobs, waiting)) = (folder.open()?, bounded(MAX_WAITING));
        let is_failing = Arc::new(AtomicBool::new(false));
        let flag = is_failing.clone();
        std::thread::Builder::new()
            .name("writer".into())
            .spawn(move || write_all(db, &waiting, &flag))?;
        Ok(Self {
            readers: Mutex::new(vec![folder.open()?]),
            folder,
            jobs,
            is_failing,
        })
    }

    /// Whether the last commit failed.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Whether so many writes are waiting that unauthenticated ones should be dropped, to leave
    /// room for admissions and signatures.
    pub fn is_backlogged(&self) -> bool {
        self.jobs.len() >= BACKLOG_THRESHOLD
    }

    pub fn read<T>(&self, work: impl FnOnce(&Db) -> Result<T>) -> Result<T> {
        let readers = || self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = readers().pop();
        let db = idle.map_or_else(|| self.folder.open(), Ok)?;
        let value = work(&db);
        readers().push(db);
        value
    }

    /// Runs `work` on the writer thread, and returns once the change is on the disk.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        const LOST: &str = "the state cannot be written";
        let (answer, answered) = oneshot::channel();
        let job: Job = Box::new(move |db| {
            let value = work(db);
            let succeeded = value.is_ok();
            let answer = move |is_stored: bool| {
                if is_stored {
                    let _ = answer.send(value);
                }
            };
            (succeeded, Box::new(answer))
        });
        let sent = self.jobs.try_send(job);
        sent.map_err(|_| anyhow!("too many writes to the state are waiting; try again"))?;
        answered.await.context(LOST)?
    }

    /// Queues a write without waiting for it. The write is dropped if the queue is backlogged.
    pub fn write_best_effort(&self, work: impl FnOnce(&Db) -> Result<()> + Send + 'static) {
        if !self.is_backlogged() {
            let job: Job = Box::new(move |db| (work(db).is_ok(), Box::new(drop)));
            let _ = self.jobs.try_send(job);
        }
    }
}

fn write_all(mut db: Db, waiting: &Receiver<Job>, is_failing: &AtomicBool) {
    for first in waiting {
        let (mut answers, changes) = (Vec::new(), db.total_changes());
        let stored = transact(&mut db, |db| {
            for job in [first]
                .into_iter()
                .chain(waiting.try_iter())
                .take(MAX_BATCH)
            {
                super::execute(db, "SAVEPOINT job", [])?;
                let (succeeded, answer) = job(db);
                answers.push(answer);
                // A full disk can end the whole transaction.
                ensure!(!db.is_autocommit(), "the disk is full, or has failed");
                if !succeeded {
                    super::execute(db, "ROLLBACK TO job", [])?;
                }
                super::execute(db, "RELEASE job", [])?;
            }
            Ok(())
        });
        match &stored {
            Err(cause) if !is_failing.swap(true, Relaxed) => {
                error!("nothing is admitted or signed while the state cannot be written: {cause:#}")
            }
            // A commit that changes nothing succeeds on a full disk too.
            Ok(()) if db.total_changes() > changes && is_failing.swap(false, Relaxed) => {
                info!("the state can be written again")
            }
            _ => {}
        }
        answers
            .into_iter()
            .for_each(|answer| answer(stored.is_ok()));
    }
}
