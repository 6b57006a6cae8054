//! What the server knows of one machine's copy of etcd's data.

use serde::{Deserialize, Serialize};

/// In the order in which a copy goes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EtcdCopy {
    /// It has never had one.
    Absent,
    /// It is a controller that may run etcd, and has not said.
    Unknown,
    /// It was told that it may start a new cluster, and has not said that it did.
    Starting,
    Held,
    /// It had one, or may have, on a disk that is gone. etcd may still count it as a member.
    Lost,
}

/// What a controller says of its running member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EtcdHealth {
    /// It reads through a quorum of so many voting members.
    Serving { voters: u8 },
    /// It is down, has no quorum, or is still a learner.
    NotServing,
}

#[derive(Clone, Copy)]
pub enum EtcdEvent {
    /// It has, or may have, a controller's certificates.
    MayRun,
    /// Its node has said whether it holds etcd's data.
    Reported(bool),
    ToldToStart,
    DiskReplaced,
}

impl EtcdCopy {
    pub fn apply(self, event: EtcdEvent) -> Self {
        match (self, event) {
            (_, EtcdEvent::Reported(true)) => Self::Held,
            (Self::Absent, EtcdEvent::MayRun) => Self::Unknown,
            (Self::Absent, EtcdEvent::ToldToStart) => Self::Starting,
            (Self::Absent, _) | (Self::Unknown, EtcdEvent::Reported(false)) => Self::Absent,
            (Self::Held, EtcdEvent::Reported(false)) | (_, EtcdEvent::DiskReplaced) => Self::Lost,
            (copy, _) => copy,
        }
    }

    pub fn may_exist(self) -> bool {
        matches!(self, Self::Unknown | Self::Starting | Self::Held)
    }
}
