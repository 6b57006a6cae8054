//! The JSON Schema of the cluster file. The schema must accept everything that the parser accepts,
//! so it checks only the keys and the types of their values.

use serde_json::{Map, Value, json};

use super::row::{Form, Reader, Scope, Setting};
use super::table::TABLE;

pub fn of_cluster_file() -> Value {
    let at_top = |setting: &Setting| {
        !matches!(
            setting.scope,
            Scope::BelowTop | Scope::Machine | Scope::NodeOnly
        )
    };
    let is_overridable =
        |setting: &Setting| matches!(setting.scope, Scope::Anywhere | Scope::BelowTop);
    let in_class = |setting: &Setting| is_overridable(setting) && setting.name != "classes";
    let on_machine = |setting: &Setting| is_overridable(setting) || setting.scope == Scope::Machine;
    let (mut top, mut machine) = (object(at_top), object(on_machine));
    machine["required"] = json!(["name", "mac", "domain"]);
    let machines = json!({ "anyOf": [{ "$ref": "#/definitions/machine" }, { "$ref": "#/definitions/blank" }] });
    for key in ["controllers", "workers"] {
        top["properties"][key]["items"] = machines.clone();
    }
    top["properties"]["classes"]["additionalProperties"] =
        json!({ "anyOf": [{ "$ref": "#/definitions/class" }, { "$ref": "#/definitions/blank" }] });
    top["required"] = json!(["cluster_name"]);
    top["patternProperties"] = json!({ "^x-": { "description": "Keys that start with x- are ignored, so you can define YAML anchors under them." } });
    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "glowplug's cluster file",
    });
    for (key, value) in top.as_object().into_iter().flatten() {
        schema[key] = value.clone();
    }
    schema["definitions"] = json!({
        "machine": machine,
        "class": object(in_class),
        "blank": { "enum": [null, ""] },
    });
    schema
}

/// Returns the schema of a map that allows only the settings for which `is_allowed` is true.
fn object(is_allowed: impl Fn(&Setting) -> bool) -> Value {
    let settings = TABLE
        .iter()
        .filter(|setting| setting.reader != Reader::Parent && is_allowed(setting));
    let properties: Map<_, _> = settings
        .map(|setting| (setting.name.to_owned(), property(setting)))
        .collect();
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

/// Returns the schema of one setting. Any value may be `null` or empty, which means that it is not
/// set. Text also allows numbers, because YAML may parse an unquoted string as one.
fn property(setting: &Setting) -> Value {
    let mut property = match setting.form {
        Form::Text => json!({ "type": ["string", "number", "boolean", "null"] }),
        Form::Switch => json!({ "type": ["boolean", "string", "integer", "null"] }),
        Form::List => json!({ "type": ["array", "string", "number", "null"] }),
        Form::Map => json!({ "anyOf": [{ "type": "object" }, { "$ref": "#/definitions/blank" }] }),
        Form::Choice(words) => choice(words),
        Form::Any => json!({}),
    };
    let mut description = without_links(setting.description);
    if !setting.default.is_empty() && !setting.default.starts_with("Required") {
        description += &format!(" Default: {}.", without_links(setting.default));
    }
    property["description"] = description.into();
    property
}

/// Returns the schema of a choice. Editors use `enum` for completion. The pattern also accepts the
/// same words in any letter case, as the parser does.
fn choice(words: &[&str]) -> Value {
    let in_any_case = |word: &&str| -> String {
        let both_cases = |letter: char| format!("[{letter}{}]", letter.to_ascii_uppercase());
        word.chars()
            .map(|letter| {
                if letter.is_ascii_lowercase() {
                    both_cases(letter)
                } else {
                    letter.into()
                }
            })
            .collect()
    };
    let pattern = format!(
        r"^\s*({})?\s*$",
        Vec::from_iter(words.iter().map(in_any_case)).join("|")
    );
    let offered = words.iter().map(|word| {
        word.parse::<u8>()
            .map_or_else(|_| json!(word), |number| json!(number))
    });
    json!({ "anyOf": [{ "enum": Vec::from_iter(offered) }, { "type": ["string", "null"], "pattern": pattern }] })
}

/// Removes Markdown links, so that `[text](target)` becomes `text`.
fn without_links(markdown: &str) -> String {
    let mut parts = markdown.split("](");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        if let Some(start) = plain.rfind('[') {
            plain.remove(start);
        }
        plain += part.split_once(')').map_or(part, |(_, rest)| rest);
    }
    plain
}
