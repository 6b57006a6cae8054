//! The cluster file that the server is using, with its machines' row ids, its signers and its TLS
//! identity.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rcgen::PublicKeyData;
use tracing::warn;

use glowplug_agent::cluster_secrets;
use glowplug_agent::issuer::settings::{IssuerSettings, Purpose};
use glowplug_agent::settings::{Credentials, add_overrides};
use glowplug_base::fetch::pem;
use glowplug_base::mac::Mac;
use glowplug_base::pki::leaf::{Pair, Profile, Request};
use glowplug_base::yaml;
use glowplug_cluster::etcd_copy::EtcdEvent;
use glowplug_cluster::kube::control_plane::{
    ENCRYPTION_KEY, FRONT_PROXY_CA_NAME, FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY,
};
use glowplug_cluster::lifecycle::Event;
use glowplug_cluster::rotation::KeyKind;
use glowplug_provision::cluster_file::served::Served;
use glowplug_provision::cluster_file::{Cluster, Machine};
use glowplug_provision::machine;

use super::cluster_state;
use super::rollout::wanted::DesiredState;
use super::rotation::keyring;
use super::signing::{
    self, Signer,
    ca::{Ca, Term},
    own,
};
use super::store::last_load::BinaryDigests;
use super::store::machines::{self, Listing};
use super::store::rotations::{self, Stage};
use super::store::secrets::{self, CaName};
use super::store::{
    Db, Folder, architectures, backup_schedule, bmcs, certificates, cluster_facts,
    ignition_configs, keys, listing, node_status, server_addresses, versions,
};

pub struct Fleet {
    pub cluster: Cluster,
    pub takes_inventory: bool,
    pub certificate_lifetime: Duration,
    /// The signers, in the order of `Purpose`'s variants.
    signers: [Arc<Signer>; 2],
    /// The server's TLS key and certificate. The certificate is followed by its CA, which nodes
    /// pin.
    pub tls: Pair,
    /// Each machine's row id, in the file's order. The three maps below hold indexes into this
    /// list.
    ids: Vec<i64>,
    by_id: HashMap<i64, usize>,
    by_mac: HashMap<Mac, usize>,
    by_domain: HashMap<String, usize>,
    pub fixed_addresses: BTreeSet<IpAddr>,
    /// The hosts at which nodes still reached the API when the file was loaded.
    pub former_api_names: Vec<String>,
    /// The machines that ran another OS release than the file's when it was loaded.
    on_other_release: Vec<i64>,
}

/// A machine, and the id of its row.
pub type Listed<'a> = (&'a Machine, i64);

/// The error for a cluster file that belongs to another cluster than the state does.
#[derive(Debug)]
pub struct OtherCluster(String);

