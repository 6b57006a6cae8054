//! Writes a cloud-config that turns any system with systemd and containerd into a node.

use anyhow::Result;
use serde_json::{Value, json};

use glowplug_agent::fetches::Fetch;
use glowplug_base::yaml;
use glowplug_cluster::kube::control_plane::ETCD;
use glowplug_cluster::kube::etcd;

use crate::os::provisioner::{Host, Payload};

/// A shell script that downloads one file and checks it. Its arguments are the URL, the path and the
/// mode. Then comes either the URL of a list of SHA-256 digests, or a checksum program and a digest.
const FETCH: &str = concat!(
    r#"get() { curl -fsSL --retry 10 --retry-connrefused "$@"; }; "#,
    r#"get --create-dirs -o "$2.part" "$1"; "#,
    r#"if [ $# = 4 ]; then get "$4" | grep -w "$(sha256sum <"$2.part" | cut -c1-64)"; "#,
    r#"else echo "$5  $2.part" | "$4" -c; fi; "#,
    r#"chmod "$3" "$2.part"; mv "$2.part" "$2""#,
);

pub fn text(host: &Host<'_>, payload: Payload) -> Result<String> {
    let (mut files, units) = (payload.files, payload.units);
    files.extend(
        units
            .iter()
            .map(|unit| (unit.path(), 0o644, unit.contents.to_owned())),
    );
    let mut commands: Vec<_> = payload.fetches.iter().map(fetch_command).collect();
    if let Some(environment) = payload.etcd_environment {
        let account = format!("u glowplug-etcd {} etcd\n", ETCD.owner);
        files.push((etcd::ENVIRONMENT_PATH.to_owned(), 0o644, environment));
        files.push((
            "/etc/sysusers.d/glowplug-etcd.conf".to_owned(),
            0o644,
            account,
        ));
        commands.push(json!(["systemd-sysusers"]));
    }
    let enabled = units
        .iter()
        .filter(|unit| unit.can_be_enabled())
        .map(|unit| unit.name);
    commands.extend([
        json!(["systemctl", "daemon-reload"]),
        json!([
            "systemctl",
            "restart",
            "systemd-modules-load.service",
            "systemd-sysctl.service"
        ]),
        ["systemctl", "enable", "--now", "--no-block"]
            .into_iter()
            .chain(enabled)
            .collect(),
    ]);
    let entry = |(path, mode, text): &(String, u32, String)| {
        let permissions = format!("0{mode:o}");
        json!({ "path": path, "permissions": permissions, "content": text })
    };
    let files: Vec<_> = files.iter().map(entry).collect();
    let mut config = json!({
        "hostname": host.member.domain,
        "fqdn": host.member.domain,
        "prefer_fqdn_over_hostname": true,
        "ssh_authorized_keys": host.os.ssh_keys,
        "write_files": files,
        "runcmd": commands,
    });
    // cloud-init's schema refuses an empty list.
    if let Some(config) = (config.as_object_mut()).filter(|_| host.os.ssh_keys.is_empty()) {
        config.shift_remove("ssh_authorized_keys");
    }
    Ok(format!("#cloud-config\n{}", yaml::render(&config)?))
}

fn fetch_command(fetch: &Fetch) -> Value {
    let checksum = fetch
        .hash
        .as_ref()
        .and_then(|hash| hash.split_once('-'))
        .map(|(algorithm, digest)| [format!("{algorithm}sum"), digest.to_owned()]);
    let command = [
        "sh",
        "-ec",
        FETCH,
        "fetch",
        &fetch.url,
        &fetch.path,
        &format!("{:o}", fetch.mode),
    ]
    .map(String::from);
    command
        .into_iter()
        .chain(checksum.into_iter().flatten())
        .chain(fetch.checksums_url.clone())
        .collect()
}
