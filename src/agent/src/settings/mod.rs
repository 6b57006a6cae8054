//! The node's settings file, read by `NodeSettings::parse` with no effect on the machine. Its keys
//! are the Terraform variables that users already know.
//! A key exists because a reader here asks for it, so each reader asks for all its keys whatever
//! the others hold.

mod audit;
pub mod controller;
mod credentials;
pub mod downloads;
mod extras;
mod kubelet;
mod kubelet_config;
#[cfg(test)]
mod manifest_tests;
pub mod manifests;
pub mod network;
mod plane;
pub mod versions;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use serde_json::{Map, Value};
use tracing::warn;

use glowplug_base::hash::sha256;
use glowplug_base::text;
use glowplug_base::yaml::{self, Fields, Report};
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::etcd::Member;
use glowplug_cluster::kube::kubelet::Kubelet;
use glowplug_cluster::kube::labels::{self, Label};
use glowplug_cluster::kube::names;
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::settings as table;
use glowplug_cluster::settings::Reader;

use crate::issuer::settings::{IssuerSection, IssuerSettings, Purpose};
use crate::systemd::calendar;
use controller::Controller;
pub use credentials::{BootstrapSource, Credentials, bootstrap};
use downloads::Download;
pub use kubelet::{check_feature_gates, labels_and_taints};
use network::Networks;
use plane::Common;

pub const DEFAULT_PATH: &str = "/etc/glowplug/node.yaml";
pub const MAX_SETTINGS_BYTES: u64 = 1 << 20;
/// The keys that every role takes.
pub static SHARED_KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| table::read_by(Reader::Node));
/// The keys that only a controller takes.
pub static CONTROLLER_KEYS: LazyLock<Vec<&str>> =
    LazyLock::new(|| table::read_by(Reader::Controller));
const NO_CA_KEY: &str = "glowplug's controllers hold no CA key to sign kubelets \
    that bootstrap by kubeconfig; use cfssl";

pub struct NodeSettings {
    pub credentials: Credentials,
    pub name: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub networks: Networks,
    pub baseline: Baseline,
    pub downloads: Vec<Download>,
    /// Whether the file says which programs to have. If not, an upgrade leaves them alone.
    pub names_programs: bool,
    /// As `digests` gives them.
    pub digests: BTreeMap<String, String>,
    pub cloud: Option<Cloud>,
    pub kubelet: Kubelet,
    pub renewal_calendar: Option<String>,
    pub controller: Option<Controller>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws,
    Gce,
}

impl NodeSettings {
    /// The `recorded` versions apply where the file names none.
    pub fn parse(bytes: &[u8], recorded: Option<&Baseline>) -> Result<Self> {
        Self::parse_on_node(bytes, recorded, &[])
    }

    /// A node that already runs with its `node_ip` must go on renewing its certificates. So if
    /// those are the `addresses_in_use`, a clash with the cluster's ranges is only a warning.
    pub fn parse_on_node(
        bytes: &[u8],
        recorded: Option<&Baseline>,
        addresses_in_use: &[IpAddr],
    ) -> Result<Self> {
        let tree = yaml::parse(text::decode(bytes)?)?;
        let report = Report::default();
        report.conclude(report.top(&tree).fields(|fields| {
            let is_controller = fields.choice("role", table::choices("role")) == Some("controller");
            let members = is_controller.then(|| controller::members(fields));
            for key in CONTROLLER_KEYS
                .iter()
                .filter(|&key| !is_controller && fields.get(key).is_some())
            {
                warn!("{key} has no effect without role: controller");
            }
            let name = fields.parse("node_name", names::dns_name);
            let addresses = network::addresses(fields);
            check_feature_gates(fields, None);
            let baseline = versions::read(fields, recorded, Defaults::WITHOUT_KEY);
            fields.get("cluster_name");
            let is_member =
                |host: &str| members.iter().flatten().any(|member| member.domain == host);
            let server = controller::master_address(fields, is_member);
            let shared = Self::read_shared(fields, server, members, &baseline, None)?;
            if let Some(field) = fields.get("node_ip") {
                match shared.networks.check(&addresses, is_controller) {
                    Ok(()) => {}
                    Err(clash) if addresses == addresses_in_use => warn!("{clash}"),
                    Err(clash) => field.reject(clash),
                }
            }
            Some(Self {
                name,
                addresses,
                names_programs: ["kubernetes_version", "downloads"]
                    .iter()
                    .any(|key| fields.get(key).is_some()),
                digests: digests(&tree.to_json()),
                ..shared
            })
        }))
    }

