//! The desired state of a node: the files and certificates that its settings require.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tracing::warn;

use glowplug_base::fetch::Fetcher;
use glowplug_base::pki::authority;
use glowplug_base::pki::leaf::{Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::pki::validity::Validity;
use glowplug_base::sys::{files, memory};
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubeconfig::{self, Ca};
use glowplug_cluster::kube::kubelet::{self, CERTIFICATE_FOLDER, Enrolment};
use glowplug_cluster::kube::labels;

use super::certificates::Group;
use super::controller::ControllerFiles;
use super::file::File;
use super::identity::Identity;
use super::pair_store::PairPaths;
use super::root::Root;
use super::settings::controller::Controller;
use super::settings::{self, BootstrapSource, Credentials, MAX_SETTINGS_BYTES, NodeSettings};
use super::stored_secrets::StoredSecrets;
use super::{balancer, deliveries, extra_manifests, typhoon, unit_files};
use crate::cluster_secrets::Secrets;
use crate::issuer::settings::{IssuerSettings, Purpose};
use crate::systemd::units;

const NODE: PairPaths = PairPaths {
    folder: CERTIFICATE_FOLDER,
    name: "node",
    owner: None,
};
pub const KUBELET: PairPaths = PairPaths {
    name: "kubelet",
    ..NODE
};
const CPU_STATE_PATH: &str = "/var/lib/kubelet/cpu_manager_state";

pub struct Desired<'a> {
    /// The cluster's certificate group, followed on a controller by etcd's group.
    pub groups: Vec<Group<'a>>,
    pub kubelet_config: Value,
    pub identity: Identity,
    pub settings: &'a NodeSettings,
    controller: Option<ControllerFiles<'a>>,
    pub has_typhoon_unit: bool,
    bootstrap: Vec<File>,
}

impl<'a> Desired<'a> {
    /// Computes the desired state. `timeout` is how long to wait for a bootstrap kubeconfig file to
    /// be delivered. If it is zero, a missing file is an immediate error.
    pub fn new(
        settings: &'a NodeSettings,
        identity: Identity,
        root: &Root,
        timeout: Duration,
    ) -> Result<Self> {
        labels::check_node_name(&identity.name, &settings.kubelet.labels)?;
        if settings.addresses.is_empty() {
            let is_controller = settings.controller.is_some();
            let addresses = &identity.addresses;
            // A node that already runs with these addresses must still renew its certificates.
            match settings.networks.check(addresses, is_controller) {
                Err(conflict) if *addresses == settings.addresses_in_use => {
                    tracing::warn!("{conflict}")
                }
                checked => checked?,
            }
        }
        let controller = settings
            .controller
            .as_ref()
            .map(|controller| ControllerFiles::new(controller, &identity))
            .transpose()?;
        let (enrolment, groups, bootstrap) = match &settings.credentials {
            Credentials::Issuer { signer, .. } => (
                Enrolment::Files,
                groups(signer, controller.as_ref(), &identity),
                Vec::new(),
            ),
            Credentials::Bootstrap { server, kubeconfig } => (
                Enrolment::TlsBootstrap,
                Vec::new(),
                bootstrap_files(kubeconfig, server.as_deref(), timeout)?,
            ),
        };
        let has_typhoon_unit = typhoon::kubelet_unit(root).is_some();
        if has_typhoon_unit && settings.kubelet.labels.len() > 1 {
            warn!(
                "Typhoon's kubelet unit sets the node's labels itself, so node_labels has no effect"
            );
        }
        let mut kubelet_config = kubelet_config(settings, enrolment, root)?;
        if let Some(id) = &identity.provider_id {
            kubelet_config["providerID"] = id.as_str().into();
        }
        Ok(Self {
            groups,
            kubelet_config,
            identity,
            settings,
            controller,
            has_typhoon_unit,
            bootstrap,
        })
    }

    fn ca_files(&self, trusts: &[Trust]) -> Vec<File> {
        let groups = self.groups.iter().zip(trusts);
        groups
            .flat_map(|(group, trust)| group.files(trust))
            .collect()
    }

    /// Returns the subset of `files` that a renewal may change: the CA bundles and their copies.
    pub fn trust_files(&self, trusts: &[Trust]) -> Result<Vec<File>> {
        let mut files = self.ca_files(trusts);
        if let (Some(controller), [cluster, etcd]) = (&self.controller, trusts) {
            files.extend(controller.trust_files(cluster, etcd, &Secrets::new())?);
        }
        Ok(files)
    }

