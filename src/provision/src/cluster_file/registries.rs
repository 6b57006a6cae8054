//! Embeds the CA files that `registries` names. Their paths are relative to the cluster file, and
//! do not refer to files on the nodes.

use std::path::Path;

use anyhow::{Context, Result};

use glowplug_base::fetch::MAX_CA_BYTES;
use glowplug_base::text;
use glowplug_base::yaml::{Content, Node};

use super::reading::Includes;

fn children(node: &mut Node) -> Vec<&mut Node> {
    match &mut node.content {
        Content::Map(entries) => entries.iter_mut().map(|(_, node)| node).collect(),
        Content::List(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    }
}

fn under<'a>(node: &'a mut Node, keys: &[&str]) -> Vec<&'a mut Node> {
    let Content::Map(entries) = &mut node.content else {
        return Vec::new();
    };
    let chosen = entries
        .iter_mut()
        .filter(|(key, _)| keys.contains(&key.as_str()));
    chosen.map(|(_, node)| node).collect()
}

/// Replaces each path with the file's text: at the top of the file, in classes and on machines.
pub fn embed_cas(top: &mut Node, folder: &Path, includes: &dyn Includes) -> Result<()> {
    let embed = |layer: &mut Node| {
        let registries = under(layer, &["registries"]).into_iter().flat_map(children);
        for ca in registries.flat_map(|registry| under(registry, &["ca"])) {
            if let Content::Scalar { text: path, .. } = &ca.content
                && !(ca.is_blank() || path.contains("-----"))
            {
                let read = || {
                    let bytes = includes.read(&folder.join(path.trim()), MAX_CA_BYTES)?;
                    anyhow::Ok(Node::from_json(
                        text::decode(&bytes)
                            .ok()
                            .context(
                                "it is not PEM text; convert it with openssl x509 -inform der",
                            )?
                            .into(),
                    ))
                };
                ca.content = read()
                    .with_context(|| format!("line {}: registries: ca", ca.line))?
                    .content;
            }
        }
        anyhow::Ok(())
    };
    embed(top)?;
    let lists = under(top, &["classes", "controllers", "workers"]);
    lists.into_iter().flat_map(children).try_for_each(embed)
}
