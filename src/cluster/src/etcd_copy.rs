//! What the server knows about one machine's copy of etcd's data.

use serde::{Deserialize, Serialize};

/// The state of a machine's etcd data. The variants are in the order that a machine goes through
/// them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EtcdCopy {
    /// The machine has never had etcd data.
    Absent,
    /// The machine is a controller that may run etcd, but it has not reported whether it does.
    Unknown,
    /// The server has allowed the machine to start a new etcd cluster, and the machine has not yet
    /// reported that it did.
    Starting,
    Held,
    /// The machine had, or may have had, etcd data on a disk that is gone. etcd may still count the
    /// machine as a member.
    Lost,
}

/// The health of an etcd member, as its controller reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EtcdHealth {
    /// The member answers quorum reads. `voters` is the number of voting members in the cluster.
    Serving { voters: u8 },
    /// The member is down, has no quorum, or is still a learner.
    NotServing,
    /// The member answers quorum reads, but the cluster refuses writes because of this alarm.
    Alarm(EtcdAlarm),
}

/// An alarm that one member of etcd raises for the whole cluster. The more serious alarm compares
/// as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EtcdAlarm {
    NoSpace,
    Corrupt,
}

impl EtcdAlarm {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSpace => "NOSPACE",
            Self::Corrupt => "CORRUPT",
        }
    }
}

#[derive(Clone, Copy)]
pub enum EtcdEvent {
    /// The machine has, or may have, a controller's certificates.
    MayRun,
    /// The node has reported whether it holds etcd data.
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
