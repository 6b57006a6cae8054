//! The settings that only a controller has.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use crate::fetch::{Url, web_url};
use crate::kube::control_plane::{API_PORT, ControlPlane, default_images};
use crate::kube::etcd::Member;
use crate::kube::names;
use crate::pki::settings::{IssuerSection, IssuerSettings, Purpose};
use crate::text;
use crate::yaml::{Field, Fields};

pub const SECRETS_FOLDER: &str = "/etc/glowplug/secrets";
pub const DEFAULT_KUBERNETES_VERSION: &str = "v1.34.3";
const DEFAULT_POD_CIDR: &str = "10.2.0.0/16";

pub struct Controller {
    pub members: Vec<Member>,
    /// None where the cluster's own signer serves.
    pub etcd_signer: Option<IssuerSettings>,
    pub may_share_ca: bool,
    pub joins_existing: bool,
    pub secrets: Secrets,
    pub plane: ControlPlane,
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

/// What the control plane takes from the settings that every node has.
pub struct Common<'a> {
    pub server: Option<&'a str>,
    pub service_cidr: IpNet,
    pub cluster_domain: &'a str,
    pub has_cloud: bool,
    pub kubernetes_version: &'a str,
}

impl Controller {
    /// `fallback` signs for etcd if the file names no issuer for it.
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
                 or any worker could open it; to share one anyway, set etcd_shares_ca",
            );
        }

        let joins_existing =
            fields.choice("etcd_initial_cluster_state", &["new", "existing"]) == Some("existing");
        let etcd_servers = etcd_servers(fields, &members);
        let secrets = fields
            .get("secrets")
            .map(|field| field.fields(Secrets::read))
            .unwrap_or_default();

        let plane = control_plane(fields, etcd_servers, common)?;
        Some(Self {
            members,
            etcd_signer,
            may_share_ca,
            joins_existing,
            secrets,
            plane,
        })
    }

    /// Notes a mistake if etcd's signer is plainly the `cluster`'s.
    pub fn check_own_signer(&self, fields: &mut Fields<'_>, cluster: &IssuerSettings) {
        if !self.may_share_ca
            && let Some(etcd) = &self.etcd_signer
            && etcd.shares_signer_with(cluster)
            && let Some(section) = IssuerSection::find(fields, Purpose::Etcd)
        {
            section.field.reject(
                "this is cfssl's own server, so any worker could open etcd; \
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

/// `seen` holds the keys and values of earlier machines, which may not be repeated.
pub fn member(
    fields: &mut Fields<'_>,
    seen: &mut HashSet<(&'static str, String)>,
) -> Option<Member> {
    let [name, domain] = ["name", "domain"].map(|key| {
        fields.require(key)?.parse(|written| {
            let name = names::dns_name(written)?;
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
            ["user", "password"].map(|key| fields.parse(key, |written| Ok(written.to_owned())));
        let password_file = fields.parse("password_file", path);
        if url.is_some() != (password.is_some() || password_file.is_some())
            || (password.is_some() && password_file.is_some())
        {
            fields
                .whole
                .reject("url goes with one of password and password_file");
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

/// As a URL. With no port that means 443, unless `is_own` says that the host leads straight to the
/// controllers.
pub fn master_address(fields: &mut Fields<'_>, is_own: impl Fn(&str) -> bool) -> Option<String> {
    let server = fields.parse("master_address", names::api_server)?;
    let (host, _) = names::host_and_port(&server)?;
    Some(if is_own(&host) {
        with_api_port(fields, server)
    } else {
        server
    })
}

/// Adds the control plane's port to a URL that has none.
pub fn with_api_port(fields: &mut Fields<'_>, server: String) -> String {
    if server
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    {
        return server;
    }
    let port = fields
        .get("external_apiserver_port")
        .map(|field| field.node.to_json_texts());
    format!(
        "{server}:{}",
        port.and_then(|port| port.as_str()?.trim().parse().ok())
            .unwrap_or(API_PORT)
    )
}

fn hosts(fields: &mut Fields<'_>, key: &'static str) -> Vec<String> {
    let items = fields.one_or_more(key);
    items
        .iter()
        .filter_map(|item| item.parse(names::host))
        .collect()
}

fn etcd_servers(fields: &mut Fields<'_>, members: &[Member]) -> Vec<String> {
    let mut servers = hosts(fields, "etcd_servers");
    if servers.is_empty() {
        servers.extend(members.iter().map(|member| member.domain.clone()));
    }
    servers
}

/// The names by which the API is reached from outside, and the port.
fn external_api(fields: &mut Fields<'_>, server: Option<&str>) -> (Vec<String>, u16) {
    let mut api_servers = hosts(fields, "api_servers");
    // The certificate needs the name that kubelets use, too.
    let (host, port) = server.and_then(names::host_and_port).unzip();
    let default_port = port
        .filter(|_| {
            api_servers
                .first()
                .is_none_or(|first| Some(first) == host.as_ref())
        })
        .unwrap_or(API_PORT);
    api_servers.extend(host.filter(|host| !api_servers.contains(host)));
    let port = fields.parse("external_apiserver_port", |written| {
        let port = written.parse().ok().filter(|&port| port > 0);
        port.context("expected a port from 1 to 65535")
    });
    (api_servers, port.unwrap_or(default_port))
}

fn control_plane(
    fields: &mut Fields<'_>,
    etcd_servers: Vec<String>,
    common: &Common<'_>,
) -> Option<ControlPlane> {
    let (api_servers, external_port) = external_api(fields, common.server);
    let pods = fields.get("pod_cidr");
    let has_aggregation = fields.switch("enable_aggregation");
    let has_flannel = fields.choice("networking", &["flannel", "none"]) != Some("none");
    let plane = ControlPlane {
        api_servers,
        external_port,
        etcd_servers,
        service_cidr: common.service_cidr,
        cluster_domain: common.cluster_domain.to_owned(),
        has_cloud: common.has_cloud,
        has_aggregation,
        has_flannel,
        trusted_certs_dir: fields
            .parse("trusted_certs_dir", folder)
            .unwrap_or_else(|| "/usr/share/ca-certificates".into()),
        images: images(fields.get("container_images"), common.kubernetes_version),
        pod_cidr: pod_cidr(fields, pods, common.service_cidr, has_flannel)?,
    };
    (!plane.api_servers.is_empty()).then_some(plane)
}

pub fn kubernetes_version(fields: &mut Fields<'_>) -> String {
    let parse = |written: &str| {
        let bare = written.trim_start_matches(['v', 'V']);
        let (numbers, suffix) = bare.split_once('-').unwrap_or((bare, ""));
        let is_sound = numbers
            .split('.')
            .map(|number| number.parse::<u16>().is_ok())
            .eq([true; 3])
            && suffix
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || letter == '.');
        ensure!(
            is_sound,
            "expected a whole version, such as {DEFAULT_KUBERNETES_VERSION}"
        );
        Ok(format!("v{bare}"))
    };
    fields
        .parse("kubernetes_version", parse)
        .unwrap_or_else(|| DEFAULT_KUBERNETES_VERSION.into())
}

fn pod_cidr(
    fields: &mut Fields<'_>,
    given: Option<Field<'_>>,
    services: IpNet,
    has_flannel: bool,
) -> Option<IpNet> {
    let check = |written: &str| {
        let pods = names::cidr(written)?;
        let (is_ipv4, node_prefix) = if pods.addr().is_ipv4() {
            (true, 24)
        } else {
            (false, 64)
        };
        ensure!(
            !pods.contains(&services) && !services.contains(&pods),
            "pod_cidr {pods} and service_cidr {services} overlap; change one"
        );
        ensure!(
            is_ipv4 == services.addr().is_ipv4(),
            "pod_cidr {pods} and service_cidr {services} are of different families"
        );
        ensure!(
            (node_prefix - 16..=node_prefix).contains(&pods.prefix_len()),
            "each node gets a /{node_prefix}, so pod_cidr must be from /{} to /{node_prefix}",
            node_prefix - 16
        );
        ensure!(
            is_ipv4 || !has_flannel,
            "flannel is set up for IPv4 only; set networking to none"
        );
        Ok(pods)
    };
    match given {
        Some(field) => field.parse(check),
        None => fields
            .get("service_cidr")
            .unwrap_or(fields.whole.clone())
            .check(check(DEFAULT_POD_CIDR)),
    }
}

fn path(written: &str) -> Result<PathBuf> {
    Ok(written.into())
}

fn folder(written: &str) -> Result<String> {
    ensure!(
        written.starts_with('/') && !written.split('/').any(|part| part == ".."),
        "expected an absolute path with no .."
    );
    Ok(written.to_owned())
}

fn images(field: Option<Field<'_>>, version: &str) -> BTreeMap<&'static str, String> {
    let mut images = default_images(version);
    let reference = |written: &str| {
        ensure!(
            written
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "._-/:@".contains(letter)),
            "{:?} is not an image's name",
            text::excerpt(written)
        );
        Ok(written.to_owned())
    };
    let hyperkube = |_: &str| -> Result<()> {
        bail!(
            "there is no hyperkube after Kubernetes 1.18; set kubernetes_version, or \
             kube_apiserver, kube_controller_manager, kube_scheduler and kube_proxy"
        )
    };
    if let Some(field) = field {
        field.fields(|fields| {
            for (key, image) in &mut images {
                *image = fields.parse(key, reference).unwrap_or(image.clone());
            }
            fields.parse("hyperkube", hyperkube);
        });
    }
    images
}
