//! The node settings that a class or a machine has in place of the cluster's.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use glowplug_agent::issuer::settings::IssuerSettings;
use glowplug_agent::settings::{self, Credentials, NodeSettings, controller, versions};
use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::manifests;
use glowplug_cluster::kube::upgrade::{MAX_KUBELET_LAG, suits_kubelet};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::settings as table;
use glowplug_cluster::settings::{Scope, Setting};

use super::served::{Served, UPSTREAM_KEYS};

static CLUSTER_WIDE: LazyLock<Vec<&str>> = LazyLock::new(|| table::names(Setting::must_agree));
/// Most machines have some of their own, so these are checked without the rest.
const LABEL_KEYS: [&str; 2] = ["node_labels", "node_taints"];
const VERSION_KEY: &str = "kubernetes_version";

/// The node settings that a class or a machine may have.
static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    table::names(|setting| setting.is_for_nodes() && setting.scope == Scope::Anywhere)
});

pub struct MachineSettings {
    pub settings: NodeSettings,
    /// The keys that differ from the cluster's: those of every role, and a controller's own.
    pub shared: Map<String, Value>,
    pub of_controller: Map<String, Value>,
}

/// What can be judged only once the cluster's own settings are known. Machines that agree share
/// one entry.
#[derive(Default)]
pub struct Pending<'a> {
    all: Vec<(Field<'a>, Node, bool)>,
    indexes: HashMap<(String, bool), usize>,
}

impl<'a> Pending<'a> {
    /// Takes the node settings out of the `laid` ones of `source`. Returns their place in what
    /// `resolve` gives, if there are any.
    pub fn take(
        &mut self,
        source: &Field<'a>,
        laid: &mut Fields<'_>,
        is_controller: bool,
        served: Option<&Served>,
    ) -> Option<usize> {
        for field in CLUSTER_WIDE.iter().filter_map(|key| laid.get(key)) {
            field.reject("all nodes must agree on this; give it at the top of the file");
        }
        let mut own = Vec::new();
        for &key in KEYS.iter().filter(|key| !LABEL_KEYS.contains(key)) {
            let Some(field) = laid.get(key) else { continue };
            let is_servers = UPSTREAM_KEYS.contains(&key) || matches!(key, "server" | "kubeconfig");
            if is_servers && served.is_some() {
                field.reject("the server signs for every node alike; leave it out here");
            } else if is_controller || !settings::CONTROLLER_KEYS.contains(&key) {
                own.push((key.to_owned(), field.node.clone()));
            }
        }
        if own.is_empty() {
            return None;
        }
        let own = Node {
            line: source.node.line,
            content: Content::Map(own),
        };
        // Quotes can change what the kubelet reads, and a number's spelling what glowplug does.
        let identity = format!("{}{}", own.to_kubernetes_json(), own.to_json_texts());
        let index = self.indexes.entry((identity, is_controller));
        Some(*index.or_insert_with(|| {
            self.all.push((source.clone(), own, is_controller));
            self.all.len() - 1
        }))
    }

    pub fn resolve(
        self,
        top: &Node,
        cluster: &NodeSettings,
        is_served: bool,
    ) -> Vec<Option<Arc<MachineSettings>>> {
        let resolve = |(source, own, is_controller): (Field<'_>, Node, bool)| {
            let (shared, of_controller) = source.laid(&own).fields(|fields| {
                fields.get(VERSION_KEY);
                (
                    fields.as_written(&settings::SHARED_KEYS),
                    fields.as_written(&settings::CONTROLLER_KEYS),
                )
            });
            let whole = over_cluster(top, own, is_controller);
            let settings = source.laid(&whole).fields(|fields| {
                let has_address = shared.contains_key("master_address");
                read(fields, cluster, is_controller, has_address, is_served)
            })?;
            Some(Arc::new(MachineSettings {
                settings,
                shared,
                of_controller,
            }))
        };
        self.all.into_iter().map(resolve).collect()
    }
}

/// With the cluster's other node settings. Its manifests are large, and no node's to change.
fn over_cluster(top: &Node, mut own: Node, is_controller: bool) -> Node {
    let keys = settings::CONTROLLER_KEYS.iter().filter(|_| is_controller);
    let inherited: Vec<_> = (settings::SHARED_KEYS.iter().chain(keys))
        .filter(|&&key| own.get(key).is_none() && key != "extra_manifests" && key != "controllers")
        .filter_map(|&key| Some((key.to_owned(), top.get(key)?.clone())))
        .collect();
    if let Content::Map(entries) = &mut own.content {
        entries.extend(inherited);
    }
    own
}

fn read(
    fields: &mut Fields<'_>,
    cluster: &NodeSettings,
    is_controller: bool,
    has_address: bool,
    is_served: bool,
) -> Option<NodeSettings> {
    let common = cluster.controller.as_ref();
    let baseline = versions::read(fields, Some(&cluster.baseline), cluster.baseline.defaults);
    if let Some(field) = fields.get(VERSION_KEY)
        && common.is_some_and(|own| !own.members.is_empty())
    {
        field.check(check_skew(&baseline, &cluster.baseline, is_controller));
    }
    check_feature_gates(fields, &baseline);
    let members = common.filter(|_| is_controller).map(|own| &own.members);
    let is_member = |host: &str| members.is_some_and(|all| all.iter().any(|it| it.domain == host));
    let server = match &cluster.credentials {
        _ if has_address => controller::master_address(fields, is_member),
        Credentials::Issuer { server, .. } => Some(server.clone()),
        _ => common.map(|own| own.plane.external_url()),
    };
    let fallback = is_served.then(IssuerSettings::this_server);
    let own = NodeSettings::read_shared(fields, server, members.cloned(), &baseline, fallback)?;
    if let Some((own, common)) = own.controller.as_ref().zip(common)
        && manifests::files(&own.plane).ok() != manifests::files(&common.plane).ok()
    {
        fields.whole.reject(
            "this would change CoreDNS, kube-proxy or the network, which every controller applies; give it at the top of the file",
        );
    }
    Some(own)
}

/// The kubelet's version is known unless it is a download of the user's.
pub fn check_feature_gates(fields: &mut Fields<'_>, baseline: &Baseline) {
    let downloads = fields.get("downloads");
    let has_own = downloads.is_some_and(|field| field.node.get("kubelet").is_some());
    settings::check_feature_gates(fields, (!has_own).then_some(&baseline.kubernetes_version));
}

fn check_skew(own: &Baseline, cluster: &Baseline, is_controller: bool) -> Result<()> {
    let (own, of_cluster) = (&own.kubernetes_version, &cluster.kubernetes_version);
    ensure!(
        !is_controller || own == of_cluster,
        "controllers run the cluster's version, {of_cluster}; only workers can stay behind"
    );
    ensure!(
        suits_kubelet(of_cluster.parse()?, own.parse::<Version>()?),
        "a kubelet may be up to {MAX_KUBELET_LAG} minor versions behind the controllers' {of_cluster}, and never ahead"
    );
    Ok(())
}
