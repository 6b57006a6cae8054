//! Answers an operator's diagnostic requests, each on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use glowplug_base::sys::wait;
use glowplug_cluster::diagnostics::{Diagnostic, DiagnosticAnswer, DiagnosticRequest};
use glowplug_cluster::node_task::NodeTask;

use super::programs::Programs;
use crate::issuer::server;
use crate::machine_key;

const DEPARTURE_TIMEOUT: Duration = Duration::from_secs(300);
const SEND_TRIES: usize = 3;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Responder {
    pub programs: Arc<Programs>,
    pub server: server::Settings,
    pub node_name: String,
}

impl Responder {
    /// Returns without waiting for the answers.
    pub fn start(&self, requests: Vec<DiagnosticRequest>) {
        for request in requests {
            let responder = self.clone();
            let _ = std::thread::Builder::new().spawn(move || responder.answer(&request));
        }
    }

    /// Asks the server for requests, and starts on them.
    pub fn fetch_requests(&self) {
        let _ = self.exchange(None);
    }

    fn answer(&self, request: &DiagnosticRequest) {
        let answer = self.programs.answer(request);
        for _ in 0..SEND_TRIES {
            match self.exchange(Some(&answer)) {
                Ok(()) => break,
                Err(error) => warn!("answering an operator's request: {error:#}"),
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        if let Diagnostic::Task { task } = &request.diagnostic
            && matches!(**task, NodeTask::Leave { .. })
            && answer.error.is_none()
            && let Err(error) = self.leave_once_forgotten(task)
        {
            warn!("leaving the cluster: {error:#}");
        }
    }

    /// If the server goes on admitting the key, it has not ordered the change after all.
    fn leave_once_forgotten(&self, task: &NodeTask) -> Result<()> {
        let server = machine_key::connect(&self.server, &self.programs.root, &self.node_name)?;
        let is_forgotten = wait::until(DEPARTURE_TIMEOUT, || {
            std::thread::sleep(RETRY_INTERVAL);
            server.is_forgotten()
        });
        let stage = if is_forgotten { "finish" } else { "abandon" };
        self.programs.task(task, stage, DEPARTURE_TIMEOUT).map(drop)
    }

    fn exchange(&self, answer: Option<&DiagnosticAnswer>) -> Result<()> {
        let server = machine_key::connect(&self.server, &self.programs.root, &self.node_name)?;
        self.start(server.exchange_diagnostics(answer)?);
        Ok(())
    }
}
