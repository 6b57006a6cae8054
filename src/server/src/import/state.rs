//! Reads Terraform's state, from `terraform.tfstate` or from the output of `terraform show -json`.
//!
//! Many values in a state are private keys, and serde's errors quote the value that they reject. So
//! no error from serde is passed on.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use glowplug_base::text;

const ADVICE: &str = "give the output of terraform state pull, or of terraform show -json";

/// The parts of a state that `import` uses.
#[derive(Default)]
pub struct State {
    pub tls: Vec<Resource<Tls>>,
    pub groups: Vec<Resource<MatchboxGroup>>,
    pub profiles: Vec<Resource<MatchboxProfile>>,
    pub configs: Vec<Resource<CtConfig>>,
    pub files: Vec<Resource<LocalFile>>,
    /// The outputs that are maps, such as `assets_dist`, with only their string entries. Terraform
    /// stores the outputs of the root module only.
    pub outputs: Vec<BTreeMap<String, String>>,
}

/// One instance of a resource or a data source.
pub struct Resource<Attributes> {
    /// The module's address, such as `module.mercury.module.bootstrap`. Empty for the root module.
    pub module: String,
    pub kind: String,
    pub name: String,
    pub attributes: Attributes,
}

/// A key or a certificate of the `tls` provider.
#[derive(Deserialize)]
pub struct Tls {
    pub cert_pem: Option<String>,
    pub private_key_pem: Option<String>,
    pub public_key_pem: Option<String>,
}

#[derive(Deserialize)]
pub struct MatchboxGroup {
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub profile: String,
    #[serde(default, deserialize_with = "or_default")]
    pub selector: Selector,
}

#[derive(Default, Deserialize)]
pub struct Selector {
    #[serde(default, deserialize_with = "or_default")]
    pub mac: String,
}

#[derive(Deserialize)]
pub struct MatchboxProfile {
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub kernel: String,
    #[serde(default, deserialize_with = "without_nulls")]
    pub args: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub raw_ignition: String,
}

/// A Butane config, and the Ignition config that it was rendered to.
#[derive(Deserialize)]
pub struct CtConfig {
    #[serde(default, deserialize_with = "without_nulls")]
    pub snippets: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub rendered: String,
}

/// A file of the `local` provider.
#[derive(Deserialize)]
pub struct LocalFile {
    #[serde(default, deserialize_with = "or_default")]
    pub filename: String,
    #[serde(default, deserialize_with = "or_default")]
    pub content: String,
}

/// Terraform writes null for an attribute that is not set.
fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

fn without_nulls<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let items: Vec<Option<String>> = or_default(input)?;
    Ok(items.into_iter().flatten().collect())
}

/// The fields that tell the kinds of document apart.
#[derive(Default, Deserialize)]
struct Header {
    /// Only a plan has this field.
    planned_values: Option<IgnoredAny>,
    /// Only the output of `terraform show` has this field.
    format_version: Option<String>,
    version: Option<u64>,
}

#[derive(Deserialize)]
struct Output {
    #[serde(default)]
    value: Value,
}

/// The contents of `terraform.tfstate`.
#[derive(Deserialize)]
struct StateFile {
    #[serde(default, deserialize_with = "or_default")]
    resources: Vec<StoredResource>,
    #[serde(default, deserialize_with = "or_default")]
    outputs: BTreeMap<String, Output>,
}

#[derive(Deserialize)]
struct StoredResource {
    #[serde(default, deserialize_with = "or_default")]
    module: String,
    #[serde(rename = "type")]
    kind: String,
    name: String,
    #[serde(default, deserialize_with = "or_default")]
    instances: Vec<StoredInstance>,
}

#[derive(Deserialize)]
struct StoredInstance {
    /// Set on an object that has been replaced, and is waiting to be destroyed.
    deposed: Option<IgnoredAny>,
    #[serde(default, deserialize_with = "or_default")]
    attributes: Map<String, Value>,
}

/// The output of `terraform show -json`.
#[derive(Deserialize)]
struct ShowOutput {
    #[serde(default, deserialize_with = "or_default")]
    values: ShownValues,
}

#[derive(Default, Deserialize)]
struct ShownValues {
    root_module: Option<ShownModule>,
    #[serde(default, deserialize_with = "or_default")]
    outputs: BTreeMap<String, Output>,
}

#[derive(Deserialize)]
struct ShownModule {
    #[serde(default, deserialize_with = "or_default")]
    address: String,
    #[serde(default, deserialize_with = "or_default")]
    resources: Vec<ShownResource>,
    #[serde(default, deserialize_with = "or_default")]
    child_modules: Vec<ShownModule>,
}

#[derive(Deserialize)]
struct ShownResource {
    #[serde(rename = "type")]
    kind: String,
    name: String,
    /// Set on an object that has been replaced, and is waiting to be destroyed.
    deposed_key: Option<IgnoredAny>,
    #[serde(default, deserialize_with = "or_default")]
    values: Map<String, Value>,
}

