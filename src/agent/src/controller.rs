//! The files and certificates that a controller needs in addition to a worker's.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::hash::sha256;
use glowplug_base::pki::authority;
use glowplug_base::pki::leaf::{self, Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::yaml;
use glowplug_cluster::kube::control_plane::{
    ADMIN, API_SERVER, API_SERVER_NAME, CA_KEY, CONTROLLER_MANAGER, ComponentFolder, ControlPlane,
    ENCRYPTION_KEY, ETCD, FRONT_PROXY_FILES, KUBELET_CLIENT_NAME, SCHEDULER, SERVICE_ACCOUNT_KEY,
    SERVICE_ACCOUNT_PUBLIC_KEY, SIGNING_CA,
};
use glowplug_cluster::kube::etcd::{self, Member};
use glowplug_cluster::kube::kubeconfig::{self, Ca};
use glowplug_cluster::kube::{api_server, kubelet, manifests, names, static_pods};

use super::certificates::Group;
use super::file::File;
use super::identity::Identity;
use super::pair_store::PairPaths;
use super::root::Root;
use super::settings::controller::Controller;
use super::{encryption, former_names, unit_files};
use crate::cluster_secrets::{self, Secrets};
use crate::systemd::units;

pub const ETCD_PEER_PAIR: PairPaths = pair_in(ETCD, "peer");
pub const ETCD_CLIENT_PAIR: PairPaths = pair_in(API_SERVER, "etcd-client");
/// The components that connect to the API server with a kubeconfig. Each entry holds the folder,
/// the certificate's file name, the user and the group.
const CLIENTS: [(ComponentFolder, &str, &str, Option<&str>); 3] = [
    (
        CONTROLLER_MANAGER,
        "controller-manager",
        "system:kube-controller-manager",
        None,
    ),
    (SCHEDULER, "scheduler", "system:kube-scheduler", None),
    (ADMIN, "admin", "kubernetes-admin", Some("system:masters")),
];

pub struct ControllerFiles<'a> {
    settings: &'a Controller,
    this_member: &'a Member,
    identity: Identity,
}

const fn pair_in(component: ComponentFolder, name: &'static str) -> PairPaths {
    PairPaths {
        folder: component.folder,
        name,
        owner: Some(component.owner),
    }
}

/// Builds a client certificate request. If it has `hosts`, the certificate is also valid for a
/// server.
fn request(common_name: &str, organisation: Option<&str>, hosts: Vec<String>) -> Request {
    let profile = if hosts.is_empty() {
        Profile::Client
    } else {
        Profile::ClientServer
    };
    Request {
        common_name: common_name.to_owned(),
        organisation: organisation.map(str::to_owned),
        hosts: hosts.into_iter().collect(),
        profile,
    }
}

impl<'a> ControllerFiles<'a> {
    pub fn new(settings: &'a Controller, identity: &Identity) -> Result<Self> {
        let members = || settings.members.iter();
        let this_member = members()
            .find(|member| member.domain == identity.name)
            .or_else(|| members().find(|member| member.name == identity.name));
        let this_member = this_member.with_context(|| {
            format!(
                "this node, {}, is not the name or domain of any of the controllers; add it, or set node_name",
                identity.name
            )
        })?;
        let virtual_addresses = &settings.plane.virtual_addresses;
        if let Some(address) =
            (identity.addresses.iter()).find(|address| virtual_addresses.contains(address))
        {
            bail!(
                "api_vip {address} is this node's own address; choose an address that nothing else uses"
            );
        }
        Ok(Self {
            settings,
            this_member,
            identity: identity.clone(),
        })
    }

    fn node_names(&self) -> Vec<String> {
        self.identity
            .hosts()
            .chain([self.this_member.domain.clone()])
            .collect()
    }

    fn serving_names(&self, shared: &[String]) -> Vec<String> {
        [
            shared,
            &self.node_names(),
            &["localhost".into(), "127.0.0.1".into()],
        ]
        .concat()
    }

    pub fn cluster_certificates(&self) -> Vec<(PairPaths, Request)> {
        let server = [
            (
                pair_in(API_SERVER, "apiserver"),
                request(
                    API_SERVER_NAME,
                    None,
                    self.serving_names(&self.settings.plane.api_names()),
                ),
            ),
            (
                pair_in(API_SERVER, "kubelet-client"),
                request(KUBELET_CLIENT_NAME, None, Vec::new()),
            ),
        ];
        server
            .into_iter()
            .chain(CLIENTS.map(|(component, name, user, group)| {
                (pair_in(component, name), request(user, group, Vec::new()))
            }))
            .collect()
    }

