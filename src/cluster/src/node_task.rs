//! What the server asks of a node while it reinstalls or removes a machine. The server has no access
//! to the API or to etcd, so a node acts for it. A task travels as a `Diagnostic` does.
//!
//! Every task is safe to repeat. One that needs more time than a request allows answers with what it
//! waits for, and is sent again. One that is done answers with nothing, unless it asks for a list.

use serde::{Deserialize, Serialize};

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
    /// A task that a newer server knows.
    #[serde(other)]
    Unknown,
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
