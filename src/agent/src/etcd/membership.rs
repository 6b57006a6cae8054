//! The rules for when a member may start, and when one may be stopped or removed. This module does
//! no I/O.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(alias = "ID", deserialize_with = "super::gateway::integer")]
    pub id: u64,
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    /// A member announces its client URLs through the Raft log, so having any proves that the
    /// cluster once had a quorum.
    #[serde(rename = "clientURLs")]
    pub client_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

impl Member {
    pub fn has_started(&self) -> bool {
        !self.client_urls.is_empty()
    }

    pub fn is_at(&self, peer_url: &str) -> bool {
        self.peer_urls.iter().any(|url| url == peer_url)
    }

    /// Returns the member's name, or else its id. A newly added member has no name until it starts.
    pub fn label(&self) -> String {
        match self.name.as_str() {
            "" => format!("{:x}", self.id),
            name => name.to_owned(),
        }
    }
}

/// The result of asking another controller's peer port for its member list.
#[derive(Clone, Debug)]
pub enum PeerProbe {
    Members(Vec<Member>),
    /// The host refuses the connection.
    NoEtcd,
    /// The probe failed for this reason.
    Unknown(String),
}

impl PeerProbe {
    pub fn members(&self) -> Option<&[Member]> {
        match self {
            Self::Members(members) => Some(members),
            Self::NoEtcd | Self::Unknown(_) => None,
        }
    }
}

/// What glowplug-server knows about the cluster's etcd.
#[derive(Clone, Debug, Default)]
pub enum ServerView {
    /// This node has no server, or the server does not know of every controller.
    #[default]
    Unknown,
    NeverHadEtcd,
    HasHadEtcd,
    /// This node has a server, but asking it failed for this reason.
    Unreachable(String),
}

/// What is known about earlier clusters, apart from the probes.
#[derive(Clone, Default)]
pub struct History {
    /// This machine has been a member, or its settings say that the cluster exists.
    pub knows_of_cluster: bool,
    /// This machine has seen another controller with data.
    pub has_seen_cluster: bool,
    pub server: ServerView,
    /// The operator has confirmed, with `etcd join --new`, that there is no cluster.
    pub may_start_empty: bool,
}

#[derive(Debug)]
pub enum Start {
    New,
    /// Join the cluster of these members, which has a place reserved for this one.
    Existing(Vec<Member>),
}

/// Decides how a member with no data starts when no other member has a quorum.
pub fn start_without_quorum(
    peer_url: &str,
    others: &[PeerProbe],
    history: History,
) -> Result<Start> {
    let lists: Vec<_> = others.iter().filter_map(PeerProbe::members).collect();
    let awaits_this_member = |members: &&[Member]| {
        members
            .iter()
            .any(|member| member.is_at(peer_url) && !member.has_started())
    };
    ensure!(
        lists.iter().all(awaits_this_member),
        "another controller has etcd data but no quorum; bring the others back, or run glowplug etcd restore there"
    );
    if let Some(&members) = lists
        .iter()
        .find(|members| members.iter().any(Member::has_started))
    {
        return Ok(Start::Existing(members.to_vec()));
    }
    if history.may_start_empty {
        return Ok(Start::New);
    }
    let unknown = others.iter().find_map(|probe| match probe {
        PeerProbe::Unknown(cause) => Some(cause),
        _ => None,
    });
    let reason = match (&history.server, unknown) {
        _ if history.knows_of_cluster => {
            "a cluster existed before, but none of its members answers".to_owned()
        }
        (ServerView::Unreachable(cause), _) => {
            format!("the server cannot be asked whether a cluster existed before ({cause})")
        }
        // Another controller was allowed to start the cluster, and waits for this one. The server
        // may already have heard of that controller's data.
        _ if !lists.is_empty() => return Ok(Start::New),
        (ServerView::HasHadEtcd, _) => {
            "the server knows of a cluster, but none of its members answers".to_owned()
        }
        (ServerView::Unknown, _) if history.has_seen_cluster => {
            "another controller had etcd data, but no longer answers".to_owned()
        }
        (ServerView::Unknown, Some(cause)) => format!("{cause}, and it may hold a cluster"),
        (ServerView::Unknown | ServerView::NeverHadEtcd, _) => return Ok(Start::New),
    };
    bail!(
        "{reason}; etcd waits until that changes, or until you run glowplug etcd restore FILE, or glowplug etcd join --new for an empty cluster"
    )
}

