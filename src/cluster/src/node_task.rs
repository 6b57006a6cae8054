//! What the server asks of a node during a job, a rotation, a backup or a restore. The server has no
//! access to the API or to etcd, so a node acts for it. A task travels as a `Diagnostic` does.
//!
//! Every task is safe to repeat. One that needs more time than a request allows answers with what it
//! waits for, and is sent again. One that is done answers with nothing, unless it asks for a list.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::diagnostics::PROGRAM_TIMEOUT;
use crate::protocol::Source;

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum NodeTask {
    Drain {
        node: String,
        /// How long ago a node first answered this drain. It is no date, since clocks may differ.
        age_seconds: Option<u32>,
    },
    Uncordon {
        node: String,
    },
    DeleteNode {
        node: String,
    },
    RemoveMember {
        name: String,
    },
    ListDisks,
    /// Prepare to leave the cluster, and leave once the server refuses this machine's key. The
    /// server forgets that key as it orders the change, and could send nothing afterwards.
    Leave {
        departure: Departure,
    },
    /// Rewrite the Secrets that are not stored under this key. The answer is a `SecretScan`.
    RewriteSecrets {
        key_name: String,
        /// The key in etcd at which an earlier answer left off.
        from: Option<String>,
    },
    RenewTokenSecrets,
    /// The answer is an `OldPods`.
    FindOldPods {
        age_seconds: u32,
        evicts: bool,
    },
    ForgetFormerCas,
    SendSnapshot {
        transfer: String,
    },
    RestoreSnapshot {
        transfer: String,
        size: u64,
    },
    /// A task that a newer server knows.
    #[serde(other)]
    Unknown,
}

impl NodeTask {
    /// How long a node lets the task run.
    pub fn timeout(&self) -> Duration {
        match self {
            Self::SendSnapshot { .. } | Self::RestoreSnapshot { .. } => Duration::from_secs(3600),
            Self::FindOldPods { .. } | Self::RenewTokenSecrets => 10 * PROGRAM_TIMEOUT,
            _ => PROGRAM_TIMEOUT,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub struct SecretScan {
    pub rewritten: usize,
    /// Where to go on, unless the scan has reached the end.
    pub next: Option<String>,
}

/// The pods that may still hold an old CA or token.
#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct OldPods {
    pub count: usize,
    /// The first `MAX_NAMES` of them, each with its namespace.
    pub names: Vec<String>,
    /// What keeps the next ones from being restarted.
    pub waiting_for: Option<String>,
}

impl OldPods {
    pub const MAX_NAMES: usize = 150;
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "by", rename_all = "snake_case")]
pub enum Departure {
    /// Stop the kubelet and etcd for good.
    Stopping,
    Restarting {
        /// The port whose UEFI entry leads to the installer, if the machine boots by DHCP.
        boot_mac: Option<String>,
        installer: Option<Installer>,
    },
}

/// What a running machine needs to start the installer without its firmware.
#[derive(Clone, Deserialize, Serialize)]
pub struct Installer {
    pub kernel: Source,
    pub initrd: Source,
    pub arguments: String,
}
