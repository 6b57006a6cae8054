//! The node's name and address: from the settings, else from the cloud's metadata or the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};

use super::options::Options;
use super::settings::{Cloud, Credentials, NodeSettings};
use crate::fetch::{Fetcher, Method, Request, Route};
use crate::kube::kubelet::CERTIFICATE_FOLDER;
use crate::kube::names;
use crate::pki::leaf;
use crate::sys::host;
use crate::text;

/// Addresses that only a default route leads to. No packet is sent to them.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(1, 2, 3, 4)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
const MAX_ITEM_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Identity {
    pub name: String,
    /// None where no certificate needs it, and the kubelet may choose.
    pub address: Option<IpAddr>,
}

impl Identity {
    /// The name and address, as a certificate carries them.
    pub fn hosts(&self) -> impl Iterator<Item = String> {
        self.address
            .iter()
            .map(ToString::to_string)
            .chain([self.name.clone()])
    }

    pub fn find(settings: &NodeSettings, options: &Options) -> Result<Self> {
        let needs_address = settings.address.is_none()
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
            .map(|cloud| Metadata::open(cloud, options))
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
        let address = match &metadata {
            _ if !needs_address => settings.address,
            Some(metadata) => Some(
                metadata
                    .address()
                    .context("the address in the cloud's metadata (node_ip overrides it)")?,
            ),
            None => Some(
                FAR_AWAY
                    .into_iter()
                    .find_map(host::source_address)
                    .context(
                        "there is no default route to take the node's address from; set node_ip",
                    )?,
            ),
        };
        Ok(Self { name, address })
    }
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
    fn open(cloud: Cloud, options: &Options) -> Result<Self> {
        let fetcher = Fetcher::new(options.timeout, Route::Direct, &[])?;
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
