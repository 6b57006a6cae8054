//! The cluster file: node settings, Typhoon's variables, and the machines.
//!
//! `Cluster::parse` reports every mistake with its line. It reads the files of snippets,
//! manifests and CAs, and no others.

mod api_address;
mod classes;
mod exposure;
mod flow_lists;
mod layers;
mod machines;
mod manifests;
mod network;
mod outbound;
mod own_node;
pub mod provisioning;
mod reading;
mod reserved_names;
pub mod served;
mod snippets;
mod typhoon;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tracing::warn;

use glowplug_agent::issuer::settings::IssuerSettings;
use glowplug_agent::settings::downloads::Download;
use glowplug_agent::settings::{self, NodeSettings, versions};
use glowplug_base::text;
use glowplug_base::yaml::{self, Content, Field, Fields, Report};
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::names;
use glowplug_cluster::kube::upgrade::NodeFacts;

pub use machines::Machine;
use own_node::Pending;
use provisioning::Provisioning;
use reading::Sources;
pub use reading::{Includes, OnDisk, ReadOptions};
use served::Served;
pub use snippets::check as check_snippet;

pub const MAX_CLUSTER_BYTES: u64 = 32 << 20;

pub struct Cluster {
    pub name: String,
    /// With no final slash.
    pub endpoint: String,
    /// Set if glowplug-server serves it.
    pub served: Option<Served>,
    /// The controllers, then the workers.
    pub machines: Vec<Machine>,
    /// Those of a machine that has none of its own.
    pub kernel_args: Vec<String>,
    pub secure_boot: bool,
    pub node: NodeSettings,
    /// The node settings as they were written: those of every role, and a controller's own.
    pub shared_settings: Map<String, Value>,
    pub controller_settings: Map<String, Value>,
}

/// A file that cannot be read is for `Cluster::parse` to explain.
pub fn is_for_server(bytes: &[u8]) -> bool {
    let tree = text::decode(bytes).and_then(yaml::parse);
    tree.is_ok_and(|tree| tree.get("server_address").is_some())
}

impl Cluster {
    /// Other files lie in `folder`.
    pub fn parse(bytes: &[u8], folder: &Path, reading: &ReadOptions<'_>) -> Result<Self> {
        let ReadOptions { by, includes, .. } = *reading;
        let source = text::decode(bytes)?;
        let mut tree = yaml::parse(source)?;
        if let Content::Map(entries) = &mut tree.content {
            entries.retain(|(key, _)| !key.starts_with("x-"));
        }
        let report = Report::default();
        let sources = Sources::new(source, folder, reading);
        report.conclude(report.top(&tree).fields(|fields| {
            exposure::refuse_secrets(&fields.whole, by);
            let mut cluster = Self::read(fields, &sources)?;
            if let Some((controller, field)) = cluster
                .node
                .controller
                .as_mut()
                .zip(fields.get("extra_manifests"))
            {
                let all = &mut controller.extra_manifests;
                let embedded =
                    field.check(manifests::embed(all, folder, by.exposure(), includes))?;
                cluster
                    .controller_settings
                    .insert("extra_manifests".into(), embedded);
            }
            Some(cluster)
        }))
    }

    /// Of a controller, if it has any.
    pub fn facts(&self) -> NodeFacts {
        let has_controllers = self.machines.first().is_some_and(|own| own.is_controller);
        let mut facts = self.node.facts("", has_controllers);
        facts.fixed.retain(|key, _| key != "node_name");
        facts
    }

    /// Those of its classes and its own, over the cluster's.
    pub fn node_of<'a>(&'a self, machine: &'a Machine) -> &'a NodeSettings {
        let own = machine.node.as_ref();
        own.map_or(&self.node, |own| &own.settings)
    }

    pub fn downloads_of(&self, machine: &Machine) -> impl Iterator<Item = Download> + use<> {
        let all = self.node_of(machine).downloads.iter();
        let own = all.filter(|own| own.is_for(machine.is_controller));
        Vec::from_iter(own.map(|own| own.on(machine.provisioning.os.architecture))).into_iter()
    }

    pub fn machine(&self, name: &str) -> Result<&Machine> {
        let name = name.trim().to_lowercase();
        let all = || self.machines.iter();
        let found = all().find(|own| own.member.name == name);
        let found = found.or_else(|| all().find(|own| own.member.domain == name));
        found.with_context(|| {
            let near = text::closest(&name, all().map(|own| own.member.name.as_str()));
            let hint = near.map(|near| format!("; did you mean {near}?"));
            let (name, hint) = (text::excerpt(&name), hint.unwrap_or_default());
            format!("no machine has the name {name}{hint}")
        })
    }

