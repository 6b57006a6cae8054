//! `extra_args` and `extra_volumes`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_base::yaml::{Content, Field, Fields};
use glowplug_cluster::kube::control_plane::Volume;
use glowplug_cluster::kube::etcd;
use glowplug_cluster::kube::flags::{COMPONENTS, ExtraArgs, Overrides};
use glowplug_cluster::kube::static_pods::{KINDS, PodKind, TRUST_FOLDER};

pub fn args(fields: &mut Fields<'_>) -> ExtraArgs {
    let read = |fields: &mut Fields<'_>| {
        let given = COMPONENTS.map(|key| Some((key, overrides(&fields.get(key)?, key))));
        ExtraArgs(given.into_iter().flatten().collect())
    };
    let field = fields.get("extra_args");
    field.map(|field| field.fields(read)).unwrap_or_default()
}

fn overrides(field: &Field<'_>, component: &str) -> Overrides {
    let mut all = Overrides::new();
    for (written, field) in field.entries() {
        let items = match field.node.content {
            Content::Null => Vec::new(),
            Content::List(_) => field.list(),
            _ => vec![field.clone()],
        };
        let values: Vec<_> = items
            .iter()
            .filter_map(|item| item.check(value(item.text()?, component)))
            .collect();
        let Some(name) = field.check(flag(written, component)) else {
            continue;
        };
        if let Some(risk) = field
            .check(check_values(component, &name, &values))
            .flatten()
        {
            warn!("line {}: extra_args: {name} {risk}", field.node.line);
        }
        if all.insert(name, values).is_some() {
            field.reject("this flag is given twice; to repeat it, give a list");
        }
    }
    all
}

/// Returns what the flag undoes of glowplug's own, if anything.
fn check_values(component: &str, name: &str, values: &[String]) -> Result<Option<&'static str>> {
    let mentions = |word: &str| values.iter().any(|own| own.contains(word));
    Ok(match (component, name) {
        ("etcd", _) if etcd::FOLDER_FLAGS.contains(&name) => {
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-".contains(letter);
            ensure!(
                matches!(values, [path] if folder(path).is_ok() && path.chars().all(is_plain)),
                "expected one absolute path of letters, digits and . _ -"
            );
            None
        }
        ("kube_apiserver", "enable-admission-plugins") if !mentions("NodeRestriction") => {
            Some("lacks NodeRestriction, without which any node can change any other")
        }
        (_, "service-cluster-ip-range") => {
            Some("reaches no certificate or manifest; set service_cidr")
        }
        (_, "cluster-cidr") => Some("does not reach the pod network; set pod_cidr"),
        ("kubelet", "node-labels") => {
            Some("replaces the labels of the node's role; set node_labels")
        }
        _ => None,
    })
}

fn flag(written: &str, component: &str) -> Result<String> {
    let name = written.trim().trim_start_matches('-').to_lowercase();
    // Kubernetes's programs take one for the other, and etcd's variables have only the first.
    let name = name.replace('_', "-");
    let name = name
        .strip_prefix("etcd-")
        .filter(|_| component == "etcd")
        .unwrap_or(&name)
        .to_owned();
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
    ensure!(
        !name.is_empty() && name.chars().all(is_plain),
        "expected a flag's name, such as audit-log-maxage, with its value after the colon"
    );
    let setting = match (component, name.as_str()) {
        ("etcd", "name" | "initial-cluster" | "initial-advertise-peer-urls") => "controllers",
        ("kubelet", "hostname-override") => "node_name",
        _ => return Ok(name),
    };
    anyhow::bail!("certificates and other files depend on this flag; set {setting} instead")
}

fn value(written: &str, component: &str) -> Result<String> {
    // A block of text in YAML ends with a line break that nobody means.
    let value = written.trim_end_matches(['\r', '\n']);
    ensure!(
        !value.contains(char::is_control),
        "a flag's value must be one line of text"
    );
    let is_special = |letter: char| letter.is_whitespace() || "\"'\\$`".contains(letter);
    ensure!(
        component != "kubelet" || !value.contains(is_special),
        "a space, quote, backslash or $ would not reach the kubelet through systemd; use kubelet_config"
    );
    Ok(value.to_owned())
}

pub fn volumes(fields: &mut Fields<'_>) -> BTreeMap<&'static str, Vec<Volume>> {
    let read = |fields: &mut Fields<'_>| {
        for field in COMPONENTS[KINDS.len()..]
            .iter()
            .filter_map(|key| fields.get(key))
        {
            field.reject("only the three static pods take volumes; etcd and the kubelet see the host's files");
        }
        BTreeMap::from(
            KINDS.map(|kind| (kind.key, volumes_of(kind, &fields.one_or_more(kind.key)))),
        )
    };
    let field = fields.get("extra_volumes");
    field.map(|field| field.fields(read)).unwrap_or_default()
}

fn volumes_of(kind: PodKind, items: &[Field<'_>]) -> Vec<Volume> {
    let mut volumes = BTreeMap::new();
    for item in items {
        let (path, is_writable) = if item.is_map() {
            item.fields(|fields| (fields.require("path"), fields.switch("writable")))
        } else {
            (Some(item.clone()), false)
        };
        let check = |written: &str| {
            let parts = folder(written)?;
            let parts = parts.split('/').filter(|part| !["", "."].contains(part));
            let path: String = parts.map(|part| format!("/{part}")).collect();
            ensure!(
                !path.contains(':'),
                "it is mounted at its own path, so give that alone, or {{path, writable}}"
            );
            ensure!(!path.is_empty(), "the whole host would hide the image");
            ensure!(
                ![kind.home.folder, TRUST_FOLDER].contains(&&*path) && !volumes.contains_key(&path),
                "{path} is mounted already; leave it out"
            );
            ensure!(
                !path.starts_with(&kind.home.file("")),
                "all of {} is mounted already; leave it out",
                kind.home.folder
            );
            Ok(path)
        };
        if let Some(path) = path.and_then(|field| field.parse(check)) {
            volumes.insert(path, is_writable);
        }
    }
    let volume = |(path, is_writable)| Volume { path, is_writable };
    volumes.into_iter().map(volume).collect()
}

pub fn folder(written: &str) -> Result<String> {
    ensure!(
        written.starts_with('/')
            && !written.split('/').any(|part| part == "..")
            && !written.contains(char::is_control),
        "expected an absolute path with no .."
    );
    Ok(written.to_owned())
}
