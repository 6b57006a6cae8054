//! Keeps a machine on the release that its cluster file names.

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::model::{Config, Node, Resource, Section};
use glowplug_ignition::resource;

use crate::os::release::CURRENT;

const PATH: &str = "/etc/flatcar/update.conf";
/// update-engine must still run, because it also marks each boot as good. So it is given no server,
/// and is not masked. The first newline ends the user's last line, if that has none.
const NO_SERVER: &str = "\nSERVER=disabled\n";

/// Stops update-engine from staging another release, unless `version` stands for the newest release
/// of a channel or an LTS stream. The line is appended, so that the file's other settings stay.
pub fn pin(version: &str, config: &mut Config, warnings: &Warnings) {
    if version.starts_with(CURRENT) {
        return;
    }
    let user_text = resource::text_at(config, PATH);
    let user_server = (user_text.as_deref()).and_then(|text| text::assignment(text, "SERVER"));
    let is_link = config.storage.links.iter().any(|link| link.path == PATH);
    if user_server == Some("disabled") {
        return;
    }
    if user_server.is_some() || is_link {
        return warnings.add(format_args!(
            "a snippet's {PATH} chooses the update server, so os_version {version} only chooses the release to install; \
             to hold that release, take SERVER out of the snippet"
        ));
    }
    let line = resource::plain(NO_SERVER.as_bytes());
    let files = &mut config.storage.files;
    match files.iter_mut().find(|file| file.path == PATH) {
        None => files.push(
            Node::default()
                .with(Node::path, PATH)
                .with(Node::mode, 0o644_i64)
                .with(Node::append, [line]),
        ),
        Some(file) if user_text.is_some() => file.append.push(line),
        // The first boot downloads the user's text, which may name a server. The last SERVER line
        // wins, so glowplug's line goes first.
        Some(file) => put_first(file, line),
    }
}

fn put_first(file: &mut Node, part: Resource) {
    let first = match file.contents.source {
        Some(_) => std::mem::replace(&mut file.contents, part),
        None => part,
    };
    file.append.insert(0, first);
}
