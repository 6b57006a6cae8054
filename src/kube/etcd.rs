//! etcd's environment.

use super::control_plane::ETCD;
use super::names::https_url;

pub const ENVIRONMENT_PATH: &str = "/etc/etcd/etcd.env";
pub const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;

/// Both have been checked to be DNS names, so neither needs quoting.
#[derive(Clone, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub domain: String,
}

pub fn environment(own: &Member, members: &[Member], joins_existing: bool) -> String {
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
        ("LISTEN_METRICS_URLS", "http://0.0.0.0:2381".into()),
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
    settings
        .iter()
        .map(|(name, value)| format!("ETCD_{name}={value}\n"))
        .collect()
}
