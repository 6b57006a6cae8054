//! The node's settings file. `NodeSettings::parse` reads it and changes nothing on the machine. The
//! keys are named after the Terraform variables that users already know.
//!
//! A key is accepted only if a reader in this module asks for it. Each reader must therefore ask
//! for all of its keys, whatever the other keys contain.

mod api_access;
mod audit;
mod components;
mod control_plane;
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
pub mod registries;
pub mod secret_uses;
pub mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use glowplug_base::hash;
use glowplug_base::text;
use glowplug_base::yaml::{self, Fields, Report};
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::etcd::Member;
use glowplug_cluster::kube::kubelet::{Kubelet, addresses_in};
use glowplug_cluster::kube::kubelet_conflicts::NodeContext;
use glowplug_cluster::kube::labels::{self, Label};
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::kube::{balancer, names};
use glowplug_cluster::settings as table;
use glowplug_cluster::settings::Reader;

use crate::issuer::settings::{IssuerSection, IssuerSettings, Purpose};
use crate::systemd::calendar;
pub use api_access::ApiAccess;
use components::ComponentCheck;
pub use components::InstalledKubelet;
use control_plane::Common;
use controller::Controller;
pub use credentials::{BootstrapSource, Credentials, bootstrap};
use downloads::Download;
pub use kubelet::labels_and_taints;
use network::Networks;
use registries::Registry;
use secret_uses::{ProxyLogin, SecretFile};

pub const DEFAULT_PATH: &str = "/etc/glowplug/node.yaml";
pub const MAX_SETTINGS_BYTES: u64 = 1 << 20;
/// The keys that both workers and controllers accept.
pub static SHARED_KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| table::read_by(Reader::Node));
/// The keys that only controllers accept.
pub static CONTROLLER_KEYS: LazyLock<Vec<&str>> =
    LazyLock::new(|| table::read_by(Reader::Controller));
const NO_CA_KEY: &str = "glowplug's controllers hold no CA key, so they cannot sign \
    for kubelets that bootstrap with a kubeconfig; use cfssl";

pub struct NodeSettings {
    pub credentials: Credentials,
    /// The URLs of the API servers behind the node's balancer. Empty if the node is not told them.
    pub api_backends: Vec<String>,
    pub name: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// The addresses that the installed kubelet was last given.
    pub addresses_in_use: Vec<IpAddr>,
    pub networks: Networks,
    pub baseline: Baseline,
    pub downloads: Vec<Download>,
    /// Whether the file sets `kubernetes_version` or `downloads`. If it sets neither, an upgrade
    /// keeps the installed programs.
    pub specifies_programs: bool,
    /// A short digest of each top-level key's value, from the function `digests`.
    pub digests: BTreeMap<String, String>,
    pub cloud: Option<Cloud>,
    pub kubelet: Kubelet,
    pub renewal_calendar: Option<String>,
    pub secret_files: BTreeMap<String, SecretFile>,
    pub registries: BTreeMap<String, Registry>,
    pub proxy_login: Option<ProxyLogin>,
    pub controller: Option<Controller>,
    /// What `parse` accepted but found suspect, for the caller to show.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws,
    Gce,
}

impl NodeSettings {
    /// Parses a settings file. The `recorded` versions apply unless the file sets others.
    pub fn parse(bytes: &[u8], recorded: Option<&Baseline>) -> Result<Self> {
        Self::parse_on_node(bytes, recorded, &InstalledKubelet::default())
    }

