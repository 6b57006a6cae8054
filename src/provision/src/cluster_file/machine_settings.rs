//! Reads the node settings in which a class or a machine overrides the cluster.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use glowplug_agent::issuer::settings::IssuerSettings;
use glowplug_agent::settings::{self, ApiAccess, NodeSettings, controller, versions};
use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::manifests;
use glowplug_cluster::kube::upgrade::{MAX_KUBELET_LAG, supports_kubelet};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::settings as table;
use glowplug_cluster::settings::{Scope, Setting};

use super::served::{Served, UPSTREAM_KEYS};

static CLUSTER_WIDE: LazyLock<Vec<&str>> = LazyLock::new(|| table::names(Setting::must_agree));
/// Most machines set these keys, so they are checked separately from the other node settings.
const LABEL_KEYS: [&str; 2] = ["node_labels", "node_taints"];
const VERSION_KEY: &str = "kubernetes_version";

/// The node settings that a class or a machine may override.
static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    table::names(|setting| setting.is_for_nodes() && setting.scope == Scope::Anywhere)
});

pub struct MachineSettings {
    pub settings: NodeSettings,
    /// The overridden keys that apply to every role.
    pub shared: Map<String, Value>,
    /// The overridden keys that apply only to a controller.
    pub of_controller: Map<String, Value>,
}

/// The overrides that can be validated only once the cluster's settings are known. Machines with
/// identical overrides share one entry.
#[derive(Default)]
pub struct PendingSettings<'a> {
    entries: Vec<(Field<'a>, Node, bool)>,
    indexes: HashMap<(String, bool), usize>,
}

impl<'a> PendingSettings<'a> {
    /// Takes the node settings out of `merged`, which holds the merged fields of `source`. If there
    /// are any, returns their index in the result of `resolve`.
    pub fn take(
        &mut self,
        source: &Field<'a>,
        merged: &mut Fields<'_>,
        is_controller: bool,
        served: Option<&Served>,
    ) -> Option<usize> {
        for field in CLUSTER_WIDE.iter().filter_map(|key| merged.get(key)) {
            field.reject("all nodes must agree on this; give it at the top of the file");
        }
        let mut overrides = Vec::new();
        for &key in KEYS.iter().filter(|key| !LABEL_KEYS.contains(key)) {
            let Some(field) = merged.get(key) else {
                continue;
            };
            let is_set_by_server =
                UPSTREAM_KEYS.contains(&key) || matches!(key, "server" | "kubeconfig");
            if is_set_by_server && served.is_some() {
                field.reject("the server signs for every node in the same way; leave it out here");
            } else if is_controller || !settings::CONTROLLER_KEYS.contains(&key) {
                overrides.push((key.to_owned(), field.node.clone()));
            }
        }
        if overrides.is_empty() {
            return None;
        }
        let overrides = Node {
            line: source.node.line,
            content: Content::Map(overrides),
        };
        // Both forms are compared, because quotes can change what the kubelet reads, and a number's
        // spelling can change what glowplug reads.
        let identity = format!(
            "{}{}",
            overrides.to_kubernetes_json(),
            overrides.to_json_texts()
        );
        let index = self.indexes.entry((identity, is_controller));
        Some(*index.or_insert_with(|| {
            self.entries
                .push((source.clone(), overrides, is_controller));
            self.entries.len() - 1
        }))
    }

    pub fn resolve(
        self,
        top: &Node,
        cluster: &NodeSettings,
        is_served: bool,
    ) -> Vec<Option<Arc<MachineSettings>>> {
        let resolve = |(source, overrides, is_controller): (Field<'_>, Node, bool)| {
            if is_controller && cluster.controller.is_none() {
                // The cluster's own controller settings have a mistake, which is already reported.
                return None;
            }
            let (shared, of_controller) = source.with_merged_node(&overrides).fields(|fields| {
                fields.get(VERSION_KEY);
                (
                    fields.as_written(&settings::SHARED_KEYS),
                    fields.as_written(&settings::CONTROLLER_KEYS),
                )
            });
            let combined = with_cluster_settings(top, overrides, is_controller);
            let settings = source.with_merged_node(&combined).fields(|fields| {
                let has_address = shared.contains_key("master_address");
                read(fields, cluster, is_controller, has_address, is_served)
            })?;
            Some(Arc::new(MachineSettings {
                settings,
                shared,
                of_controller,
            }))
        };
        self.entries.into_iter().map(resolve).collect()
    }
}

/// Adds the cluster's other node settings to the overrides. `extra_manifests` is left out, because
/// it is large and no node may override it.
fn with_cluster_settings(top: &Node, mut overrides: Node, is_controller: bool) -> Node {
    let keys = settings::CONTROLLER_KEYS.iter().filter(|_| is_controller);
    let inherited: Vec<_> = (settings::SHARED_KEYS.iter().chain(keys))
        .filter(|&&key| {
            overrides.get(key).is_none() && key != "extra_manifests" && key != "controllers"
        })
        .filter_map(|&key| Some((key.to_owned(), top.get(key)?.clone())))
        .collect();
    if let Content::Map(entries) = &mut overrides.content {
        entries.extend(inherited);
    }
    overrides
}

fn read(
    fields: &mut Fields<'_>,
    cluster: &NodeSettings,
    is_controller: bool,
    has_address: bool,
    is_served: bool,
) -> Option<NodeSettings> {
    let cluster_controller = cluster.controller.as_ref();
    let baseline = versions::read(fields, Some(&cluster.baseline), cluster.baseline.defaults);
    if let Some(field) = fields.get(VERSION_KEY)
        && cluster_controller.is_some_and(|controller| !controller.members.is_empty())
    {
        field.check(check_skew(&baseline, &cluster.baseline, is_controller));
    }
    let members = cluster_controller
        .filter(|_| is_controller)
        .map(|controller| &controller.members);
    let is_member = |host: &str| {
        members.is_some_and(|members| members.iter().any(|member| member.domain == host))
    };
    let api = ApiAccess {
        master_address: match has_address {
            true => controller::master_address(fields, is_member),
            false => cluster.credentials.api_url().map(str::to_owned),
        },
        backends: cluster.api_backends.clone(),
    };
    let fallback = is_served.then(IssuerSettings::this_server);
    let node = NodeSettings::read_shared(fields, api, members.cloned(), &baseline, fallback, None)?;
    if let Some((controller, cluster_controller)) = node.controller.as_ref().zip(cluster_controller)
        && manifests::files(&controller.plane).ok()
            != manifests::files(&cluster_controller.plane).ok()
    {
        fields.whole.reject(
            "this would change CoreDNS, kube-proxy or the network, which every controller applies; give it at the top of the file",
        );
    }
    Some(node)
}

fn check_skew(machine: &Baseline, cluster: &Baseline, is_controller: bool) -> Result<()> {
    let (of_machine, of_cluster) = (&machine.kubernetes_version, &cluster.kubernetes_version);
    ensure!(
        !is_controller || of_machine == of_cluster,
        "controllers run the cluster's version, {of_cluster}; only workers can stay behind"
    );
    ensure!(
        supports_kubelet(of_cluster.parse()?, of_machine.parse::<Version>()?),
        "a kubelet may be up to {MAX_KUBELET_LAG} minor versions behind the controllers' {of_cluster}, and never ahead"
    );
    Ok(())
}
