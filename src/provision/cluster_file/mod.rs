//! The cluster file: node settings, Typhoon's variables, and the machines.
//!
//! `Cluster::parse` reports every mistake with its line. It reads snippets' files, and no others.

mod api_address;
pub mod downloads;
mod exposure;
mod flow_lists;
mod machines;
pub mod provisioning;
pub mod served;
mod snippets;
mod typhoon;

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};
use tracing::warn;

use crate::kube::names;
use crate::node::settings::{self, NodeSettings, controller};
use crate::pki::settings::IssuerSettings;
use crate::text;
use crate::yaml::{self, Content, Field, Fields, Report};
use downloads::Download;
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
    pub downloads: Vec<Download>,
    pub node: NodeSettings,
    /// The node settings as they were written: those of every role, and a controller's own.
    pub shared_settings: Map<String, Value>,
    pub controller_settings: Map<String, Value>,
}

impl Cluster {
    /// Snippets' files lie in `folder`, and `note` is told of each before it is read.
    pub fn parse(bytes: &[u8], folder: &Path, by: ServedBy, note: &dyn Fn(&Path)) -> Result<Self> {
        let source = text::decode(bytes)?;
        let tree = yaml::parse(source)?;
        let report = Report::default();
        let translate = |field: &Field<'_>, read_by| {
            field.check(snippets::load(field, folder, by.exposure(), read_by, note))
        };
        report.conclude(report.top(&tree).fields(|fields| {
            exposure::refuse_secrets(&fields.whole, by);
            Self::read(fields, by, &translate, &TightCommas::of(source))
        }))
    }

    fn read(
        fields: &mut Fields<'_>,
        by: ServedBy,
        translate: &Translate<'_>,
        commas: &TightCommas<'_>,
    ) -> Option<Self> {
        let name = fields
            .require("cluster_name")
            .and_then(|field| field.parse(names::dns_name));
        let (served, endpoint) = Served::read(fields, by);
        fields.require("ssh_authorized_key");
        let defaults = Provisioning::default().overridden(fields, commas);
        let machines = machines::read(fields, &defaults, served.as_ref(), translate, commas);
        let members = machines
            .iter()
            .filter(|machine| machine.is_controller)
            .map(|machine| machine.member.clone())
            .collect();
        let version = controller::kubernetes_version(fields);
        let has_own_kubelet = fields
            .get("downloads")
            .is_some_and(|field| field.node.get("kubelet").is_some());
        settings::check_feature_gates(fields, (!has_own_kubelet).then_some(&version));
        let downloads = downloads::read(fields, &version);
        let server = api_address::read(fields, &machines);
        let fallback = served.as_ref().map(|_| IssuerSettings::this_server());
        let node =
            NodeSettings::read_shared(fields, server.clone(), Some(members), &version, fallback);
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
            downloads,
            node,
            shared_settings,
            controller_settings,
        })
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
