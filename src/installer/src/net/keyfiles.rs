//! Converts the network from the kernel arguments into NetworkManager keyfiles for the installed
//! system.

use std::net::IpAddr;

use glowplug_agent::system::network::KEYFILE_PREFIX;

use super::assignment::Automatic;
use super::dhcp6_message::association_id;
use super::named_ports::NamedPorts;
use super::plan::NetworkPlan;
use super::profiles::{self, Profile, ProfileKind};

/// Returns the name and contents of each keyfile.
pub fn files(plan: &NetworkPlan, named: &NamedPorts) -> Vec<(String, String)> {
    let mut texts = Vec::new();
    let all = profiles::of(plan, named);
    for (name, profile) in &all {
        let mut text = profile.link(name, named);
        if !matches!(profile.kind, ProfileKind::Member { .. }) {
            text += &profile.families(&plan.name_servers);
        }
        texts.push((name.as_str(), text));
    }
    // Add a profile for the remaining ports. Without one, each port would accept whatever it is
    // offered, and would not get the configured name servers.
    let is_named = all.values().any(Profile::has_address);
    let is_default = plan.name_servers.is_empty()
        && plan
            .everywhere
            .is_none_or(|automatic| automatic.ipv6.is_none());
    if !is_default && (plan.everywhere.is_some() || !is_named) {
        let automatic = plan.everywhere.unwrap_or(Automatic::EITHER);
        let head = "type=ethernet\nmulti-connect=3\nautoconnect-priority=-1\n";
        let families = [true, false].map(|is_ipv4| {
            section(
                is_ipv4,
                method(Some(automatic), is_ipv4),
                &plan.name_servers,
            )
        });
        texts.push(("others", format!("{head}{}", families.concat())));
    }
    let file = |(name, text)| {
        (
            format!("{KEYFILE_PREFIX}{name}.nmconnection"),
            format!("[connection]\nid=glowplug-{name}\n{text}"),
        )
    };
    texts.into_iter().map(file).collect()
}

fn method(automatic: Option<Automatic>, is_ipv4: bool) -> Option<&'static str> {
    match automatic? {
        automatic if is_ipv4 => automatic.ipv4.then_some("auto"),
        // NetworkManager's `dhcp` method would ignore routes from the router, so `auto` is always
        // used.
        automatic => automatic.ipv6.map(|_| "auto"),
    }
}

/// Returns the start of the `[ipv4]` or `[ipv6]` section.
fn section(is_ipv4: bool, method: Option<&str>, name_servers: &[IpAddr]) -> String {
    let (name, unused) = if is_ipv4 {
        ("ipv4", "disabled")
    } else {
        ("ipv6", "ignore")
    };
    let mut text = format!("\n[{name}]\nmethod={}\n", method.unwrap_or(unused));
    let same_family = name_servers
        .iter()
        .filter(|server| server.is_ipv4() == is_ipv4 && method.is_some());
    let servers: String = same_family.map(|server| format!("{server};")).collect();
    if !servers.is_empty() {
        text += &format!("dns={servers}\n");
    }
    // These match the install boot's behaviour, so that the machine keeps its addresses.
    text += match (is_ipv4, method) {
        (true, Some("auto")) => "dhcp-client-id=mac\n",
        (false, Some(_)) => "addr-gen-mode=eui64\ndhcp-duid=ll\n",
        _ => "",
    };
    text
}

