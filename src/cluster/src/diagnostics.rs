//! A request for a node's journal, for its doctor's findings or for a task, and the node's answer.
//!
//! A node gets requests in the response to a poll. It posts each answer to `DIAGNOSTICS_PATH`. While
//! it is too busy to poll, it posts `null` there instead. The response lists any new requests.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use glowplug_base::text;

use crate::node_task::NodeTask;

pub const MAX_OUTPUT_BYTES: usize = 256 << 10;
pub const MAX_LOG_LINES: u32 = 10_000;
/// How long a node lets `journalctl` or the doctor run.
pub const PROGRAM_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Deserialize, Serialize)]
pub struct DiagnosticRequest {
    pub id: String,
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Diagnostic {
    Logs {
        unit: Option<String>,
        lines: u32,
    },
    Doctor,
    Task {
        task: Box<NodeTask>,
    },
    /// A kind that a newer server knows. It must not keep a node from reading its poll's response.
    #[serde(other)]
    Unknown,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DiagnosticAnswer {
    pub id: String,
    pub output: String,
    /// Whether the start of the output was dropped, because it was too long.
    pub is_truncated: bool,
    /// How the program failed, if it did. It may have printed something all the same.
    pub error: Option<String>,
}

/// Accepts the name of a systemd unit, or a pattern of such names.
pub fn check_unit(unit: &str) -> Result<()> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || ":-_.\\@*?".contains(letter);
    ensure!(
        (1..=255).contains(&unit.len()) && unit.chars().all(is_allowed),
        "{:?} is not a unit's name; give one such as kubelet or etcd-member.service",
        text::excerpt(unit)
    );
    Ok(())
}

impl DiagnosticAnswer {
    /// Returns the answer with only the end of a long output, and with no control characters but
    /// newlines and tabs.
    pub fn sanitised(self) -> Self {
        let start =
            (self.output).ceil_char_boundary(self.output.len().saturating_sub(MAX_OUTPUT_BYTES));
        let is_unsafe = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
        Self {
            output: self.output[start..].replace(is_unsafe, " "),
            is_truncated: self.is_truncated || start > 0,
            error: self.error.map(|error| text::shorten(&error, 500)),
            id: self.id,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::protocol::PollResponse;

    #[test]
    fn a_request_of_a_newer_kind_does_not_spoil_the_response() {
        let json = r#"{"ask_again_seconds": 3, "diagnostics": [{"id": "a", "kind": "dmesg", "since": 1}]}"#;
        let response: PollResponse = serde_json::from_str(json).unwrap();
        assert!(matches!(
            response.diagnostics[0].diagnostic,
            super::Diagnostic::Unknown
        ));
    }
}
