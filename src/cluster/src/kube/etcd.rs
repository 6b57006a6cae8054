//! The environment file that configures etcd.

use super::control_plane::{ControlPlane, ETCD};
use super::names::https_url;

pub const ENVIRONMENT_PATH: &str = "/etc/etcd/etcd.env";
pub const CLIENT_PORT: u16 = 2379;
pub const FOLDER_FLAGS: [&str; 2] = ["data-dir", "wal-dir"];
const PEER_PORT: u16 = 2380;

/// A member of etcd. Both fields have been validated as DNS names, so they need no quoting.
#[derive(Clone, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub domain: String,
}

/// Returns the data and WAL folders that `extra_args` sets for etcd. They have been validated, and
/// need no quoting.
pub fn custom_folders(plane: &ControlPlane) -> impl Iterator<Item = &str> {
    let user_values = FOLDER_FLAGS
        .iter()
        .filter_map(|&flag| plane.extra_args.of("etcd").get(flag));
    user_values.flatten().map(String::as_str)
}

pub fn environment(
    plane: &ControlPlane,
    this_member: &Member,
    members: &[Member],
    joins_existing: bool,
) -> String {
    let peer_url = |member: &Member| https_url(&member.domain, PEER_PORT);
    let cluster: Vec<_> = members
        .iter()
        .map(|member| format!("{}={}", member.name, peer_url(member)))
        .collect();
    let settings = [
        ("NAME", this_member.name.clone()),
        ("DATA_DIR", "/var/lib/etcd".into()),
        (
            "ADVERTISE_CLIENT_URLS",
            https_url(&this_member.domain, CLIENT_PORT),
        ),
        ("INITIAL_ADVERTISE_PEER_URLS", peer_url(this_member)),
        ("INITIAL_CLUSTER", cluster.join(",")),
        (
            "INITIAL_CLUSTER_STATE",
            if joins_existing { "existing" } else { "new" }.into(),
        ),
        ("LISTEN_CLIENT_URLS", https_url("0.0.0.0", CLIENT_PORT)),
        ("LISTEN_PEER_URLS", https_url("0.0.0.0", PEER_PORT)),
        ("LISTEN_METRICS_URLS", "http://127.0.0.1:2381".into()),
        ("STRICT_RECONFIG_CHECK", "true".into()),
        ("CLIENT_CERT_AUTH", "true".into()),
        ("TRUSTED_CA_FILE", ETCD.file("ca.pem")),
        ("CERT_FILE", ETCD.file("server.pem")),
        ("KEY_FILE", ETCD.file("server-key.pem")),
        ("PEER_CLIENT_CERT_AUTH", "true".into()),
        ("PEER_TRUSTED_CA_FILE", ETCD.file("ca.pem")),
        ("PEER_CERT_FILE", ETCD.file("peer.pem")),
        ("PEER_KEY_FILE", ETCD.file("peer-key.pem")),
    ];
    let mut settings = Vec::from(settings.map(|(name, value)| (name.to_owned(), value)));
    for (flag, values) in plane.extra_args.of("etcd") {
        let name = flag.to_uppercase().replace('-', "_");
        settings.retain(|(existing, _)| *existing != name);
        // An environment variable cannot be repeated like a flag, but etcd accepts comma-separated
        // lists.
        settings.extend((!values.is_empty()).then(|| (name, quoted(&values.join(",")))));
    }
    settings
        .iter()
        .map(|(name, value)| format!("ETCD_{name}={value}\n"))
        .collect()
}

/// Quotes a value for a systemd environment file, if it needs quoting.
fn quoted(value: &str) -> String {
    const ESCAPED: [char; 4] = ['\\', '"', '$', '`'];
    if !value.contains(ESCAPED) && !value.contains([' ', '\'', '#', ';']) {
        return value.to_owned();
    }
    let escape = |text: String, character: char| text.replace(character, &format!("\\{character}"));
    format!("\"{}\"", ESCAPED.into_iter().fold(value.to_owned(), escape))
}
