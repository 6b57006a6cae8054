//! Refuses secrets in a cluster file, because its configs are served without authentication.

use glowplug_base::yaml::{Content, Field};
use glowplug_cluster::settings::{self, Secrecy};

use super::served::{ServedBy, UPSTREAM_KEYS};

pub fn refuse_secrets(top: &Field<'_>, by: ServedBy) {
    let Some(exposed) = by.exposure() else {
        return;
    };
    for (key, field) in top.entries() {
        let is_path = match &field.node.content {
            Content::Scalar { text, .. } => text.starts_with('/') || text.is_empty(),
            _ => false,
        };
        match key {
            _ if matches!(by, ServedBy::Server { .. }) && UPSTREAM_KEYS.contains(&key) => {}
            "kubeconfig" if !is_path && !matches!(field.node.content, Content::Null) => {
                field.reject(exposed)
            }
            "proxy" if field.node.to_json_texts().to_string().contains('@') => {
                field.reject(exposed)
            }
            _ if settings::secrecy_of(key) == Secrecy::MayHaveLogin && field.is_map() => {
                for (key, field) in field.entries() {
                    let written = field.node.to_json_texts();
                    let has_login = written.to_string().split("://").skip(1).any(|rest| {
                        rest.split(['/', '"'])
                            .next()
                            .is_some_and(|host| host.contains('@'))
                    });
                    if has_login
                        || (settings::secrecy_of(key) == Secrecy::Secret
                            && !glowplug_base::yaml::is_blank(&written))
                    {
                        field.reject(exposed);
                    }
                }
            }
            _ => {}
        }
    }
}
