//! Named texts: the CAs, the cluster's secrets, and what commands need of the cluster file.

use anyhow::{Context, Result};

use glowplug_agent::issuer::settings::Purpose;
use glowplug_base::pki::leaf::Pair;

use super::{Db, execute, one};

/// Signs only the server's own TLS certificate, so that no node's can pose as the server.
pub const SERVER_CA: &str = "server-ca";
/// Its key is there only if it was imported.
pub const PROXY_CA: &str = "proxy-ca";
pub const CLUSTER_NAME: &str = "cluster-name";
pub const API_URL: &str = "api-url";
/// The cluster file's `cfssl` and `etcd_cfssl`, in JSON.
pub const UPSTREAMS: &str = "upstreams";
/// Every `server_address` there has been, since installed machines keep theirs.
pub const SERVER_NAMES: &str = "server-names";
/// Set once a controller has fetched a secret.
pub const SECRETS_SENT: &str = "secrets-sent";
/// Set by an import, to the keys whose values it had to assume.
pub const IMPORTED: &str = "imported";
/// The MAC addresses of machines that booted as arm64, a line for each.
pub const ON_ARM64: &str = "on-arm64";
pub const ETCD_SHARES_CA: &str = "etcd-shares-ca";
/// The files that were last taken up or refused, in JSON.
pub const INPUTS: &str = "inputs";
/// Set if the cluster may have had etcd before this state knew its machines.
pub const HAD_ETCD: &str = "had-etcd";
/// Set by a restore, until the cluster file is next loaded. The state may then lack machines that run.
pub const RESTORED: &str = "restored";
/// The same for `adopt`.
pub const ADOPTED: &str = "adopted";
/// The ports and the binaries' digests of the server that last loaded the cluster file, in JSON.
pub const LAST_SERVER: &str = "last-server";
pub const CLUSTER_PROBLEM: &str = "cluster-problem";
pub const ASSETS_PROBLEM: &str = "assets-problem";
pub const BOOT_PROBLEM: &str = "boot-problem";

/// The name of the server's own CA for this.
pub fn ca_name(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Cluster => "ca",
        Purpose::Etcd => "etcd-ca",
    }
}

/// The same for the CA that cfssl has shown.
pub fn upstream_name(purpose: Purpose) -> String {
    format!("upstream-{}.pem", ca_name(purpose))
}

pub fn get(db: &Db, name: &str) -> Result<Option<String>> {
    one(
        db,
        "SELECT value FROM vault WHERE name = ?",
        [name],
        |row| row.get(0),
    )
}

pub fn has(db: &Db, name: &str) -> Result<bool> {
    Ok(get(db, name)?.is_some())
}

pub fn is_empty(db: &Db) -> Result<bool> {
    Ok(one(db, "SELECT 1 FROM vault LIMIT 1", [], |_| Ok(()))?.is_none())
}

pub fn require(db: &Db, name: &str) -> Result<String> {
    get(db, name)?
        .with_context(|| format!("the state has no {name}; start glowplug-server run first"))
}

pub fn set(db: &Db, name: &str, value: Option<&str>) -> Result<()> {
    match value {
        _ if get(db, name)?.as_deref() == value => Ok(0),
        Some(value) => execute(db, "REPLACE INTO vault VALUES (?, ?)", [name, value]),
        None => execute(db, "DELETE FROM vault WHERE name = ?", [name]),
    }
    .map(drop)
}

pub fn pair_names(name: &str) -> [String; 2] {
    [format!("{name}.pem"), format!("{name}-key.pem")]
}

pub fn pair(db: &Db, name: &str) -> Result<Option<Pair>> {
    let [certificate, key] = pair_names(name).map(|name| get(db, &name));
    Ok(certificate?.zip(key?).map(|(certificate, key)| Pair {
        certificate: certificate.into_bytes(),
        key: key.into_bytes(),
    }))
}

pub fn set_pair(db: &Db, name: &str, pair: &Pair) -> Result<()> {
    let [certificate, key] = pair_names(name);
    set(db, &certificate, Some(str::from_utf8(&pair.certificate)?))?;
    set(db, &key, Some(str::from_utf8(&pair.key)?))
}

/// What is wrong with the server itself.
pub fn problems(db: &Db) -> Result<Vec<String>> {
    let problems = [CLUSTER_PROBLEM, BOOT_PROBLEM, ASSETS_PROBLEM].map(|name| get(db, name));
    problems.into_iter().filter_map(Result::transpose).collect()
}
