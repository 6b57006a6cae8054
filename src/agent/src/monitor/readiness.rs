//! Asks the API whether this node's Node is Ready.

use std::time::{Duration, Instant};

use anyhow::Result;

use glowplug_base::fetch::without_logins;

use crate::api::{Api, Client, User};
use crate::objects::Node;
use crate::root::Root;

/// A client is kept this long, to save the API server a TLS handshake for each read. It is then
/// replaced, because the kubelet's certificate may have been renewed.
const CLIENT_LIFETIME: Duration = Duration::from_secs(600);

#[derive(PartialEq, Eq)]
pub enum Readiness {
    Ready,
    NotReady(String),
}

pub struct NodeReader {
    root: Root,
    client: Option<(Client, Instant)>,
}

impl NodeReader {
    pub fn new(root: Root) -> Self {
        Self { root, client: None }
    }

    /// Also returns the Node, if the API has it.
    pub fn read(&mut self, name: &str) -> (Readiness, Option<Node>) {
        let node = match self.get(name) {
            Ok(Some(node)) => node,
            Ok(None) => {
                let reason = "the kubelet has not registered its Node".to_owned();
                return (Readiness::NotReady(reason), None);
            }
            Err(error) => {
                let reason = format!("it cannot read its Node from the API: {error:#}");
                return (Readiness::NotReady(without_logins(&reason)), None);
            }
        };
        let readiness = match node.status.conditions.ready_message() {
            _ if node.is_ready() => Readiness::Ready,
            "" => Readiness::NotReady("its Node is not Ready".to_owned()),
            message => Readiness::NotReady(format!("its Node is not Ready: {message}")),
        };
        (readiness, Some(node))
    }

    fn get(&mut self, name: &str) -> Result<Option<Node>> {
        // If the kept connection fails, a new one is tried at once, since it may reach another
        // controller.
        if let Some((client, opened_at)) = &self.client
            && opened_at.elapsed() < CLIENT_LIFETIME
            && let Ok(node) = client.node(name)
        {
            return Ok(node);
        }
        self.client = None;
        let client = Client::open(&self.root, User::Kubelet)?.with_short_timeout();
        let node = client.node(name)?;
        self.client = Some((client, Instant::now()));
        Ok(node)
    }
}
