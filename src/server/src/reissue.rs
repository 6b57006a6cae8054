//! Gives every CA ten more years. Their names and keys stay, so all that they have signed stays good.

use anyhow::{Result, ensure};

use glowplug_agent::cluster_secrets;
use glowplug_base::pki::validity::Validity;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::FRONT_PROXY_FILES;

use super::signing::ca::{Ca, REISSUE_SECONDS};
use super::store::events::{self, NO_MACHINE};
use super::store::secrets::{self, CaName};
use super::store::{self, Db, Folder, upstream_cas};

#[derive(Default)]
pub struct Reissued {
    /// The names of the new certificates.
    pub names: Vec<String>,
    /// Why each other CA was left as it is.
    pub left: Vec<String>,
}

pub fn run(folder: &Folder) -> Result<Reissued> {
    let mut db = folder.open()?;
    let _claim = folder.claim()?;
    store::transact(&mut db, |db| {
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
        ensure!(
            !reissued.names.is_empty(),
            "the state has no CA to reissue; start glowplug-server run first"
        );
        events::command(db, NO_MACHINE, "reissue")?;
        Ok(reissued)
    })
}

impl Reissued {
    /// `client` names a certificate that the CA has signed, and that no node renews.
    fn extend(&mut self, db: &Db, name: CaName, client: Option<&str>) -> Result<()> {
        let Some(pair) = secrets::ca(db, name)? else {
            return Ok(());
        };
        let ca = Ca::new(&pair)?;
        if !ca.authority.is_root() {
            (self.left).push(format!(
                "{name} is another CA's to reissue; give the new certificate to adopt"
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

    /// The front proxy's CA signed one certificate, and its key was not kept. So it gets a new one,
    /// but only when it needs more time.
    fn replace_front_proxy(&mut self, db: &Db) -> Result<()> {
        let certificates = [0, 1].map(|index| secrets::get(db, FRONT_PROXY_FILES[index]));
        let pem: String = certificates
            .into_iter()
            .filter_map(Result::transpose)
            .collect::<Result<_>>()?;
        let validities = Validity::in_pem(pem.as_bytes());
        match validities.iter().map(|validity| validity.not_after).min() {
            None => {}
            Some(end) if end > text::unix_now() + REISSUE_SECONDS => self.left.push(format!(
                "{} lasts until {:.10}, so it needs no more time",
                FRONT_PROXY_FILES[0],
                text::date(end)
            )),
            Some(_) => {
                for (name, pem) in FRONT_PROXY_FILES
                    .into_iter()
                    .zip(cluster_secrets::new_front_proxy()?)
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
