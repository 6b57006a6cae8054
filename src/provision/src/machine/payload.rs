//! Builds the files, downloads and units that every installed machine gets, whatever its OS.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use glowplug_agent::fetches;
use glowplug_agent::fetches::Fetch;
use glowplug_agent::settings::downloads::{Checksum, Download, INSTALLED_PATH, Program};
use glowplug_agent::settings::network::Networks;
use glowplug_agent::settings::{self, DEFAULT_PATH, MAX_SETTINGS_BYTES};
use glowplug_agent::systemd::units;
use glowplug_base::fetch::{Proxies, web_url};
use glowplug_base::yaml;
use glowplug_cluster::kube::{balancer, etcd, names};
use glowplug_ignition::model::{Config, Node};
use glowplug_installer::media::boot_folder::BINARY;
use glowplug_installer::os::outbound::Outbound;
use glowplug_installer::os::provisioner::Payload;

use super::assets::glowplug_asset_path;
use crate::cluster_file::{Cluster, Machine};
use crate::mirror::CHECKSUM_EXTENSION;

/// Returns the download of the glowplug binary, from the path where `mirror` puts it.
pub fn glowplug_binary(cluster: &Cluster, machine: &Machine) -> Fetch {
    let path = glowplug_asset_path(machine.provisioning.os.architecture, BINARY);
    let url = format!("{}/assets/{path}", cluster.endpoint);
    Fetch {
        checksums_url: Some(format!("{url}.{CHECKSUM_EXTENSION}")),
        url,
        hash: None,
        path: units::BINARY_LINK.to_owned(),
        mode: 0o755,
    }
}

/// Returns the node's settings file, unless the node would refuse it.
pub fn settings_text(cluster: &Cluster, machine: &Machine) -> Result<String> {
    let settings = node_settings(cluster, machine);
    settings::check_name(&settings).context("its domain")?;
    let settings = yaml::render(&settings)?;
    ensure!(
        settings.len() as u64 <= MAX_SETTINGS_BYTES,
        "its settings are over the limit of {}; give large extra_manifests as {{url, hash}}",
        glowplug_base::text::size(MAX_SETTINGS_BYTES)
    );
    Ok(settings)
}

pub fn of(cluster: &Cluster, machine: &Machine) -> Result<Payload> {
    let settings = settings_text(cluster, machine)?;
    let downloads: Vec<_> = cluster.downloads_of(machine).collect();
    let installed: Value = (downloads.iter())
        .map(|download| (download.program.key(), &*download.cache_path))
        .collect();
    let files = [
        (DEFAULT_PATH, 0o600, settings),
        (INSTALLED_PATH, 0o644, installed.to_string()),
        (
            "/etc/modules-load.d/kubernetes.conf",
            0o644,
            "overlay\nbr_netfilter\n".to_owned(),
        ),
        (
            "/etc/sysctl.d/kubernetes.conf",
            0o644,
            sysctl_settings(cluster),
        ),
    ];
    let mut payload = Payload {
        files: files
            .map(|(path, mode, text)| (path.to_owned(), mode, text))
            .into(),
        fetches: Vec::new(),
        units: vec![units::KUBELET],
        outbound: outbound(cluster, machine),
        etcd_environment: None,
    };
    let hosts = hosts(cluster, machine).map(str::to_owned);
    (payload.files).extend(hosts.map(|text| ("/etc/hosts".to_owned(), 0o644, text)));
    for download in &downloads {
        payload.fetches.push(fetch(cluster, machine, download));
        payload.units.extend(download.program.destination().1);
    }
    Ok(payload)
}

/// Moves the downloads that Ignition cannot do to a systemd unit.
///
/// Ignition cannot look a digest up, and it runs before the system's network units are active. If a
/// snippet gives a download's source or hash, Ignition merges the two, so that download stays with it.
pub fn fetching_later(
    mut payload: Payload,
    machine: &Machine,
    needs_units: bool,
) -> Result<Payload> {
    let snippets = &machine.provisioning.os.snippets;
    let has_source =
        |file: &Node| !file.contents.url().is_empty() || file.contents.verification.hash.is_some();
    let is_in_snippet = |path: &str| {
        snippets
            .iter()
            .filter_map(|snippet| snippet.file(path))
            .any(has_source)
    };
    let is_later =
        |fetch: &mut Fetch| needs_units || (fetch.hash.is_none() && !is_in_snippet(&fetch.path));
    let later: Vec<_> = payload.fetches.extract_if(.., is_later).collect();
    if !later.is_empty() {
        if let Some(proxies) = ignition_proxies(snippets) {
            let path = fetches::ENVIRONMENT_PATH.to_owned();
            payload.files.push((path, 0o600, proxies.to_file()));
        }
        let list = serde_json::to_string(&later)?;
        payload.files.push((fetches::PATH.to_owned(), 0o600, list));
        payload.units.push(units::FETCH);
    }
    Ok(payload)
}

