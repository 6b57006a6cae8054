//! Explains what a file really is when it was passed as a config but is not one.

use anyhow::{Result, bail};

use glowplug_base::yaml::{Content, Node};

/// Refuses an empty file or an HTTP error page. Scripts often fetch configs with a plain `curl`,
/// which saves whatever the server returns.
pub fn refuse_error_page(text: &str) -> Result<()> {
    let text = text.trim();
    let has_status = |code: &str| code.starts_with(['4', '5']) && code.parse::<u16>().is_ok();
    if text.is_empty() {
        bail!("it is empty; check how it was fetched");
    } else if text.get(..3).is_some_and(has_status) || text.starts_with('<') {
        let kind = if text.contains("404") {
            "a 404 page"
        } else {
            "a web or error page, such as HTML"
        };
        bail!(
            "it is {kind}, not a config; check the URL, and that the server has a profile for this machine"
        );
    }
    Ok(())
}

/// Refuses a file whose first characters show that it is neither Butane nor Ignition.
pub fn refuse_by_start(text: &str) -> Result<()> {
    refuse_error_page(text)?;
    let starts = |prefixes: &[&str]| {
        prefixes
            .iter()
            .any(|prefix| text.trim_start().starts_with(prefix))
    };
    if starts(&["#cloud-config"]) {
        bail!("it is a cloud-config, not Butane or Ignition; give it with -c");
    } else if starts(&["#!ipxe"]) {
        bail!("it is an iPXE script, not Butane or Ignition; Matchbox serves configs at /ignition");
    } else if starts(&["#!/"]) && !text.contains("\nvariant:") {
        bail!("it is a script, not Butane or Ignition; give it with -c");
    } else if starts(&["```"]) {
        bail!("it is inside a Markdown code fence; remove the ``` lines");
    } else if starts(&["//", "/*"]) {
        bail!("it starts with a comment, which JSON does not have; remove it");
    } else if starts(&["eyJ", "ewog", "H4sI", "dmFyaWFudD"]) {
        bail!("it is in base64; decode it first");
    } else if starts(&["\"{", "'{"]) {
        bail!(
            "it is JSON inside a quoted string; extract the text, as jq -r or terraform output -raw does"
        );
    }
    Ok(())
}

/// Tries to identify a document that has no Butane variant and no Ignition version.
pub fn of_tree(tree: &Node) -> Option<&'static str> {
    let has = |keys: &[&str]| keys.iter().any(|key| tree.get(key).is_some());
    let any_has =
        |list: &str, key: &str| match tree.get("storage").and_then(|storage| storage.get(list)) {
            Some(Node {
                content: Content::List(entries),
                ..
            }) => entries.iter().any(|entry| entry.get(key).is_some()),
            _ => false,
        };
    Some(if has(&["cluster_name", "matchbox_http_endpoint"]) {
        "it is a cluster file; give it to glowplug render"
    } else if has(&["master_address", "cfssl"]) {
        "it is a node's settings; give it to glowplug node, or with --node-config"
    } else if has(&["apiVersion"]) {
        "it is a Kubernetes object, not Butane or Ignition"
    } else if has(&[
        "coreos",
        "write_files",
        "runcmd",
        "ssh_authorized_keys",
        "users",
    ]) {
        "it is a cloud-config without its first line; add #cloud-config, and give it with -c"
    } else if has(&[
        "networkd",
        "etcd",
        "flannel",
        "docker",
        "update",
        "locksmith",
    ]) || any_has("files", "filesystem")
        || any_has("filesystems", "mount")
    {
        "it is a Container Linux Config; rewrite it as Butane, or turn it into Ignition with ct"
    } else {
        return None;
    })
}
