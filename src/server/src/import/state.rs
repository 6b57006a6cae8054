//! Terraform's state, as `terraform.tfstate` or `terraform show -json` has it. No message here
//! repeats a value, since many are keys.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub struct Resource<'a> {
    /// Such as `module.mercury.module.bootstrap`, or empty.
    pub module: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
    pub values: &'a Value,
}

impl<'a> Resource<'a> {
    /// Empty if it has no such text.
    pub fn text(&self, key: &str) -> &'a str {
        self.values[key].as_str().unwrap_or_default()
    }

    pub fn texts(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        items(&self.values[key]).iter().filter_map(Value::as_str)
    }
}

pub struct State<'a> {
    pub resources: Vec<Resource<'a>>,
    /// Only the root module's are stored.
    pub outputs: Vec<&'a Value>,
}

/// The address of the module that holds this one.
pub fn around(module: &str) -> &str {
    module.rfind(".module.").map_or("", |end| &module[..end])
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl<'a> State<'a> {
    pub fn read(whole: &'a Value) -> Result<Self> {
        const WAY_OUT: &str = "give the output of terraform state pull, or of terraform show -json";
        ensure!(
            whole["planned_values"].is_null(),
            "it is a plan, and not a state; {WAY_OUT}"
        );
        let mut resources = Vec::new();
        let outputs = if whole["format_version"].is_string() {
            let module = whole["values"].get("root_module");
            add_shown(module.context("the state is empty")?, &mut resources);
            &whole["values"]["outputs"]
        } else if whole["version"] == 4 {
            add_stored(items(&whole["resources"]), &mut resources);
            &whole["outputs"]
        } else {
            bail!("it is no state of Terraform 0.12 or later; {WAY_OUT}");
        };
        let outputs = outputs.as_object().into_iter().flatten();
        Ok(Self {
            resources,
            outputs: outputs.map(|(_, output)| &output["value"]).collect(),
        })
    }

    pub fn of_kind(&self, kind: &'a str) -> impl Iterator<Item = &Resource<'a>> {
        self.resources.iter().filter(move |own| own.kind == kind)
    }
}

/// A deposed object is one that has been replaced, and is yet to be destroyed.
fn add_stored<'a>(stored: &'a [Value], all: &mut Vec<Resource<'a>>) {
    for resource in stored {
        let instances = items(&resource["instances"]).iter();
        let current = instances.filter(|own| own["deposed"].is_null());
        all.extend(current.map(|own| Resource {
            module: word(&resource["module"]),
            kind: word(&resource["type"]),
            name: word(&resource["name"]),
            values: &own["attributes"],
        }));
    }
}

fn add_shown<'a>(module: &'a Value, all: &mut Vec<Resource<'a>>) {
    let resources = items(&module["resources"]).iter();
    let current = resources.filter(|own| own["deposed_key"].is_null());
    all.extend(current.map(|own| Resource {
        module: word(&module["address"]),
        kind: word(&own["type"]),
        name: word(&own["name"]),
        values: &own["values"],
    }));
    for child in items(&module["child_modules"]) {
        add_shown(child, all);
    }
}