/// Returns the proxies that the last snippet with any gives to Ignition's downloads.
fn ignition_proxies(snippets: &[Arc<Config>]) -> Option<Proxies> {
    snippets.iter().rev().find_map(|snippet| {
        let proxy = &snippet.ignition.proxy;
        let [http, https] =
            [&proxy.http_proxy, &proxy.https_proxy].map(|url| web_url(url.as_ref()?).ok());
        let is_plain = |host: &&String| {
            !host.contains(|letter: char| letter.is_control() || "\"'\\".contains(letter))
        };
        let proxies = Proxies {
            // Ignition also sends HTTPS through the HTTP proxy, if there is no other.
            https: https.or(http.clone()),
            http,
            except: proxy.no_proxy.iter().filter(is_plain).cloned().collect(),
        };
        (!proxies.is_empty()).then_some(proxies)
    })
}

/// Returns the machine's proxy and CA settings. A proxy cannot reach the cluster's own addresses,
/// so they are always added to `no_proxy`.
pub fn outbound(cluster: &Cluster, machine: &Machine) -> Outbound {
    let mut outbound = machine.provisioning.os.outbound.clone();
    if outbound.proxies.is_empty() {
        return outbound;
    }
    let node = cluster.node_of(machine);
    let mut urls = vec![cluster.endpoint.clone()];
    urls.extend(match node.credentials.api_url() {
        Some(balancer::URL) => cluster.node.direct_api_url(),
        _ => node.direct_api_url(),
    });
    let mut signers = Vec::from_iter(node.credentials.signer());
    if let Some(controller) = node.controller.as_ref().filter(|_| machine.is_controller) {
        signers.extend(&controller.etcd_signer);
        urls.extend(
            controller
                .secrets
                .server
                .iter()
                .map(|server| server.url.to_string()),
        );
    }
    let signers = signers.iter().filter(|_| cluster.served.is_none());
    urls.extend(
        signers
            .flat_map(|signer| signer.urls())
            .map(ToString::to_string),
    );
    let networks = &cluster.node.networks;
    let except = &mut outbound.proxies.except;
    except.extend(["localhost", "127.0.0.1", "::1", ".svc"].map(str::to_owned));
    except.push(format!(".{}", node.kubelet.cluster_domain));
    let ranges = networks.pods.iter().chain(&networks.services);
    except.extend(ranges.map(ToString::to_string));
    except.extend(
        urls.iter()
            .filter_map(|url| Some(names::host_and_port(url)?.0)),
    );
    let mut seen = HashSet::new();
    except.retain(|host| seen.insert(host.clone()));
    outbound
}

pub fn hosts<'a>(cluster: &'a Cluster, machine: &Machine) -> Option<&'a str> {
    (machine.provisioning.writes_hosts == Some(true) && !cluster.hosts.is_empty())
        .then_some(&cluster.hosts)
}

pub fn has_cilium(cluster: &Cluster) -> bool {
    (cluster.node.controller.iter()).any(|controller| controller.plane.components.cilium)
}

fn sysctl_settings(cluster: &Cluster) -> String {
    let mut settings = "net.ipv4.ip_forward = 1\n".to_owned();
    // systemd turns on reverse path filtering for each new interface, which drops the packets of
    // Cilium's pods.
    if has_cilium(cluster) {
        settings += "net.ipv4.conf.lxc*.rp_filter = 0\nnet.ipv4.conf.cilium_*.rp_filter = 0\n";
    }
    settings
}

/// Adds the node agent for an OS that installs itself. On other systems, glowplug's installer adds
/// it.
pub fn add_agent(payload: &mut Payload, cluster: &Cluster, machine: &Machine) {
    payload.fetches.push(glowplug_binary(cluster, machine));
    payload.units.extend(units::NODE);
    if let Some(controller) = &cluster.node_of(machine).controller
        && machine.is_controller
    {
        payload.etcd_environment = Some(etcd::environment(
            &controller.plane,
            &machine.member,
            &controller.members,
            controller.joins_existing,
        ));
    }
}