    /// The settings that a whole cluster can share. With `members`, a controller's too.
    /// `fallback` signs what the file names no issuer for.
    pub fn read_shared(
        fields: &mut Fields<'_>,
        server: Option<String>,
        members: Option<Vec<Member>>,
        baseline: &Baseline,
        fallback: Option<IssuerSettings>,
    ) -> Option<Self> {
        let has_address = fields.get("master_address").is_some();
        let issuer = IssuerSection::find(fields, Purpose::Cluster).map(|section| section.read());
        let etcd_signer = issuer
            .iter()
            .chain(&fallback)
            .find_map(IssuerSettings::for_etcd);
        let issuer = issuer.or(fallback);
        let kubeconfig = fields.get("kubeconfig");
        let cloud = cloud(fields);
        let service_cidrs = network::service_cidrs(fields);
        let mut kubelet = kubelet::read(fields, *service_cidrs.first()?);
        let renewal_calendar = fields.parse("cfssl_node_renew_timer", calendar::event);
        kubelet.overrides = kubelet::overrides(fields);
        let extra_args = extras::args(fields);
        kubelet.extra_args = extra_args.of("kubelet").clone();
        let downloads = downloads::read(fields, baseline);
        let common = Common {
            server: server.as_deref(),
            service_cidrs: &service_cidrs,
            kubelet: &kubelet,
            has_cloud: cloud.is_some(),
            baseline,
            extra_args: &extra_args,
        };
        let has_members = members.as_ref().is_some_and(|members| !members.is_empty());
        let is_controller = members.is_some();
        let controller =
            members.and_then(|members| Controller::read(fields, members, etcd_signer, &common));
        let has_api_servers = is_controller && !fields.one_or_more("api_servers").is_empty();
        if issuer.is_some() && server.is_none() && !has_api_servers && !has_address {
            fields.whole.reject("master_address is missing");
        }
        if let Some(field) = kubeconfig.as_ref().filter(|_| has_members) {
            field.reject(NO_CA_KEY);
        }
        let server = server.or_else(|| Some(controller.as_ref()?.plane.external_url()));
        let credentials = Credentials::read(&fields.whole, issuer, kubeconfig, server)?;
        if let (Credentials::Issuer { signer, .. }, Some(controller)) = (&credentials, &controller)
        {
            controller.check_own_signer(fields, signer);
        }
        kubelet::complete(fields, &mut kubelet, credentials.enrolment(), has_members)?;
        let networks = match &controller {
            Some(own) if has_members => Networks {
                pods: own.plane.pod_cidrs.clone(),
                services: service_cidrs,
                knows_family: true,
            },
            _ => Networks::of_worker(fields, &service_cidrs),
        };
        Some(Self {
            credentials,
            name: None,
            addresses: Vec::new(),
            networks,
            baseline: baseline.clone(),
            downloads,
            names_programs: true,
            digests: BTreeMap::new(),
            cloud,
            kubelet,
            renewal_calendar,
            controller,
        })
    }

