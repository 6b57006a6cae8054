//! Determines the node's name and addresses. The settings take precedence over the cloud's metadata
//! service and the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Method, Request, Route};
use glowplug_base::pki::leaf;
use glowplug_base::sys::{host, wait};
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubelet::{CERTIFICATE_FOLDER, CONFIG_PATH};
use glowplug_cluster::kube::names;

use super::options::Options;
use super::settings::{Cloud, Credentials, NodeSettings};

/// Addresses that only a default route matches, used to look up the node's source address. No
/// packet is sent to them.
const ROUTE_PROBE_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(1, 2, 3, 4)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
/// How long a boot waits for the default route of an address family that the cluster uses.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ITEM_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Identity {
    pub name: String,
    /// At most one address for each family. The list is empty if no certificate needs an address,
    /// and the kubelet then chooses one itself.
    pub addresses: Vec<IpAddr>,
    /// The ID by which a cloud controller manager identifies the machine.
    pub provider_id: Option<String>,
}

impl Identity {
    /// Returns the addresses and the name, as a certificate's subject alternative names.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        self.addresses
            .iter()
            .map(ToString::to_string)
            .chain([self.name.clone()])
    }

    pub fn find(settings: &NodeSettings, options: &Options) -> Result<Self> {
        let needs_address = settings.addresses.is_empty()
            && matches!(settings.credentials, Credentials::Issuer { .. });
        let name_in_unit =
            super::typhoon::kubelet_unit(&options.root).and_then(|unit| unit.node_name);
        if let (Some(name_in_settings), Some(name_in_unit)) = (&settings.name, &name_in_unit) {
            ensure!(
                name_in_settings == name_in_unit,
                "node_name is {name_in_settings}, but kubelet.service calls the node {name_in_unit}; make them the same"
            );
        }
        let configured_name = settings.name.clone().or(name_in_unit);
        let cloud = settings
            .cloud
            .filter(|_| configured_name.is_none() || needs_address);
        let metadata = cloud
            .map(|cloud| Metadata::open(cloud, options.timeout))
            .transpose()?;
        let name = match (configured_name, &metadata) {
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
            None => {
                if options.at_boot {
                    await_routes(settings);
                }
                routed_addresses(settings)?
            }
        };
        Ok(Self {
            name,
            addresses,
            provider_id: provider_id(settings, metadata, options),
        })
    }
}

/// Waits for a default route in each address family of the Service ranges. On a dual-stack network,
/// the machine counts as online once either family is up, and that may be the wrong one.
fn await_routes(settings: &NodeSettings) {
    let services = &settings.networks.services;
    let is_ready = |probe: &IpAddr| {
        let is_used = (services.iter()).any(|cidr| cidr.addr().is_ipv4() == probe.is_ipv4());
        !is_used || host::source_address(*probe).is_some()
    };
    wait::until(ROUTE_TIMEOUT, || ROUTE_PROBE_ADDRESSES.iter().all(is_ready));
}

/// Returns the source address of the default route for each address family of the Service ranges,
/// in the order of those ranges. If none matches, returns the first source address that exists.
fn routed_addresses(settings: &NodeSettings) -> Result<Vec<IpAddr>> {
    let source_addresses: Vec<_> = ROUTE_PROBE_ADDRESSES
        .into_iter()
        .filter_map(host::source_address)
        .collect();
    let services = &settings.networks.services;
    let of_family = |cidr: &ipnet::IpNet| {
        source_addresses
            .iter()
            .find(|address| address.is_ipv4() == cidr.addr().is_ipv4())
    };
    let mut addresses: Vec<_> = services.iter().filter_map(of_family).copied().collect();
    if addresses.is_empty() {
        addresses = Vec::from_iter(source_addresses.first().copied());
    }
    ensure!(
        !addresses.is_empty(),
        "there is no default route to take the node's address from; set node_ip"
    );
    Ok(addresses)
}

