//! Recognises the usual secrets in a config. No search can know them all.

use super::model::{Config, Node};
use super::resource;

const MARKS: [&str; 4] = [
    "PRIVATE KEY-----",
    "client-key-data",
    "auth_key:",
    "\"auth_keys\"",
];

/// What the first one is, without any of it.
pub fn first_in(config: &Config) -> Option<String> {
    let (storage, users) = (&config.storage, &config.passwd.users);
    if let Some(file) = storage.files.iter().find(|file| is_secret(file)) {
        Some(format!("the file {}", file.path))
    } else if storage.luks.iter().any(|it| it.key_file.is_embedded()) {
        Some("a LUKS key file".to_owned())
    } else if users.iter().any(|user| user.password_hash.starts_with('$')) {
        Some("a password hash".to_owned())
    } else {
        None
    }
}

fn is_secret(file: &Node) -> bool {
    let parts = file.append.iter().chain([&file.contents]);
    let bytes = parts
        .filter(|part| part.is_embedded())
        .filter_map(|part| resource::read(part, &|_| Ok(Vec::new())).ok())
        .collect::<Vec<_>>()
        .concat();
    let text = String::from_utf8_lossy(&bytes);
    let is_named = file.path.ends_with(".key") || file.path.starts_with("/etc/glowplug/secrets/");
    MARKS.iter().any(|mark| text.contains(mark)) || (is_named && !bytes.is_empty())
}
