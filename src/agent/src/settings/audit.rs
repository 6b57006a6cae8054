//! Reads and validates `audit_policy`. The API server exits if the policy is invalid, and silently
//! audits too little if a key is misspelt.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::{names, version};

const API_VERSION: &str = "audit.k8s.io/v1";
const LEVELS: [&str; 4] = ["None", "Metadata", "Request", "RequestResponse"];
const STAGES: [&str; 4] = [
    "RequestReceived",
    "ResponseStarted",
    "ResponseComplete",
    "Panic",
];
const FIRST_WITH_ANY_GROUP: (u16, u16) = (1, 36);

pub fn policy(field: &Field<'_>, kubernetes_version: &str) -> Value {
    if !field.is_map() {
        field.reject("write the policy here as keys and values, not as a path or a string");
        return Value::Null;
    }
    field.fields(|fields| {
        fields.choice("apiVersion", &[API_VERSION]);
        fields.choice("kind", &["Policy"]);
        let mut policy = json!({ "apiVersion": API_VERSION, "kind": "Policy" });
        if let Some(field) = fields.get("metadata") {
            policy["metadata"] = metadata(&field).into();
        }
        let rules = fields.get("rules").map(|rules| rules.list());
        let rules: Vec<_> = rules
            .iter()
            .flatten()
            .map(|item| item.fields(|fields| rule(fields, kubernetes_version)))
            .collect();
        if rules.is_empty() {
            field.reject("a policy needs rules, such as [{level: Metadata}]");
        }
        for (key, value) in omit_options(fields) {
            policy[key] = value;
        }
        policy["rules"] = rules.into();
        policy
    })
}

/// Reads the policy's metadata. The API server uses none of it, but exits if a value has the wrong
/// type. So only the values that are strings are checked and kept.
fn metadata(field: &Field<'_>) -> Map<String, Value> {
    let string = |(key, field): (&str, Field<'_>)| Some((key.to_owned(), field.text()?.into()));
    let keep = |(key, field): (&str, Field<'_>)| match key {
        _ if field.node.is_blank() => None,
        "name" | "namespace" => string((key, field)),
        "labels" | "annotations" => {
            let strings = field.entries().into_iter().filter_map(string);
            Some((key.to_owned(), Value::Object(strings.collect())))
        }
        _ => None,
    };
    field.entries().into_iter().filter_map(keep).collect()
}

fn rule(fields: &mut Fields<'_>, kubernetes_version: &str) -> Map<String, Value> {
    fields.require("level");
    let mut rule = Map::from_iter([("level".into(), fields.choice("level", &LEVELS).into())]);
    rule.extend(string_lists(
        fields,
        &["users", "userGroups", "verbs", "namespaces"],
    ));
    if let Some(groups) = fields.get("resources") {
        let groups = groups
            .list()
            .iter()
            .map(|item| item.fields(|fields| group_resources(fields, kubernetes_version)))
            .collect();
        rule.insert("resources".into(), groups);
    }
    if let Some(urls) = fields.get("nonResourceURLs") {
        let items = urls.list();
        if !items.is_empty() && (has_items(&rule, "resources") || has_items(&rule, "namespaces")) {
            urls.reject("a rule can match nonResourceURLs or resources, not both");
        }
        let urls = items
            .iter()
            .filter_map(|item| item.parse(non_resource_url))
            .collect();
        rule.insert("nonResourceURLs".into(), urls);
    }
    rule.extend(omit_options(fields));
    rule
}

fn group_resources(fields: &mut Fields<'_>, kubernetes_version: &str) -> Map<String, Value> {
    let name = (fields.get("group")).and_then(|field| group_name(&field, kubernetes_version));
    let mut group = Map::from_iter([("group".into(), name.unwrap_or_default().into())]);
    group.extend(string_lists(fields, &["resources", "resourceNames"]));
    if let Some(names) = fields.get("resourceNames")
        && has_items(&group, "resourceNames")
        && !has_items(&group, "resources")
    {
        names.reject("names need a kind of resource; add resources, such as [configmaps]");
    }
    group
}

fn group_name(field: &Field<'_>, kubernetes_version: &str) -> Option<String> {
    field.parse(|input| {
        if input == "*" {
            ensure!(
                version::is_at_least(kubernetes_version, FIRST_WITH_ANY_GROUP),
                "an API server before 1.36 does not accept *; list the groups, or leave resources out to match them all"
            );
            field.warnings().add(format_args!(
                "line {}: audit_policy: the group * works only while every API server is 1.36 or later",
                field.node.line
            ));
        } else {
            ensure!(
                input.is_empty() || names::is_dns_name(input),
                "expected an API group in lower case and without its version, such as apps, or \"\" for the core group"
            );
        }
        Ok(input.to_owned())
    })
}

fn has_items(map: &Map<String, Value>, key: &str) -> bool {
    (map.get(key).and_then(Value::as_array)).is_some_and(|items| !items.is_empty())
}

fn non_resource_url(input: &str) -> Result<String> {
    let prefix = input.strip_suffix('*').unwrap_or(input);
    ensure!(
        input == "*" || (prefix.starts_with('/') && !prefix.contains('*')),
        "expected a path, with * only at its end"
    );
    Ok(input.to_owned())
}

/// Reads the lists of strings under `keys`. Empty strings are kept because they have a meaning,
/// such as "no namespace".
fn string_lists(fields: &mut Fields<'_>, keys: &[&'static str]) -> Map<String, Value> {
    let list = |&key: &&'static str| {
        let items = fields.get(key)?.list();
        Some((key.into(), items.iter().filter_map(Field::text).collect()))
    };
    keys.iter().filter_map(list).collect()
}

fn omit_options(fields: &mut Fields<'_>) -> Map<String, Value> {
    let stages = fields.get("omitStages").map(|stages| {
        let stages = stages.list();
        stages
            .iter()
            .filter_map(|stage| stage.choice(&STAGES))
            .collect()
    });
    let omit_managed_fields = fields.get("omitManagedFields");
    let omit_managed_fields = omit_managed_fields
        .and_then(|field| field.boolean())
        .map(Value::from);
    [
        ("omitStages", stages),
        ("omitManagedFields", omit_managed_fields),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some((key.into(), value?)))
    .collect()
}