    pub fn role(&self) -> &'static str {
        if self.controller.is_some() {
            "controller"
        } else {
            "worker"
        }
    }

    /// Of a node with these settings that has this name, and is or is not one of their controllers.
    pub fn facts(&self, name: &str, is_controller: bool) -> NodeFacts {
        let controller = self.controller.as_ref().filter(|_| is_controller);
        let mut fixed = vec![
            ("node_name", name.to_owned()),
            ("role", controller.map_or("worker", |_| "controller").into()),
            ("cluster_domain_suffix", self.kubelet.cluster_domain.clone()),
        ];
        if let Some(Controller { plane, .. }) = controller {
            fixed.extend([
                ("pod_cidr", names::joined(&plane.pod_cidrs)),
                ("service_cidr", names::joined(&plane.service_cidrs)),
            ]);
            let networks = [
                ("flannel", plane.components.flannel),
                ("cilium", plane.components.cilium),
            ];
            let ours = networks.into_iter().find(|(_, is_on)| *is_on);
            fixed.extend(ours.map(|(name, _)| ("networking", name.to_owned())));
        }
        NodeFacts {
            baseline: self.baseline.clone(),
            fixed: BTreeMap::from_iter(fixed.into_iter().map(|(key, own)| (key.to_owned(), own))),
            encryption: controller.map_or(Encryption::Off, |own| own.plane.encryption),
        }
    }

    /// Whether its controllers need `encryption.key`.
    pub fn encrypts(&self) -> bool {
        self.controller
            .as_ref()
            .is_some_and(|own| own.plane.encryption != Encryption::Off)
    }

    /// Those that this node runs.
    pub fn own_downloads(&self) -> impl Iterator<Item = &Download> {
        let all = self.downloads.iter();
        all.filter(|own| self.names_programs && own.is_for(self.controller.is_some()))
    }
}

/// The same settings, with `encrypt_secrets: read`.
pub fn only_reading(written: &[u8]) -> Result<String> {
    with_overrides(written, &[("encrypt_secrets", "read".into())])
}

/// The same settings with other values for these keys. A list is added to the one that is there.
pub fn with_overrides(written: &[u8], overrides: &[(&str, Value)]) -> Result<String> {
    let tree = yaml::parse(text::decode(written)?)?;
    let Value::Object(mut settings) = tree.to_json_texts() else {
        bail!("the settings are not keys and values");
    };
    // The kubelet tells a number from a text. glowplug reads every other value from its text.
    if let Some(config) = tree.get("kubelet_config") {
        settings.insert("kubelet_config".into(), config.to_kubernetes_json());
    }
    add_overrides(&mut settings, overrides);
    yaml::render(&settings)
}

pub fn add_overrides(settings: &mut Map<String, Value>, overrides: &[(&str, Value)]) {
    for (key, value) in overrides {
        let mut value = value.clone();
        if let (Value::Array(items), Some(old)) = (&mut value, settings.get(*key)) {
            let old = old
                .as_array()
                .map_or(std::slice::from_ref(old), Vec::as_slice);
            items.retain(|item| !old.contains(item));
            items.splice(..0, old.iter().cloned());
        }
        settings.insert((*key).to_owned(), value);
    }
}

/// A short one for each key's value, by which two settings files are compared from afar.
pub fn digests(settings: &Value) -> BTreeMap<String, String> {
    let entries = settings.as_object().into_iter().flatten();
    entries
        .map(|(key, value)| (key.clone(), digest(&value.to_string())))
        .collect()
}

pub fn digest(text: &str) -> String {
    sha256(text.as_bytes())["sha256-".len()..][..16].to_owned()
}

fn cloud(fields: &mut Fields<'_>) -> Option<Cloud> {
    let name = fields.choice("cloud_provider", table::choices("cloud_provider"))?;
    warn!("with cloud_provider, a new Node stays tainted until a cloud controller manager runs");
    Some(if name == "aws" {
        Cloud::Aws
    } else {
        Cloud::Gce
    })
}