impl std::fmt::Display for OtherCluster {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for OtherCluster {}

impl Fleet {
    /// Stores what commands need from the cluster file, and creates any CAs and secrets that are
    /// missing.
    pub fn reload(
        db: &Db,
        folder: &Folder,
        mut cluster: Cluster,
        glowplug: &BinaryDigests,
        now: i64,
    ) -> Result<Self> {
        check_and_store_name(db, &cluster.name)?;
        check_imported(db, &cluster, now)?;
        architectures::apply(db, &mut cluster)?;
        versions::offer(db, &cluster.node.baseline)?;
        let server_ca = signing::stored_or_new_ca(db, CaName::Server)?;
        let served = cluster
            .served
            .as_ref()
            .context("server_address is missing")?;
        let tls = tls_pair(db, server_ca, served)?;
        backup_schedule::configure(db, served.backups.as_ref(), now)?;
        let cfssl_settings = serde_json::to_string(&served.upstreams)?;
        cluster_facts::change(db, |facts| facts.cfssl_settings = Some(cfssl_settings))?;
        let (takes_inventory, certificate_lifetime) =
            (served.takes_inventory, served.certificate_lifetime);
        let signers = signers(db, folder, &cluster)?;
        complete_secrets(db, cluster.node.encrypts())?;
        apply_rotation(db, &mut cluster)?;
        let ids = store_machines(db, &cluster, glowplug, now)?;
        let former_api_names = keep_running_machines_working(db, &mut cluster, now)?;
        let machines = || cluster.machines.iter();
        Ok(Self {
            by_id: ids.iter().copied().zip(0..).collect(),
            by_mac: (machines().zip(0..))
                .flat_map(|(machine, index)| {
                    let ports = machine
                        .provisioning
                        .other_ports
                        .iter()
                        .chain([&machine.mac]);
                    ports.map(move |&mac| (mac, index))
                })
                .collect(),
            by_domain: machines()
                .map(|machine| machine.member.domain.clone())
                .zip(0..)
                .collect(),
            fixed_addresses: machines()
                .flat_map(|machine| machine.node_ips.clone())
                .collect(),
            cluster,
            former_api_names,
            on_other_release: (node_status::drifts(db)?.into_iter())
                .filter_map(|(id, drift)| drift.has_other_release().then_some(id))
                .collect(),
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

    pub fn on_other_release(&self) -> impl Iterator<Item = &Machine> {
        (self.on_other_release.iter()).filter_map(|&id| Some(self.with_id(id)?.0))
    }

    pub fn signer(&self, purpose: Purpose) -> Arc<Signer> {
        self.signers[purpose as usize].clone()
    }
}

fn check_and_store_name(db: &Db, name: &str) -> Result<()> {
    let known = cluster_facts::get(db)?
        .name
        .unwrap_or_else(|| name.to_owned());
    ensure!(
        known == name,
        OtherCluster(format!(
            "cluster_name is {name}, and the state folder is {known}'s; change it back, or give this cluster a folder of its own with --state"
        ))
    );
    cluster_facts::change(db, |facts| facts.name = Some(known))
}

/// Checks that the cluster file still works for Typhoon's machines, until the last of them is gone.
fn check_imported(db: &Db, cluster: &Cluster, now: i64) -> Result<()> {
    let plane = cluster
        .node
        .controller
        .as_ref()
        .map(|controller| &controller.plane);
    let signs = plane.is_some_and(|plane| plane.signs_for_kubelets);
    // With any other state, every machine of an imported cluster would be treated as a blank one.
    ensure!(
        !signs || cluster_facts::get(db)?.assumed_by_import.is_some(),
        "kubelet_bootstrap is for an imported cluster, and this state was not created by import; name the folder that import filled with --state"
    );
    let listed: HashSet<_> = cluster
        .machines
        .iter()
        .map(|machine| &machine.member.name)
        .collect();
    let mut imported = machines::installed(db)?;
    imported.retain(|record| record.state(now).is_imported());
    imported.retain(|record| listed.contains(&record.listing.name));
    if let Some(record) = imported.first().filter(|_| !signs) {
        bail!(
            "{} has not been reinstalled since the import, and its kubelet renews through the cluster; keep kubelet_bootstrap until it is reinstalled or retired",
            record.listing.name
        );
    }
    let mut controllers = imported
        .iter()
        .filter(|record| record.listing.is_controller);
    if let Some(record) = controllers.next().filter(|_| cluster.node.encrypts()) {
        bail!(
            "{} has not been reinstalled since the import, and could not read encrypted Secrets; set encrypt_secrets once it is reinstalled",
            record.listing.name
        );
    }
    Ok(())
}

/// Gives the machines' settings the keys of the current phase.
fn apply_rotation(db: &Db, cluster: &mut Cluster) -> Result<()> {
    if let Some(served) = &mut cluster.served {
        served.keys = keyring::trusted_keys(db, keyring::current_phase(db)?)?;
    }
    if rotations::unfinished(db)?.is_some_and(|rotation| rotation.stage == Stage::Loading) {
        rotations::change(db, |rotation| rotation.stage = Stage::BackingUp)?;
    }
    Ok(())
}

fn tls_pair(db: &Db, ca: Ca, served: &Served) -> Result<Pair> {
    if server_addresses::add(db, &served.address)? && keys::any_was_admitted(db)? {
        warn!(
            "server_address has changed, but installed machines still renew at the old address; keep that working until a rollout has given them the new one"
        );
    }
    let request = Request {
        common_name: "glowplug-server".to_owned(),
        organisation: None,
        hosts: server_addresses::every(db)?,
        profile: Profile::ClientServer,
    };
    // Throughout a rotation, the chain satisfies a node that pins either CA. That includes a server
    // that was restored from a backup of an earlier phase.
    let (ca, bridge) = match own::old_and_new(db, CaName::Server, KeyKind::ServerCa)? {
        Some([old, new]) => {
            let bridge = old.cross_sign(&new)? + &old.bundle;
            (new, bridge)
        }
        None => (ca, String::new()),
    };
    let key = cluster_secrets::new_identity_key()?;
    // The key lives only in memory, so its certificate may be valid whenever its CA is. It then
    // does not depend on what the clock says now.
    let certificate = ca.sign(
        &request,
        &[],
        &key.subject_public_key_info(),
        Term::UNLIMITED,
    )?;
    Ok(Pair {
        certificate: (certificate + &pem::encode([&ca.authority.der]) + &bridge).into_bytes(),
        key: key.serialize_pem().into_bytes(),
    })
}

fn signers(db: &Db, folder: &Folder, cluster: &Cluster) -> Result<[Arc<Signer>; 2]> {
    let Credentials::Issuer { signer, .. } = &cluster.node.credentials else {
        bail!("the server signs for every node; leave kubeconfig out");
    };
    cluster_facts::change(db, |facts| facts.api_url = cluster.url_for_people())?;
    let cluster_signer =
        Arc::new(Signer::open(db, folder, signer, Purpose::Cluster).context("cfssl")?);
    let controller = cluster.node.controller.as_ref();
    let this_server = IssuerSettings::this_server();
    let settings = controller
        .and_then(|controller| controller.etcd_signer.as_ref())
        .unwrap_or(&this_server);
    let may_share_ca = controller.is_some_and(|controller| controller.may_share_ca);
    ensure!(
        certificates::count(db)? == 0 || cluster_facts::get(db)?.etcd_shares_ca == may_share_ca,
        "etcd_shares_ca cannot change once certificates are signed; change it back"
    );
    cluster_facts::change(db, |facts| facts.etcd_shares_ca = may_share_ca)?;
    let etcd_signer = if settings.is_server() && may_share_ca {
        cluster_signer.clone()
    } else {
        Arc::new(Signer::open(db, folder, settings, Purpose::Etcd).context("etcd_cfssl")?)
    };
    Ok([cluster_signer, etcd_signer])
}

/// Creates the secrets that are missing. A new state gets an encryption key even if encryption is
/// off, so that every backup has the key.
fn complete_secrets(db: &Db, encrypts: bool) -> Result<()> {
    let is_new = !secrets::has(db, SERVICE_ACCOUNT_KEY)?;
    if (is_new || encrypts) && !secrets::has(db, ENCRYPTION_KEY)? {
        let facts = cluster_facts::get(db)?;
        let may_lack_one = facts.is_newly_adopted || facts.is_newly_restored;
        ensure!(
            is_new || !(may_lack_one || node_status::any_encrypts(db)?),
            "the state lacks {ENCRYPTION_KEY}, and Secrets may be encrypted with one; adopt a secrets folder that has it, or if there never was one, start once with encrypt_secrets: false"
        );
        secrets::set(db, ENCRYPTION_KEY, &cluster_secrets::new_encryption_key()?)?;
    }
    if is_new {
        secrets::set(
            db,
            SERVICE_ACCOUNT_KEY,
            &cluster_secrets::new_signing_key()?,
        )?;
    }
    if !secrets::has(db, FRONT_PROXY_FILES[0])? {
        for (name, pem) in FRONT_PROXY_FILES
            .into_iter()
            .zip(cluster_secrets::new_front_proxy(FRONT_PROXY_CA_NAME)?)
        {
            secrets::set(db, name, &pem)?;
        }
    }
    Ok(())
}

fn store_machines(
    db: &Db,
    cluster: &Cluster,
    glowplug: &BinaryDigests,
    now: i64,
) -> Result<Vec<i64>> {
    let facts = cluster_facts::get(db)?;
    let listing = |(machine, position): (&Machine, u32)| Listing {
        position: Some(position),
        name: machine.member.name.clone(),
        mac: machine.mac.to_string(),
        domain: machine.member.domain.clone(),
        is_controller: machine.is_controller,
        admission: machine.admission.name().to_owned(),
        always_erases: machine.provisioning.os.provisioner.netboot().is_none(),
    };
    // After a restore, a machine that looks new may have enrolled since the backup.
    let is_restored = facts.is_newly_restored;
    let may_run_unseen = (is_restored || facts.is_newly_adopted) && facts.had_etcd;
    let listings = cluster.machines.iter().zip(0..).map(listing).collect();
    // A new MAC address makes an installed machine look new, but its old hardware may still enrol.
    let mut installed = machines::installed(db)?;
    installed.retain(|record| record.state(now).has_system());
    let installed: HashSet<_> = installed.iter().map(|record| record.id).collect();
    let ids = listing::sync(db, listings, !is_restored, now)?;
    let (mut desired_state, keys) = (DesiredState::new(cluster, glowplug), keys::by_machine(db)?);
    for (machine, &id) in cluster.machines.iter().zip(&ids) {
        let settings = machine::node_settings(cluster, machine);
        machines::set_settings(db, id, &yaml::render(&settings)?)?;
        let (record, keys) = (
            machines::get(db, id)?,
            keys.get(&id).map_or(&[][..], Vec::as_slice),
        );
        let has_system = installed.contains(&id)
            || cluster_state::may_have_system(&record.state(now), keys, now);
        let wanted = desired_state.of(db, machine, &settings)?;
        let (macs, disk) = (
            wanted.identity.macs.clone(),
            wanted.setup.get("install_disk").cloned(),
        );
        let earlier = node_status::set_desired(db, id, wanted, has_system, now)?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.names.is_some()) {
            // Any of the machine's ports can boot the installer, and the reinstall was approved for
            // the old ports only.
            if earlier.identity.macs != macs {
                machines::apply(db, id, Event::ReinstallOutdated, now)?;
            }
            if earlier.setup.get("install_disk") != disk.as_ref() {
                machines::apply(db, id, Event::OtherDiskNamed, now)?;
            }
        }
        if !record.is_enrolled() && record.problem.is_some() {
            machines::change(db, id, |record| record.problem = None)?;
        }
        if machine.is_controller && may_run_unseen {
            machines::apply_to_etcd(db, id, EtcdEvent::MayRun)?;
        }
    }
    let with_ids = cluster.machines.iter().zip(&ids);
    bmcs::sync(
        db,
        with_ids
            .filter_map(|(machine, &id)| Some((id, machine.bmc.as_ref()?)))
            .collect(),
    )?;
    ignition_configs::prune(db)?;
    cluster_facts::change(db, |facts| {
        facts.endpoint = Some(cluster.endpoint.clone());
        facts.is_newly_restored = false;
        facts.is_newly_adopted = false;
    })?;
    Ok(ids)
}

/// Makes a newly installed controller serve the API names and accept the tokens that running
/// machines still use. Returns those API names.
fn keep_running_machines_working(db: &Db, cluster: &mut Cluster, now: i64) -> Result<Vec<String>> {
    let state = cluster_state::whole(db, now)?;
    for warning in state.departed_api_hosts() {
        warn!("{warning}");
    }
    let plane = state
        .wanted_control_plane()
        .and_then(|wanted| wanted.control_plane());
    let Some(mut plane) = plane.cloned() else {
        let mut renewing = state
            .running_controllers()
            .filter(|(machine, _)| machine.wanted.is_some());
        return match renewing.next() {
            Some((machine, _)) => bail!(
                "{} runs as a controller, and the file has none left; list it under controllers, or retire it first",
                machine.name
            ),
            None => Ok(Vec::new()),
        };
    };
    let kept = state.overlap().add_to(&mut plane);
    add_overrides(&mut cluster.controller_settings, &kept.overrides());
    Ok(kept.api_names)
}
