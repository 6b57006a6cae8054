//! Fetches and loads the configs that a config refers to.

use anyhow::Result;

use glowplug_base::warnings::Warnings;

use super::load::{self, ReadBy};
use super::model::Config;
use super::references;
use super::resource::Remote;

/// Returns the config with every config that it refers to merged in.
pub fn resolve(
    config: Config,
    remote: &Remote<'_>,
    read_by: ReadBy,
    warnings: &Warnings,
) -> Result<Config> {
    let options = load::Options {
        read_by,
        ..Default::default()
    };
    references::follow(config, remote, &|name, bytes| {
        Ok(load::load(name, bytes, options, warnings)?.config)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::{Json, Part, Resource};

    fn config(references: Value, user: &str) -> Value {
        json!({"ignition": {"version": "3.3.0", "config": references}, "passwd": {"users": [{"name": user}]}})
    }

    fn server(reference: &Resource) -> Result<Vec<u8>> {
        let answer = match reference.url() {
            "http://a" => config(
                json!({"replace": {"source": "http://b"}, "merge": [{"source": "http://loop"}]}),
                "a",
            ),
            "http://b" => config(json!({}), "b"),
            _ => config(json!({"merge": [{"source": "http://loop"}]}), "loop"),
        };
        Ok(answer.to_string().into_bytes())
    }

    #[test]
    fn follows_references_with_hashes_checked_and_loops_cut() {
        let merging = |reference: Value| {
            let top = config(json!({"merge": [reference]}), "top");
            resolve(
                Config::from_json(top),
                &server,
                ReadBy::Ignition,
                &Warnings::default(),
            )
        };
        assert_eq!(
            merging(json!({"source": "http://a"}))
                .unwrap()
                .passwd
                .users
                .to_json(),
            json!([{"name": "top"}, {"name": "b"}])
        );
        assert!(
            merging(json!({"source": "http://loop"}))
                .unwrap_err()
                .to_string()
                .contains("depth")
        );
        let hashed = |bytes: &[u8]| {
            merging(
                json!({"source": "http://b", "verification": {"hash": glowplug_base::hash::sha256(bytes)}}),
            )
        };
        assert!(hashed(&server(&Resource::at("http://b")).unwrap()).is_ok());
        assert!(format!("{:#}", hashed(b"other").unwrap_err()).contains("its hash is"));
    }
}
