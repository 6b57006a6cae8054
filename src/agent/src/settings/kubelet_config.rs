//! Reads `kubelet_config`. Each value is parsed as the type that the kubelet expects for its field,
//! so `no` is the boolean false in one field and a string in another.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use glowplug_base::text;
use glowplug_base::yaml::{Content, Field};
use glowplug_cluster::kube::kubelet_fields::{CONFIGURATION, FieldKind, Keys, RESOURCES, SIGNALS};
use glowplug_cluster::kube::labels::Taint;
use glowplug_cluster::kube::{duration, names, quantity};

pub fn read(field: &Field<'_>) -> Map<String, Value> {
    let Some(Value::Object(mut overrides)) = value(field, CONFIGURATION) else {
        return Map::new();
    };
    overrides.retain(|key, _| !matches!(key.as_str(), "kind" | "apiVersion"));
    let taints = overrides
        .get("registerWithTaints")
        .and_then(Value::as_array);
    for taint in taints.into_iter().flatten() {
        let [key, value, effect] =
            ["key", "value", "effect"].map(|name| taint[name].as_str().unwrap_or_default());
        field.check(Taint::parse(&format!("{key}={value}:{effect}")).context("registerWithTaints"));
    }
    overrides
}

pub fn feature_gate(name: &str) -> Result<()> {
    ensure!(
        name.starts_with(|first: char| first.is_ascii_uppercase())
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric()),
        "a feature gate's name is one word that starts with a capital, such as NodeSwap"
    );
    Ok(())
}

/// Parses a value of the given `kind`. Returns `None` if an error was reported.
fn value(field: &Field<'_>, kind: FieldKind) -> Option<Value> {
    if matches!(field.node.content, Content::Null) {
        return Some(Value::Null);
    }
    let checked = |check: &dyn Fn(&str) -> Result<f64>| {
        field.parse(|input| check(input).map(|_| input.into()))
    };
    match kind {
        FieldKind::Boolean => field.boolean().map(Value::from),
        FieldKind::Integer(min, max) => field.parse(|input| {
            let number =
                integer(&field.node.to_json(), input).filter(|number| (min..=max).contains(number));
            number
                .map(Value::from)
                .with_context(|| format!("expected a whole number from {min} to {max}"))
        }),
        FieldKind::Number => field.parse(|input| {
            input
                .parse::<f64>()
                .ok()
                .filter(|number| number.is_finite())
                .map(Value::from)
                .context("expected a number")
        }),
        FieldKind::Text => field.text().map(Value::from),
        FieldKind::Choice(words) => field.parse(|input| choice(input, words)),
        FieldKind::Interval if field.node.to_json().is_u64() => Some(field.node.to_json()),
        FieldKind::Duration | FieldKind::Interval => checked(&duration::parse),
        FieldKind::Quantity => checked(&quantity::parse),
        FieldKind::Reclaim if !field.text()?.ends_with('%') => checked(&quantity::parse),
        FieldKind::Threshold | FieldKind::Reclaim => {
            checked(&|input| quantity::threshold(input, 1.0))
        }
        FieldKind::Networks => field.parse(|input| {
            input
                .split_terminator(',')
                .try_for_each(|network| names::cidr(network).map(drop))
                .map(|()| input.into())
        }),
        FieldKind::List(&item) => Some(
            field
                .list()
                .iter()
                .filter_map(|field| value(field, item))
                .collect(),
        ),
        FieldKind::Map(keys, &item) => Some(entries(field, |key, field| {
            field.check(check_key(key, keys)).and(value(field, item))
        })),
        FieldKind::Object(known) => {
            Some(entries(field, |key, field| object_field(key, field, known)))
        }
    }
}

fn entries(field: &Field<'_>, read: impl Fn(&str, &Field<'_>) -> Option<Value>) -> Value {
    field
        .entries()
        .iter()
        .filter_map(|(key, field)| Some((*key, read(key, field)?)))
        .collect()
}

