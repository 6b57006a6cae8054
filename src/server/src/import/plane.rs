//! Reads the control plane's settings. A module's variables are not in the state, so some settings
//! can be read only from the assets. The state has those if the root module outputs `assets_dist`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use glowplug_base::{text, yaml};
use glowplug_cluster::kube::control_plane::API_PORT;
use glowplug_cluster::kube::defaults::Defaults;
use glowplug_cluster::kube::static_pods::KINDS;
use glowplug_cluster::kube::version::{Version, is_at_least};
use glowplug_cluster::kube::{names, static_pods};

use super::keys::Keys;
use super::machines::Machine;
use super::state::State;

/// Flags that Typhoon sets and glowplug does not, and that name no file.
const CARRIED_FLAGS: [&str; 3] = ["feature-gates", "runtime-config", "controllers"];
const IN_CLUSTER: &str = "kubernetes.default.svc.";

type Flags = BTreeMap<String, String>;

/// The part of a static pod's manifest that holds its flags.
#[derive(Deserialize)]
struct Pod {
    spec: PodSpec,
}

#[derive(Deserialize)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default)]
    command: Vec<Option<String>>,
}

/// Returns one static pod's flags, from the paths and contents of a folder of assets.
fn pod_flags(files: &[(&str, &str)], kind: static_pods::PodKind) -> Option<Flags> {
    let name = format!("static-manifests/{}.yaml", kind.name);
    let (_, manifest) = files.iter().find(|(path, _)| path.ends_with(&name))?;
    let pod = Pod::deserialize(yaml::parse(manifest).ok()?.to_json_texts()).ok()?;
    let words = pod.spec.containers.first()?.command.iter().flatten();
    let flags = words.filter_map(|word| word.strip_prefix("--")?.split_once('='));
    Some(
        flags
            .map(|(flag, value)| (flag.into(), value.into()))
            .collect(),
    )
}

/// Returns the flags of each static pod, if the state has the manifests of the cluster that uses
/// this etcd host.
fn flags(state: &State, etcd_host: &str) -> Option<[Flags; 3]> {
    let mut folders: Vec<Vec<(&str, &str)>> = (state.outputs.iter())
        .map(|files| {
            files
                .iter()
                .map(|(path, text)| (&**path, &**text))
                .collect()
        })
        .collect();
    let mut by_folder: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in state.files.iter().map(|file| &file.attributes) {
        let folder = file.filename.rsplit_once('/').map(|(folder, _)| folder);
        by_folder
            .entry(folder)
            .or_default()
            .push((&*file.filename, &*file.content));
    }
    folders.extend(by_folder.into_values());
    let mut candidates =
        (folders.iter()).map(|files| KINDS.map(|kind| pod_flags(files, kind).unwrap_or_default()));
    let host = format!("//{etcd_host}:");
    candidates.find(|[api, ..]| {
        api.get("etcd-servers")
            .is_some_and(|servers| servers.to_lowercase().contains(&host))
    })
}