/// Holds the name in settings that `render` hands out to the rule that the node will.
pub fn check_name(settings: &Value) -> Result<()> {
    let written = settings["node_labels"].as_array().map_or(
        std::slice::from_ref(&settings["node_labels"]),
        Vec::as_slice,
    );
    let labels: Vec<_> = written
        .iter()
        .filter_map(|label| Label::parse(label.as_str()?).ok())
        .collect();
    labels::check_node_name(settings["node_name"].as_str().unwrap_or_default(), &labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_asked_for(members: Option<Vec<Member>>) -> Vec<String> {
        let baseline = Defaults::NEWEST.baseline();
        Fields::asked_by(|fields| {
            NodeSettings::read_shared(fields, None, members, &baseline, None);
        })
    }

    #[test]
    fn the_readers_ask_for_exactly_the_keys_that_the_table_gives_them() {
        assert_eq!(table::choices("defaults"), Defaults::names());
        assert_eq!(keys_asked_for(None), *SHARED_KEYS);
        let mut asked = Fields::asked_by(|fields| drop(controller::members(fields)));
        asked.extend(keys_asked_for(Some(Vec::new())));
        asked.retain(|key| !SHARED_KEYS.contains(&key.as_str()));
        assert_eq!(asked, *CONTROLLER_KEYS);
    }

    /// Another order would change the config of every machine at the next `render`.
    #[test]
    fn released_keys_keep_their_order_and_their_role() {
        let shared = "master_address cfssl kubeconfig cloud_provider service_cidr cluster_dns \
            cluster_domain_suffix node_labels node_taints feature_gates \
            eviction_threshold_memory_hard eviction_threshold_memory_soft system_reserved_cpu \
            system_reserved_memory cfssl_node_renew_timer kubelet_config";
        let controllers = "controllers etcd_cfssl etcd_shares_ca etcd_initial_cluster_state \
            etcd_servers secrets api_servers external_apiserver_port pod_cidr enable_aggregation \
            networking trusted_certs_dir container_images";
        for (released, keys) in [(shared, &*SHARED_KEYS), (controllers, &*CONTROLLER_KEYS)] {
            let released: Vec<_> = released.split(' ').collect();
            let mut keys = keys.clone();
            keys.retain(|key| released.contains(key));
            assert_eq!(keys, released);
        }
    }

    fn parse(more: &str) -> Result<NodeSettings> {
        let start = "master_address: k8s.example.com\ncfssl: {servers: [ca]}\n";
        NodeSettings::parse(format!("{start}{more}").as_bytes(), None)
    }

    #[test]
    fn an_address_inside_the_service_range_is_refused_unless_the_node_already_runs_with_it() {
        let source = b"master_address: k8s\ncfssl: {servers: [ca]}\nnode_ip: 10.3.0.77\n";
        let parse_with = |in_use: &str| {
            let environment = format!("KUBELET_ARGS=\"--config=a --node-ip={in_use}\"\n");
            let in_use = glowplug_cluster::kube::kubelet::addresses_in(&environment);
            NodeSettings::parse_on_node(source, None, &in_use).map(|_| ())
        };
        parse_with("10.3.0.77").unwrap();
        let refusal = parse_with("192.0.2.7").unwrap_err().to_string();
        assert!(refusal.contains("overlaps the node's address"), "{refusal}");
    }

    #[test]
    fn etcd_gets_a_signer_of_its_own_unless_sharing_is_asked_for() {
        let controller = |more: &str| {
            let members = "controllers: [{name: c1, domain: c1.example.com}]";
            let settings = parse(&format!("role: controller\n{members}\n{more}"));
            settings
                .map(|settings| settings.role())
                .map_err(|error| error.to_string())
        };
        for (more, cause) in [
            ("", "etcd_cfssl is missing"),
            (
                "etcd_cfssl: {servers: ['http://ca:8888']}",
                "line 5: etcd_cfssl: this is cfssl's own",
            ),
        ] {
            assert!(controller(more).unwrap_err().contains(cause), "{more}");
        }
        for more in [
            "etcd_shares_ca: true",
            "etcd_cfssl: {servers: ['ca:8889']}",
            "etcd_cfssl: {servers: [ca], label: etcd}",
        ] {
            assert_eq!(controller(more), Ok("controller"), "{more}");
        }
    }

    #[test]
    fn an_override_leaves_every_other_value_as_it_was() {
        let written =
            "cfssl: {auth_key: 00112233}\nkubelet_config: {a: 7, b: '7'}\nformer_api_names: a\n";
        let overrides = [("former_api_names", serde_json::json!(["a", "b"]))];
        let result = with_overrides(written.as_bytes(), &overrides).unwrap();
        assert_eq!(
            yaml::parse(&result).unwrap().to_json().to_string(),
            r#"{"cfssl":{"auth_key":"00112233"},"kubelet_config":{"a":7,"b":"7"},"former_api_names":["a","b"]}"#
        );
    }

    #[test]
    fn a_worker_leaves_a_controllers_keys_unread() {
        let settings = parse("pod_cidr: nonsense\nservice_cidr: 10.9.0.0/16").unwrap();
        assert_eq!(settings.role(), "worker");
        assert_eq!(settings.kubelet.cluster_dns, [IpAddr::from([10, 9, 0, 10])]);
    }
}