    /// Parses the settings of a node that may already be running.
    ///
    /// A `node_ip` that conflicts with the cluster's ranges is normally an error. If the
    /// installed kubelet has that address, the conflict is only a warning, because the running node
    /// must still be able to renew its certificates.
    pub fn parse_on_node(
        bytes: &[u8],
        recorded: Option<&Baseline>,
        installed: &InstalledKubelet,
    ) -> Result<Self> {
        let addresses_in_use = addresses_in(&installed.environment);
        let tree = yaml::parse(text::decode(bytes)?)?;
        let report = Report::default();
        report.conclude(report.top(&tree).fields(|fields| {
            let is_controller = fields.choice("role", table::choices("role")) == Some("controller");
            let members = is_controller.then(|| controller::members(fields));
            for key in CONTROLLER_KEYS
                .iter()
                .filter(|&key| !is_controller && fields.get(key).is_some())
            {
                report
                    .warnings
                    .add(format_args!("{key} has no effect without role: controller"));
            }
            let name = fields.parse("node_name", names::dns_name);
            let addresses = network::addresses(fields, "node_ip");
            let baseline = versions::read(fields, recorded, Defaults::WITHOUT_KEY);
            fields.get("cluster_name");
            let is_member =
                |host: &str| members.iter().flatten().any(|member| member.domain == host);
            let api = ApiAccess {
                master_address: controller::master_address(fields, is_member),
                ..ApiAccess::default()
            };
            let shared = Self::read_shared(fields, api, members, &baseline, None, Some(installed))?;
            if let Some(field) = fields.get("node_ip") {
                match shared.networks.check(&addresses, is_controller) {
                    Ok(()) => {}
                    Err(conflict) if addresses == addresses_in_use => {
                        fields.warnings().add(conflict)
                    }
                    Err(conflict) => field.reject(conflict),
                }
            }
            Some(Self {
                name,
                addresses,
                addresses_in_use,
                proxy_login: secret_uses::proxy_login(fields),
                digests: digests(&tree.to_json()),
                warnings: fields.warnings().take(),
                ..shared
            })
        }))
    }

    /// Reads the settings that all nodes of a cluster can share. If `members` is given, the
    /// controller settings are read too. `fallback` is the issuer to use if the file names none.
    /// `installed` is `None` for a cluster file.
    pub fn read_shared(
        fields: &mut Fields<'_>,
        api: ApiAccess,
        members: Option<Vec<Member>>,
        baseline: &Baseline,
        fallback: Option<IssuerSettings>,
        installed: Option<&InstalledKubelet>,
    ) -> Option<Self> {
        let has_address = fields.get("master_address").is_some()
            && api.master_address.as_deref() != Some(balancer::URL);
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
        // Controllers read this with the control plane, and workers with their `Networks`.
        fields.get("pod_cidr");
        let mut api = api.read(fields);
        let (secret_files, registries) = (secret_uses::files(fields), registries::read(fields));
        let common = Common {
            api: &api,
            service_cidrs: &service_cidrs,
            kubelet: &kubelet,
            has_cloud: cloud.is_some(),
            baseline,
            extra_args: &extra_args,
        };
        let has_members = members.as_ref().is_some_and(|members| !members.is_empty());
        let controller =
            members.and_then(|members| Controller::read(fields, members, etcd_signer, &common));
        if let Some(controller) = &controller
            && controller.plane.has_balancers
            && api.backends.is_empty()
        {
            api.backends = controller.api_urls();
        }
        let server =
            (api.kubelet_url()).or_else(|| Some(controller.as_ref()?.plane.external_url()));
        // An address with a mistake in it has been reported already.
        if issuer.is_some() && server.is_none() && !has_members && !has_address {
            fields.whole.reject("master_address is missing");
        }
        if let Some(field) = kubeconfig.as_ref().filter(|_| has_members) {
            field.reject(NO_CA_KEY);
        }
        let credentials = Credentials::read(&fields.whole, issuer, kubeconfig, server)?;
        if let (Credentials::Issuer { signer, .. }, Some(controller)) = (&credentials, &controller)
        {
            controller.check_etcd_signer_is_separate(fields, signer);
        }
        kubelet::complete(fields, &mut kubelet, credentials.enrolment(), has_members)?;
        if !api.backends.is_empty() {
            kubelet
                .labels
                .retain(|label| label.key != balancer::NODE_LABEL);
            kubelet.labels.push(Label {
                key: balancer::NODE_LABEL.to_owned(),
                value: "true".to_owned(),
            });
        }
        let [version, own_downloads] =
            ["kubernetes_version", "downloads"].map(|key| fields.whole.get(key));
        let specifies_programs =
            installed.is_none() || version.is_some() || own_downloads.is_some();
        let has_official_kubelet = specifies_programs
            && own_downloads.is_none_or(|downloads| downloads.get("kubelet").is_none());
        ComponentCheck {
            settings: &fields.whole,
            kubelet: &kubelet,
            extra_args: &extra_args,
            node: NodeContext {
                enrolment: credentials.enrolment(),
                is_controller: has_members,
                service_cidrs: &service_cidrs,
                version: has_official_kubelet.then_some(&baseline.kubernetes_version),
            },
            kubernetes_version: &baseline.kubernetes_version,
            installed: installed.unwrap_or(&InstalledKubelet::default()),
        }
        .run();
        let networks = match &controller {
            Some(controller) if has_members => Networks {
                pods: controller.plane.pod_cidrs.clone(),
                services: service_cidrs,
                is_family_known: true,
            },
            _ => Networks::for_worker(fields, &service_cidrs),
        };
        Some(Self {
            credentials,
            api_backends: api.backends,
            name: None,
            addresses: Vec::new(),
            addresses_in_use: Vec::new(),
            networks,
            baseline: baseline.clone(),
            downloads,
            specifies_programs,
            digests: BTreeMap::new(),
            cloud,
            kubelet,
            renewal_calendar,
            secret_files,
            registries,
            proxy_login: None,
            controller,
            warnings: Vec::new(),
        })
    }