fn fetch(cluster: &Cluster, machine: &Machine, download: &Download) -> Fetch {
    let (path, unpacker) = download.program.destination();
    let cached = (machine.provisioning.os.is_cached)
        .then(|| format!("{}/assets/{}", cluster.endpoint, download.cache_path));
    let (hash, checksums_url) = match (&download.checksum, &cached) {
        (Checksum::Hash(hash), _) => (Some(hash.clone()), None),
        (Checksum::Published(_), Some(url)) => (None, Some(format!("{url}.{CHECKSUM_EXTENSION}"))),
        (Checksum::Published(url), None) => (None, Some(url.to_string())),
    };
    Fetch {
        url: cached.unwrap_or_else(|| download.url.to_string()),
        hash,
        checksums_url,
        path: path.to_owned(),
        mode: if unpacker.is_some() { 0o644 } else { 0o755 },
    }
}

/// Removes the control plane's settings, so that changing only those leaves workers untouched.
fn leave_out_control_plane(settings: &mut Map<String, Value>) {
    let mut keep = |key: &str, is_kept: &dyn Fn(&str) -> bool| {
        if let Some(Value::Object(parts)) = settings.get_mut(key) {
            parts.retain(|name, _| is_kept(name));
            if parts.is_empty() {
                settings.shift_remove(key);
            }
        }
    };
    keep("extra_args", &|name| name == "kubelet");
    keep("downloads", &|name| name != Program::Etcd.key());
    settings.shift_remove("etcd_version");
}

pub fn node_settings(cluster: &Cluster, machine: &Machine) -> Value {
    let (mut settings, node) = (cluster.shared_settings.clone(), cluster.node_of(machine));
    settings.extend(
        machine
            .node
            .iter()
            .flat_map(|overrides| overrides.shared.clone()),
    );
    settings
        .entry("kubelet_config")
        .and_modify(|typed| *typed = node.kubelet.overrides.clone().into());
    settings.extend(machine.settings.clone());
    if let Some(served) = &cluster.served {
        settings.insert(
            "server".into(),
            served.node_section(&served.keys, machine.is_controller),
        );
    }
    if let Some(secret) = &machine.provisioning.os.outbound.proxy_secret {
        let proxies = outbound(cluster, machine).proxies;
        let [http, https] = proxies.url_strings();
        let login =
            json!({ "secret": secret, "http": http, "https": https, "no_proxy": proxies.except });
        settings.insert("proxy_login".into(), login);
    }
    settings.insert("node_name".into(), machine.member.domain.as_str().into());
    settings.insert("cluster_dns".into(), json!(node.kubelet.cluster_dns));
    // The versions are written out, so that every glowplug release on the node uses the same ones.
    let baseline = &node.baseline;
    settings.insert("defaults".into(), baseline.defaults.name().into());
    settings.insert(
        "kubernetes_version".into(),
        baseline.kubernetes_version.as_str().into(),
    );
    if !machine.is_controller {
        leave_out_control_plane(&mut settings);
        // A worker checks its address against both ranges, and cannot assume their defaults.
        let Networks { pods, services, .. } = &cluster.node.networks;
        for (key, ranges) in [("service_cidr", services), ("pod_cidr", pods)] {
            if cluster.has_controllers() {
                settings
                    .entry(key)
                    .or_insert_with(|| names::joined(ranges).into());
            }
        }
    }
    match &cluster.node.controller {
        Some(controller) if machine.is_controller => {
            settings.insert("role".into(), "controller".into());
            settings.extend(cluster.controller_settings.clone());
            settings.extend(
                machine
                    .node
                    .iter()
                    .flat_map(|overrides| overrides.of_controller.clone()),
            );
            if let Some(folder) = machine.provisioning.os.provisioner.trusted_certs_dir() {
                settings.entry("trusted_certs_dir").or_insert(folder.into());
            }
            settings.insert(
                "controllers".into(),
                controller
                    .members
                    .iter()
                    .map(|member| json!({ "name": member.name, "domain": member.domain }))
                    .collect(),
            );
        }
        Some(controller) if !controller.plane.has_balancers => drop(
            settings.entry("master_address").or_insert(
                controller
                    .plane
                    .external_url()
                    .trim_start_matches("https://")
                    .into(),
            ),
        ),
        _ => {}
    }
    settings.into()
}