/// Returns the member whose controller defragments every member. It is the first voting member by
/// name. Because only one controller does this, no two members are ever defragmented at once. A
/// lock in etcd would not do, because a full etcd refuses to write one.
pub fn defragmenter(members: &[Member]) -> Option<&Member> {
    let voters = members.iter().filter(|member| !member.is_learner);
    voters.min_by_key(|member| (member.name.is_empty(), &member.name, member.id))
}

/// Fails unless the cluster keeps its quorum while member `id` is down. Each member is paired with
/// whether it is healthy.
pub fn check_quorum_without(members: &[(Member, bool)], id: u64) -> Result<()> {
    let voters = || members.iter().filter(|(member, _)| !member.is_learner);
    let healthy_others = voters()
        .filter(|(member, is_healthy)| member.id != id && *is_healthy)
        .count();
    let (count, quorum) = (voters().count(), voters().count() / 2 + 1);
    ensure!(
        healthy_others >= quorum,
        "etcd needs {quorum} of its {count} voting members, and only {healthy_others} other(s) are healthy"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::ServerView::*;
    use super::*;

    /// Builds one member for each letter: Started, Unstarted, Healthy or Learner. The first is the
    /// local member.
    fn members(states: &str) -> Vec<Member> {
        let member = |(id, state): (u64, char)| Member {
            id,
            peer_urls: vec![format!("peer{id}")],
            client_urls: Vec::from_iter((state != 'U').then(String::new)),
            is_learner: state == 'L',
            ..Member::default()
        };
        (0..).zip(states.chars()).map(member).collect()
    }

    #[test]
    fn a_blank_member_starts_a_cluster_only_where_there_can_be_none() {
        let (blank, away) = (PeerProbe::NoEtcd, PeerProbe::Unknown("away".into()));
        let seen = |states| PeerProbe::Members(members(states));
        let history = |knows_of_cluster, server, may_start_empty| History {
            knows_of_cluster,
            server,
            may_start_empty,
            has_seen_cluster: false,
        };
        let none = History::default;
        let silent = || Unreachable("refused".into());
        for (other, history, outcome) in [
            (blank.clone(), none(), "New"),
            (away.clone(), none(), "may hold a cluster"),
            (away.clone(), history(false, NeverHadEtcd, false), "New"),
            (away.clone(), history(true, HasHadEtcd, true), "New"),
            (
                blank.clone(),
                history(false, HasHadEtcd, false),
                "the server knows",
            ),
            (
                blank.clone(),
                history(true, NeverHadEtcd, false),
                "existed before",
            ),
            (
                blank.clone(),
                history(false, silent(), false),
                "cannot be asked",
            ),
            (blank.clone(), history(false, silent(), true), "New"),
            (
                seen("UUU"),
                history(false, silent(), false),
                "cannot be asked",
            ),
            (seen("UUU"), history(false, HasHadEtcd, false), "New"),
            (seen("UUU"), history(true, Unknown, false), "existed before"),
            (seen("USS"), none(), "Existing"),
            (seen("SSS"), history(false, NeverHadEtcd, true), "no quorum"),
            (
                PeerProbe::Members(members("UU")[1..].to_vec()),
                none(),
                "no quorum",
            ),
        ] {
            let start = start_without_quorum("peer0", &[blank.clone(), other.clone()], history);
            let message =
                start.map_or_else(|error| error.to_string(), |start| format!("{start:?}"));
            assert!(message.contains(outcome), "{other:?}: {message}");
        }
    }

    #[test]
    fn a_member_may_stop_only_if_the_others_keep_a_quorum() {
        for (states, is_spare) in [
            ("SHH", true),
            ("HHS", false),
            ("SH", false),
            ("HHL", false),
            ("LH", true),
            ("SHHHS", true),
            ("SHHS", false),
        ] {
            let health = states.chars().map(|state| "HL".contains(state));
            let members: Vec<_> = members(states).into_iter().zip(health).collect();
            assert_eq!(
                check_quorum_without(&members, 0).is_ok(),
                is_spare,
                "{states}"
            );
        }
    }
}
