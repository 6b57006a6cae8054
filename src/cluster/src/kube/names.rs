//! Parsing and formatting of host names, addresses and URLs.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use glowplug_base::fetch::Url;
use glowplug_base::text;

pub fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// Parses a DNS name, and normalises it as the kubelet does: trimmed and in lower case.
pub fn dns_name(input: &str) -> Result<String> {
    let name = input.trim().trim_end_matches('.').to_ascii_lowercase();
    ensure!(
        is_dns_name(&name),
        "{:?} is not a DNS name; use at most 253 letters, digits, hyphens and dots",
        text::excerpt(input)
    );
    Ok(name)
}

/// Parses the name of a secret that an operator stores. It is also used as a file name.
pub fn secret_name(input: &str) -> Result<String> {
    let name = input.to_lowercase();
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    // The input is not quoted, because it may be the secret itself.
    anyhow::ensure!(
        name.len() <= 63
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(is_allowed),
        "expected a secret's name, of up to 63 letters, digits and . _ -; store the secret itself with glowplug-server secret set NAME"
    );
    Ok(name)
}

pub fn address(input: &str) -> Result<IpAddr> {
    input
        .trim()
        .parse()
        .ok()
        .with_context(|| format!("{:?} is not an IP address", text::excerpt(input)))
}

/// Parses a node's address. Unspecified, multicast and link-local addresses are refused, because
/// the kubelet and the API server cannot be reached at them.
pub fn node_address(input: &str) -> Result<IpAddr> {
    let address = address(input)?.to_canonical();
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    ensure!(
        !address.is_unspecified() && !address.is_multicast() && !is_link_local,
        "{address} cannot be a node's address"
    );
    Ok(address)
}

pub fn cidr(input: &str) -> Result<IpNet> {
    let network: IpNet = input.parse().ok().with_context(|| {
        format!(
            "{:?} is not a CIDR, such as 10.32.0.0/16",
            text::excerpt(input)
        )
    })?;
    ensure!(
        network.max_prefix_len() - network.prefix_len() >= 4,
        "the CIDR {network} is too small; it needs a tenth address, which is used for DNS"
    );
    Ok(network.trunc())
}

/// Returns the address at `index` in `network`, like Terraform's `cidrhost`. `index` must be below
/// 16.
pub fn host_in(network: IpNet, index: u8) -> IpAddr {
    match network.network() {
        IpAddr::V4(first) => IpAddr::V4((first.to_bits() | u32::from(index)).into()),
        IpAddr::V6(first) => IpAddr::V6((first.to_bits() | u128::from(index)).into()),
    }
}

/// Parses a host name or an IP address, with no scheme or port.
pub fn host(input: &str) -> Result<String> {
    address(input)
        .map(|address| address.to_canonical().to_string())
        .or_else(|_| dns_name(input))
}

/// Validates a service-account issuer. It is not normalised, because a token's issuer must match it
/// exactly.
pub fn token_issuer(input: &str) -> Result<String> {
    let is_plain = |letter: char| letter.is_ascii_graphic() && letter != '$';
    ensure!(
        !input.is_empty() && input.chars().all(is_plain),
        "expected a URL, such as https://kubernetes.default.svc.cluster.local"
    );
    Ok(input.to_owned())
}

pub fn https_url(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    }
}

/// Splits a URL that `api_server` returned into its host and port.
pub fn host_and_port(server: &str) -> Option<(String, u16)> {
    let url = Url::parse(server).ok()?;
    Some((
        url.host_str()?.trim_matches(['[', ']']).to_owned(),
        url.port_or_known_default()?,
    ))
}

/// Parses `HOST[:PORT]`, with or without `https://`, and returns `https://HOST[:PORT]`.
pub fn api_server(input: &str) -> Result<String> {
    let lower = input.to_ascii_lowercase();
    let authority = lower
        .strip_prefix("https://")
        .unwrap_or(&lower)
        .trim_end_matches('/');
    let server = format!("https://{authority}");
    let is_plain = authority
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    ensure!(
        is_plain && Url::parse(&server).is_ok(),
        "expected HOST or HOST:PORT, such as k8s.example.com:6443"
    );
    Ok(server)
}

/// Adds `port` to a URL that `api_server` returned, unless it has one.
pub fn with_default_port(server: String, port: u16) -> String {
    match server.rsplit_once(':') {
        Some((_, written)) if written.parse::<u16>().is_ok() => server,
        _ => format!("{server}:{port}"),
    }
}

/// Joins addresses or ranges with commas, which is how flags take one for each address family.
pub fn joined(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
}
