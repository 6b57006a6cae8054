//! etcd's environment.

use super::control_plane::{ControlPlane, ETCD};
use super::names::https_url;

pub const ENVIRONMENT_PATH: &str = "/etc/etcd/etcd.env";
pub const CLIENT_PORT: u16 = 2379;
pub const FOLDER_FLAGS: [&str; 2] = ["data-dir", "wal-dir"];
const PEER_PORT: u16 = 2380;

/// Both have been checked to be DNS names, so neither needs quoting.
#[derive(Clone, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub domain: String,
}

/// Those that `extra_args` has it write to. They have been checked to need no quoting.
pub fn own_folders(plane: &ControlPlane) -> impl Iterator<Item = &str> {
    let given = FOLDER_FLAGS
        .iter()
        .filter_map(|&flag| plane.extra_args.of("etcd").get(flag));
    given.flatten().map(String::as_str)
}

pub fn environment(
    plane: &ControlPlane,
    own: &Member,
    members: &[Member],
    joins_existing: bool,
) -> String {
    let peer_url = |member: &Member| https_url(&member.domain, PEER_PORT);
    let cluster: Vec<_> = members
        .iter()
        .map(|member| format!("{}={}", member.name, peer_url(member)))
        .collect();
    let settings = [
        ("NAME", own.name.clone()),
        ("DATA_DIR", "/var/lib/etcd".into()),
        ("ADVERTISE_CLIENT_URLS", https_url(&own.domain, CLIENT_PORT)),
        ("INITIAL_ADVERTISE_PEER_URLS", peer_url(own)),
        ("INITIAL_CLUSTER", cluster.join(",")),
        (
            "INITIAL_CLUSTER_STATE",
            if joins_existing { "existing" } else { "new" }.into(),
        ),
        ("LISTEN_CLIENT_URLS", https_url("0.0.0.0", CLIENT_PORT)),
        ("LISTEN_PEER_URLS", https_url("0.0.0.0", PEER_PORT)),
        ("LISTEN_METRICS_URLS", format!("http://127.0.0.1:2381")),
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
        settings.retain(|(own, _)| *own != name);
        // A variable cannot be repeated, but etcd splits its lists at commas.
        settings.extend((!values.is_empty()).then(|| (name, quoted(&values.join(",")))));
    }
    settings
        .iter()
        .map(|(name, value)| format!("ETCD_{name}={value}\n"))
        .collect()
}

/// As systemd reads an environment file.
fn quoted(value: &str) -> String {
    const ESCAPED: [char; 4] = ['\\', '"', '$', '`'];
    if !value.contains(ESCAPED) && !value.contains([' ', '\'', '#', ';']) {
        return value.to_owned();
    }
    let escape = |text: String, sign: char| text.replace(sign, &format!("\\{sign}"));
    format!("\"{}\"", ESCAPED.into_iter().fold(value.to_owned(), escape))
}