    /// Returns the URL at which the API is reached without a balancer, if the settings give one.
    pub fn direct_api_url(&self) -> Option<String> {
        match self.credentials.api_url()? {
            balancer::URL => (self.controller.as_ref())
                .map(|controller| controller.plane.external_url())
                .or_else(|| self.api_backends.first().cloned()),
            master_address => Some(master_address.to_owned()),
        }
    }

    /// Returns the URL for the kubeconfigs of people and programs outside the cluster.
    pub fn url_for_people(&self) -> Option<String> {
        (self.controller.as_ref())
            .and_then(|controller| controller.plane.virtual_url())
            .or_else(|| self.direct_api_url())
    }

    /// Returns the URLs that the node's balancer relays to. A node that is not told the controllers
    /// has a balancer too, because the cluster's add-ons may expect one on every node.
    pub fn balanced_urls(&self) -> Vec<String> {
        match self.api_backends.is_empty() {
            true => Vec::from_iter(self.direct_api_url()),
            false => self.api_backends.clone(),
        }
    }

    pub fn role(&self) -> &'static str {
        if self.controller.is_some() {
            "controller"
        } else {
            "worker"
        }
    }

    /// Returns the facts that upgrades are checked against, for the node `name`. The controller
    /// settings are included only if `is_controller` is true.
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
            let enabled_network = networks.into_iter().find(|(_, is_enabled)| *is_enabled);
            fixed.extend(enabled_network.map(|(name, _)| ("networking", name.to_owned())));
        }
        NodeFacts {
            baseline: self.baseline.clone(),
            fixed: BTreeMap::from_iter(
                fixed
                    .into_iter()
                    .map(|(key, value)| (key.to_owned(), value)),
            ),
            encryption: controller
                .map_or(Encryption::Off, |controller| controller.plane.encryption),
        }
    }

    /// Returns the names of the stored secrets that a node of this role needs.
    pub fn stored_secrets(&self, is_controller: bool) -> BTreeSet<&str> {
        let controller = self.controller.iter().filter(|_| is_controller);
        let manifests = controller.flat_map(|controller| &controller.extra_manifests);
        (self.secret_files.values().map(|file| &file.secret))
            .chain(
                self.registries
                    .values()
                    .flat_map(|registry| &registry.secret),
            )
            .chain(self.proxy_login.iter().map(|login| &login.secret))
            .chain(manifests.filter_map(manifests::Manifest::secret))
            .map(String::as_str)
            .collect()
    }

    /// Whether controllers with these settings need the secret `encryption.key`.
    pub fn encrypts(&self) -> bool {
        self.controller
            .as_ref()
            .is_some_and(|controller| controller.plane.encryption != Encryption::Off)
    }

    /// Returns the downloads that this node's role needs, or none if the file specifies no
    /// programs.
    pub fn downloads_for_role(&self) -> impl Iterator<Item = &Download> {
        let downloads = self.downloads.iter();
        downloads.filter(|download| {
            self.specifies_programs && download.is_for(self.controller.is_some())
        })
    }
}

