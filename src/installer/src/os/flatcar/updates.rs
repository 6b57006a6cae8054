//! Keeps a machine on the release that its cluster file names, and lists what moves it there.

use glowplug_agent::system::os::flatcar::{EXTENSIONS_PATH, MAIN_PAYLOAD, UPDATE_CONFIG};
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::model::{Config, Node, Resource, Section};
use glowplug_ignition::resource;

use crate::os::provisioner::OsSettings;
use crate::os::release::{CURRENT, checked_word};

pub const PAYLOADS_URL: &str = "https://update.release.flatcar-linux.net";

/// Lists the payloads of the machine's release. Each extension must have the release's version.
pub fn payloads(os: &OsSettings) -> Vec<String> {
    let mut names = vec![MAIN_PAYLOAD.to_owned()];
    names.extend(os.oem.iter().map(|oem| format!("oem-{oem}.gz")));
    for list in
        (os.snippets.iter()).filter_map(|snippet| resource::text_at(snippet, EXTENSIONS_PATH))
    {
        let lines = list.lines().filter_map(|line| line.split('#').next());
        let enabled = lines
            .map(str::trim)
            .filter(|name| !name.is_empty() && !name.starts_with('-'));
        let checked = enabled.filter_map(|name| checked_word("extension", name).ok());
        names.extend(checked.map(|name| format!("flatcar-{name}.gz")));
    }
    let in_release = |name: &String| format!("{}/{name}", os.version());
    names.iter().map(in_release).collect()
}

/// Stops update-engine from staging another release, or keeps it within an LTS stream such as
/// `current-2024`. Only `current` follows its channel. The line is appended, so that the file's other
/// settings stay.
pub fn pin(version: &str, config: &mut Config, warnings: &Warnings) {
    let (key, value) = match version.strip_prefix(CURRENT) {
        Some("") => return,
        Some(year) => ("GROUP", format!("lts{year}")),
        // update-engine must still run, because it also marks each boot as good. So it is given no
        // server, and is not masked.
        None => ("SERVER", "disabled".to_owned()),
    };
    let user_text = resource::text_at(config, UPDATE_CONFIG);
    let user_value = (user_text.as_deref()).and_then(|text| text::assignment(text, key));
    let is_link = config
        .storage
        .links
        .iter()
        .any(|link| link.path == UPDATE_CONFIG);
    if user_value == Some(&value) {
        return;
    }
    if user_value.is_some() || is_link {
        return warnings.add(format_args!(
            "a snippet's {UPDATE_CONFIG} chooses the updates, so os_version {version} only chooses the release to install; \
             to hold that release, take {key} out of the snippet"
        ));
    }
    // The first newline ends the user's last line, if that has none.
    let line = resource::plain(format!("\n{key}={value}\n").as_bytes());
    let files = &mut config.storage.files;
    match files.iter_mut().find(|file| file.path == UPDATE_CONFIG) {
        None => files.push(
            Node::default()
                .with(Node::path, UPDATE_CONFIG)
                .with(Node::mode, 0o644_i64)
                .with(Node::append, [line]),
        ),
        Some(file) if user_text.is_some() => file.append.push(line),
        // The first boot downloads the user's text, which may set the same key. The last line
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
