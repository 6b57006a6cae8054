//! The architectures that machines have booted with, where the cluster file names none.

use std::collections::BTreeSet;

use anyhow::Result;

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_provision::cluster_file::Cluster;

use super::store::{Db, vault};

fn on_arm64(db: &Db) -> Result<BTreeSet<String>> {
    let all = vault::get(db, vault::ON_ARM64)?.unwrap_or_default();
    Ok(all.lines().map(str::to_owned).collect())
}

/// It counts from the next time that the cluster file is taken up.
pub fn note(db: &Db, mac: Mac, architecture: Architecture) -> Result<()> {
    let mut all = on_arm64(db)?;
    match architecture {
        Architecture::Aarch64 => all.insert(mac.to_string()),
        Architecture::X86_64 => all.remove(&mac.to_string()),
    };
    vault::set(db, vault::ON_ARM64, Some(&Vec::from_iter(all).join("\n")))
}

pub fn apply(db: &Db, cluster: &mut Cluster) -> Result<()> {
    let all = on_arm64(db)?;
    for machine in &mut cluster.machines {
        let own = &mut machine.provisioning;
        if own.may_be_any_architecture() && all.contains(&machine.mac.to_string()) {
            own.os.architecture = Architecture::Aarch64;
        }
    }
    Ok(())
}