/// Returns the settings file with `encrypt_secrets` set to `read`.
pub fn with_encryption_read_only(source: &[u8]) -> Result<String> {
    with_overrides(source, &[("encrypt_secrets", "read".into())])
}

/// Returns the settings file with `overrides` applied. A list is appended to the existing list,
/// and any other value replaces the existing value.
pub fn with_overrides(source: &[u8], overrides: &[(&str, Value)]) -> Result<String> {
    let tree = yaml::parse(text::decode(source)?)?;
    let Value::Object(mut settings) = tree.to_json_texts() else {
        bail!("the settings must be a map of keys and values");
    };
    // `kubelet_config` must keep its types, because the kubelet distinguishes numbers from strings.
    // glowplug parses every other value from a string.
    if let Some(config) = tree.get("kubelet_config") {
        settings.insert("kubelet_config".into(), config.to_kubernetes_json());
    }
    add_overrides(&mut settings, overrides);
    yaml::render(&settings)
}

pub fn add_overrides(settings: &mut Map<String, Value>, overrides: &[(&str, Value)]) {
    for (key, value) in overrides {
        let mut value = value.clone();
        if let (Value::Array(items), Some(existing)) = (&mut value, settings.get(*key)) {
            let existing = existing
                .as_array()
                .map_or(std::slice::from_ref(existing), Vec::as_slice);
            items.retain(|item| !existing.contains(item));
            items.splice(..0, existing.iter().cloned());
        }
        settings.insert((*key).to_owned(), value);
    }
}

/// Returns a short digest of each key's value, so that two settings files can be compared without
/// sending either of them.
pub fn digests(settings: &Value) -> BTreeMap<String, String> {
    let entries = settings.as_object().into_iter().flatten();
    entries
        .map(|(key, value)| (key.clone(), digest(&value.to_string())))
        .collect()
}

pub fn digest(text: &str) -> String {
    hash::short_sha256(text.as_bytes())
}

fn cloud(fields: &mut Fields<'_>) -> Option<Cloud> {
    let name = fields.choice("cloud_provider", table::choices("cloud_provider"))?;
    fields
        .warnings()
        .add("with cloud_provider, a new Node stays tainted until a cloud controller manager runs");
    Some(if name == "aws" {
        Cloud::Aws
    } else {
        Cloud::Gce
    })
}

