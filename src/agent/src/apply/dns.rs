//! The changes to the cluster's DNS that server-side apply cannot make by itself.
//!
//! Typhoon and earlier releases run CoreDNS as the Deployment `coredns`. The Services move from its
//! pods to those of `kube-dns` once one of them is ready, and only then is it deleted.

use anyhow::anyhow;
use serde_json::Value;
use tracing::info;

use glowplug_base::fetch::{Method, RetryError};
use glowplug_base::text;
use glowplug_cluster::kube::manifests::coredns::{KUBE_DNS, NAME};
use glowplug_cluster::kube::manifests::documents::string_or_empty;

use super::{Manifest, patch, system_path};
use crate::api::{self, Api};
use crate::objects::ObjectSummary;

const POLICY_LISTS: [&str; 3] = [
    "/apis/networking.k8s.io/v1/networkpolicies",
    "/apis/cilium.io/v2/ciliumnetworkpolicies",
    "/apis/cilium.io/v2/ciliumclusterwidenetworkpolicies",
];

/// Whether this is one of glowplug's Services for CoreDNS.
pub fn is_service(manifest: &Manifest) -> bool {
    !manifest.is_extra && (manifest.is("Service", NAME) || manifest.is("Service", KUBE_DNS))
}

/// Returns whether the former Deployment still exists. Fails while DNS would stop working if the
/// Services left its pods.
pub fn prepare_move(api: &dyn Api) -> Result<bool, RetryError> {
    let Some(former) = api.get(&system_path("deployments", NAME))? else {
        return Ok(false);
    };
    let policies = outdated_policies(api)?;
    if !policies.is_empty() {
        return Err(RetryError::Final(anyhow!(
            "CoreDNS's pods get the label k8s-app={KUBE_DNS}, but these network policies select \
             only k8s-app={NAME}: {}; make them select both",
            text::shorten(&policies.join(", "), 600)
        )));
    }
    let is_serving = |deployment: &Value| deployment["status"]["readyReplicas"].as_u64() > Some(0);
    let successor = api.get(&system_path("deployments", KUBE_DNS))?;
    if is_serving(&former) && !successor.as_ref().is_some_and(is_serving) {
        return Err(RetryError::transient(anyhow!(
            "the Deployment {KUBE_DNS} has no ready pod yet, so the Deployment {NAME} goes on serving"
        )));
    }
    Ok(true)
}

/// Deletes the former Deployment. Its pods answer for five more seconds, while the nodes learn of
/// the new ones.
pub fn finish_move(api: &dyn Api) -> Result<(), RetryError> {
    api::check_response(api.request(Method::Delete, &system_path("deployments", NAME), None)?)?;
    info!("deleted the Deployment {NAME}, because {KUBE_DNS} runs CoreDNS now");
    Ok(())
}

/// Names the network policies that select the former label and never the new one.
fn outdated_policies(api: &dyn Api) -> Result<Vec<String>, RetryError> {
    let mut names = Vec::new();
    for path in POLICY_LISTS {
        let list = api.get(path)?.unwrap_or_default();
        for policy in list["items"].as_array().into_iter().flatten() {
            let selects = |app| {
                ["spec", "specs"]
                    .iter()
                    .any(|key| selects_app(&policy[key], app))
            };
            if selects(NAME) && !selects(KUBE_DNS) {
                let parts =
                    ["namespace", "name"].map(|key| string_or_empty(&policy["metadata"][key]));
                names.push(parts.join("/").trim_start_matches('/').to_owned());
            }
        }
    }
    Ok(names)
}

/// Whether a label selector anywhere in `rules` names `app` as the value of `k8s-app`.
fn selects_app(rules: &Value, app: &str) -> bool {
    // Cilium's policies may put a source before a label's name, as in `k8s:k8s-app`.
    let is_label = |name: &str| name.rsplit(':').next() == Some("k8s-app");
    match rules {
        Value::Array(items) => items.iter().any(|item| selects_app(item, app)),
        Value::Object(fields) => {
            let mut values = rules["values"].as_array().into_iter().flatten();
            (is_label(string_or_empty(&rules["key"])) && values.any(|value| value == app))
                || (fields.iter()).any(|(name, value)| {
                    (is_label(name) && value == app) || selects_app(value, app)
                })
        }
        _ => false,
    }
}

/// Deletes the Service at `path` if `wanted` has another address, which cannot be changed in place.
pub fn free_address(api: &dyn Api, path: &str, wanted: &Manifest) -> Result<(), RetryError> {
    let address = &wanted.summary.spec.cluster_ip;
    let address_changes = address.is_some()
        && api::read::<ObjectSummary>(api, path)?
            .is_some_and(|current| current.spec.cluster_ip != *address);
    if address_changes {
        // Only a dry run that creates a new Service shows whether the address is free.
        let mut trial = wanted.body.clone();
        trial["metadata"]["name"] = format!("{NAME}-moved").into();
        patch(api, &format!("{path}-moved"), "&dryRun=All", &trial)?;
        api::check_response(api.request(Method::Delete, path, None)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_label_is_found_in_each_form_of_selector() {
        for (selector, is_found) in [
            (json!({ "matchLabels": { "k8s-app": "coredns" } }), true),
            (json!({ "matchLabels": { "k8s:k8s-app": "coredns" } }), true),
            (
                json!({ "matchExpressions": [{ "key": "k8s-app", "values": ["a", "coredns"] }] }),
                true,
            ),
            (
                json!({ "matchLabels": { "app": "coredns", "k8s-app": "web" } }),
                false,
            ),
        ] {
            let rules = json!({ "egress": [{ "to": [{ "podSelector": selector }] }] });
            assert_eq!(selects_app(&rules, "coredns"), is_found, "{rules}");
        }
    }
}
