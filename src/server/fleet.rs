//! A cluster file that is in force: its machines with their rows, its signers and its TLS identity.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rcgen::PublicKeyData;
use tracing::warn;

use super::architectures;
use super::rollout::wanted::{Digests, Wishes};
use super::signing::{self, Signer, ca::Ca};
use super::store::machines::{self, Listing};
use super::store::{Db, Folder, certificates, keys, listing, standings, vault, versions};
use crate::fetch::pem;
use crate::kube::control_plane::{ENCRYPTION_KEY, FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY};
use crate::kube::names::Mac;
use crate::node::settings::Credentials;
use crate::pki::leaf::{Pair, Profile, Request};
use crate::pki::secrets;
use crate::pki::settings::{IssuerSettings, Purpose};
use crate::provision::cluster_file::served::Served;
use crate::provision::cluster_file::{Cluster, Machine, Reading};
use crate::provision::{self, machine};
use crate::yaml;

/// The TLS key lives only in memory, so its certificate may last as long as its CA.
const TLS_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);

pub struct Fleet {
    pub cluster: Cluster,
    pub takes_inventory: bool,
    pub certificate_lifetime: Duration,
    /// In the order of `Purpose`'s variants.
    signers: [Arc<Signer>; 2],
    /// With its CA after it, which is what nodes pin.
    pub tls: Pair,
    /// Each machine's row, and the machines' places by what they are asked for.
    ids: Vec<i64>,
    by_id: HashMap<i64, usize>,
    by_mac: HashMap<Mac, usize>,
    by_domain: HashMap<String, usize>,
    pub fixed_addresses: BTreeSet<IpAddr>,
}

/// A machine, and the id of its row.
pub type Listed<'a> = (&'a Machine, i64);

/// Reads the file, and refuses all that `render` would. Nothing is stored.
pub fn check(path: &Path, reading: &Reading<'_>) -> Result<Cluster> {
    let cluster = provision::load_cluster(path, reading)?;
    machine::all(&cluster, |_, _| ()).with_context(|| path.display().to_string())?;
    Ok(cluster)
}

impl Fleet {
    /// Stores what commands need of the file, and makes the CAs and secrets that are missing.
    pub fn take_up(
        db: &Db,
        folder: &Folder,
        mut cluster: Cluster,
        glowplug: &Digests,
    ) -> Result<Self> {
        claim_for(db, &cluster.name)?;
        check_imported(db, &cluster)?;
        architectures::apply(db, &mut cluster)?;
        versions::offer(db, &cluster.node.baseline)?;
        let server_ca = signing::own_ca(db, vault::SERVER_CA)?;
        let served = cluster
            .served
            .as_mut()
            .context("server_address is missing")?;
        served.ca_sha256 = server_ca.authority.key_digest();
        let tls = tls_pair(db, &server_ca, served)?;
        vault::set(
            db,
            vault::UPSTREAMS,
            Some(&serde_json::to_string(&served.upstreams)?),
        )?;
        let (takes_inventory, certificate_lifetime) =
            (served.takes_inventory, served.certificate_lifetime);
        let signers = signers(db, folder, &cluster)?;
        complete_secrets(db, cluster.node.encrypts())?;
        let ids = list(db, &cluster, glowplug)?;
        vault::set(db, vault::CLUSTER_PROBLEM, None)?;
        let machines = || cluster.machines.iter();
        Ok(Self {
            by_id: ids.iter().copied().zip(0..).collect(),
            by_mac: (machines().zip(0..))
                .flat_map(|(own, place)| {
                    let ports = own.provisioning.other_ports.iter().chain([&own.mac]);
                    ports.map(move |&mac| (mac, place))
                })
                .collect(),
            by_domain: machines()
                .map(|own| own.member.domain.clone())
                .zip(0..)
                .collect(),
            fixed_addresses: machines().flat_map(|own| own.node_ips.clone()).collect(),
            cluster,
            takes_inventory,
            certificate_lifetime,
            signers,
            tls,
            ids,
        })
    }

    fn at(&self, index: Option<&usize>) -> Option<Listed<'_>> {
        index.map(|&index| (&self.cluster.machines[index], self.ids[index]))
    }

    pub fn with_id(&self, id: i64) -> Option<Listed<'_>> {
        self.at(self.by_id.get(&id))
    }

    pub fn with_mac(&self, mac: Mac) -> Option<Listed<'_>> {
        self.at(self.by_mac.get(&mac))
    }

    pub fn with_domain(&self, domain: &str) -> Option<Listed<'_>> {
        self.at(self.by_domain.get(domain))
    }

    pub fn controller_ids(&self) -> impl Iterator<Item = i64> {
        let all = self.cluster.machines.iter().zip(&self.ids);
        all.take_while(|(own, _)| own.is_controller)
            .map(|(_, &id)| id)
    }

    pub fn signer(&self, purpose: Purpose) -> Arc<Signer> {
        self.signers[purpose as usize].clone()
    }
}

fn claim_for(db: &Db, name: &str) -> Result<()> {
    let known = vault::get(db, vault::CLUSTER_NAME)?.unwrap_or_else(|| name.to_owned());
    ensure!(
        known == name,
        "cluster_name is {name}, and the state folder is {known}'s; change it back, or give this cluster a folder of its own with --state"
    );
    vault::set(db, vault::CLUSTER_NAME, Some(name))
}

