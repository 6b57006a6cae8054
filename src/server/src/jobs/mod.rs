//! `reinstall --now` and `remove`, which take a machine through several stages. A command only stores
//! the jobs, with `start`. The running server carries each out on a thread of its own, in `runner`, and
//! goes on from the stored stage after a restart.

pub(crate) mod nodes;
mod runner;
pub mod start;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, ensure};

use glowplug_base::text;
use glowplug_cluster::lifecycle::WINDOW_SECONDS;

use crate::shared::Server;
use crate::store::jobs::{self, Job, Stage};
use crate::store::{Db, machines, node_status};

const INTERVAL: Duration = Duration::from_millis(500);

/// Fails if the cluster file has changed the machine since the operator confirmed the job, or if the
/// job has stood still for a day.
pub(crate) fn check_still_meant(db: &Db, job: &Job, now: i64) -> Result<()> {
    let (record, status) = (
        machines::get(db, job.machine)?,
        node_status::get(db, job.machine)?,
    );
    ensure!(
        record.listing.name == job.order.name
            && status.is_some_and(|status| status.wanted.identity.macs == job.order.macs),
        "the cluster file has changed its name or MAC address meanwhile"
    );
    ensure!(
        job.stage == Stage::Wiping || (now - job.at).abs() < WINDOW_SECONDS,
        "it has made no progress for a day"
    );
    Ok(())
}

/// Returns the waiting jobs that may start. A controller's job runs alone.
fn startable(open: &[Job]) -> Vec<&Job> {
    let mut running = Vec::from_iter(open.iter().filter(|job| job.stage.is_disruptive()));
    let already_running = running.len();
    for job in open.iter().filter(|job| job.stage == Stage::Waiting) {
        if running
            .iter()
            .any(|other| other.order.is_controller || job.order.is_controller)
        {
            break;
        }
        let of_batch = running
            .iter()
            .filter(|other| other.order.batch == job.order.batch);
        if of_batch.count() < job.order.parallel {
            running.push(job);
        }
    }
    running.split_off(already_running)
}

/// Starts a thread for each job that is due. This function never returns.
pub(crate) fn schedule(server: &Arc<Server>) {
    let mut threads: HashMap<i64, JoinHandle<()>> = HashMap::new();
    loop {
        std::thread::sleep(INTERVAL);
        threads.retain(|_, thread| !thread.is_finished());
        let open = server.store.read(jobs::open).unwrap_or_default();
        for job in startable(&open) {
            let start =
                |db: Db| jobs::set(&db, job.id, Stage::Draining, "starting", text::unix_now());
            let _ = server.store.folder.open().and_then(start);
        }
        for job in open.into_iter().filter(|job| job.stage != Stage::Waiting) {
            let (server, machine) = (server.clone(), job.machine);
            if !threads.contains_key(&machine)
                && let Ok(thread) =
                    std::thread::Builder::new().spawn(move || runner::run(&server, job))
            {
                threads.insert(machine, thread);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::jobs::{Goal, Order};

    /// A capital letter is a job that has started, and `c` is a controller's.
    fn starting(jobs: &str, parallel: usize) -> Vec<i64> {
        let job = |(letter, id): (char, i64)| Job {
            id,
            machine: id,
            order: Order {
                batch: String::new(),
                parallel,
                goal: Goal::Reinstall,
                name: String::new(),
                macs: Vec::new(),
                is_controller: "cC".contains(letter),
                allows_quorum_loss: false,
                drain_seconds: None,
                timeout_seconds: 0,
            },
            stage: if letter.is_uppercase() {
                Stage::Installing
            } else {
                Stage::Waiting
            },
            detail: String::new(),
            at: 0,
        };
        let jobs = Vec::from_iter(jobs.chars().zip(0..).map(job));
        startable(&jobs).iter().map(|job| job.id).collect()
    }

    #[test]
    fn workers_go_in_parallel_and_a_controller_alone() {
        assert_eq!(starting("www", 2), [0, 1]);
        assert_eq!(starting("Www", 2), [1]);
        assert_eq!(starting("ccw", 3), [0]);
        assert!(starting("Cw", 3).is_empty() && starting("Wcw", 3).is_empty());
    }
}
