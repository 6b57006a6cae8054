//! The architectures that machines have booted with, for machines to which the cluster file gives
//! none.

use std::collections::HashSet;

use anyhow::Result;

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_provision::cluster_file::Cluster;

use super::{Db, execute, query_all};

/// Records a machine's architecture. It takes effect when the cluster file is next loaded.
pub fn record(db: &Db, mac: Mac, architecture: Architecture) -> Result<()> {
    let sql = match architecture {
        Architecture::Aarch64 => "INSERT OR IGNORE INTO arm64_machines VALUES (?)",
        Architecture::X86_64 => "DELETE FROM arm64_machines WHERE mac = ?",
    };
    execute(db, sql, [mac.to_string()]).map(drop)
}

/// Gives each machine that has no architecture in the cluster file the one that was recorded.
pub fn apply(db: &Db, cluster: &mut Cluster) -> Result<()> {
    let macs: Vec<String> = query_all(db, "SELECT mac FROM arm64_machines", [], |row| row.get(0))?;
    let arm64_macs: HashSet<_> = macs.into_iter().collect();
    for machine in &mut cluster.machines {
        let provisioning = &mut machine.provisioning;
        if provisioning.may_be_any_architecture() && arm64_macs.contains(&machine.mac.to_string()) {
            provisioning.os.architecture = Architecture::Aarch64;
        }
    }
    Ok(())
}
