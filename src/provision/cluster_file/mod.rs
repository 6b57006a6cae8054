//! The cluster file: node settings, Typhoon's variables, and the machines.
//!
//! `Cluster::parse` reports every mistake with its line. It reads the files of snippets and of
//! manifests, and no others.

mod api_address;
mod exposure;
mod flow_lists;
mod machines;
mod manifests;
pub mod provisioning;
pub mod served;
mod snippets;
mod typhoon;

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};
use tracing::warn;

use crate::kube::defaults::{Baseline, Defaults};
use crate::kube::names;
use crate::kube::upgrade::Facts;
use crate::node::settings::{self, NodeSettings, versions};
use crate::pki::settings::IssuerSettings;
use crate::text;
use crate::yaml::{self, Content, Field, Fields, Report};
use flow_lists::TightCommas;
pub use machines::Machine;
use provisioning::Provisioning;
use served::{Served, ServedBy};
use snippets::Translate;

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
    pub node: NodeSettings,
    /// The node settings as they were written: those of every role, and a controller's own.
    pub shared_settings: Map<String, Value>,
    pub controller_settings: Map<String, Value>,
}

/// What the meaning of a cluster file depends on.
pub struct Reading<'a> {
    pub by: ServedBy,
    /// The cluster's versions at its first use. None for a new cluster.
    pub recorded: Option<&'a Baseline>,
    /// It is told of each other file before that is read.
    pub note: &'a dyn Fn(&Path),
}

impl<'a> Reading<'a> {
    pub fn for_matchbox(allows_secrets: bool, recorded: Option<&'a Baseline>) -> Self {
        Self {
            by: ServedBy::Matchbox { allows_secrets },
            recorded,
            note: &|_| (),
        }
    }
}

impl Cluster {
    /// Other files lie in `folder`.
    pub fn parse(bytes: &[u8], folder: &Path, reading: &Reading<'_>) -> Result<Self> {
        let Reading { by, note, .. } = *reading;
        let source = text::decode(bytes)?;
        let tree = yaml::parse(source)?;
        let report = Report::default();
        let translate = |field: &Field<'_>, read_by| {
            field.check(snippets::load(field, folder, by.exposure(), read_by, note))
        };
        report.conclude(report.top(&tree).fields(|fields| {
            exposure::refuse_secrets(&fields.whole, by);
            let mut cluster = Self::read(fields, reading, &translate, &TightCommas::of(source))?;
            if let Some((controller, field)) = cluster
                .node
                .controller
                .as_mut()
                .zip(fields.get("extra_manifests"))
            {
                let all = &mut controller.extra_manifests;
                let embedded = field.check(manifests::embed(all, folder, by.exposure(), note))?;
                cluster
                    .controller_settings
                    .insert("extra_manifests".into(), embedded);
            }
            Some(cluster)
        }))
    }

    /// Of a controller, if it has any.
    pub fn facts(&self) -> Facts {
        let has_controllers = self.machines.first().is_some_and(|own| own.is_controller);
        let mut facts = self.node.facts("", has_controllers);
        facts.fixed.retain(|key, _| key != "node_name");
        facts
    }

    fn read(
        fields: &mut Fields<'_>,
        reading: &Reading<'_>,
        translate: &Translate<'_>,
        commas: &TightCommas<'_>,
    ) -> Option<Self> {
        let name = fields
            .require("cluster_name")
            .and_then(|field| field.parse(names::dns_name));
        let (served, endpoint) = Served::read(fields, reading.by);
        fields.require("ssh_authorized_key");
        let defaults = Provisioning::default().overridden(fields, commas);
        let machines = machines::read(fields, &defaults, served.as_ref(), translate, commas);
        let members = machines
            .iter()
            .filter(|machine| machine.is_controller)
            .map(|machine| machine.member.clone())
            .collect();
        let baseline = versions::read(fields, reading.recorded);
        if served.is_none() {
            warn_of_implied_versions(fields, &baseline);
        }
        let has_own_kubelet = fields
            .get("downloads")
            .is_some_and(|field| field.node.get("kubelet").is_some());
        settings::check_feature_gates(
            fields,
            (!has_own_kubelet).then_some(&baseline.kubernetes_version),
        );
        let server = api_address::read(fields, &machines);
        let fallback = served.as_ref().map(|_| IssuerSettings::this_server());
        let node =
            NodeSettings::read_shared(fields, server.clone(), Some(members), &baseline, fallback);
        for (node, own) in node
            .iter()
            .flat_map(|node| machines.iter().map(move |own| (node, own)))
        {
            let checked = node.networks.check(&own.node_ips, own.is_controller);
            if let Err(error) = checked {
                fields.whole.reject_at(
                    own.line,
                    format_args!("{}: node_ip: {error}", own.member.name),
                );
            }
        }
        typhoon::check_others(
            fields,
            node.as_ref()
                .map_or("cluster.local", |node| &node.kubelet.cluster_domain),
        );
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