/// Returns the node's provider ID. A Node's provider ID can never change, so the metadata service
/// is queried only if the kubelet's config has none yet.
fn provider_id(
    settings: &NodeSettings,
    metadata: Option<Metadata>,
    options: &Options,
) -> Option<String> {
    let needs_provider_id = !settings.kubelet.overrides.contains_key("providerID");
    let cloud = settings.cloud.filter(|_| needs_provider_id)?;
    let from_kubelet_config = || {
        let config = yaml::parse(text::decode(&options.root.read(CONFIG_PATH)?).ok()?).ok()?;
        Some(config.to_json()["providerID"].as_str()?.to_owned())
    };
    from_kubelet_config().or_else(|| {
        // If the name and address did not need the metadata service, the node can work without the
        // service, so it is tried only once.
        let metadata = metadata.map_or_else(|| Metadata::open(cloud, Duration::ZERO), Ok);
        let id = metadata.and_then(|metadata| metadata.provider_id());
        id.inspect_err(|error| {
            warn!(
                "no provider ID was found (you can set providerID under kubelet_config): {error:#}"
            )
        })
        .ok()
    })
}

/// Returns the name that `hostname -f` prints, which is the name that the cfssl scripts used.
fn host_name(options: &Options) -> Result<String> {
    let hostname = nix::unistd::gethostname()
        .context("reading the host name")?
        .to_string_lossy()
        .into_owned();
    if hostname.contains('.') {
        return names::dns_name(&hostname);
    }
    // If DNS is down at boot, take the full name from the node's certificate, so that the node does
    // not register again under its short name.
    let name_in_certificate = || {
        let subject = leaf::common_name(
            &options
                .root
                .read(&format!("{CERTIFICATE_FOLDER}/node.pem"))?,
        )?;
        let name = subject.strip_prefix("system:node:")?;
        name.starts_with(&format!("{}.", hostname.to_lowercase()))
            .then(|| name.to_owned())
    };
    let is_fully_qualified = |name: &String| !name.starts_with("localhost") && name.contains('.');
    names::dns_name(
        &host::canonical_name(&hostname)
            .filter(is_fully_qualified)
            .or_else(name_in_certificate)
            .unwrap_or(hostname),
    )
}

struct Metadata {
    cloud: Cloud,
    fetcher: Fetcher,
    base: String,
    header: (&'static str, String),
}

impl Metadata {
    /// Connects to the cloud's metadata service. The environment variables that override its
    /// address are the ones that each cloud's own SDK uses.
    fn open(cloud: Cloud, timeout: Duration) -> Result<Self> {
        let fetcher = Fetcher::new(timeout, Route::Direct, &[])?;
        let (base, header) = match cloud {
            Cloud::Aws => {
                let endpoint = std::env::var("AWS_EC2_METADATA_SERVICE_ENDPOINT")
                    .unwrap_or_else(|_| "http://169.254.169.254".into());
                let latest = format!("{}/latest", endpoint.trim_end_matches('/'));
                let token = request_text(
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
        // In a VPC with several search domains, the other domains follow the name, separated by
        // spaces.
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
            let is_allowed =
                |character: char| character.is_ascii_alphanumeric() || "-_.:".contains(character);
            ensure!(
                !last.is_empty() && last.chars().all(is_allowed),
                "the metadata's {name} is not a valid name"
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
        request_text(
            &self.fetcher,
            Method::Get,
            &format!("{}/{name}", self.base),
            (self.header.0, &self.header.1),
        )
    }
}

fn request_text(
    fetcher: &Fetcher,
    method: Method,
    url: &str,
    (header, value): (&str, &str),
) -> Result<String> {
    let url = url
        .parse()
        .context("the metadata service's address is not a valid URL")?;
    // AWS requires a Content-Length header on a PUT, even if the body is empty.
    let request = Request::new(method, url)
        .header(header, value)
        .header("content-length", "0");
    Ok(text::decode(&fetcher.get(&request, MAX_ITEM_BYTES)?)?
        .trim()
        .to_owned())
}