/// Parses one field of an object. An unknown field is only a warning, because a newer kubelet may
/// support it and an older kubelet ignores it.
fn object_field(
    key: &str,
    field: &Field<'_>,
    known: &[(FieldKind, &'static str)],
) -> Option<Value> {
    if let Some(&(kind, _)) = known
        .iter()
        .find(|(_, names)| names.split(' ').any(|name| name == key))
    {
        return value(field, kind);
    }
    let hint = text::closest(key, known.iter().flat_map(|(_, names)| names.split(' ')));
    field.warnings().add(format_args!(
        "line {}: kubelet_config: {} is unknown to kubelet 1.34, which would ignore it{}",
        field.node.line,
        text::excerpt(key),
        hint.map(|name| format!("; did you mean {name}?"))
            .unwrap_or_default()
    ));
    Some(field.node.to_json())
}

/// Accepts a whole number or a string that contains one, because Terraform writes the numbers in a
/// map as strings.
fn integer(value: &Value, input: &str) -> Option<i64> {
    let whole = value
        .as_f64()
        .filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
    value
        .as_i64()
        .or(whole.map(|number| number as i64))
        .or(input.parse().ok())
}

fn choice(input: &str, words: &[&str]) -> Result<Value> {
    let case = if words.iter().all(|word| *word == word.to_lowercase()) {
        "in lower case"
    } else {
        "with exactly that capitalisation"
    };
    ensure!(
        input.is_empty() || words.contains(&input),
        "the kubelet knows {}, {case}",
        words.join(" and ")
    );
    Ok(input.into())
}

fn check_key(key: &str, keys: Keys) -> Result<()> {
    match keys {
        Keys::Any => {}
        Keys::FeatureGates => feature_gate(key)?,
        Keys::Resources => ensure!(
            RESOURCES.contains(&key),
            "only {} can be reserved",
            RESOURCES.join(", ")
        ),
        Keys::Signals => ensure!(
            SIGNALS.contains(&key),
            "the eviction signals are {}",
            SIGNALS.join(", ")
        ),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use glowplug_base::yaml::{self, Report};

    fn parse(source: &str) -> Result<Value> {
        let (tree, report) = (yaml::parse(source)?, Report::default());
        report.conclude(Some(read(&report.top(&tree)).into()))
    }

    #[test]
    fn a_scalar_is_parsed_as_the_type_of_its_field() {
        let source = "{failSwapOn: no, serializeImagePulls: Yes, featureGates: {A: off}, \
            authentication: {anonymous: {enabled: n}}, providerID: no, \
            showHiddenMetricsForVersion: 1.10, reservedSystemCPUs: 0, \
            cpuManagerPolicyOptions: {a: true, b: 0755}, registerWithTaints: [{key: 1e3, \
            value: 0755, effect: NoExecute}], maxPods: '42', syncFrequency: 0, port: \
            null, newField: 7}";
        let expected = json!({
            "failSwapOn": false, "serializeImagePulls": true,
            "featureGates": {"A": false},
            "authentication": {"anonymous": {"enabled": false}},
            "providerID": "no", "showHiddenMetricsForVersion": "1.10",
            "reservedSystemCPUs": "0", "cpuManagerPolicyOptions": {"a": "true", "b": "0755"},
            "registerWithTaints": [{"key": "1e3", "value": "0755", "effect": "NoExecute"}],
            "maxPods": 42,
            "syncFrequency": "0", "port": null, "newField": 7,
        });
        assert_eq!(parse(source).unwrap(), expected);
        assert_eq!(parse(&yaml::render(&expected).unwrap()).unwrap(), expected);
    }

    #[test]
    fn a_value_that_would_stop_the_kubelet_is_rejected_with_its_cause() {
        for (source, cause) in [
            ("maxPods: 1.5", "maxPods: expected a whole number"),
            (
                "evictionHard: {memory.availble: 1Gi}",
                "the eviction signals are",
            ),
            (
                "evictionSoftGracePeriod: {pid.available: 90}",
                "not a duration",
            ),
            (
                "authorization: {mode: webhook}",
                "authorization.mode: the kubelet knows Webhook",
            ),
            ("featureGates: [A]", "expected keys and values"),
            ("registerWithTaints: [{key: a}]", "must end in"),
        ] {
            let error = parse(source).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