/// Checks `node_name` in the settings that `render` generates, by the same rule that the node will
/// apply later.
pub fn check_name(settings: &Value) -> Result<()> {
    let label_values = settings["node_labels"].as_array().map_or(
        std::slice::from_ref(&settings["node_labels"]),
        Vec::as_slice,
    );
    let labels: Vec<_> = label_values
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
            NodeSettings::read_shared(fields, ApiAccess::default(), members, &baseline, None, None);
        })
    }

    #[test]
    fn the_readers_ask_for_exactly_the_keys_in_the_settings_table() {
        assert_eq!(table::choices("defaults"), Defaults::names());
        assert_eq!(keys_asked_for(None), *SHARED_KEYS);
        let mut asked = Fields::asked_by(|fields| drop(controller::members(fields)));
        asked.extend(keys_asked_for(Some(Vec::new())));
        asked.retain(|key| !SHARED_KEYS.contains(&key.as_str()));
        assert_eq!(asked, *CONTROLLER_KEYS);
    }

    /// Reordering the keys would change every machine's config at the next `render`.
    #[test]
    fn released_keys_keep_their_order_and_their_role() {
        let shared = "master_address cfssl kubeconfig cloud_provider service_cidr cluster_dns \
            cluster_domain_suffix node_labels node_taints feature_gates \
            eviction_threshold_memory_hard eviction_threshold_memory_soft system_reserved_cpu \
            system_reserved_memory cfssl_node_renew_timer kubelet_config";
        let controllers = "controllers etcd_cfssl etcd_shares_ca etcd_initial_cluster_state \
            etcd_servers secrets api_servers external_apiserver_port enable_aggregation \
            networking trusted_certs_dir container_images";
        for (released, keys) in [(shared, &*SHARED_KEYS), (controllers, &*CONTROLLER_KEYS)] {
            let released: Vec<_> = released.split(' ').collect();
            let mut keys = keys.clone();
            keys.retain(|key| released.contains(key));
            assert_eq!(keys, released);
        }
    }

    fn parse(extra_settings: &str) -> Result<NodeSettings> {
        let start = "master_address: k8s.example.com\ncfssl: {servers: [ca]}\n";
        NodeSettings::parse(format!("{start}{extra_settings}").as_bytes(), None)
    }

    #[test]
    fn an_address_inside_the_service_range_is_refused_unless_the_node_already_runs_with_it() {
        let source = b"master_address: k8s\ncfssl: {servers: [ca]}\nnode_ip: 10.3.0.77\n";
        let parse_with = |in_use: &str| {
            let environment = format!("KUBELET_ARGS=\"--config=a --node-ip={in_use}\"\n");
            let installed = InstalledKubelet {
                environment,
                ..InstalledKubelet::default()
            };
            NodeSettings::parse_on_node(source, None, &installed).map(|_| ())
        };
        parse_with("10.3.0.77").unwrap();
        let refusal = parse_with("192.0.2.7").unwrap_err().to_string();
        assert!(refusal.contains("overlaps the node's address"), "{refusal}");
    }

    #[test]
    fn etcd_needs_a_separate_signer_unless_etcd_shares_ca_is_set() {
        let controller = |extra_settings: &str| {
            let members = "controllers: [{name: c1, domain: c1.example.com}]";
            let settings = parse(&format!("role: controller\n{members}\n{extra_settings}"));
            settings
                .map(|settings| settings.role())
                .map_err(|error| error.to_string())
        };
        for (extra_settings, cause) in [
            ("", "etcd_cfssl is missing"),
            (
                "etcd_cfssl: {servers: ['http://ca:8888']}",
                "line 5: etcd_cfssl: this is the same server as in cfssl",
            ),
        ] {
            assert!(
                controller(extra_settings).unwrap_err().contains(cause),
                "{extra_settings}"
            );
        }
        for extra_settings in [
            "etcd_shares_ca: true",
            "etcd_cfssl: {servers: ['ca:8889']}",
            "etcd_cfssl: {servers: [ca], label: etcd}",
        ] {
            assert_eq!(
                controller(extra_settings),
                Ok("controller"),
                "{extra_settings}"
            );
        }
    }

    #[test]
    fn an_override_leaves_every_other_value_as_it_was() {
        let source =
            "cfssl: {auth_key: 00112233}\nkubelet_config: {a: 7, b: '7'}\nformer_api_names: a\n";
        let overrides = [("former_api_names", serde_json::json!(["a", "b"]))];
        let result = with_overrides(source.as_bytes(), &overrides).unwrap();
        assert_eq!(
            yaml::parse(&result).unwrap().to_json().to_string(),
            r#"{"cfssl":{"auth_key":"00112233"},"kubelet_config":{"a":7,"b":"7"},"former_api_names":["a","b"]}"#
        );
    }

    #[test]
    fn a_worker_ignores_controller_keys() {
        let settings = parse("networking: nonsense\nservice_cidr: 10.9.0.0/16").unwrap();
        assert_eq!(settings.role(), "worker");
        assert_eq!(settings.kubelet.cluster_dns, [IpAddr::from([10, 9, 0, 10])]);
    }
}
