//! The node's name and address: from the settings, else from the cloud's metadata or the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Method, Request, Route};
use glowplug_base::pki::leaf;
use glowplug_base::sys::host;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubelet::{CERTIFICATE_FOLDER, CONFIG_PATH};
use glowplug_cluster::kube::names;

use super::options::Options;
use super::settings::{Cloud, Credentials, NodeSettings};

/// Addresses that only a default route leads to. No packet is sent to them.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(1, 2, 3, 4)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
const MAX_ITEM_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Identity {
    pub name: String,
    /// One for each family. None where no certificate needs it, and the kubelet may choose.
    pub addresses: Vec<IpAddr>,
    /// What a cloud controller knows the machine by.
    pub provider_id: Option<String>,
}

impl Identity {
    /// The name and address, as a certificate carries them.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        self.addresses
            .iter()
            .map(ToString::to_string)
            .chain([self.name.clone()])
    }

    pub fn find(settings: &NodeSettings, options: &Options) -> Result<Self> {
        let needs_address = settings.addresses.is_empty()
            && matches!(settings.credentials, Credentials::Issuer { .. });
        let in_unit = super::typhoon::kubelet_unit(&options.root).and_then(|unit| unit.node_name);
        if let (Some(set), Some(in_unit)) = (&settings.name, &in_unit) {
            ensure!(
                set == in_unit,
                "node_name is {set}, but kubelet.service calls the node {in_unit}; make them the same"
            );
        }
        let given_name = settings.name.clone().or(in_unit);
        let cloud = settings
            .cloud
            .filter(|_| given_name.is_none() || needs_address);
        let metadata = cloud
            .map(|cloud| Metadata::open(cloud, options.timeout))
            .transpose()?;
        let name = match (given_name, &metadata) {
            (Some(name), _) => name,
            (None, Some(metadata)) => metadata
                .name()
                .context("the name in the cloud's metadata (node_name overrides it)")?,
            (None, None) => {
                host_name(options).context("the host's name (node_name overrides it)")?
            }
        };
        let addresses = match &metadata {
            _ if !needs_address => settings.addresses.clone(),
            Some(metadata) => vec![
                metadata
                    .address()
                    .context("the address in the cloud's metadata (node_ip overrides it)")?,
            ],
            None => routed_addresses(settings)?,
        };
        Ok(Self {
            name,
            addresses,
            provider_id: provider_id(settings, metadata, options),
        })
    }
}

/// With two families of Services, or with IPv6 alone, those come first and in that order.
fn routed_addresses(settings: &NodeSettings) -> Result<Vec<IpAddr>> {
    let found: Vec<_> = FAR_AWAY
        .into_iter()
        .filter_map(host::source_address)
        .collect();
    let services = &settings.networks.services;
    let of_family = |cidr: &ipnet::IpNet| {
        found
            .iter()
            .find(|own| own.is_ipv4() == cidr.addr().is_ipv4())
    };
    let mut own: Vec<_> = services.iter().filter_map(of_family).copied().collect();
    if own.is_empty() {
        own = Vec::from_iter(found.first().copied());
    }
    ensure!(
        !own.is_empty(),
        "there is no default route to take the node's address from; set node_ip"
    );
    Ok(own)
}

/// A Node's can never change, so the metadata is asked only until the kubelet has one.
fn provider_id(
    settings: &NodeSettings,
    metadata: Option<Metadata>,
    options: &Options,
) -> Option<String> {
    let is_ours = !settings.kubelet.overrides.contains_key("providerID");
    let cloud = settings.cloud.filter(|_| is_ours)?;
    let present = || {
        let config = yaml::parse(text::decode(&options.root.read(CONFIG_PATH)?).ok()?).ok()?;
        Some(config.to_json()["providerID"].as_str()?.to_owned())
    };
    present().or_else(|| {
        // With a name and an address, the node can do without the metadata.
        let metadata = metadata.map_or_else(|| Metadata::open(cloud, Duration::ZERO), Ok);
        let id = metadata.and_then(|own| own.provider_id());
        id.inspect_err(|error| {
            warn!("no provider ID (providerID under kubelet_config gives one): {error:#}")
        })
        .ok()
    })
}

