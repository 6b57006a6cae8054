//! What the server knows about the cluster as a whole.

use anyhow::{Context, Result};
use rusqlite::params;

use super::columns::Json;
use super::{Db, execute, missing, query_one};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterFacts {
    /// None until a cluster file has been loaded, like the next two fields.
    pub name: Option<String>,
    pub api_url: Option<String>,
    /// The cluster file's `cfssl` and `etcd_cfssl` sections, in JSON.
    pub cfssl_settings: Option<String>,
    /// The settings whose values `import` had to assume. None if the cluster was not imported.
    pub assumed_by_import: Option<Vec<String>>,
    pub etcd_shares_ca: bool,
    /// Whether any controller has fetched a secret.
    pub has_sent_secrets: bool,
    /// Whether the cluster may have had etcd before this state knew its machines.
    pub had_etcd: bool,
    /// True from a `restore` until the cluster file is next loaded. During that time the state may
    /// lack machines that are running.
    pub is_newly_restored: bool,
    /// True from an `adopt` until the cluster file is next loaded.
    pub is_newly_adopted: bool,
    /// The URL of the server's plain HTTP port, as machines reach it.
    pub endpoint: Option<String>,
}

pub fn get(db: &Db) -> Result<ClusterFacts> {
    let sql = "SELECT name, api_url, cfssl_settings, assumed_by_import, etcd_shares_ca,
        has_sent_secrets, had_etcd, is_newly_restored, is_newly_adopted, endpoint FROM cluster_facts";
    let facts = query_one(db, sql, [], |row| {
        Ok(ClusterFacts {
            name: row.get(0)?,
            api_url: row.get(1)?,
            cfssl_settings: row.get(2)?,
            assumed_by_import: row.get::<_, Json<_>>(3)?.0,
            etcd_shares_ca: row.get(4)?,
            has_sent_secrets: row.get(5)?,
            had_etcd: row.get(6)?,
            is_newly_restored: row.get(7)?,
            is_newly_adopted: row.get(8)?,
            endpoint: row.get(9)?,
        })
    })?;
    facts.context("the state is damaged; restore a backup")
}

/// Applies `change` to the stored facts. Call this inside a transaction.
pub fn change(db: &Db, change: impl FnOnce(&mut ClusterFacts)) -> Result<()> {
    let old = get(db)?;
    let mut new = old.clone();
    change(&mut new);
    if new == old {
        return Ok(());
    }
    let sql = "UPDATE cluster_facts SET name = ?, api_url = ?, cfssl_settings = ?,
        assumed_by_import = ?, etcd_shares_ca = ?, has_sent_secrets = ?, had_etcd = ?,
        is_newly_restored = ?, is_newly_adopted = ?, endpoint = ?";
    let values = params![
        new.name,
        new.api_url,
        new.cfssl_settings,
        new.assumed_by_import.map(Json),
        new.etcd_shares_ca,
        new.has_sent_secrets,
        new.had_etcd,
        new.is_newly_restored,
        new.is_newly_adopted,
        new.endpoint,
    ];
    execute(db, sql, values).map(drop)
}

/// Returns the cluster's name. Fails if no cluster file has ever been loaded.
pub fn name(db: &Db) -> Result<String> {
    get(db)?.name.with_context(|| missing("cluster name"))
}

/// Returns the settings whose values `import` had to assume, separated by commas. Returns None if
/// the cluster was not imported.
pub fn assumed_settings(db: &Db) -> Result<Option<String>> {
    Ok(get(db)?.assumed_by_import.map(|keys| keys.join(", ")))
}
