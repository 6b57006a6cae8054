//! The settings that only a controller has.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{Url, web_url};
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::balancer::MAX_BACKENDS;
use glowplug_cluster::kube::control_plane::{API_PORT, ControlPlane};
use glowplug_cluster::kube::etcd::Member;
use glowplug_cluster::kube::names;
use glowplug_cluster::settings::choices;

use super::control_plane::{self, Common};
use super::manifests::{self, Manifest};
use crate::issuer::settings::{IssuerSection, IssuerSettings, Purpose};

pub const SECRETS_FOLDER: &str = "/etc/glowplug/secrets";

pub struct Controller {
    pub members: Vec<Member>,
    /// The issuer of etcd's certificates, or `None` if the cluster's issuer signs those too.
    pub etcd_signer: Option<IssuerSettings>,
    pub may_share_ca: bool,
    pub joins_existing: bool,
    pub secrets: Secrets,
    pub plane: ControlPlane,
    pub extra_manifests: Vec<Manifest>,
    /// How many etcd snapshots the backup timer keeps. With 0, no timer is installed.
    pub etcd_snapshots: u8,
}

#[derive(Default)]
pub struct Secrets {
    pub folder: Option<PathBuf>,
    pub server: Option<SecretServer>,
}

pub struct SecretServer {
    pub url: Url,
    pub user: String,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Controller {
    /// Reads the controller settings. `fallback` is etcd's issuer if the file names none.
    pub fn read(
        fields: &mut Fields<'_>,
        members: Vec<Member>,
        fallback: Option<IssuerSettings>,
        common: &Common<'_>,
    ) -> Option<Self> {
        let etcd_signer = IssuerSection::find(fields, Purpose::Etcd)
            .map(|section| section.read())
            .or(fallback);
        let may_share_ca = fields.switch("etcd_shares_ca");
        if etcd_signer.is_none() && !may_share_ca && !members.is_empty() {
            fields.whole.reject(
                "etcd_cfssl is missing: etcd needs a signer of its own, \
                 or any worker could access etcd; to share one anyway, set etcd_shares_ca",
            );
        }

        let joins_existing = fields.choice(
            "etcd_initial_cluster_state",
            choices("etcd_initial_cluster_state"),
        ) == Some("existing");
        let etcd_servers = control_plane::hosts(fields, "etcd_servers");
        let secrets = fields
            .get("secrets")
            .map(|field| field.fields(Secrets::read))
            .unwrap_or_default();

        let plane = control_plane::read(fields, &members, etcd_servers, common);
        let extra_manifests = manifests::read(fields);
        let etcd_snapshots = fields.parse("etcd_snapshots", |input| {
            input
                .parse()
                .ok()
                .context("expected a number from 0 to 255")
        });
        Some(Self {
            members,
            etcd_signer,
            may_share_ca,
            joins_existing,
            secrets,
            plane: plane?,
            extra_manifests,
            etcd_snapshots: etcd_snapshots.unwrap_or(8),
        })
    }

    /// Returns the URL of each controller's API server.
    pub fn api_urls(&self) -> Vec<String> {
        let members = self.members.iter().take(MAX_BACKENDS);
        members
            .map(|member| names::https_url(&member.domain, self.plane.api_port()))
            .collect()
    }

    /// Reports an error if the settings show that etcd uses the same signer as the `cluster`,
    /// unless `etcd_shares_ca` allows that.
    pub fn check_etcd_signer_is_separate(&self, fields: &mut Fields<'_>, cluster: &IssuerSettings) {
        if !self.may_share_ca
            && let Some(etcd) = &self.etcd_signer
            && etcd.shares_signer_with(cluster)
            && let Some(section) = IssuerSection::find(fields, Purpose::Etcd)
        {
            section.field.reject(
                "this is the same server as in cfssl, so any worker could access etcd; \
                 give etcd a signer of its own, or set etcd_shares_ca",
            );
        }
    }
}

pub fn members(fields: &mut Fields<'_>) -> Vec<Member> {
    let list = fields.one_or_more("controllers");
    if list.is_empty() {
        fields
            .whole
            .reject("controllers is missing; list etcd's members as {name, domain}");
    }
    let mut seen = HashSet::new();
    list.iter()
        .filter_map(|item| item.fields(|fields| member(fields, &mut seen)))
        .collect()
}

/// Reads a machine's `name` and `domain`. `seen` holds the names and domains of earlier machines,
/// so that duplicates are rejected.
pub fn member(
    fields: &mut Fields<'_>,
    seen: &mut HashSet<(&'static str, String)>,
) -> Option<Member> {
    let [name, domain] = ["name", "domain"].map(|key| {
        fields.require(key)?.parse(|input| {
            let name = names::dns_name(input)?;
            ensure!(
                seen.insert((key, name.clone())),
                "{name} is repeated; each machine needs its own"
            );
            Ok(name)
        })
    });
    Some(Member {
        name: name?,
        domain: domain?,
    })
}

impl Secrets {
    fn read(fields: &mut Fields<'_>) -> Self {
        let url = fields.parse("url", web_url);
        let [user, password] =
            ["user", "password"].map(|key| fields.parse(key, |input| Ok(input.to_owned())));
        let password_file = fields.parse("password_file", path);
        if url.is_some() != (password.is_some() || password_file.is_some())
            || (password.is_some() && password_file.is_some())
        {
            fields
                .whole
                .reject("set url together with either password or password_file");
        }
        let server = url.map(|url| SecretServer {
            url,
            user: user.unwrap_or_else(|| "apiserver".into()),
            password,
            password_file,
        });
        Self {
            folder: fields.parse("dir", path),
            server,
        }
    }
}

/// Reads `master_address` as a URL. If it has no port, the port is 443, unless `is_controller_host`
/// says that the host leads directly to the controllers. In that case the control plane's port is
/// added.
pub fn master_address(
    fields: &mut Fields<'_>,
    is_controller_host: impl Fn(&str) -> bool,
) -> Option<String> {
    let server = fields.parse("master_address", names::api_server)?;
    let (host, _) = names::host_and_port(&server)?;
    Some(if is_controller_host(&host) {
        with_api_port(fields, server)
    } else {
        server
    })
}

/// Adds the control plane's port to a URL that has none.
pub fn with_api_port(fields: &mut Fields<'_>, server: String) -> String {
    let port = fields
        .get("external_apiserver_port")
        .map(|field| field.node.to_json_texts());
    let port = port.and_then(|port| port.as_str()?.trim().parse().ok());
    names::with_default_port(server, port.unwrap_or(API_PORT))
}

fn path(input: &str) -> Result<PathBuf> {
    Ok(input.into())
}
