//! Node labels and taints. The checks here refuse whatever would stop the kubelet from starting or
//! registering.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use glowplug_base::text::excerpt;

use super::names::is_dns_name;

const HOST_NAME_KEY: &str = "kubernetes.io/hostname";
const MAX_SEGMENT_BYTES: usize = 63;
/// The keys under Kubernetes's own prefixes that a kubelet may set on itself.
const ALLOWED_KEYS: [&str; 10] = [
    HOST_NAME_KEY,
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];
pub const CONTROLLER_TAINT: &str = "node-role.kubernetes.io/controller";
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub key: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Taint {
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
}

impl Label {
    /// Parses `key=value`, or `key` alone for an empty value.
    pub fn parse(input: &str) -> Result<Self> {
        let label =
            key_and_value(input).with_context(|| format!("the label {:?}", excerpt(input)))?;
        let prefix = label.key.split_once('/').map_or("", |(prefix, _)| prefix);
        let is_under = |domain: &str| prefix == domain || prefix.ends_with(&format!(".{domain}"));
        let is_allowed = is_under("kubelet.kubernetes.io")
            || is_under("node.kubernetes.io")
            || ALLOWED_KEYS.contains(&label.key.as_str());
        ensure!(
            is_allowed || !(is_under("kubernetes.io") || is_under("k8s.io")),
            "the kubelet refuses to start with the label {}, whose prefix is reserved; use \
             node.kubernetes.io/ or a prefix of your own, or set it with kubectl",
            label.key
        );
        Ok(label)
    }
}

impl Taint {
    /// Parses `key=value:Effect` or `key:Effect`.
    pub fn parse(input: &str) -> Result<Self> {
        let parse = || match input.rsplit_once(':') {
            Some((pair, effect)) if EFFECTS.contains(&effect) => {
                let Label { key, value } = key_and_value(pair)?;
                Ok(Self {
                    key,
                    value,
                    effect: effect.to_owned(),
                })
            }
            _ => bail!("it must end in :NoSchedule, :PreferNoSchedule or :NoExecute"),
        };
        parse().with_context(|| format!("the taint {:?}", excerpt(input)))
    }
}

/// Checks that the node's name fits in a label. The kubelet uses the name as the value of
/// `kubernetes.io/hostname`, unless `labels` sets that label.
pub fn check_node_name(name: &str, labels: &[Label]) -> Result<()> {
    ensure!(
        name.len() <= MAX_SEGMENT_BYTES || labels.iter().any(|label| label.key == HOST_NAME_KEY),
        "the node's name, {name}, has {} characters, but the kubelet cannot register with more \
         than {MAX_SEGMENT_BYTES} in its label {HOST_NAME_KEY}; shorten the name, or set that label \
         in node_labels",
        name.len()
    );
    Ok(())
}

fn key_and_value(input: &str) -> Result<Label> {
    const RULE: &str = "up to 63 letters, digits and - _ . with a letter or digit at each end";
    let (key, value) = input.split_once('=').unwrap_or((input, ""));
    let (key, value) = (key.trim(), value.trim());
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    ensure!(
        prefix.is_none_or(is_dns_name),
        "its prefix must be a DNS name in lower case"
    );
    ensure!(is_valid_segment(name), "its key must be {RULE}");
    ensure!(
        value.is_empty() || is_valid_segment(value),
        "its value must be {RULE}"
    );
    Ok(Label {
        key: key.to_owned(),
        value: value.to_owned(),
    })
}

fn is_valid_segment(segment: &str) -> bool {
    let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
    segment.len() <= MAX_SEGMENT_BYTES
        && segment.starts_with(is_alphanumeric)
        && segment.ends_with(is_alphanumeric)
        && segment
            .chars()
            .all(|letter| is_alphanumeric(letter) || "-_.".contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_follow_the_kubelets_rules() {
        for good in [
            "a=b",
            "a",
            "a=",
            "node.kubernetes.io/node",
            "x.node.kubernetes.io/a=B_1",
            "topology.kubernetes.io/zone=z",
            "notk8s.io/a=b",
        ] {
            assert!(Label::parse(good).is_ok(), "{good}");
        }
        let long = format!("a={}", "x".repeat(64));
        for bad in [
            "node-role.kubernetes.io/worker=",
            "k8s.io/a=b",
            "a=b,c=d",
            "a=b c",
            "=b",
            "A.com/a=b",
            "a/b/c",
            "a=$(x)",
            "a=-",
            &long,
        ] {
            assert!(Label::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn taints_need_an_effect_and_may_use_reserved_keys() {
        let taint = Taint::parse("node-role.kubernetes.io/controller=:NoSchedule").unwrap();
        assert_eq!(
            (taint.value.as_str(), taint.effect.as_str()),
            ("", "NoSchedule")
        );
        for bad in [
            "a=b",
            "a=b:noschedule",
            "a=b=c:NoExecute",
            "a:b:NoExecute",
            ":NoSchedule",
        ] {
            assert!(Taint::parse(bad).is_err(), "{bad}");
        }
    }
}
