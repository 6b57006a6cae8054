//! What a controller has beyond a worker's files.

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::Fetcher;
use glowplug_base::hash::sha256;
use glowplug_base::pki::authority;
use glowplug_base::pki::leaf::{self, Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::yaml;
use glowplug_cluster::kube::control_plane::{
    ADMIN, API_SERVER, CA_KEY, CONTROLLER_MANAGER, ComponentFolder, ControlPlane, ENCRYPTION_KEY,
    ETCD, FRONT_PROXY_FILES, KUBELET_CLIENT_NAME, SCHEDULER, SERVICE_ACCOUNT_KEY,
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
use super::{encryption, extra_manifests, overlap, unit_files};
use crate::cluster_secrets::{self, Secrets};
use crate::systemd::units;

pub const ETCD_PEER_PAIR: PairPaths = pair_in(ETCD, "peer");
pub const ETCD_CLIENT_PAIR: PairPaths = pair_in(API_SERVER, "etcd-client");
/// Those that reach the API by a kubeconfig: their home, file name, user and group.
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
    own: &'a Member,
    identity: Identity,
}

const fn pair_in(home: ComponentFolder, name: &'static str) -> PairPaths {
    PairPaths {
        folder: home.folder,
        name,
        owner: Some(home.owner),
    }
}

/// A certificate with names can serve too.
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
        let own = members()
            .find(|member| member.domain == identity.name)
            .or_else(|| members().find(|member| member.name == identity.name));
        let own = own.with_context(|| {
            format!(
                "this node, {}, is not the name or domain of any of the controllers; add it, or set node_name",
                identity.name
            )
        })?;
        Ok(Self {
            settings,
            own,
            identity: identity.clone(),
        })
    }

    fn own_names(&self) -> Vec<String> {
        self.identity
            .hosts()
            .chain([self.own.domain.clone()])
            .collect()
    }

    fn serving_names(&self, shared: &[String]) -> Vec<String> {
        [
            shared,
            &self.own_names(),
            &["localhost".into(), "127.0.0.1".into()],
        ]
        .concat()
    }

    pub fn cluster_certificates(&self) -> Vec<(PairPaths, Request)> {
        let server = [
            (
                pair_in(API_SERVER, "apiserver"),
                request(
                    "kube-apiserver",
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
            .chain(CLIENTS.map(|(home, name, user, group)| {
                (pair_in(home, name), request(user, group, Vec::new()))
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
                request("etcd-peer", Some("etcd"), self.own_names()),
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

    /// Each process's copies of the CAs.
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
        files.extend(CLIENTS.map(|(home, ..)| File::public(&home.file("ca.pem"), cluster.clone())));
        Ok(files)
    }

    /// The folders that the pods and etcd write to, each with its owner.
    pub fn writable_folders(&self) -> impl Iterator<Item = (String, u32)> {
        let etcd = etcd::own_folders(&self.settings.plane).map(|own| (own.to_owned(), ETCD.owner));
        let pods = static_pods::KINDS.into_iter().flat_map(|kind| {
            let volumes = static_pods::added_volumes(&self.settings.plane, kind).into_iter();
            let writable = volumes.filter(|own| own.is_writable);
            writable.map(move |own| (own.path, kind.home.owner))
        });
        pods.chain(etcd)
    }

    pub fn files(
        &self,
        [cluster, etcd]: [&Trust; 2],
        secrets: &Secrets,
        root: &Root,
        fetcher: Option<&Fetcher>,
    ) -> Result<Vec<File>> {
        let Controller {
            plane,
            members,
            joins_existing,
            ..
        } = self.settings;
        let mut files = self.trust_files(cluster, etcd, secrets)?;
        files.push(overlap::record_file(plane)?);
        files.extend(pod_inputs(plane, secrets)?);
        files.extend(signing_files(cluster, secrets)?);
        files.extend(encryption::file(plane.encryption, secrets, root)?);
        let has_proxy =
            plane.aggregation == Some(true) || secrets.contains_key(FRONT_PROXY_FILES[0]);
        let proxy_name = has_proxy.then(|| cluster_secrets::proxy_name(secrets));
        let address = self.identity.addresses.first().copied();
        for mut pod in static_pods::all(plane, address, proxy_name.as_deref()) {
            // Certificates are reloaded, but these files are not. A changed manifest restarts the
            // pod.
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
        objects.extend(extra_manifests::files(
            &self.settings.extra_manifests,
            root,
            fetcher,
        )?);
        files.extend(
            objects
                .into_iter()
                .map(|own| own.read_at_start_by(units::APPLY.name)),
        );
        let environment = etcd::environment(plane, self.own, members, *joins_existing);
        files.push(
            File::public(etcd::ENVIRONMENT_PATH, environment).read_at_start_by(units::ETCD.name),
        );
        files.extend(unit_files::of_controller(self.settings));
        Ok(files)
    }

    /// Neither etcd nor the front proxy may trust a certificate that a worker can get.
    fn check_separation(&self, cluster: &Trust, etcd: &Trust, secrets: &Secrets) -> Result<()> {
        ensure!(
            self.settings.may_share_ca
                || !etcd
                    .authorities
                    .iter()
                    .any(|ca| cluster.signers().any(|signer| ca.covers(signer))),
            "etcd_cfssl has the same CA as cfssl, or the one above it, so any worker could open etcd; give etcd a CA of its own, or set etcd_shares_ca"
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

/// With which the controller manager signs for kubelets. Once it does not, no copy of the key stays.
fn signing_files(cluster: &Trust, secrets: &Secrets) -> Result<Vec<File>> {
    let [ca_path, key_path] = [SIGNING_CA, CA_KEY].map(|name| CONTROLLER_MANAGER.file(name));
    let Some(key) = secrets.get(CA_KEY) else {
        return Ok([ca_path, key_path]
            .map(|path| File::optional(&path, None::<String>))
            .into());
    };
    let all = cluster.signers();
    let all = all.filter(|ca| Some(ca.key_digest()) == leaf::key_digest(key));
    let ca = all.max_by_key(|ca| ca.validity.not_after);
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

/// What lies in each process's folder beside its certificates and CAs.
fn pod_inputs(plane: &ControlPlane, secrets: &Secrets) -> Result<Vec<File>> {
    // A controller's own clients use its own API server, so that they need no load balancer.
    let (server, mut files) = (names::https_url("127.0.0.1", plane.api_port()), Vec::new());
    for (home, name, user, _) in CLIENTS {
        let (pair, ca) = (pair_in(home, name), home.file("ca.pem"));
        let config = kubeconfig::with_files(
            &server,
            user,
            Ca::Path(&ca),
            &pair.certificate(),
            &pair.key(),
        )?;
        files.push(File::public(&home.file("kubeconfig"), config));
    }
    for (name, contents) in api_server::public_files(plane) {
        let text = contents.as_ref().map(yaml::render).transpose()?;
        files.push(File::optional(&API_SERVER.file(name), text));
    }
    let public_key = secrets
        .get(SERVICE_ACCOUNT_KEY)
        .and_then(|key| leaf::read_key(key))
        .map(|key| key.public_key_pem());
    files.extend(
        public_key.map(|key| File::public(&API_SERVER.file(SERVICE_ACCOUNT_PUBLIC_KEY), key)),
    );
    for (&name, contents) in secrets
        .iter()
        .filter(|(name, _)| ![ENCRYPTION_KEY, CA_KEY].contains(name))
    {
        let contents = cluster_secrets::normalise(name, contents)?;
        let homes: &[ComponentFolder] = if name == SERVICE_ACCOUNT_KEY {
            &[API_SERVER, CONTROLLER_MANAGER]
        } else {
            &[API_SERVER]
        };
        files.extend(
            homes
                .iter()
                .map(|&home| File::secret_in(home, name, contents.clone())),
        );
    }
    Ok(files)
}
