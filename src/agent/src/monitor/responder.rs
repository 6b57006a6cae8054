//! Answers an operator's diagnostic requests, each on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use glowplug_cluster::diagnostics::{DiagnosticAnswer, DiagnosticRequest};

use super::programs::Programs;
use crate::issuer::server;
use crate::machine_key;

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
                Ok(()) => return,
                Err(error) => warn!("answering an operator's request: {error:#}"),
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn exchange(&self, answer: Option<&DiagnosticAnswer>) -> Result<()> {
        let server = machine_key::connect(&self.server, &self.programs.root, &self.node_name)?;
        self.start(server.exchange_diagnostics(answer)?);
        Ok(())
    }
}