/// What `hostname -f` prints, as in the cfssl scripts.
fn host_name(options: &Options) -> Result<String> {
    let own = nix::unistd::gethostname()
        .context("reading it")?
        .to_string_lossy()
        .into_owned();
    if own.contains('.') {
        return names::dns_name(&own);
    }
    // If DNS is down at boot, the node must not come back under its short name.
    let certified = || {
        let subject = leaf::common_name(
            &options
                .root
                .read(&format!("{CERTIFICATE_FOLDER}/node.pem"))?,
        )?;
        let name = subject.strip_prefix("system:node:")?;
        name.starts_with(&format!("{}.", own.to_lowercase()))
            .then(|| name.to_owned())
    };
    let is_own = |name: &String| !name.starts_with("localhost") && name.contains('.');
    names::dns_name(
        &host::canonical_name(&own)
            .filter(is_own)
            .or_else(certified)
            .unwrap_or(own),
    )
}

struct Metadata {
    cloud: Cloud,
    fetcher: Fetcher,
    base: String,
    header: (&'static str, String),
}

impl Metadata {
    /// The variables that move the service are those of each cloud's own SDK.
    fn open(cloud: Cloud, timeout: Duration) -> Result<Self> {
        let fetcher = Fetcher::new(timeout, Route::Direct, &[])?;
        let (base, header) = match cloud {
            Cloud::Aws => {
                let endpoint = std::env::var("AWS_EC2_METADATA_SERVICE_ENDPOINT")
                    .unwrap_or_else(|_| "http://169.254.169.254".into());
                let latest = format!("{}/latest", endpoint.trim_end_matches('/'));
                let token = ask(
                    &fetcher,
                    Method::Put,
                    &format!("{latest}/api/token"),
                    ("X-aws-ec2-metadata-token-ttl-seconds", "600"),
                );
                (
                    format!("{latest}/meta-data"),
                    (
                        "X-aws-ec2-metadata-token",
                        token.context("the token for AWS's metadata")?,
                    ),
                )
            }
            Cloud::Gce => {
                let host = std::env::var("GCE_METADATA_HOST")
                    .unwrap_or_else(|_| "metadata.google.internal".into());
                (
                    format!("http://{host}/computeMetadata/v1/instance"),
                    ("Metadata-Flavor", "Google".to_owned()),
                )
            }
        };
        Ok(Self {
            cloud,
            fetcher,
            base,
            header,
        })
    }

    fn name(&self) -> Result<String> {
        let answer = self.item(if self.cloud == Cloud::Aws {
            "local-hostname"
        } else {
            "hostname"
        })?;
        // A VPC with several search domains appends the others after spaces.
        names::dns_name(answer.split_whitespace().next().unwrap_or_default())
    }

    fn address(&self) -> Result<IpAddr> {
        names::node_address(&self.item(if self.cloud == Cloud::Aws {
            "local-ipv4"
        } else {
            "network-interfaces/0/ip"
        })?)
    }

    fn provider_id(&self) -> Result<String> {
        let part = |name: &str| {
            let answer = self.item(name)?;
            let last = answer.rsplit('/').next().unwrap_or_default();
            let is_plain = |own: char| own.is_ascii_alphanumeric() || "-_.:".contains(own);
            ensure!(
                !last.is_empty() && last.chars().all(is_plain),
                "the metadata's {name} is no name"
            );
            Ok(last.to_owned())
        };
        Ok(match self.cloud {
            Cloud::Aws => format!(
                "aws:///{}/{}",
                part("placement/availability-zone")?,
                part("instance-id")?
            ),
            Cloud::Gce => format!(
                "gce://{}/{}/{}",
                part("../project/project-id")?,
                part("zone")?,
                part("name")?
            ),
        })
    }

    fn item(&self, name: &str) -> Result<String> {
        ask(
            &self.fetcher,
            Method::Get,
            &format!("{}/{name}", self.base),
            (self.header.0, &self.header.1),
        )
    }
}

fn ask(
    fetcher: &Fetcher,
    method: Method,
    url: &str,
    (header, value): (&str, &str),
) -> Result<String> {
    let url = url
        .parse()
        .context("the metadata service's address is not a valid URL")?;
    // AWS wants a length on a PUT, even of nothing.
    let request = Request::new(method, url)
        .header(header, value)
        .header("content-length", "0");
    Ok(text::decode(&fetcher.get(&request, MAX_ITEM_BYTES)?)?
        .trim()
        .to_owned())
}
