//! Reads `extra_args` and `extra_volumes`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use glowplug_base::yaml::{Content, Field, Fields};
use glowplug_cluster::kube::control_plane::Volume;
use glowplug_cluster::kube::etcd;
use glowplug_cluster::kube::flags::{COMPONENTS, ExtraArgs, Overrides};
use glowplug_cluster::kube::static_pods::{KINDS, PodKind, TRUST_FOLDER};

pub fn args(fields: &mut Fields<'_>) -> ExtraArgs {
    let read = |fields: &mut Fields<'_>| {
        let by_component = COMPONENTS.map(|key| Some((key, overrides(&fields.get(key)?, key))));
        ExtraArgs(by_component.into_iter().flatten().collect())
    };
    let field = fields.get("extra_args");
    field.map(|field| field.fields(read)).unwrap_or_default()
}

fn overrides(field: &Field<'_>, component: &str) -> Overrides {
    let mut flags = Overrides::new();
    for (key, field) in field.entries() {
        let items = match field.node.content {
            Content::Null => Vec::new(),
            Content::List(_) => field.list(),
            _ => vec![field.clone()],
        };
        let values: Vec<_> = items
            .iter()
            .filter_map(|item| item.check(value(item.text()?, component)))
            .collect();
        let Some(name) = field.check(flag(key, component)) else {
            continue;
        };
        if let Some(risk) = field
            .check(check_values(component, &name, &values))
            .flatten()
        {
            field.warnings().add(format_args!(
                "line {}: extra_args: {name} {risk}",
                field.node.line
            ));
        }
        if flags.insert(name, values).is_some() {
            field.reject("this flag is given twice; to repeat it, give a list");
        }
    }
    flags
}

/// Checks a flag's values. Returns a warning if the flag would undo part of glowplug's own
/// configuration.
fn check_values(component: &str, name: &str, values: &[String]) -> Result<Option<&'static str>> {
    let mentions = |word: &str| values.iter().any(|value| value.contains(word));
    Ok(match (component, name) {
        ("etcd", _) if etcd::FOLDER_FLAGS.contains(&name) => {
            let is_allowed =
                |character: char| character.is_ascii_alphanumeric() || "/._-".contains(character);
            ensure!(
                matches!(values, [path] if folder(path).is_ok() && path.chars().all(is_allowed)),
                "expected one absolute path of letters, digits and . _ -"
            );
            None
        }
        ("etcd", "quota-backend-bytes") => {
            ensure!(
                values.iter().all(|value| value.parse::<i64>().is_ok()),
                "etcd takes only a number of bytes, such as 8589934592 for 8 GiB"
            );
            None
        }
        ("etcd", "listen-client-http-urls") => anyhow::bail!(
            "glowplug checks etcd's quorum over HTTP on the client port, which this flag turns off; remove it"
        ),
        ("kube_apiserver", "enable-admission-plugins") if !mentions("NodeRestriction") => {
            Some("lacks NodeRestriction, so any node could modify any other node")
        }
        (_, "service-cluster-ip-range") => {
            Some("does not update the certificates or manifests; set service_cidr instead")
        }
        (_, "cluster-cidr") => Some("does not configure the pod network; set pod_cidr instead"),
        ("kubelet", "node-ip") => {
            Some("does not change the address in the kubelet's certificate; set node_ip instead")
        }
        ("kubelet", "node-labels") => {
            Some("replaces the labels of the node's role; set node_labels")
        }
        _ => None,
    })
}

fn flag(input: &str, component: &str) -> Result<String> {
    let name = input.trim().trim_start_matches('-').to_lowercase();
    // Kubernetes's programs treat `_` and `-` in a flag's name alike, and etcd's environment
    // variables use only `_`.
    let name = name.replace('_', "-");
    let name = name
        .strip_prefix("etcd-")
        .filter(|_| component == "etcd")
        .unwrap_or(&name)
        .to_owned();
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || character == '-';
    ensure!(
        !name.is_empty() && name.chars().all(is_allowed),
        "expected a flag's name, such as audit-log-maxage, with its value after the colon"
    );
    let setting = match (component, name.as_str()) {
        ("etcd", "name" | "initial-cluster" | "initial-advertise-peer-urls") => "controllers",
        ("kubelet", "hostname-override") => "node_name",
        _ => return Ok(name),
    };
    anyhow::bail!("certificates and other files depend on this flag; set {setting} instead")
}

fn value(input: &str, component: &str) -> Result<String> {
    // A YAML block scalar ends with a line break that is not meant to be part of the value.
    let value = input.trim_end_matches(['\r', '\n']);
    ensure!(
        !value.contains(char::is_control),
        "a flag's value must be one line of text"
    );
    let is_special = |character: char| character.is_whitespace() || "\"'\\$`".contains(character);
    ensure!(
        component != "kubelet" || !value.contains(is_special),
        "systemd cannot pass a space, quote, backslash or $ to the kubelet; use kubelet_config"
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
        let check = |input: &str| {
            let parts = folder(input)?;
            let parts = parts.split('/').filter(|part| !["", "."].contains(part));
            let path: String = parts.map(|part| format!("/{part}")).collect();
            ensure!(
                !path.contains(':'),
                "a volume is mounted at the same path as on the host, so give only that path, or {{path, writable}}"
            );
            ensure!(
                !path.is_empty(),
                "mounting / would hide the container image's files; give a more specific path"
            );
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

pub fn folder(input: &str) -> Result<String> {
    ensure!(
        input.starts_with('/')
            && !input.split('/').any(|part| part == "..")
            && !input.contains(char::is_control),
        "expected an absolute path with no .."
    );
    Ok(input.to_owned())
}
