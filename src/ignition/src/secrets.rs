//! Recognises common kinds of secret in a config. No search can find every secret.

use super::credentials;
use super::model::{Config, Node, Resource};
use super::resource;

/// Embedded configs are searched to the same depth as `merge` and `replace` are followed.
const MAX_DEPTH: usize = 10;

/// Describes the first secret in the config, without revealing any of it.
pub fn first_in(config: &Config) -> Option<String> {
    first_at_depth(config, 0)
}

fn first_at_depth(config: &Config, depth: usize) -> Option<String> {
    let in_file = |file: &Node| Some(format!("{} in the file {}", in_file(file)?, file.path));
    (config.storage.files.iter().find_map(in_file))
        .or_else(|| in_units(config))
        .or_else(|| in_settings(config).map(str::to_owned))
        .or_else(|| in_embedded_configs(config, depth))
}

fn in_file(file: &Node) -> Option<&'static str> {
    let parts = [&file.contents].into_iter().chain(&file.append);
    let bytes = parts.filter_map(embedded).collect::<Vec<_>>().concat();
    credentials::in_file(&file.path, &String::from_utf8_lossy(&bytes))
}

fn embedded(resource: &Resource) -> Option<Vec<u8>> {
    let read = || resource::read(resource, &|_| Ok(Vec::new())).ok();
    resource.is_embedded().then(read).flatten()
}

fn in_units(config: &Config) -> Option<String> {
    config.systemd.units.iter().find_map(|unit| {
        let dropins = unit.dropins.iter().map(|dropin| &dropin.contents);
        let mut texts = [&unit.contents].into_iter().chain(dropins);
        let kind = texts.find_map(|text| credentials::in_text(text))?;
        Some(format!("{kind} in the unit {}", unit.name))
    })
}

fn in_settings(config: &Config) -> Option<&'static str> {
    let (passwd, proxy) = (&config.passwd, &config.ignition.proxy);
    let user_hashes = passwd.users.iter().map(|user| &user.password_hash);
    let mut hashes = user_hashes.chain(passwd.groups.iter().map(|group| &group.password_hash));
    let remote = || {
        config
            .resources()
            .filter(|resource| !resource.is_embedded())
    };
    let proxies = [&proxy.http_proxy, &proxy.https_proxy]
        .into_iter()
        .flatten();
    let mut urls = remote()
        .map(Resource::url)
        .chain(proxies.map(String::as_str));
    let mut headers = remote().flat_map(|resource| &resource.http_headers);
    let mut arguments = config.kernel_arguments.should_exist.iter();

    if config
        .storage
        .luks
        .iter()
        .any(|volume| volume.key_file.is_embedded())
    {
        Some("a LUKS key file")
    } else if hashes.any(|hash| hash.starts_with('$')) {
        Some("a password hash")
    } else if urls.any(|url| credentials::in_text(url).is_some()) {
        Some("a login or token in a URL")
    } else if headers
        .any(|header| header.value.is_some() && credentials::is_secret_header(&header.name))
    {
        Some("a login or token in an HTTP header")
    } else if arguments.any(|argument| credentials::in_text(argument).is_some()) {
        Some("a login or token in a kernel argument")
    } else {
        None
    }
}

fn in_embedded_configs(config: &Config, depth: usize) -> Option<String> {
    let references = &config.ignition.config;
    let children = [&references.replace].into_iter().chain(&references.merge);
    children
        .filter(|_| depth < MAX_DEPTH)
        .filter_map(embedded)
        .find_map(|bytes| {
            match super::parse(&bytes) {
                Ok(child) => first_at_depth(&child, depth + 1),
                // An install snippet may embed Butane.
                Err(_) => credentials::in_text(&String::from_utf8_lossy(&bytes))
                    .map(|kind| format!("{kind} in an embedded config")),
            }
        })
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn first(mut config: Value) -> Option<String> {
        config["ignition"]["version"] = json!("3.4.0");
        first_in(&crate::parse(config.to_string().as_bytes()).unwrap())
    }

    #[test]
    fn every_part_of_a_config_is_searched_and_the_secret_is_never_shown() {
        let file =
            |contents: Value| json!({"storage": {"files": [{"path": "/a", "contents": contents}]}});
        let child = r#"{"ignition":{"version":"3.4.0"},"passwd":{"groups":[{"name":"g","passwordHash":"$6$hunter2"}]}}"#;
        let child = format!("data:;base64,{}", BASE64_STANDARD.encode(child));
        for (config, place) in [
            (
                file(json!({"source": "data:,password=hunter2"})),
                "in the file /a",
            ),
            (
                file(json!({"source": "https://me:hunter2@example.com/a"})),
                "in a URL",
            ),
            (
                file(json!({"source": "https://example.com/a?private_token=hunter2"})),
                "in a URL",
            ),
            (
                file(
                    json!({"source": "https://example.com/a", "httpHeaders": [{"name": "Authorization", "value": "hunter2"}]}),
                ),
                "in an HTTP header",
            ),
            (
                json!({"ignition": {"proxy": {"httpsProxy": "http://me:hunter2@proxy"}}}),
                "in a URL",
            ),
            (
                json!({"systemd": {"units": [{"name": "a.service", "dropins": [{"name": "b.conf", "contents": "[Service]\nEnvironment=API_TOKEN=hunter2"}]}]}}),
                "in the unit a.service",
            ),
            (
                json!({"kernelArguments": {"shouldExist": ["rd.iscsi.password=hunter2"]}}),
                "in a kernel argument",
            ),
            (
                json!({"ignition": {"config": {"merge": [{"source": child}]}}}),
                "a password hash",
            ),
        ] {
            let description = first(config).unwrap_or_default();
            assert!(
                description.contains(place) && !description.contains("hunter2"),
                "{place}: {description}"
            );
        }
        let headers = json!([{"name": "Accept", "value": "text/plain"}]);
        assert_eq!(
            first(file(
                json!({"source": "https://example.com/a@b", "httpHeaders": headers})
            )),
            None
        );
    }
}