    fn read(fields: &mut Fields<'_>, sources: &Sources<'_>) -> Option<Self> {
        let reading = sources.reading;
        let name = fields
            .require("cluster_name")
            .and_then(|field| field.parse(names::dns_name));
        let (served, endpoint) = Served::read(fields, reading.by);
        fields.require("ssh_authorized_key");
        sources.commas.check_kernel_args(&fields.whole);
        let defaults = Provisioning::default().overridden(fields, sources);
        let mut pending = Pending::default();
        let listed = machines::read(fields, &defaults, served.as_ref(), sources, &mut pending);
        let (mut machines, places): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
        let members = machines
            .iter()
            .filter(|machine| machine.is_controller)
            .map(|machine| machine.member.clone())
            .collect();
        let baseline = versions::read(fields, reading.recorded, Defaults::NEWEST);
        if served.is_none() {
            warn_of_implied_versions(fields, &baseline);
        }
        own_node::check_feature_gates(fields, &baseline);
        let server = api_address::read(fields, &machines);
        let fallback = served.as_ref().map(|_| IssuerSettings::this_server());
        let node =
            NodeSettings::read_shared(fields, server.clone(), Some(members), &baseline, fallback);
        if let Some(node) = &node {
            let resolved = pending.resolve(fields.whole.node, node, served.is_some());
            for (own, place) in machines.iter_mut().zip(places) {
                own.node = place.and_then(|place| resolved[place].clone());
                if let Err(error) = node.networks.check(&own.node_ips, own.is_controller) {
                    let reason = format_args!("{}: node_ip: {error}", own.member.name);
                    fields.whole.reject_at(own.line, reason);
                }
            }
        }
        let controller = node.as_ref().and_then(|node| node.controller.as_ref());
        if let Some(controller) = controller.filter(|controller| !controller.members.is_empty()) {
            reserved_names::check(fields, &controller.plane, &machines);
        }
        typhoon::check_others(fields);
        let all = Vec::from_iter(machines.iter().map(|own| &own.provisioning));
        provisioning::check_channels_are_used(fields, &all);
        warn_of_relative_paths(fields, served.is_some());
        let (mut shared_settings, mut controller_settings) = (
            fields.as_written(&settings::SHARED_KEYS),
            fields.as_written(&settings::CONTROLLER_KEYS),
        );
        for key in served.iter().flat_map(|served| served.upstreams.keys()) {
            shared_settings.shift_remove(key);
            controller_settings.shift_remove(key);
        }
        api_address::tell_workers(server, &mut shared_settings);
        let (name, endpoint, node, kernel_args) = (name?, endpoint?, node?, defaults.kernel_args);
        Some(Self {
            name,
            endpoint,
            served,
            machines,
            kernel_args,
            secure_boot: defaults.secure_boot,
            node,
            shared_settings,
            controller_settings,
        })
    }
}

/// A render into another folder would give the cluster others.
fn warn_of_implied_versions(fields: &mut Fields<'_>, own: &Baseline) {
    let fresh = own.defaults.baseline().kubernetes_version;
    for (key, value, is_usual) in [
        (
            "defaults",
            own.defaults.name(),
            own.defaults == Defaults::NEWEST,
        ),
        (
            "kubernetes_version",
            &own.kubernetes_version,
            own.kubernetes_version == fresh,
        ),
    ] {
        if !is_usual && fields.get(key).is_none() {
            warn!(
                "this cluster keeps `{key}: {value}`, as it was last rendered; put that in its file"
            );
        }
    }
}

/// Snippets' paths are this machine's, so these are easily taken for such.
fn warn_of_relative_paths(fields: &mut Fields<'_>, is_served: bool) {
    let sections = ["cfssl", "etcd_cfssl", "secrets"].map(|key| fields.get(key));
    for (key, field) in sections
        .iter()
        .flatten()
        .filter(|section| section.is_map())
        .flat_map(Field::entries)
    {
        let Content::Scalar { text, .. } = &field.node.content else {
            continue;
        };
        let is_relative = !text.is_empty() && !text.starts_with('/');
        if is_relative && is_served && key.ends_with("_file") {
            warn!(
                "line {}: {key} does not start from the cluster file's folder; make it absolute",
                field.node.line
            );
        } else if is_relative && (key.ends_with("_file") || key == "dir") {
            warn!(
                "line {}: {key} is a path on the node, and render does not deliver the file; make it absolute",
                field.node.line
            );
        }
    }
}
