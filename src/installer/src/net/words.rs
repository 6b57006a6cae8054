//! The addresses and names inside network arguments.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use glowplug_base::mac::Mac;
use glowplug_base::text;
use glowplug_cluster::kube::names;

use super::addressing::Route;

/// At each colon outside the brackets of an IPv6 address.
pub fn fields(value: &str) -> Vec<&str> {
    let mut in_brackets = false;
    let is_separator = |letter| {
        in_brackets = (in_brackets || letter == '[') && letter != ']';
        letter == ':' && !in_brackets
    };
    value.split(is_separator).collect()
}

pub fn address(written: &str) -> Result<IpAddr> {
    names::address(written.trim_matches(['[', ']']))
}

/// As `address` reads it.
pub fn bracketed(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

pub fn with_mask(own: IpAddr, mask: Option<&str>) -> Result<IpNet> {
    let mask = mask
        .or(own.is_ipv6().then_some("64"))
        .context("the netmask is missing")?;
    let network = match mask.parse::<u8>() {
        Ok(length) => IpNet::new(own, length),
        Err(_) => IpNet::with_netmask(own, address(mask)?),
    };
    network
        .ok()
        .with_context(|| format!("{mask} is not a netmask"))
}

/// It goes into a unit file and a file name.
pub fn port_name(written: &str) -> Result<String> {
    let is_name = written.len() <= 15
        && written.starts_with(|first: char| first.is_ascii_alphabetic())
        && written
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    ensure!(
        is_name || written.parse::<Mac>().is_ok(),
        "{:?} is neither a port's name nor a MAC address",
        text::excerpt(written)
    );
    Ok(written.to_owned())
}

pub fn mtu(written: &str) -> Result<u32> {
    let mtu = written.parse().ok().filter(|mtu| (68..65536).contains(mtu));
    mtu.with_context(|| format!("{:?} is not an MTU, such as 9000", text::excerpt(written)))
}

pub fn route_argument((destination, gateway): &Route, port: &str) -> String {
    let gateway = gateway.map(bracketed).unwrap_or_default();
    match destination {
        IpNet::V4(_) => format!("rd.route={destination}:{gateway}:{port}"),
        IpNet::V6(_) => format!("rd.route=[{destination}]:{gateway}:{port}"),
    }
}
