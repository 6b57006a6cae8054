//! What a controller has beyond a worker's files.

use anyhow::{Context, Result, ensure};

use super::certificates::Group;
use super::file::File;
use super::identity::Identity;
use super::pair_store::PairPaths;
use super::settings::controller::Controller;
use crate::fetch::pem;
use crate::ignition::resource::sha256;
use crate::kube::control_plane::{
    ADMIN, API_PORT, API_SERVER, CONTROLLER_MANAGER, ETCD, Home, KUBELET_CLIENT_NAME, SCHEDULER,
    SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC_KEY,
};
use crate::kube::etcd::{self, Member};
use crate::kube::kubeconfig::{self, Ca};
use crate::kube::{kubelet, manifests, names, static_pods};
use crate::pki::authority;
use crate::pki::leaf::{self, Profile, Request};
use crate::pki::pins::Trust;
use crate::pki::secrets::{self, Secrets};
use crate::systemd::units;
use crate::yaml;

const WANTS_PATH: &str = "/etc/systemd/system/multi-user.target.d/glowplug-controller.conf";
pub const ADMIN_PAIR: PairPaths = pair_in(ADMIN, "admin");
/// Those that reach the API by a kubeconfig: their home, file name, user and group.
const CLIENTS: [(Home, &str, &str, Option<&str>); 3] = [
    (
        CONTROLLER_MANAGER,
        "controller-manager",
        "system:kube-controller-manager",
        None,
    ),
    (SCHEDULER, "scheduler", "system:kube-scheduler", None),
    (
        ADMIN,
        ADMIN_PAIR.name,
        "kubernetes-admin",
        Some("system:masters"),
    ),
];

pub struct ControllerFiles<'a> {
    settings: &'a Controller,
    own: &'a Member,
    identity: Identity,
}

const fn pair_in(home: Home, name: &'static str) -> PairPaths {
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

/// A controller's own clients use its own API server, so that they need no load balancer.
pub fn local_api() -> String {
    names::https_url("127.0.0.1", API_PORT)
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
                pair_in(ETCD, "peer"),
                request("etcd-peer", Some("etcd"), self.own_names()),
            ),
            (
                pair_in(API_SERVER, "etcd-client"),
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

    pub fn files(&self, cluster: &Trust, etcd: &Trust, secrets: &Secrets) -> Result<Vec<File>> {
        let plane = &self.settings.plane;
        self.check_separation(cluster, etcd, secrets)?;
        let mut files = pod_inputs(
            &authority::bundle(&cluster.authorities),
            &authority::bundle(&etcd.authorities),
            secrets,
        )?;

        for mut pod in static_pods::all(plane, self.identity.address, &secrets::proxy_name(secrets))
        {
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
        let manifests = manifests::files(plane)?.into_iter();
        files.extend(manifests.map(|(name, text)| {
            File::optional(&format!("{}/{name}", manifests::FOLDER), text)
                .read_at_start_by(units::APPLY.name)
        }));
        files.extend(self.unit_files());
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
        secrets::check(
            secrets,
            &cluster
                .signers()
                .chain(etcd.signers())
                .cloned()
                .collect::<Vec<_>>(),
        )
    }

    /// What systemd needs to run etcd and to apply the manifests.
    fn unit_files(&self) -> Vec<File> {
        let Controller {
            members,
            joins_existing,
            ..
        } = self.settings;
        let mut files = vec![
            File::public(
                etcd::ENVIRONMENT_PATH,
                etcd::environment(self.own, members, *joins_existing),
            )
            .read_at_start_by(units::ETCD.name),
        ];
        // The units follow the binary wherever it was installed.
        let binary = std::env::current_exe()
            .ok()
            .filter(|path| path.starts_with("/usr/bin"))
            .map_or(units::BINARY_LINK, |_| "/usr/bin/glowplug");
        files.extend([units::ETCD, units::APPLY].map(|unit| {
            File::public(
                &unit.path(),
                unit.contents.replace(units::BINARY_LINK, binary),
            )
            .read_at_start_by(unit.name)
        }));
        files.push(File::public(
            WANTS_PATH,
            format!("[Unit]\nWants={} {}\n", units::ETCD.name, units::APPLY.name),
        ));
        files
    }
}

/// What lies in each process's folder beside its certificates.
fn pod_inputs(cluster_ca: &str, etcd_ca: &str, secrets: &Secrets) -> Result<Vec<File>> {
    let mut files = vec![
        File::public(&API_SERVER.file("ca.pem"), cluster_ca),
        File::public(&API_SERVER.file("etcd-ca.pem"), etcd_ca),
    ];
    for (home, name, user, _) in CLIENTS {
        let (pair, ca) = (pair_in(home, name), home.file("ca.pem"));
        let config = kubeconfig::with_files(
            &local_api(),
            user,
            Ca::Path(&ca),
            &pair.certificate(),
            &pair.key(),
        )?;
        files.extend([
            File::public(&ca, cluster_ca),
            File::public(&home.file("kubeconfig"), config),
        ]);
    }
    let public_key = secrets
        .get(SERVICE_ACCOUNT_KEY)
        .and_then(|key| leaf::read_key(key))
        .map(|key| key.public_key_pem());
    files.extend(
        public_key.map(|key| File::public(&API_SERVER.file(SERVICE_ACCOUNT_PUBLIC_KEY), key)),
    );
    for (&name, contents) in secrets {
        let contents = pem::normalise(contents).with_context(|| format!("the secret {name}"))?;
        let homes: &[Home] = if name == SERVICE_ACCOUNT_KEY {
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
