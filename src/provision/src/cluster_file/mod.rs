//! Parses the cluster file, which holds node settings, Typhoon's variables, and the machines.
//!
//! `Cluster::parse` reports every mistake with its line number. The only other files that it reads
//! are snippets, manifests and CA certificates.

mod add_ons;
mod addresses;
mod api_address;
pub mod backups;
pub mod bmc;
mod classes;
mod exposure;
mod flow_lists;
mod hosts;
mod inherited_arguments;
mod layers;
mod machine_settings;
mod machines;
mod manifests;
mod network;
mod outbound;
pub mod provisioning;
mod reading;
mod registries;
mod reserved_names;
pub mod served;
mod snippets;
mod ssh_keys;
mod typhoon;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use glowplug_agent::issuer::settings::IssuerSettings;
use glowplug_agent::settings::downloads::Download;
use glowplug_agent::settings::manifests::Manifest;
use glowplug_agent::settings::{self, ApiAccess, NodeSettings, versions};
use glowplug_base::text;
use glowplug_base::yaml::{self, Content, Field, Fields, Report};
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::manifests::documents;
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::kube::{images, names};

use machine_settings::PendingSettings;
pub use machines::Machine;
use provisioning::Provisioning;
use reading::Sources;
pub use reading::{Includes, OnDisk, ReadOptions};
use served::Served;
pub use snippets::check as check_snippet;

pub const MAX_CLUSTER_BYTES: u64 = 32 << 20;

pub struct Cluster {
    pub name: String,
    /// The HTTP endpoint that machines boot from, without a trailing slash.
    pub endpoint: String,
    /// The server's settings, if glowplug-server serves this cluster.
    pub served: Option<Served>,
    /// The controllers, followed by the workers.
    pub machines: Vec<Machine>,
    /// The kernel arguments of a machine that does not set its own.
    pub kernel_args: Vec<String>,
    pub secure_boot: bool,
    /// The text of /etc/hosts, for the machines that are to get one.
    pub hosts: String,
    pub node: NodeSettings,
    /// The node settings for every role, as written in the file.
    pub shared_settings: Map<String, Value>,
    /// The node settings that only controllers get, as written in the file.
    pub controller_settings: Map<String, Value>,
    /// What `parse` accepted but found suspect, for the caller to show.
    pub warnings: Vec<String>,
}

/// Returns whether the file is meant for glowplug-server. An invalid file gives `false`, and
/// `Cluster::parse` then reports the error.
pub fn is_for_server(bytes: &[u8]) -> bool {
    let tree = text::decode(bytes).and_then(yaml::parse);
    tree.is_ok_and(|tree| tree.get("server_address").is_some())
}