    pub fn writable_folders(&self) -> impl Iterator<Item = (String, u32)> {
        self.controller
            .iter()
            .flat_map(ControllerFiles::writable_folders)
    }

    /// Returns all files in the order in which to write them. `trusts` has one entry for each
    /// group. The kubeconfig is last, because a path unit may start the kubelet as soon as it
    /// appears.
    pub fn files(
        &self,
        trusts: &[Trust],
        secrets: &Secrets,
        stored: &StoredSecrets,
        root: &Root,
        fetcher: Option<&Fetcher>,
    ) -> Result<Vec<File>> {
        let mut files = self.ca_files(trusts);
        let calendar = self
            .settings
            .renewal_calendar
            .as_deref()
            .map(units::calendar_dropin);
        files.push(
            File::optional(units::CALENDAR_PATH, calendar)
                .read_at_start_by(units::RENEWAL_TIMER.name),
        );
        if let (Some(controller), [cluster, etcd]) = (&self.controller, trusts) {
            let extras = (self.settings.controller.as_ref())
                .map_or(&[][..], |controller| &controller.extra_manifests);
            let extras = extra_manifests::files(extras, stored, root, fetcher)?;
            files.extend(controller.files([cluster, etcd], secrets, root, extras)?);
        }
        files.extend(deliveries::files(self.settings, stored, root)?);
        let has_server = self.settings.credentials.has_server();
        files.extend(unit_files::for_rollouts(has_server));
        let has_own_network = !crate::system::network::port_files(root)?.is_empty();
        files.extend(unit_files::for_new_cards(has_own_network));
        let backends = self.settings.balanced_urls();
        files.push(balancer::backends::file(&backends));
        files.extend(unit_files::for_balancer(!backends.is_empty()));
        let sysctls = self.settings.kubelet.required_sysctls();
        files.push(
            File::optional(kubelet::SYSCTL_PATH, sysctls)
                .read_at_start_by("systemd-sysctl.service"),
        );
        files.extend(
            self.kubelet_files(trusts)?
                .into_iter()
                .map(|file| file.read_at_start_by(units::KUBELET.name)),
        );
        Ok(files)
    }

    fn kubelet_files(&self, trusts: &[Trust]) -> Result<Vec<File>> {
        let Self {
            settings, identity, ..
        } = self;
        let enrolment = if trusts.is_empty() {
            Enrolment::TlsBootstrap
        } else {
            Enrolment::Files
        };
        let environment = settings.kubelet.environment(
            enrolment,
            &identity.name,
            &identity.addresses,
            settings.cloud.is_some(),
        );
        let config = yaml::render(&self.kubelet_config)?;
        let mut files = vec![
            File::public(kubelet::CONFIG_PATH, config.clone()),
            File::public(kubelet::ENVIRONMENT_PATH, environment),
        ];
        files.extend(
            self.has_typhoon_unit
                .then(|| File::public(typhoon::CONFIG_PATH, config)),
        );
        if let (Credentials::Issuer { server, .. }, [trust, ..]) = (&settings.credentials, trusts) {
            let config = |ca: Ca<'_>| {
                kubeconfig::with_files(server, "kubelet", ca, &NODE.certificate(), &NODE.key())
            };
            files.push(File::public(
                kubelet::KUBECONFIG_PATH,
                config(Ca::Path(&self.groups[0].ca_path()))?,
            ));
            if self.has_typhoon_unit {
                // Typhoon's kubelet unit starts when this file appears, and extracts the CA from
                // it.
                let ca = authority::bundle(&trust.authorities);
                files.push(File::public(
                    kubelet::BOOTSTRAP_KUBECONFIG_PATH,
                    config(Ca::Embedded(ca.as_bytes()))?,
                ));
            }
        }
        Ok([files, self.bootstrap.clone()].concat())
    }
}

/// Returns the cluster's certificate group, followed on a controller by etcd's group.
fn groups<'a>(
    signer: &'a IssuerSettings,
    controller: Option<&ControllerFiles<'a>>,
    identity: &Identity,
) -> Vec<Group<'a>> {
    let mut cluster = worker_group(signer, identity);
    let etcd = controller.map(|controller| {
        cluster.members.extend(controller.cluster_certificates());
        controller.etcd_group(&cluster)
    });
    [cluster].into_iter().chain(etcd).collect()
}