/// Until the last imported machine has gone, the file must suit Typhoon's too.
fn check_imported(db: &Db, cluster: &Cluster) -> Result<()> {
    let plane = cluster.node.controller.as_ref().map(|own| &own.plane);
    let signs = plane.is_some_and(|own| own.signs_for_kubelets);
    // With another state, every machine of an imported cluster would be taken for a blank one.
    ensure!(
        !signs || vault::get(db, vault::IMPORTED)?.is_some(),
        "kubelet_bootstrap is for an imported cluster, and this state is of none; name the folder that import filled with --state"
    );
    let listed: HashSet<_> = cluster
        .machines
        .iter()
        .map(|own| &own.member.name)
        .collect();
    let mut left = machines::every(db)?;
    left.retain(|own| own.is_imported && own.retired_at.is_none());
    left.retain(|own| listed.contains(&own.listing.name));
    if let Some(own) = left.first().filter(|_| !signs) {
        bail!(
            "{} is still as it was imported, and its kubelet renews through the cluster; keep kubelet_bootstrap until it is reinstalled or retired",
            own.listing.name
        );
    }
    let mut controllers = left.iter().filter(|own| own.listing.is_controller);
    if let Some(own) = controllers.next().filter(|_| cluster.node.encrypts()) {
        bail!(
            "{} is still as it was imported, and could not read encrypted Secrets; set encrypt_secrets once it is reinstalled",
            own.listing.name
        );
    }
    Ok(())
}

fn tls_pair(db: &Db, ca: &Ca, served: &Served) -> Result<Pair> {
    let earlier = vault::get(db, vault::SERVER_NAMES)?.unwrap_or_default();
    if !earlier.lines().any(|name| name == served.address) && keys::any_was_admitted(db)? {
        warn!(
            "server_address is new, and installed machines renew at the one that they were given; keep that working, or give each its `glowplug-server settings`"
        );
    }
    let hosts = earlier.lines().chain([served.address.as_str()]);
    let request = Request {
        common_name: "glowplug-server".to_owned(),
        organisation: None,
        hosts: hosts.map(str::to_owned).collect(),
        profile: Profile::ClientServer,
    };
    let names = Vec::from_iter(request.hosts.iter().cloned()).join("\n");
    vault::set(db, vault::SERVER_NAMES, Some(&names))?;
    let key = secrets::new_identity_key()?;
    let own = ca.sign(&request, &[], &key.subject_public_key_info(), TLS_LIFETIME)?;
    Ok(Pair {
        certificate: (own + &pem::encode([&ca.authority.der])).into_bytes(),
        key: key.serialize_pem().into_bytes(),
    })
}

fn signers(db: &Db, folder: &Folder, cluster: &Cluster) -> Result<[Arc<Signer>; 2]> {
    let Credentials::Issuer { server, signer } = &cluster.node.credentials else {
        bail!("the server signs for every node; leave kubeconfig out");
    };
    vault::set(db, vault::API_URL, Some(server))?;
    let own = Arc::new(Signer::open(db, folder, signer, Purpose::Cluster).context("cfssl")?);
    let (controller, this) = (
        cluster.node.controller.as_ref(),
        IssuerSettings::this_server(),
    );
    let settings = controller
        .and_then(|own| own.etcd_signer.as_ref())
        .unwrap_or(&this);
    let may_share_ca = controller.is_some_and(|own| own.may_share_ca);
    ensure!(
        certificates::count(db)? == 0
            || vault::get(db, vault::ETCD_SHARES_CA)?.is_some() == may_share_ca,
        "etcd_shares_ca cannot change once certificates are signed; change it back"
    );
    vault::set(db, vault::ETCD_SHARES_CA, may_share_ca.then_some("yes"))?;
    let etcd = if settings.is_server() && may_share_ca {
        own.clone()
    } else {
        Arc::new(Signer::open(db, folder, settings, Purpose::Etcd).context("etcd_cfssl")?)
    };
    Ok([own, etcd])
}

fn complete_secrets(db: &Db, encrypts: bool) -> Result<()> {
    if encrypts && vault::get(db, ENCRYPTION_KEY)?.is_none() {
        let is_adopted =
            vault::get(db, SERVICE_ACCOUNT_KEY)?.is_some() && machines::every(db)?.is_empty();
        ensure!(
            !is_adopted && !standings::any_encrypts(db)?,
            "the state lacks {ENCRYPTION_KEY}, and Secrets may be encrypted with one; adopt a secrets folder that has it, or if there never was one, start once without encrypt_secrets"
        );
        vault::set(db, ENCRYPTION_KEY, Some(&secrets::new_encryption_key()?))?;
    }
    if vault::get(db, SERVICE_ACCOUNT_KEY)?.is_none() {
        vault::set(db, SERVICE_ACCOUNT_KEY, Some(&secrets::new_signing_key()?))?;
    }
    if vault::get(db, FRONT_PROXY_FILES[0])?.is_none() {
        for (name, pem) in FRONT_PROXY_FILES
            .into_iter()
            .zip(secrets::new_front_proxy()?)
        {
            vault::set(db, name, Some(&pem))?;
        }
    }
    Ok(())
}

fn list(db: &Db, cluster: &Cluster, glowplug: &Digests) -> Result<Vec<i64>> {
    let listing = |(own, position): (&Machine, u32)| Listing {
        position: Some(position),
        name: own.member.name.clone(),
        mac: own.mac.to_string(),
        domain: own.member.domain.clone(),
        is_controller: own.is_controller,
        admission: own.admission.name().to_owned(),
        always_erases: own.provisioning.os.provisioner.netboot().is_none(),
    };
    let ids = listing::sync(db, cluster.machines.iter().zip(0..).map(listing).collect())?;
    let mut wishes = Wishes::new(cluster, glowplug);
    for (own, &id) in cluster.machines.iter().zip(&ids) {
        let (settings, record) = (machine::node_settings(cluster, own), machines::get(db, id)?);
        machines::set_settings(db, id, &yaml::render(&settings)?)?;
        standings::want(
            db,
            id,
            wishes.of(own, &settings),
            record.is_installed && !record.is_imported,
        )?;
    }
    Ok(ids)
}