/// Returns the address of the module that contains this one.
pub fn parent_module(module: &str) -> &str {
    module.rfind(".module.").map_or("", |end| &module[..end])
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        anyhow!(
            "at line {line}, column {column}, a field is missing or has the wrong type; {ADVICE}"
        )
    })
}

impl State {
    pub fn parse(json: &str) -> Result<Self> {
        // A syntax error quotes nothing from the input.
        serde_json::from_str::<IgnoredAny>(json).context("it is not complete, valid JSON")?;
        let header: Header = parse(json).unwrap_or_default();
        ensure!(
            header.planned_values.is_none(),
            "it is a plan, and not a state; {ADVICE}"
        );
        let mut state = Self::default();
        let outputs = if header.format_version.is_some() {
            let ShowOutput { values } = parse(json)?;
            state.add_shown(values.root_module.context("the state is empty")?)?;
            values.outputs
        } else if header.version == Some(4) {
            let StateFile { resources, outputs } = parse(json)?;
            resources
                .into_iter()
                .try_for_each(|resource| state.add_stored(resource))?;
            outputs
        } else {
            bail!("it is not a state of Terraform 0.12 or later; {ADVICE}");
        };
        for output in outputs
            .values()
            .filter_map(|output| output.value.as_object())
        {
            let strings = output
                .iter()
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())));
            state.outputs.push(strings.collect());
        }
        Ok(state)
    }

    fn add_stored(&mut self, resource: StoredResource) -> Result<()> {
        let instances = resource.instances.into_iter();
        for instance in instances.filter(|instance| instance.deposed.is_none()) {
            self.add(Resource {
                module: resource.module.clone(),
                kind: resource.kind.clone(),
                name: resource.name.clone(),
                attributes: instance.attributes,
            })?;
        }
        Ok(())
    }

    fn add_shown(&mut self, module: ShownModule) -> Result<()> {
        let resources = module.resources.into_iter();
        for resource in resources.filter(|resource| resource.deposed_key.is_none()) {
            self.add(Resource {
                module: module.address.clone(),
                kind: resource.kind,
                name: resource.name,
                attributes: resource.values,
            })?;
        }
        (module.child_modules.into_iter()).try_for_each(|child| self.add_shown(child))
    }

    /// Resources of other kinds are ignored, whatever their attributes are.
    fn add(&mut self, resource: Resource<Map<String, Value>>) -> Result<()> {
        match resource.kind.as_str() {
            "matchbox_group" => self.groups.push(resource.typed()?),
            "matchbox_profile" => self.profiles.push(resource.typed()?),
            "ct_config" => self.configs.push(resource.typed()?),
            kind if kind.starts_with("tls_") => self.tls.push(resource.typed()?),
            kind if kind.starts_with("local_") => self.files.push(resource.typed()?),
            _ => {}
        }
        Ok(())
    }
}

impl Resource<Map<String, Value>> {
    fn typed<T: DeserializeOwned>(self) -> Result<Resource<T>> {
        let attributes = T::deserialize(self.attributes).ok().with_context(|| {
            let resource = text::excerpt(&format!("{}.{}", self.kind, self.name));
            format!("an attribute of {resource} has the wrong type; {ADVICE}")
        })?;
        Ok(Resource {
            module: self.module,
            kind: self.kind,
            name: self.name,
            attributes,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn state_with(kind: &str, instances: Value) -> Result<State> {
        let resource = json!({"type": kind, "name": "first", "instances": instances});
        State::parse(&json!({"version": 4, "resources": [resource]}).to_string())
    }

    #[test]
    fn nulls_deposed_objects_and_other_providers_are_ignored() {
        let instances = json!([
            {"deposed": "00000001", "attributes": {"name": "old"}},
            {"attributes": {"name": "new", "kernel": null, "args": ["quiet", null]}},
        ]);
        let profiles = state_with("matchbox_profile", instances).unwrap().profiles;
        assert_eq!(profiles.len(), 1);
        assert_eq!(profiles[0].attributes.name, "new");
        assert_eq!(profiles[0].attributes.args, ["quiet"]);
        state_with(
            "other_thing",
            json!([{"attributes": {"name": 1, "args": {}}}]),
        )
        .unwrap();
    }

    #[test]
    fn an_error_says_where_the_fault_is_and_quotes_no_value() {
        for (instances, place) in [
            (
                json!([{"attributes": {"args": "SECRET"}}]),
                "matchbox_profile.first",
            ),
            (json!([{"attributes": "SECRET"}]), "at line 1, column"),
            (json!("SECRET"), "at line 1, column"),
        ] {
            let error = state_with("matchbox_profile", instances).err().unwrap();
            let message = format!("{error:#}");
            assert!(
                message.contains(place) && !message.contains("SECRET"),
                "{message}"
            );
        }
    }
}