impl Cluster {
    /// Parses a cluster file. Paths in it are relative to `folder`.
    pub fn parse(bytes: &[u8], folder: &Path, reading: &ReadOptions<'_>) -> Result<Self> {
        let ReadOptions { by, includes, .. } = *reading;
        let source = text::decode(bytes)?;
        let mut tree = yaml::parse(source)?;
        if let Content::Map(entries) = &mut tree.content {
            entries.retain(|(key, _)| !key.starts_with("x-"));
        }
        registries::embed_cas(&mut tree, folder, includes)?;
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
                let extra_manifests = &mut controller.extra_manifests;
                let embedded = field.check(manifests::embed(
                    extra_manifests,
                    folder,
                    by.exposure(),
                    includes,
                ))?;
                cluster
                    .controller_settings
                    .insert("extra_manifests".into(), embedded);
            }
            cluster.warnings = fields.warnings().take();
            Some(cluster)
        }))
    }

    pub fn has_controllers(&self) -> bool {
        (self.machines.first()).is_some_and(|machine| machine.is_controller)
    }

    /// Returns the node facts of a controller, or of a worker if the cluster has no controllers.
    pub fn facts(&self) -> NodeFacts {
        let mut facts = self.node.facts("", self.has_controllers());
        facts.fixed.retain(|key, _| key != "node_name");
        facts
    }

    /// Returns a machine's node settings: its own and its classes' values merged over the
    /// cluster's.
    pub fn node_of<'a>(&'a self, machine: &'a Machine) -> &'a NodeSettings {
        let overrides = machine.node.as_ref();
        overrides.map_or(&self.node, |overrides| &overrides.settings)
    }

    /// Returns every container image that the cluster's own pods and its embedded manifests run.
    pub fn images(&self) -> Result<BTreeSet<String>> {
        let mut all = BTreeSet::from([images::SANDBOX.to_owned()]);
        let controllers = self.machines.iter().filter(|machine| machine.is_controller);
        for controller in controllers.flat_map(|machine| &self.node_of(machine).controller) {
            let lists = [
                images::of_control_plane,
                images::on_every_node,
                images::of_deployments,
            ];
            all.extend(lists.iter().flat_map(|list| list(&controller.plane)));
        }
        let controller = self
            .node
            .controller
            .iter()
            .filter(|_| self.has_controllers());
        for manifest in controller.flat_map(|controller| &controller.extra_manifests) {
            match manifest {
                Manifest::Text(text) => {
                    all.extend(documents::objects(text)?.iter().flat_map(images::in_object))
                }
                Manifest::Url { url, .. } => tracing::warn!(
                    "the images in {} are not listed; give that manifest as a file",
                    glowplug_base::fetch::redacted(url)
                ),
                Manifest::Path(_) | Manifest::Secret(_) => {}
            }
        }
        Ok(all)
    }

    pub fn downloads_of(&self, machine: &Machine) -> impl Iterator<Item = Download> + use<> {
        let downloads = self.node_of(machine).downloads.iter();
        let needed = downloads.filter(|download| download.is_for(machine.is_controller));
        Vec::from_iter(
            needed.map(|download| download.for_architecture(machine.provisioning.os.architecture)),
        )
        .into_iter()
    }

    pub fn machine(&self, name: &str) -> Result<&Machine> {
        let name = name.trim().to_lowercase();
        let machines = || self.machines.iter();
        let matching = machines().find(|machine| machine.member.name == name);
        let matching =
            matching.or_else(|| machines().find(|machine| machine.member.domain == name));
        matching.with_context(|| {
            let closest = text::closest(
                &name,
                machines().map(|machine| machine.member.name.as_str()),
            );
            let hint = closest.map(|closest| format!("; did you mean {closest}?"));
            let (name, hint) = (text::excerpt(&name), hint.unwrap_or_default());
            format!("no machine has the name {name}{hint}")
        })
    }

    fn read(fields: &mut Fields<'_>, sources: &Sources<'_>) -> Option<Self> {
        let reading = sources.reading;
        let name = fields
            .require("cluster_name")
            .and_then(|field| field.parse(names::dns_name));
        let (served, endpoint) = Served::read(fields, reading.by, sources.folder);
        // Without the server, SSH is the only way to give a machine its secrets.
        if served.is_none() {
            fields.require("ssh_authorized_key");
        }
        sources.commas.check_kernel_args(&fields.whole);
        let defaults = Provisioning::default().overridden(fields, sources);
        let mut pending = PendingSettings::default();
        let listed = machines::read(fields, &defaults, served.as_ref(), sources, &mut pending);
        let (mut machines, indexes): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
        let members = machines
            .iter()
            .filter(|machine| machine.is_controller)
            .map(|machine| machine.member.clone())
            .collect();
        let baseline = versions::read(fields, reading.recorded, Defaults::NEWEST);
        if served.is_none() {
            warn_of_implied_versions(fields, &baseline);
        }
        let server = api_address::read(fields, &machines);
        let fallback = served.as_ref().map(|_| IssuerSettings::this_server());
        let node = NodeSettings::read_shared(
            fields,
            ApiAccess {
                master_address: server.clone(),
                ..ApiAccess::default()
            },
            Some(members),
            &baseline,
            fallback,
            None,
        );
        if let Some(node) = &node {
            let resolved = pending.resolve(fields.whole.node, node, served.is_some());
            for (machine, index) in machines.iter_mut().zip(indexes) {
                machine.node = index.and_then(|index| resolved[index].clone());
            }
        }
        typhoon::check_others(fields);
        let provisionings = Vec::from_iter(machines.iter().map(|machine| &machine.provisioning));
        provisioning::check_channels_are_used(fields, &provisionings);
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
        let mut cluster = Self {
            name,
            endpoint,
            served,
            machines,
            kernel_args,
            secure_boot: defaults.secure_boot,
            hosts: String::new(),
            node,
            shared_settings,
            controller_settings,
            warnings: Vec::new(),
        };
        addresses::resolve(fields, &mut cluster, reading.recorded.is_some());
        api_address::list_backends(&mut cluster);
        let (controller, machines) = (cluster.node.controller.as_ref(), &cluster.machines);
        if let Some(controller) = controller.filter(|_| cluster.has_controllers()) {
            reserved_names::check(fields, &controller.plane, machines);
            add_ons::warn_of_old_cilium(fields, &controller.plane, machines);
            let field = fields.get("pod_cidr").unwrap_or(fields.whole.clone());
            field.check(settings::network::check_room_for(
                machines.len(),
                &controller.plane,
            ));
        }
        Some(cluster)
    }
}

/// Warns about versions that come only from the output folder's record. Rendering into another
/// folder would give the cluster different versions.
fn warn_of_implied_versions(fields: &mut Fields<'_>, baseline: &Baseline) {
    let default_version = baseline.defaults.baseline().kubernetes_version;
    for (key, value, is_default) in [
        (
            "defaults",
            baseline.defaults.name(),
            baseline.defaults == Defaults::NEWEST,
        ),
        (
            "kubernetes_version",
            &baseline.kubernetes_version,
            baseline.kubernetes_version == default_version,
        ),
    ] {
        if !is_default && fields.get(key).is_none() {
            fields.warnings().add(format_args!(
                "this cluster keeps `{key}: {value}`, as it was last rendered; put that in its file"
            ));
        }
    }
}

/// Warns about relative paths that are not resolved against the cluster file's folder. Snippet
/// paths are resolved against it, so users easily assume that these are too.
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
            fields.warnings().add(format_args!(
                "line {}: {key} is not resolved against the cluster file's folder; make it absolute",
                field.node.line));
        } else if is_relative && (key.ends_with("_file") || key == "dir") {
            fields.warnings().add(format_args!(
                "line {}: {key} is a path on the node, and render does not deliver the file; make it absolute",
                field.node.line));
        }
    }
}
