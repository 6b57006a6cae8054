//! Asks an API server whether it is ready, and judges it by its latest answers. The balancer and
//! the holder of the virtual address follow the same judgement.

use std::time::Duration;

use anyhow::{Result, bail};

use glowplug_base::fetch::{Fetcher, Request, Route};
use glowplug_base::sys::wait;
use glowplug_base::text;
use glowplug_cluster::kube::balancer;

use crate::api::{Access, User};
use crate::root::Root;

/// The time from the start of one check to the start of the next. A silent API server is judged
/// down after at most one interval and two timeouts.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_millis(1500);
/// A kubelet looks for new manifests every 20 seconds at the latest, and gives a pod 30 to stop.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_ANSWER_BYTES: u64 = 64 << 10;
/// How `/readyz` reports that the API server is about to stop.
const SHUTDOWN_CHECK: &str = "[-]shutdown";

pub enum Answer {
    Ready,
    ShuttingDown,
}

/// The states are listed from the best to the worst place for a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    /// It was ready, and has failed one check.
    Suspect,
    Unchecked,
    /// It still serves, and will end its connections itself once their requests are answered.
    ShuttingDown,
    Down,
}

impl Readiness {
    pub fn after(self, checked: &Result<Answer>) -> Self {
        match (self, checked) {
            (_, Ok(Answer::Ready)) => Self::Ready,
            (_, Ok(Answer::ShuttingDown)) => Self::ShuttingDown,
            (Self::Ready, Err(_)) => Self::Suspect,
            (_, Err(_)) => Self::Down,
        }
    }
}

/// Checks one API server, over a connection that stays open while the checks pass.
pub struct Probe {
    root: Root,
    server: String,
    fetcher: Option<Fetcher>,
}

impl Probe {
    pub fn new(root: &Root, server: &str) -> Self {
        Self {
            root: root.clone(),
            server: server.to_owned(),
            fetcher: None,
        }
    }

    /// After a failure, the next check reads the certificates again and makes a new connection.
    pub fn check(&mut self) -> Result<Answer> {
        let fetcher = self.fetcher.take().map_or_else(|| self.open(), Ok)?;
        let request = Request::get(&format!("{}/readyz", self.server).parse()?);
        let reply = fetcher.exchange_any_status(&request, MAX_ANSWER_BYTES)?;
        let body = String::from_utf8_lossy(&reply.body);
        let answer = if reply.status.is_success() {
            Answer::Ready
        } else if body.contains(SHUTDOWN_CHECK) {
            Answer::ShuttingDown
        } else {
            let failed = Vec::from_iter(body.lines().filter(|line| line.starts_with("[-]")));
            let failed = text::excerpt(&failed.join(", "));
            bail!("/readyz answered HTTP {} {failed}", reply.status);
        };
        self.fetcher = Some(fetcher);
        Ok(answer)
    }

    /// The certificate is checked for the balancer's address, as the balancer's clients will check it.
    fn open(&self) -> Result<Fetcher> {
        let access = Access::read(&self.root, User::Kubelet)?;
        Fetcher::new(CHECK_TIMEOUT, Route::Direct, &[])?
            .with_stall_limit(CHECK_TIMEOUT)
            .expecting(balancer::ADDRESS.ip(), &access.ca)?
            .with_identity(&access.certificate, &access.key)
    }
}

/// Waits until this controller's API server has finished its requests and stopped, after a change to
/// its manifest. It returns at once if no API server runs.
pub fn await_api_server_stop(root: &Root) {
    let Ok(access) = Access::read(root, User::Admin) else {
        return;
    };
    let (mut probe, mut readiness) = (Probe::new(root, &access.server), Readiness::Ready);
    let mut has_begun = false;
    wait::until(REPLACEMENT_TIMEOUT, || {
        readiness = match (readiness, probe.check()) {
            // One slow answer does not show that the shutdown is over.
            (Readiness::ShuttingDown, Err(_)) => Readiness::Suspect,
            (last, checked) => last.after(&checked),
        };
        has_begun |= readiness == Readiness::ShuttingDown;
        readiness == Readiness::Down || (has_begun && readiness == Readiness::Ready)
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_failures_in_a_row_take_a_ready_server_down() {
        let judge = |checks: &str| {
            checks
                .chars()
                .fold(Readiness::Unchecked, |readiness, check| {
                    readiness.after(&match check {
                        '+' => Ok(Answer::Ready),
                        's' => Ok(Answer::ShuttingDown),
                        _ => Err(anyhow::anyhow!("timed out")),
                    })
                })
        };
        assert_eq!(judge("+-+-"), Readiness::Suspect);
        assert_eq!(judge("+--"), Readiness::Down);
        assert_eq!(judge("-"), Readiness::Down);
        assert_eq!(judge("+sss"), Readiness::ShuttingDown);
        assert_eq!(judge("+s--+"), Readiness::Ready);
    }
}
