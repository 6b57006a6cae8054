//! Every `server_address` that the cluster file has had. Installed machines keep the address that
//! they were given, so the server's TLS certificate must name them all.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Db, execute, query_all};

pub fn every(db: &Db) -> Result<BTreeSet<String>> {
    let addresses = query_all(db, "SELECT address FROM server_addresses", [], |row| {
        row.get(0)
    })?;
    Ok(addresses.into_iter().collect())
}

/// Returns whether the address is new.
pub fn add(db: &Db, address: &str) -> Result<bool> {
    Ok(execute(
        db,
        "INSERT OR IGNORE INTO server_addresses VALUES (?)",
        [address],
    )? > 0)
}

pub fn replace_all(db: &Db, addresses: &BTreeSet<String>) -> Result<()> {
    execute(db, "DELETE FROM server_addresses", [])?;
    addresses
        .iter()
        .try_for_each(|address| add(db, address).map(drop))
}
