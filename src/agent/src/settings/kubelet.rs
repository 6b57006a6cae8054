//! The settings that become the kubelet's config and flags.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use serde_json::{Map, Value};

use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::flags::Overrides;
use glowplug_cluster::kube::kubelet::{self, Enrolment, Kubelet};
use glowplug_cluster::kube::labels::{CONTROLLER_TAINT, Label, Taint};
use glowplug_cluster::kube::{names, quantity};

use super::kubelet_config;

/// Reads the kubelet's settings. The caller fills in `overrides` and `extra_args`.
pub fn read(fields: &mut Fields<'_>, service_cidr: IpNet) -> Kubelet {
    let reserve = |input: &str| quantity::parse(input).map(|_| input.to_owned());
    let threshold = |input: &str| {
        quantity::threshold(reject_milli_suffix(input)?, 1.0).map(|_| input.to_owned())
    };
    let mut cluster_dns = parse_distinct(fields, "cluster_dns", names::address, |&address| address);
    if cluster_dns.is_empty() {
        cluster_dns.push(names::host_in(service_cidr, 10));
    }
    let cluster_domain = fields
        .parse("cluster_domain_suffix", names::dns_name)
        .unwrap_or_else(|| "cluster.local".into());
    let (labels, taints) = labels_and_taints(fields);
    let gates = fields
        .get("feature_gates")
        .map(|gates| gates.entries())
        .unwrap_or_default();
    Kubelet {
        cluster_dns,
        cluster_domain,
        labels,
        taints,
        feature_gates: gates
            .iter()
            .filter_map(|(name, field)| feature_gate(name, field))
            .collect(),
        eviction_memory_hard: fields
            .parse("eviction_threshold_memory_hard", threshold)
            .unwrap_or_else(|| "100Mi".into()),
        eviction_memory_soft: fields.parse("eviction_threshold_memory_soft", threshold),
        reserved_cpu: fields
            .parse("system_reserved_cpu", reserve)
            .unwrap_or_else(|| "100m".into()),
        reserved_memory: fields
            .parse("system_reserved_memory", |input| {
                reject_milli_suffix(input).and_then(reserve)
            })
            .unwrap_or_else(|| "256Mi".into()),
        overrides: Map::new(),
        extra_args: Overrides::new(),
    }
}

pub fn overrides(fields: &mut Fields<'_>) -> Map<String, Value> {
    let field = fields.get("kubelet_config");
    field
        .map(|field| kubelet_config::read(&field))
        .unwrap_or_default()
}

/// Adds the labels and taint for the node's role, then validates the resulting kubelet config.
pub fn complete(
    fields: &mut Fields<'_>,
    settings: &mut Kubelet,
    enrolment: Enrolment,
    is_controller: bool,
) -> Option<()> {
    add_role_labels_and_taint(settings, enrolment, is_controller).ok()?;
    let source = fields.get("kubelet_config").unwrap_or(fields.whole.clone());
    source.check(kubelet::check(&settings.config(enrolment, None), None));
    Some(())
}

pub fn labels_and_taints(fields: &mut Fields<'_>) -> (Vec<Label>, Vec<Taint>) {
    let labels = parse_distinct(fields, "node_labels", Label::parse, |label| {
        label.key.clone()
    });
    (
        labels,
        parse_distinct(fields, "node_taints", Taint::parse, |taint| {
            (taint.key.clone(), taint.effect.clone())
        }),
    )
}

/// Rejects the suffix `m` in a memory size. Kubernetes reads 512m as about half a byte, which is
/// never what the user meant.
fn reject_milli_suffix(input: &str) -> Result<&str> {
    ensure!(
        !input.ends_with('m'),
        "m is a thousandth of a byte; write Mi or M"
    );
    Ok(input)
}

/// Parses the list under `key`. Exact duplicates are dropped. Two different items with the same
/// `identity` are reported as an error.
fn parse_distinct<'a, T: PartialEq, K: Hash + Eq>(
    fields: &mut Fields<'a>,
    key: &'a str,
    parse: fn(&str) -> Result<T>,
    identity: impl Fn(&T) -> K,
) -> Vec<T> {
    let mut indexes = HashMap::new();
    let mut items = Vec::new();
    if let Some(field) = fields.get(key).filter(|field| field.is_map()) {
        field.reject("expected a list, such as [KEY=VALUE]");
        return items;
    }
    for field in fields.one_or_more(key) {
        let Some(item) = field.parse(parse) else {
            continue;
        };
        match items.get(*indexes.entry(identity(&item)).or_insert(items.len())) {
            None => items.push(item),
            Some(earlier) if *earlier == item => {}
            Some(_) => field.reject(format_args!(
                "{:?} repeats an earlier key with another value",
                field.text().unwrap_or_default()
            )),
        }
    }
    items
}

fn feature_gate(name: &str, field: &Field<'_>) -> Option<(String, bool)> {
    field.check(kubelet_config::feature_gate(name));
    Some((name.to_owned(), field.boolean()?))
}

/// Adds the labels and taint for the node's role. Clusters that use TLS bootstrap and clusters that
/// use an issuer select their workers by different labels.
fn add_role_labels_and_taint(
    kubelet: &mut Kubelet,
    enrolment: Enrolment,
    is_controller: bool,
) -> Result<()> {
    let labels: &[&str] = match enrolment {
        _ if is_controller => &["node.kubernetes.io/controller=true", "role=controller"],
        Enrolment::TlsBootstrap => &["node.kubernetes.io/node"],
        Enrolment::Files => &["role=worker"],
    };
    for label in labels {
        let label = Label::parse(label)?;
        if kubelet
            .labels
            .iter()
            .all(|existing| existing.key != label.key)
        {
            kubelet.labels.insert(0, label);
        }
    }
    if is_controller
        && kubelet
            .taints
            .iter()
            .all(|existing| existing.key != CONTROLLER_TAINT)
    {
        kubelet
            .taints
            .push(Taint::parse(&format!("{CONTROLLER_TAINT}:NoSchedule"))?);
    }
    Ok(())
}
