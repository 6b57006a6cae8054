//! Gives the CAs new dates. Their names and keys stay, so all that they have signed stays good.

use anyhow::{Result, ensure};

use super::signing::ca::Ca;
use super::store::events::{self, NO_MACHINE};
use super::store::{self, Folder, vault};
use crate::kube::control_plane::FRONT_PROXY_FILES;
use crate::pki::settings::Purpose;

/// Returns the names of the certificates.
pub fn run(folder: &Folder) -> Result<Vec<String>> {
    let mut db = folder.open()?;
    let _claim = folder.claim()?;
    store::transact(&mut db, |db| {
        let mut names = Vec::new();
        let own = [Purpose::Cluster, Purpose::Etcd].map(vault::ca_name);
        for name in own.into_iter().chain([vault::PROXY_CA]) {
            let Some(pair) = vault::pair(db, name)? else {
                continue;
            };
            let ca = Ca::new(&pair)?;
            ensure!(
                ca.authority.is_root(),
                "{name} is another CA's to reissue; give the new certificate to adopt"
            );
            let [certificate, _] = vault::pair_names(name);
            let client = (name == vault::PROXY_CA).then(|| FRONT_PROXY_FILES[1].to_owned());
            for name in [certificate].into_iter().chain(client) {
                let old = vault::require(db, &name)?;
                vault::set(db, &name, Some(&ca.sign_again(old.as_bytes())?))?;
                names.push(name);
            }
        }
        ensure!(
            !names.is_empty(),
            "the state has no CA's key; cfssl's CAs are reissued there"
        );
        events::command(db, NO_MACHINE, "reissue")?;
        Ok(names)
    })
}
