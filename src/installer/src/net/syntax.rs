//! Parses and formats the addresses and names in network kernel arguments.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use glowplug_base::mac::Mac;
use glowplug_base::text;
use glowplug_cluster::kube::names;

use super::addressing::Route;

/// Splits `value` at each colon that is outside the brackets of an IPv6 address.
pub fn fields(value: &str) -> Vec<&str> {
    let mut in_brackets = false;
    let is_separator = |letter| {
        in_brackets = (in_brackets || letter == '[') && letter != ']';
        letter == ':' && !in_brackets
    };
    value.split(is_separator).collect()
}

pub fn address(input: &str) -> Result<IpAddr> {
    names::address(input.trim_matches(['[', ']']))
}

/// Formats an address the way that `address` parses it, with IPv6 in brackets.
pub fn bracketed(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

pub fn with_mask(ip: IpAddr, mask: Option<&str>) -> Result<IpNet> {
    let mask = mask
        .or(ip.is_ipv6().then_some("64"))
        .context("the netmask is missing")?;
    let network = match mask.parse::<u8>() {
        Ok(length) => IpNet::new(ip, length),
        Err(_) => IpNet::with_netmask(ip, address(mask)?),
    };
    network
        .ok()
        .with_context(|| format!("{mask} is not a netmask"))
}

/// Validates a port name or MAC address. The check is strict because the result is used in unit
/// files and file names.
pub fn port_name(input: &str) -> Result<String> {
    let is_name = input.len() <= 15
        && input.starts_with(|first: char| first.is_ascii_alphabetic())
        && input
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    ensure!(
        is_name || input.parse::<Mac>().is_ok(),
        "{:?} is neither a port's name nor a MAC address",
        text::excerpt(input)
    );
    Ok(input.to_owned())
}

pub fn mtu(input: &str) -> Result<u32> {
    let mtu = input.parse().ok().filter(|mtu| (68..65536).contains(mtu));
    mtu.with_context(|| format!("{:?} is not an MTU, such as 9000", text::excerpt(input)))
}

pub fn route_argument((destination, gateway): &Route, port: &str) -> String {
    let gateway = gateway.map(bracketed).unwrap_or_default();
    match destination {
        IpNet::V4(_) => format!("rd.route={destination}:{gateway}:{port}"),
        IpNet::V6(_) => format!("rd.route=[{destination}]:{gateway}:{port}"),
    }
}