    pub fn etcd_group(&self, cluster: &Group<'a>) -> Group<'a> {
        let members = vec![
            (
                pair_in(ETCD, "server"),
                request(
                    "etcd-server",
                    Some("etcd"),
                    self.serving_names(&self.settings.plane.etcd_servers),
                ),
            ),
            (
                ETCD_PEER_PAIR,
                request("etcd-peer", Some("etcd"), self.node_names()),
            ),
            (
                ETCD_CLIENT_PAIR,
                request("etcd-client", Some("etcd"), Vec::new()),
            ),
        ];
        let signer = self.settings.etcd_signer.as_ref().unwrap_or(cluster.signer);
        Group {
            signer,
            folder: ETCD.folder,
            reader: units::ETCD.name,
            members,
            node_name: cluster.node_name.clone(),
        }
    }

    /// Returns each component's copies of the CA bundles.
    pub fn trust_files(
        &self,
        cluster: &Trust,
        etcd: &Trust,
        secrets: &Secrets,
    ) -> Result<Vec<File>> {
        self.check_separation(cluster, etcd, secrets)?;
        let [cluster, etcd] = [cluster, etcd].map(|trust| authority::bundle(&trust.authorities));
        let mut files = vec![
            File::public(&API_SERVER.file("ca.pem"), cluster.clone()),
            File::public(&API_SERVER.file("etcd-ca.pem"), etcd),
        ];
        files.extend(
            CLIENTS.map(|(component, ..)| File::public(&component.file("ca.pem"), cluster.clone())),
        );
        Ok(files)
    }

    /// Returns the folders that the static pods and etcd write to, each with its owner's user ID.
    pub fn writable_folders(&self) -> impl Iterator<Item = (String, u32)> {
        let etcd = etcd::custom_folders(&self.settings.plane)
            .map(|folder| (folder.to_owned(), ETCD.owner));
        let pods = static_pods::KINDS.into_iter().flat_map(|kind| {
            let volumes = static_pods::added_volumes(&self.settings.plane, kind).into_iter();
            let writable = volumes.filter(|volume| volume.is_writable);
            writable.map(move |volume| (volume.path, kind.home.owner))
        });
        pods.chain(etcd)
    }

    pub fn files(
        &self,
        [cluster, etcd]: [&Trust; 2],
        secrets: &Secrets,
        root: &Root,
        extra_manifests: Vec<File>,
    ) -> Result<Vec<File>> {
        let Controller {
            plane,
            members,
            joins_existing,
            ..
        } = self.settings;
        let mut files = self.trust_files(cluster, etcd, secrets)?;
        files.push(former_names::record_file(plane)?);
        files.extend(pod_inputs(plane, secrets)?);
        files.extend(signing_files(cluster, secrets)?);
        files.extend(encryption::file(plane.encryption, secrets, root)?);
        let has_proxy =
            plane.aggregation == Some(true) || secrets.contains_key(FRONT_PROXY_FILES[0]);
        let proxy_name = has_proxy.then(|| cluster_secrets::proxy_name(secrets));
        let address = self.identity.addresses.first().copied();
        for mut pod in static_pods::all(plane, address, proxy_name.as_deref()) {
            // A pod reloads its certificates but not these files. Their digest goes into the
            // manifest, so that a change to them restarts the pod.
            let inputs = files
                .iter()
                .filter(|file| file.path.starts_with(&pod.home.file("")));
            let digest = sha256(
                &inputs
                    .filter_map(|file| file.contents.as_deref())
                    .collect::<Vec<_>>()
                    .concat(),
            );
            pod.manifest["metadata"]["annotations"]["glowplug/inputs"] = digest.into();
            files.push(File::public(
                &format!("{}/{}.yaml", kubelet::MANIFEST_FOLDER, pod.name),
                yaml::render(&pod.manifest)?,
            ));
        }
        let mut objects: Vec<_> = manifests::files(plane)?
            .into_iter()
            .map(|(name, text)| File::optional(&format!("{}/{name}", manifests::FOLDER), text))
            .collect();
        for (name, text) in manifests::files_without_balancer(plane)? {
            let path = format!("{}/{name}", manifests::WITHOUT_BALANCER_FOLDER);
            objects.push(File::optional(&path, text));
        }
        objects.extend(extra_manifests);
        files.extend(
            objects
                .into_iter()
                .map(|file| file.read_at_start_by(units::APPLY.name)),
        );
        let environment = etcd::environment(plane, self.this_member, members, *joins_existing);
        files.push(
            File::public(etcd::ENVIRONMENT_PATH, environment).read_at_start_by(units::ETCD.name),
        );
        files.extend(unit_files::for_controller(self.settings));
        Ok(files)
    }

    /// Checks that neither etcd nor the front proxy trusts a certificate that a worker can obtain.
    fn check_separation(&self, cluster: &Trust, etcd: &Trust, secrets: &Secrets) -> Result<()> {
        ensure!(
            self.settings.may_share_ca
                || !etcd
                    .authorities
                    .iter()
                    .any(|ca| cluster.signers().any(|signer| ca.covers(signer))),
            "etcd_cfssl has the same CA as cfssl, or the one above it, so any worker could access etcd; give etcd a CA of its own, or set etcd_shares_ca"
        );
        cluster_secrets::check(
            secrets,
            &cluster
                .signers()
                .chain(etcd.signers())
                .cloned()
                .collect::<Vec<_>>(),
        )
    }
}

/// Returns the CA certificate and key that the controller manager uses to sign kubelets'
/// certificates. If `secrets` has no CA key, both files are removed, so that no copy of the key
/// remains.
fn signing_files(cluster: &Trust, secrets: &Secrets) -> Result<Vec<File>> {
    let [ca_path, key_path] = [SIGNING_CA, CA_KEY].map(|name| CONTROLLER_MANAGER.file(name));
    let Some(key) = secrets.get(CA_KEY) else {
        return Ok([ca_path, key_path]
            .map(|path| File::optional(&path, None::<String>))
            .into());
    };
    let signers = cluster.signers();
    let matching = signers.filter(|ca| Some(ca.key_digest()) == leaf::key_digest(key));
    let ca = matching.max_by_key(|ca| ca.validity.not_after);
    let ca =
        ca.with_context(|| format!("the secret {CA_KEY} is not the key of the cluster's CA"))?;
    Ok(vec![
        File::public(&ca_path, authority::bundle(std::slice::from_ref(ca))),
        File::secret_in(
            CONTROLLER_MANAGER,
            CA_KEY,
            cluster_secrets::normalise(CA_KEY, key)?,
        ),
    ])
}

/// Returns the files in each component's folder other than its certificates and CA bundles.
fn pod_inputs(plane: &ControlPlane, secrets: &Secrets) -> Result<Vec<File>> {
    // The components connect to the API server on the same machine, so they need no load balancer.
    let (server, mut files) = (names::https_url("127.0.0.1", plane.api_port()), Vec::new());
    for (component, name, user, _) in CLIENTS {
        let (pair, ca) = (pair_in(component, name), component.file("ca.pem"));
        let config = kubeconfig::with_files(
            &server,
            user,
            Ca::Path(&ca),
            &pair.certificate(),
            &pair.key(),
        )?;
        files.push(File::public(&component.file("kubeconfig"), config));
    }
    for (name, contents) in api_server::public_files(plane) {
        let text = contents.as_ref().map(yaml::render).transpose()?;
        files.push(File::optional(&API_SERVER.file(name), text));
    }
    let public_key = secrets
        .get(SERVICE_ACCOUNT_KEY)
        .and_then(|key| cluster_secrets::token_verifying_keys(key));
    files.extend(
        public_key.map(|key| File::public(&API_SERVER.file(SERVICE_ACCOUNT_PUBLIC_KEY), key)),
    );
    for (&name, contents) in secrets
        .iter()
        .filter(|(name, _)| ![ENCRYPTION_KEY, CA_KEY].contains(name))
    {
        let contents = cluster_secrets::normalise(name, contents)?;
        let components: &[ComponentFolder] = if name == SERVICE_ACCOUNT_KEY {
            &[API_SERVER, CONTROLLER_MANAGER]
        } else {
            &[API_SERVER]
        };
        files.extend(
            components
                .iter()
                .map(|&component| File::secret_in(component, name, contents.clone())),
        );
    }
    Ok(files)
}
