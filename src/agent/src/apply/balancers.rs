//! Keeps the add-ons off the balancers while a Node has none. An add-on has one manifest for all
//! nodes, and on such a node it would not reach the API at all. A Node whose kubelet has gone silent
//! does not count, because one forgotten Node would otherwise tie every add-on to one controller.

use std::time::Duration;

use anyhow::{Context, Result};
use tracing::warn;

use glowplug_base::fetch::Backoff;
use glowplug_cluster::kube::balancer::NODE_LABEL;
use glowplug_cluster::kube::manifests::WITHOUT_BALANCER_FOLDER;

use super::Manifest;
use crate::api::{self, Api, segment};
use crate::objects::NodeList;
use crate::root::Root;

const MAX_NODES: usize = 100;

/// If a running Node has no balancer, replaces each manifest that depends on one.
pub fn bypass_if_missing(
    api: &dyn Api,
    root: &Root,
    objects: &mut [Manifest],
    timeout: Duration,
) -> Result<()> {
    let replacements = super::read(root, WITHOUT_BALANCER_FOLDER)?;
    if replacements.is_empty() {
        return Ok(());
    }
    let selector = segment(&format!("!{NODE_LABEL}"));
    let path = format!("/api/v1/nodes?limit={MAX_NODES}&labelSelector={selector}");
    let without_balancer = Backoff::new(timeout)
        .retry("the API server", || api::read::<NodeList>(api, &path))
        .context("listing the Nodes that have no balancer")?;
    let nodes = without_balancer.unwrap_or_default().items;
    // The list may be incomplete if it is full.
    let is_full = nodes.len() == MAX_NODES;
    let Some(node) = nodes.iter().find(|node| is_full || !node.is_silent()) else {
        return Ok(());
    };
    warn!(
        "the add-ons do not use the balancers yet, because the Node {} has none; they will once it is upgraded or deleted, and glowplug apply runs again",
        node.metadata.name
    );
    for replacement in replacements {
        let (kind, name) = (
            &replacement.summary.kind,
            &replacement.summary.metadata.name,
        );
        let is_replaced = |object: &&mut Manifest| !object.is_extra && object.is(kind, name);
        if let Some(object) = objects.iter_mut().find(is_replaced) {
            *object = replacement;
        }
    }
    Ok(())
}