impl Profile<'_> {
    /// Returns the rest of the `[connection]` section, and the link-layer sections.
    fn link(&self, name: &str, named: &NamedPorts) -> String {
        let (mac, mtu) = (
            self.mac,
            self.mtu
                .map(|mtu| format!("mtu={mtu}\n"))
                .unwrap_or_default(),
        );
        match self.kind {
            ProfileKind::Port => format!("type=ethernet\n\n[ethernet]\nmac-address={mac}\n{mtu}"),
            ProfileKind::Member { bond, is_primary } => format!(
                "type=ethernet\nmaster={bond}\nslave-type=bond\n\n[ethernet]\nmac-address={mac}\n{}",
                // The bond option `primary` would need the port's name, so a priority is used
                // instead.
                if is_primary {
                    "\n[bond-port]\nprio=1\n"
                } else {
                    ""
                }
            ),
            ProfileKind::Bond(bonded) => {
                let line =
                    |(key, value): &(&str, String)| format!("{key}={}\n", value.replace(';', ","));
                let options: String = bonded.bond.options.iter().map(line).collect();
                format!(
                    "type=bond\ninterface-name={name}\n\n[ethernet]\ncloned-mac-address={mac}\n{mtu}\n[bond]\n{options}"
                )
            }
            ProfileKind::Vlan(vlan, parent) => {
                let (by_mac, by_name) = match named.is_bond_or_vlan(parent) {
                    true => (String::new(), format!("parent={}\n", parent.name)),
                    false => (format!("mac-address={}\n", parent.mac), String::new()),
                };
                format!(
                    "type=vlan\ninterface-name={name}\n\n[ethernet]\n{by_mac}{mtu}\n[vlan]\nid={}\n{by_name}",
                    vlan.id
                )
            }
        }
    }

    fn families(&self, shared_servers: &[IpAddr]) -> String {
        let address_servers = self.addresses.iter().flat_map(|(_, servers)| *servers);
        let servers = Vec::from_iter(shared_servers.iter().chain(address_servers).copied());
        let mut text = String::new();
        for is_ipv4 in [true, false] {
            let addresses = self.addresses.iter().map(|(address, _)| address);
            let addresses =
                Vec::from_iter(addresses.filter(|address| address.addr().is_ipv4() == is_ipv4));
            let automatic = method(self.automatic, is_ipv4);
            let fixed = (!addresses.is_empty()).then_some("manual");
            text += &section(is_ipv4, automatic.or(fixed), &servers);
            for (number, address) in (1..).zip(addresses) {
                text += &format!("address{number}={address}\n");
            }
            // NetworkManager itself adds a route to a gateway that is outside the subnet.
            let routes = self
                .routes
                .iter()
                .filter(|(to, _)| to.addr().is_ipv4() == is_ipv4);
            for (number, (destination, gateway)) in (1..).zip(routes) {
                let gateway = gateway
                    .map(|gateway| format!(",{gateway}"))
                    .unwrap_or_default();
                text += &format!("route{number}={destination}{gateway}\n");
            }
            if !is_ipv4 && automatic.is_some() {
                text += &format!("dhcp-iaid={}\n", association_id(self.mac));
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::net::named_ports::Bonded;
    use crate::net::ports::Port;
    use glowplug_base::sys::cmdline::split;

    /// Returns the keyfile as NetworkManager rewrites it, or unchanged if nmcli is not installed.
    fn normalised(text: &str) -> String {
        let mut nmcli = Command::new("nmcli");
        nmcli
            .args(["--offline", "connection", "modify"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let Ok(mut child) = nmcli.spawn() else {
            assert!(
                std::env::var_os("GLOWPLUG_BINARY").is_none(),
                "tests/run provides nmcli"
            );
            return text.to_owned();
        };
        child
            .stdin
            .take()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{text}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn assert_files(plan: &NetworkPlan, named: &NamedPorts, expected: &[&str]) {
        let files = files(plan, named);
        assert_eq!(files.len(), expected.len(), "{files:?}");
        for ((_, text), lines) in files.iter().zip(expected) {
            let text = normalised(text);
            assert!(
                lines
                    .split(' ')
                    .all(|line| text.lines().any(|actual| actual == line)),
                "{lines} in {text}"
            );
        }
    }

    #[test]
    fn networkmanager_takes_a_vlan_on_a_bond_with_both_families() {
        let line = "bond=bond0:eth1,eth2:mode=802.3ad,lacp_rate=fast vlan=vlan7:bond0 vlan=vlan8:eth3 nameserver=192.0.2.53 \
            ip=192.0.2.5::192.0.2.1:24::vlan7:none:9000 ip=vlan7:dhcp6 rd.route=[fd00:9::/48]::vlan7";
        let plan = NetworkPlan::parse(&split(line), None).unwrap();
        let [first, second, third] = [1, 2, 3].map(Port::fake);
        let (bond, on_bond, on_port) = (
            first.placeholder("bond0", 0),
            first.placeholder("vlan7", 1),
            third.placeholder("vlan8", 2),
        );
        let mut named = NamedPorts {
            assignments: plan
                .assignments
                .iter()
                .map(|assignment| (on_bond.clone(), assignment.clone()))
                .collect(),
            bonds: vec![Bonded {
                bond: plan.bonds[0].clone(),
                interface: bond.clone(),
                members: vec![first, second],
                primary: None,
            }],
            vlans: vec![
                (plan.vlans[0].clone(), on_bond, bond),
                (plan.vlans[1].clone(), on_port, third),
            ],
            unused: Vec::new(),
        };
        named.assignments[1].1.routes.push(plan.routes[0].route);
        let expected = [
            "master=bond0 mac-address=02:00:00:00:00:01",
            "master=bond0 mac-address=02:00:00:00:00:02",
            "mac-address=02:00:00:00:00:03 method=disabled",
            "mode=802.3ad lacp_rate=fast miimon=100 mtu=9000 cloned-mac-address=02:00:00:00:00:01 method=disabled",
            "parent=bond0 id=7 method=manual dns=192.0.2.53; address1=192.0.2.5/24 route1=0.0.0.0/0,192.0.2.1 method=auto route1=fd00:9::/48",
            "id=8 mac-address=02:00:00:00:00:03 method=auto dhcp-client-id=mac",
        ];
        assert_files(&plan, &named, &expected);
    }

    #[test]
    fn ports_that_are_not_named_get_a_file_only_for_non_default_settings() {
        for (line, expected) in [
            ("ip=dhcp", &[][..]),
            (
                "nameserver=192.0.2.53",
                &["multi-connect=3 dns=192.0.2.53; dhcp-client-id=mac"],
            ),
            ("ip=auto6", &["method=disabled method=auto"]),
        ] {
            assert_files(
                &NetworkPlan::parse(&split(line), None).unwrap(),
                &NamedPorts::default(),
                expected,
            );
        }
    }
}
