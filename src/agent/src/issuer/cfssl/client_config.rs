//! Reads the config.json file that cfssl's own client uses.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use glowplug_base::fetch::Url;

use super::settings::{AuthKey, decode_key, server_list};

/// Returns the servers and the auth key that `config` sets for a profile. `read_variable` looks up
/// an environment variable.
pub fn remote(
    config: &Value,
    profile: &str,
    read_variable: impl Fn(&str) -> Option<String>,
) -> Result<(Vec<Url>, Option<AuthKey>)> {
    let signing = &config["signing"];
    let entry = signing["profiles"]
        .get(profile)
        .unwrap_or(&signing["default"]);
    let name = |key: &str| entry["auth_remote"][key].as_str().or(entry[key].as_str());
    let servers = name("remote").and_then(|remote| config["remotes"][remote].as_str());
    let servers = servers.with_context(|| {
        format!("it names no remote for the profile {profile}; is it a server's config?")
    })?;
    let key =
        |name: &str| {
            let key = &config["auth_keys"][name];
            ensure!(
                key["type"] == "standard",
                "its auth key {name} is missing, or not of the type standard"
            );
            let key_text = key["key"].as_str().unwrap_or_default();
            match key_text.split_once(':') {
                Some(("file", path)) => Ok(AuthKey::File(path.into())),
                Some(("env", name)) => decode_key(&read_variable(name).with_context(|| {
                    format!("its key is in the variable {name}, which is not set")
                })?)
                .map(AuthKey::Bytes),
                _ => decode_key(key_text).map(AuthKey::Bytes),
            }
        };
    Ok((
        server_list(servers)?,
        name("auth_key").map(key).transpose()?,
    ))
}