/// Returns the cluster-wide settings, and the keys whose values had to be assumed.
pub fn settings(
    state: &State,
    keys: &Keys,
    controller: &Machine,
    notes: &mut Vec<String>,
) -> Result<(Map<String, Value>, Vec<&'static str>)> {
    let version = controller.version_of("kubelet.service", "kubelet");
    let version = version
        .context("its kubelet's unit names no image from which to read the Kubernetes version")?;
    let is_from = |series| is_at_least(&version.to_string(), series);
    // Before 1.27, the kubelet's config file cannot name the container runtime.
    ensure!(
        is_from((1, 27)),
        "it runs Kubernetes {version}, and glowplug's nodes need 1.27 or later; upgrade it with Typhoon first"
    );
    if !is_from((1, 33)) {
        notes.push(format!(
            "glowplug has not been run with a Kubernetes as old as {version}; move a worker first"
        ));
    }
    let is_external_name = |name: &&String| {
        !["kubernetes", "kubernetes.default", "kubernetes.default.svc"].contains(&name.as_str())
            && !name.starts_with(IN_CLUSTER)
            && name.parse::<IpAddr>().is_err()
    };
    // An address in api_servers is also listed as a DNS name, and the DNS names come first.
    let api_name = keys
        .api_names
        .iter()
        .find(is_external_name)
        .or(keys.api_names.first());
    let api_name = api_name.context("the API server's certificate has no name")?;
    let mut names = keys.api_names.iter();
    let domain = names.find_map(|name| name.strip_prefix(IN_CLUSTER));
    let api_address = keys
        .api_names
        .last()
        .and_then(|name| name.parse::<IpAddr>().ok());
    let api_address = api_address.context("the API server's certificate has no Service address")?;

    let pod_flags = flags(state, &controller.domain).unwrap_or_default();
    let [api, manager, _] = &pod_flags;
    let (mut settings, mut assumed) = (Map::new(), Vec::new());
    let mut set = |key: &str, value: Value| drop(settings.insert(key.to_owned(), value));
    set("master_address", format!("{api_name}:{API_PORT}").into());
    set("defaults", Defaults::WITHOUT_KEY.name().into());
    set("kubernetes_version", version.to_string().into());
    if let Some(etcd) = etcd_version(controller) {
        set("etcd_version", etcd.to_string().into());
    }
    if let Some(domain) = domain.filter(|&domain| domain != "cluster.local") {
        set("cluster_domain_suffix", domain.into());
    }
    let usual_pods = match is_from((1, 32)) {
        true => "10.20.0.0/14",
        false => "10.2.0.0/16",
    };
    for (key, flags, flag, usual) in [
        ("pod_cidr", manager, "cluster-cidr", usual_pods.to_owned()),
        (
            "service_cidr",
            api,
            "service-cluster-ip-range",
            usual_services(api_address),
        ),
        (
            "service_account_issuer",
            api,
            "service-account-issuer",
            format!("https://{IN_CLUSTER}{}", domain.unwrap_or("cluster.local")),
        ),
    ] {
        if !flags.contains_key(flag) {
            assumed.push(key);
            notes.push(format!(
                "{key} is not in the state, so {usual} is ASSUMED; before any reinstall, compare it with your module's, or with --{flag} in /etc/kubernetes/manifests on a controller"
            ));
        }
        set(key, flags.get(flag).cloned().unwrap_or(usual).into());
    }
    set("enable_aggregation", keys.has_front_proxy.into());
    set("etcd_initial_cluster_state", "existing".into());
    set("kubelet_bootstrap", true.into());
    set("networking", "none".into());
    set(
        "components",
        json!({ "coredns": false, "kube_proxy": false }),
    );
    let mut extra_args = extra_args(&pod_flags);
    if api.is_empty() {
        notes.push("the control plane's flags are not in the state; give any --feature-gates and --runtime-config that you rely on in extra_args".into());
    } else if !extra_args.is_empty() {
        notes.push("extra_args has Typhoon's flags for this version of Kubernetes; review them before each upgrade".into());
    }
    // Typhoon's kube-proxy uses IPVS, and one in iptables mode would not remove its rules.
    extra_args.insert("kube_proxy".into(), json!({ "proxy-mode": "ipvs" }));
    set("extra_args", extra_args.into());
    let services = settings["service_cidr"].as_str().unwrap_or_default();
    let first = names::cidr(services.split(',').next().unwrap_or_default());
    ensure!(
        first.is_ok_and(|range| names::host_in(range, 1) == api_address),
        "the API server's certificate is for {api_address}, which does not match the Services' range {}",
        text::excerpt(services)
    );
    Ok((settings, assumed))
}

/// Guesses the Service range. It starts just before the API's address, and is as close to Typhoon's
/// /16 as that start allows.
fn usual_services(api: IpAddr) -> String {
    match api {
        IpAddr::V4(api) => {
            let start = api.to_bits().saturating_sub(1);
            let prefix = 32 - start.trailing_zeros().min(16);
            format!("{}/{prefix}", std::net::Ipv4Addr::from_bits(start))
        }
        IpAddr::V6(api) => {
            let start = std::net::Ipv6Addr::from_bits(api.to_bits().saturating_sub(1));
            format!("{start}/112")
        }
    }
}

/// Chooses the etcd version for new members. It stays in the running minor version, at a patch
/// release from which the next minor version can be reached.
fn etcd_version(controller: &Machine) -> Option<Version> {
    let running = controller.version_of("etcd-member.service", "etcd")?;
    let known = ["v1.33.0", "v1.34.0"]
        .map(|version| Defaults::WITHOUT_KEY.etcd_version(version).parse().ok());
    let known = known.into_iter().flatten();
    let alike = known.filter(|version: &Version| version.major_minor() == running.major_minor());
    alike.chain([running]).max()
}

fn extra_args(pod_flags: &[Flags; 3]) -> Map<String, Value> {
    let carried = |flags: &Flags| -> Map<String, Value> {
        let kept = flags.iter().filter(|(key, _)| {
            CARRIED_FLAGS.contains(&key.as_str()) || *key == "service-account-jwks-uri"
        });
        kept.map(|(key, value)| (key.clone(), json!(value)))
            .collect()
    };
    let by_pod = KINDS.iter().zip(pod_flags.iter().map(carried));
    by_pod
        .filter(|(_, flags)| !flags.is_empty())
        .map(|(kind, flags)| (kind.key.to_owned(), flags.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assumed_range_of_services_starts_where_the_real_one_does() {
        for (api, range) in [
            ("10.3.0.1", "10.3.0.0/16"),
            ("10.96.0.1", "10.96.0.0/16"),
            ("172.16.8.1", "172.16.8.0/21"),
        ] {
            assert_eq!(usual_services(api.parse().unwrap()), range);
        }
    }
}
