//! Extends every CA by ten years, and corrects one that was made under a wrong clock. Their names
//! and keys stay the same, so everything that they have signed stays valid, and so do nodes' pins.

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_agent::cluster_secrets;
use glowplug_base::pki::validity::{MAX_CLOCK_ERROR_SECONDS, Validity};
use glowplug_base::sys::rtc::BUILD_TIME;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{FRONT_PROXY_CA_NAME, FRONT_PROXY_FILES};

use super::signing::ca::{Ca, REISSUE_SECONDS};
use super::store::events::{self, NO_MACHINE};
use super::store::secrets::{self, CaName};
use super::store::{self, Db, Folder, certificates, cluster_facts, keys, rotations, upstream_cas};

#[derive(Default)]
pub struct Reissued {
    /// The names of the new certificates.
    pub names: Vec<String>,
    /// For each CA that was not reissued, the reason.
    pub left: Vec<String>,
}

pub fn run(folder: &Folder) -> Result<Reissued> {
    let mut db = folder.open()?;
    let _claim = folder.claim()?;
    store::transact(&mut db, |db| {
        rotations::check_none_runs(db)?;
        let reissued = reissue_all(db)?;
        ensure!(
            !reissued.names.is_empty(),
            "the state has no CA to reissue; start glowplug-server run first"
        );
        events::command(db, NO_MACHINE, "reissue")?;
        Ok(reissued)
    })
}

/// Reissues the CAs if the first start made them with dates that exclude the present. It does so
/// only while no machine can hold one of them, and otherwise leaves the decision to the operator.
pub fn correct_unused_cas(db: &mut Db, now: i64) -> Result<()> {
    let certificate = secrets::get(db, &CaName::Server.certificate_file())?.unwrap_or_default();
    let validities = Validity::in_pem(certificate.as_bytes());
    let Some(validity) = validities
        .first()
        .filter(|validity| !validity.includes(now))
    else {
        return Ok(());
    };
    let facts = cluster_facts::get(db)?;
    let is_taken_over = facts.had_etcd || facts.assumed_by_import.is_some();
    let is_in_use = is_taken_over || keys::any_was_admitted(db)? || certificates::count(db)? > 0;
    if is_in_use || now < BUILD_TIME - MAX_CLOCK_ERROR_SECONDS {
        return Ok(());
    }
    let reissued = store::transact(db, reissue_all)?;
    warn!(
        "the server's CA {}; nothing has been signed yet, so these were reissued: {}",
        validity.explain_invalid(now),
        reissued.names.join(", ")
    );
    Ok(())
}

fn reissue_all(db: &Db) -> Result<Reissued> {
    let mut reissued = Reissued::default();
    for name in [CaName::Cluster, CaName::Etcd] {
        match upstream_cas::get(db, name)?.is_some() {
            true => (reissued.left).push(format!("cfssl holds {name}; reissue it there")),
            false => reissued.extend(db, name, None)?,
        }
    }
    reissued.extend(db, CaName::Server, None)?;
    match secrets::ca(db, CaName::FrontProxy)? {
        Some(_) => reissued.extend(db, CaName::FrontProxy, Some(FRONT_PROXY_FILES[1]))?,
        None => reissued.replace_front_proxy(db)?,
    }
    Ok(reissued)
}

impl Reissued {
    /// Reissues one CA. `client` names a certificate of that CA that no node renews, which is
    /// reissued too.
    fn extend(&mut self, db: &Db, name: CaName, client: Option<&str>) -> Result<()> {
        let Some(pair) = secrets::ca(db, name)? else {
            return Ok(());
        };
        let ca = Ca::new(&pair)?;
        if !ca.authority.is_root() {
            (self.left).push(format!(
                "{name} was signed by another CA, which must reissue it; give the new certificate to glowplug-server adopt"
            ));
            return Ok(());
        }
        for name in [name.certificate_file()]
            .into_iter()
            .chain(client.map(str::to_owned))
        {
            let old = secrets::require(db, &name)?;
            secrets::set(db, &name, &ca.sign_again(old.as_bytes())?)?;
            self.names.push(name);
        }
        Ok(())
    }

    /// Replaces the front proxy's CA and certificate, if they are not valid yet or expire within ten
    /// years. They cannot be reissued, because the CA's key was discarded after it signed that one
    /// certificate.
    fn replace_front_proxy(&mut self, db: &Db) -> Result<()> {
        let certificates = [0, 1].map(|index| secrets::get(db, FRONT_PROXY_FILES[index]));
        let pem: String = certificates
            .into_iter()
            .filter_map(Result::transpose)
            .collect::<Result<_>>()?;
        let validities = Validity::in_pem(pem.as_bytes());
        let now = text::unix_now();
        let are_valid = validities.iter().all(|validity| validity.includes(now));
        match validities.iter().map(|validity| validity.not_after).min() {
            None => {}
            Some(end) if are_valid && end > now + REISSUE_SECONDS => self.left.push(format!(
                "{} lasts until {:.10}, so it was not reissued",
                FRONT_PROXY_FILES[0],
                text::date(end)
            )),
            Some(_) => {
                for (name, pem) in FRONT_PROXY_FILES
                    .into_iter()
                    .zip(cluster_secrets::new_front_proxy(FRONT_PROXY_CA_NAME)?)
                {
                    secrets::set(db, name, &pem)?;
                }
                self.names
                    .extend(FRONT_PROXY_FILES[..2].iter().map(|&name| name.to_owned()));
            }
        }
        Ok(())
    }
}
