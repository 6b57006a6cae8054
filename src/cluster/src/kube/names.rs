//! Names and addresses.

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

/// The name as the kubelet would have it: trimmed and in lower case.
pub fn dns_name(written: &str) -> Result<String> {
    let name = written.trim().trim_end_matches('.').to_ascii_lowercase();
    ensure!(
        is_dns_name(&name),
        "{:?} is not a DNS name; use at most 253 letters, digits, hyphens and dots",
        text::excerpt(written)
    );
    Ok(name)
}

pub fn address(written: &str) -> Result<IpAddr> {
    written
        .trim()
        .parse()
        .ok()
        .with_context(|| format!("{:?} is not an IP address", text::excerpt(written)))
}

/// The kubelet and the API server cannot be reached at any other kind.
pub fn node_address(written: &str) -> Result<IpAddr> {
    let address = address(written)?.to_canonical();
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

pub fn cidr(written: &str) -> Result<IpNet> {
    let network: IpNet = written.parse().ok().with_context(|| {
        format!(
            "{:?} is not a CIDR, such as 10.3.0.0/16",
            text::excerpt(written)
        )
    })?;
    ensure!(
        network.max_prefix_len() - network.prefix_len() >= 4,
        "the CIDR {network} is too small to have a tenth address, for DNS"
    );
    Ok(network.trunc())
}

/// Terraform's `cidrhost`, for an index below 16.
pub fn host_in(network: IpNet, index: u8) -> IpAddr {
    match network.network() {
        IpAddr::V4(first) => IpAddr::V4((first.to_bits() | u32::from(index)).into()),
        IpAddr::V6(first) => IpAddr::V6((first.to_bits() | u128::from(index)).into()),
    }
}

/// A bare host, by name or address.
pub fn host(written: &str) -> Result<String> {
    address(written)
        .map(|address| address.to_canonical().to_string())
        .or_else(|_| dns_name(written))
}

/// A service-account issuer. Tokens are compared with it letter for letter, so it stays as it was
/// written.
pub fn token_issuer(written: &str) -> Result<String> {
    let is_plain = |letter: char| letter.is_ascii_graphic() && letter != '$';
    ensure!(
        !written.is_empty() && written.chars().all(is_plain),
        "expected a URL, such as https://kubernetes.default.svc.cluster.local"
    );
    Ok(written.to_owned())
}

pub fn https_url(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    }
}

/// The host and port of what `api_server` returns.
pub fn host_and_port(server: &str) -> Option<(String, u16)> {
    let url = Url::parse(server).ok()?;
    Some((
        url.host_str()?.trim_matches(['[', ']']).to_owned(),
        url.port_or_known_default()?,
    ))
}

/// `https://HOST[:PORT]`, from the same with or without its scheme.
pub fn api_server(written: &str) -> Result<String> {
    let lower = written.to_ascii_lowercase();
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

/// One for each family, as flags take them.
pub fn joined(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
}
