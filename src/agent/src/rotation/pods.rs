//! Finds the pods that may still hold an old CA or token, and restarts them a few at a time.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use anyhow::Result;

use glowplug_base::fetch::RetryError;
use glowplug_base::text;
use glowplug_cluster::node_task::OldPods;

use super::TIME_SLICE;
use crate::api::{self, Client, User};
use crate::objects::{Node, Pod};
use crate::root::Root;
use crate::upgrade::drain;

/// Of a workload's pods, one in this many may be restarting at once.
const SHARE: usize = 10;

struct Selection<'a> {
    old: Vec<&'a Pod>,
    to_evict: Vec<&'a Pod>,
    waiting_for: Option<String>,
}

/// Picks the pods to evict now. A workload loses more pods only as their replacements become ready,
/// whether or not it has a disruption budget. `cutoff` is in RFC 3339, which sorts as text.
fn select<'a>(pods: &'a [Pod], cutoff: &str) -> Selection<'a> {
    let is_old = |pod: &Pod| {
        let created = pod.metadata.creation_timestamp.as_deref();
        created.is_none_or(|created| created <= cutoff) && !pod.spec.node_name.is_empty()
    };
    let mut workloads = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in pods.iter().filter(|pod| pod.has_api_credentials()) {
        let owner = pod.controller().map(|owner| &owner.uid);
        workloads.entry(owner).or_default().push(pod);
    }
    let (mut all_old, mut to_evict, mut waiting_for) = (Vec::new(), Vec::new(), None);
    for (owner, pods) in workloads {
        let (old, others): (Vec<&Pod>, Vec<&Pod>) =
            (pods.iter()).partition(|pod| is_old(pod) && !pod.is_terminating());
        all_old.extend(&old);
        let Some(first) = old.first() else {
            continue;
        };
        if owner.is_none() {
            waiting_for = Some(format!(
                "the pod {} has no controller to recreate it; delete it, or pass --keep-pods",
                first.label()
            ));
            continue;
        }
        let restarting = Vec::from_iter(
            others
                .iter()
                .filter(|pod| pod.is_terminating() || !pod.is_ready()),
        );
        let room = (pods.len() / SHARE).max(1).saturating_sub(restarting.len());
        if let Some(pod) = restarting.first().filter(|_| room == 0) {
            waiting_for.get_or_insert(format!("the pod {} is not ready", pod.label()));
        }
        to_evict.extend(old.iter().take(room));
    }
    Selection {
        old: all_old,
        to_evict,
        waiting_for,
    }
}

/// Lists the pods that are older than `age_seconds`. If it `evicts`, it also takes their restart one
/// step further. Pods on Nodes that are not ready are left out, because nothing would restart them.
pub fn find_old(age_seconds: u32, evicts: bool, root: &Root) -> Result<OldPods> {
    let cutoff = text::date(text::unix_now() - i64::from(age_seconds));
    let api = Client::open(root, User::Admin)?;
    let mut nodes: Vec<Node> = api::read_all(&api, "/api/v1/nodes")?;
    nodes.retain(Node::is_ready);
    let ready: HashSet<_> = nodes.iter().map(|node| &node.metadata.name).collect();
    let unfinished = "/api/v1/pods?fieldSelector=status.phase!%3DSucceeded,status.phase!%3DFailed";
    let mut pods: Vec<Pod> = api::read_all(&api, unfinished)?;
    pods.retain(|pod| pod.spec.node_name.is_empty() || ready.contains(&pod.spec.node_name));
    let (mut selection, started) = (select(&pods, &cutoff), Instant::now());
    let has_time = |_: &&&Pod| evicts && started.elapsed() < TIME_SLICE;
    for pod in selection.to_evict.iter().take_while(has_time) {
        match drain::evict(&api, pod) {
            Err(RetryError::Transient(cause, _)) => selection.waiting_for = Some(cause.to_string()),
            outcome => outcome?,
        }
    }
    let listed = selection.old.iter().take(OldPods::MAX_NAMES);
    Ok(OldPods {
        count: selection.old.len(),
        names: listed.map(|pod| pod.label()).collect(),
        waiting_for: selection.waiting_for.filter(|_| evicts),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::read_or_default;

    /// `o` is an old pod, `n` a new one that is ready, `s` a new one that is starting, `t` an old one
    /// that is terminating, `b` an old one with no owner, and `x` an old one with no token.
    fn evicted(letters: &str) -> (usize, Vec<String>) {
        let pod = |(index, letter): (usize, char)| {
            let owners = match letter {
                'b' => json!([]),
                _ => json!([{ "kind": "ReplicaSet", "controller": true, "uid": "web" }]),
            };
            let source = if letter == 'x' {
                "downwardAPI"
            } else {
                "serviceAccountToken"
            };
            read_or_default(&json!({
                "metadata": {
                    "name": index.to_string(),
                    "ownerReferences": owners,
                    "creationTimestamp": if "ns".contains(letter) { "2027-02" } else { "2026" },
                    "deletionTimestamp": (letter == 't').then_some("2027"),
                },
                "spec": { "nodeName": "w1", "volumes": [{ "projected": { "sources": [{ source: {} }] } }] },
                "status": { "conditions": [{ "type": "Ready", "status": if letter == 's' { "False" } else { "True" } }] },
            }))
        };
        let pods: Vec<Pod> = letters.chars().enumerate().map(pod).collect();
        let selection = select(&pods, "2027-01");
        let names = selection
            .to_evict
            .iter()
            .map(|pod| pod.metadata.name.clone());
        (selection.old.len(), names.collect())
    }

    #[test]
    fn a_workload_restarts_a_tenth_at_a_time_and_waits_for_the_replacements() {
        assert_eq!(evicted("ooo"), (3, vec!["0".into()]));
        assert_eq!(evicted("noo"), (2, vec!["1".into()]));
        assert_eq!(evicted("soo"), (2, vec![]));
        assert_eq!(evicted("too"), (2, vec![]));
        assert_eq!(evicted("bxn"), (1, vec![]));
        assert_eq!(evicted(&"o".repeat(30)).1.len(), 3);
    }
}