/// Returns every certificate request that this node makes for `purpose`. glowplug-server signs only
/// these requests for the node.
pub fn requests(
    controller: Option<&Controller>,
    identity: &Identity,
    purpose: Purpose,
) -> Result<Vec<Request>> {
    let signer = IssuerSettings::this_server();
    let controller = controller.map(|settings| ControllerFiles::new(settings, identity));
    let groups = groups(&signer, controller.transpose()?.as_ref(), identity);
    let members = groups
        .into_iter()
        .nth(purpose as usize)
        .map(|group| group.members);
    Ok(members
        .into_iter()
        .flatten()
        .map(|(_, request)| request)
        .collect())
}

fn worker_group<'a>(signer: &'a IssuerSettings, identity: &Identity) -> Group<'a> {
    let name = &identity.name;
    let member = |paths: PairPaths, organisation: &'static str, profile: Profile| {
        let (role, hosts) = (paths.name, identity.hosts().collect());
        let request = Request {
            common_name: format!("system:{role}:{name}"),
            organisation: Some(organisation.to_owned()),
            hosts,
            profile,
        };
        (paths, request)
    };
    let members = vec![
        member(NODE, "system:nodes", Profile::Client),
        member(KUBELET, "system:kubelets", Profile::ClientServer),
    ];
    Group {
        signer,
        folder: CERTIFICATE_FOLDER,
        reader: units::KUBELET.name,
        members,
        node_name: name.clone(),
    }
}

fn bootstrap_files(
    source: &BootstrapSource,
    server: Option<&str>,
    timeout: Duration,
) -> Result<Vec<File>> {
    let bootstrap = match source {
        BootstrapSource::Inline(bootstrap) => bootstrap.clone(),
        BootstrapSource::File(path) => {
            let bytes =
                files::wait_for_first(std::slice::from_ref(path), MAX_SETTINGS_BYTES, timeout)
                    .context("kubeconfig")?;
            text::decode(&bytes)
                .and_then(settings::bootstrap)
                .with_context(|| format!("the kubeconfig {}", path.display()))?
        }
    };
    let now = text::unix_now();
    let best = Validity::in_pem(&bootstrap.ca_pem)
        .into_iter()
        .max_by_key(|validity| validity.includes(now));
    if let Some(validity) = best.filter(|validity| !validity.includes(now)) {
        bail!("kubeconfig: its CA {}", validity.explain_invalid(now));
    }
    let config = File::secret(
        kubelet::BOOTSTRAP_KUBECONFIG_PATH,
        bootstrap.render(server)?,
    );
    Ok(vec![
        File::public(kubelet::BOOTSTRAP_CA_PATH, bootstrap.ca_pem),
        config,
    ])
}

/// Builds and validates the kubelet's config. The kubelet refuses to start if its CPU manager
/// policy differs from the one in its checkpoint, so the current policy is kept. That policy comes
/// from the checkpoint, or otherwise from the config that is being replaced.
fn kubelet_config(settings: &NodeSettings, enrolment: Enrolment, root: &Root) -> Result<Value> {
    let policy_in = |path: &str, key: &str| {
        let tree = yaml::parse(text::decode(&root.read(path)?).ok()?)
            .ok()?
            .to_json();
        Some(tree[key].as_str()?.to_owned())
    };
    let checkpointed = policy_in(CPU_STATE_PATH, "policyName");
    let current_policy = checkpointed
        .clone()
        .or_else(|| policy_in(kubelet::CONFIG_PATH, "cpuManagerPolicy"));
    let config = settings.kubelet.config(
        enrolment,
        current_policy.as_deref().filter(|&policy| policy != "none"),
    );
    if let Some(policy) = checkpointed {
        ensure!(
            policy == kubelet::cpu_policy(&config),
            "kubelet_config: cpuManagerPolicy differs from the current policy, {policy}, \
             which would stop the kubelet; to change it, drain the node and remove \
             {CPU_STATE_PATH} first"
        );
    }
    let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF)
        .ok()
        .flatten()
        .map(|cores| cores as usize);
    kubelet::check(
        &config,
        cores.zip(memory::total()).filter(|_| root.is_live()),
    )?;
    Ok(config)
}
