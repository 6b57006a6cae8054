//! Lists Ethernet ports from sysfs, with the names that udev would give them.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use glowplug_base::mac::Mac;
use glowplug_base::sys::files;

#[derive(Clone)]
pub struct Port {
    /// The kernel's name for the port, such as eth0.
    pub name: String,
    pub index: u32,
    /// The port's permanent MAC address, even while it is in a bond.
    pub mac: Mac,
    folder: PathBuf,
}

/// Lists the ports in the order in which they appeared.
pub fn all() -> Vec<Port> {
    let port = |folder: PathBuf| {
        const ETHERNET: &str = "1";
        read(&folder.join("type")).filter(|kind| kind == ETHERNET)?;
        let index = read(&folder.join("ifindex"))?.parse().ok()?;
        let mut addresses = ["bonding_slave/perm_hwaddr", "address"].iter();
        let mac = addresses.find_map(|name| read(&folder.join(name))?.parse().ok())?;
        Some(Port {
            name: files::name_of(&folder),
            index,
            mac,
            folder,
        })
    };
    let mut ports: Vec<_> = files::entries(Path::new("/sys/class/net"))
        .into_iter()
        .filter_map(port)
        .collect();
    ports.sort_by_key(|port| port.index);
    ports
}

impl Port {
    /// Returns where the port's device is attached, or `None` for a virtual interface.
    pub fn place(&self) -> Option<String> {
        let device = self.folder.join("device").canonicalize().ok()?;
        let number = read(&self.folder.join("dev_port")).unwrap_or_default();
        Some(format!("{} {number}", device.display()))
    }
}

/// Returns the first port with this name or MAC address. A bond or VLAN shares its port's MAC
/// address, but comes later in the list.
pub fn named(ports: Vec<Port>, name: &str) -> Option<Port> {
    let mac = name.strip_prefix("enx").unwrap_or(name).parse::<Mac>().ok();
    ports.into_iter().find(|port| {
        port.name == name
            || Some(port.mac) == mac
            || port.udev_names().iter().any(|known| known == name)
    })
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

impl Port {
    #[cfg(test)]
    pub fn fake(number: u8) -> Self {
        let (name, mac) = (format!("eth{number}"), Mac([2, 0, 0, 0, 0, number]));
        Self {
            name,
            index: number.into(),
            mac,
            folder: "/nonexistent".into(),
        }
    }

    /// Returns a placeholder for a bond or VLAN on this port, with an index that no real port has.
    pub fn placeholder(&self, name: &str, number: usize) -> Self {
        Self {
            name: name.to_owned(),
            index: u32::MAX - number as u32,
            mac: self.mac,
            folder: Path::new("/sys/class/net").join(name),
        }
    }

    pub fn has_carrier(&self) -> bool {
        read(&self.folder.join("carrier")).as_deref() == Some("1")
    }

    /// Whether this is, or is built on, an LACP bond that the switch has not answered yet. Such a
    /// bond still reports a carrier.
    pub fn lacks_lacp_partner(&self) -> bool {
        let mut folders = files::entries(&self.folder);
        folders.retain(|path| files::name_of(path).starts_with("lower_"));
        folders.iter().chain([&self.folder]).any(|folder| {
            let value = |name: &str| read(&folder.join("bonding").join(name)).unwrap_or_default();
            value("mode").starts_with(super::bond::LACP)
                && value("ad_partner_mac").trim_matches(['0', ':']).is_empty()
        })
    }

    pub fn mtu(&self) -> u32 {
        let mtu = read(&self.folder.join("mtu")).and_then(|mtu| mtu.parse().ok());
        mtu.unwrap_or(1500)
    }

    /// Returns the port's IPv6 addresses that are ready for use and are not link-local.
    pub fn ipv6_addresses(&self) -> Vec<IpNet> {
        const TENTATIVE_OR_DUPLICATE: u128 = 0x48;
        let address = |line: &str| {
            let words = line.split_whitespace().take(5);
            let numbers = words.map(|word| u128::from_str_radix(word, 16).ok());
            let numbers: Vec<_> = numbers.collect::<Option<_>>()?;
            let [address, index, prefix, _, flags] = numbers.try_into().ok()?;
            let address = Ipv6Addr::from_bits(address);
            let is_ready = index == self.index.into()
                && flags & TENTATIVE_OR_DUPLICATE == 0
                && !address.is_unicast_link_local();
            IpNet::new(address.into(), prefix as u8)
                .ok()
                .filter(|_| is_ready)
        };
        let table = read("/proc/net/if_inet6".as_ref()).unwrap_or_default();
        table.lines().filter_map(address).collect()
    }

    /// Returns the names that udev might give the port. Kernel arguments written for Flatcar use
    /// names such as eno1 or enp3s0f1. The scheme that udev picks varies, so a port matches the
    /// names from all schemes.
    fn udev_names(&self) -> Vec<String> {
        let device = self
            .folder
            .join("device")
            .canonicalize()
            .unwrap_or_default();
        // virtio puts an extra device between the port and the PCI function.
        let Some((pci, [domain, bus, slot, function])) = device
            .ancestors()
            .take(2)
            .find_map(|path| Some((path, pci_address(path)?)))
        else {
            return Vec::new();
        };
        let prefix = if domain == 0 {
            "en".to_owned()
        } else {
            format!("enP{domain}")
        };
        let is_slot = |folder: &PathBuf| {
            read(&folder.join("address")).is_some_and(|address| {
                pci.ancestors()
                    .any(|bridge| files::name_of(bridge).starts_with(&address))
            })
        };
        let hotplug = files::entries(Path::new("/sys/bus/pci/slots"))
            .into_iter()
            .filter(is_slot)
            .map(|folder| format!("{prefix}s{}", files::name_of(&folder)));
        let places: Vec<_> = hotplug.chain([format!("{prefix}p{bus}s{slot}")]).collect();
        let onboard = read(&pci.join("acpi_index"))
            .or_else(|| read(&pci.join("index")))
            .map(|index| format!("eno{index}"));
        let mut names: Vec<_> = onboard
            .into_iter()
            .chain(places.iter().filter(|_| function == 0).cloned())
            .collect();
        names.extend(places.iter().map(|place| format!("{place}f{function}")));
        self.with_port_suffix(names)
    }

    /// Adds the port's name or number as a suffix, as udev does when one PCI function has several
    /// ports.
    fn with_port_suffix(&self, names: Vec<String>) -> Vec<String> {
        let number = read(&self.folder.join("dev_port"))
            .filter(|number| number != "0")
            .map(|number| format!("d{number}"));
        let suffix = read(&self.folder.join("phys_port_name"))
            .map(|name| format!("n{name}"))
            .or(number.clone());
        let suffixed: Vec<_> = suffix
            .iter()
            .flat_map(|suffix| names.iter().map(move |name| format!("{name}{suffix}")))
            .collect();
        if number.is_some() {
            suffixed
        } else {
            [suffixed, names].concat()
        }
    }

    /// Returns every name that the installed system may give the port. Flatcar keeps the kernel's
    /// name for a virtio port.
    pub fn possible_names(&self) -> Vec<String> {
        let mut names = self.udev_names();
        if names.is_empty() || self.driver() == "virtio_net" {
            names.push(self.name.clone());
        }
        names
    }

    fn driver(&self) -> String {
        fs::read_link(self.folder.join("device/driver"))
            .map(|driver| files::name_of(&driver))
            .unwrap_or_default()
    }

    pub fn describe(&self) -> String {
        let entries = nix::ifaddrs::getifaddrs()
            .into_iter()
            .flatten()
            .filter(|entry| entry.interface_name == self.name);
        let addresses =
            entries.filter_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip().to_string()));
        let addresses = addresses.chain(
            self.ipv6_addresses()
                .into_iter()
                .map(|network| network.addr().to_string()),
        );
        let bond = fs::read_link(self.folder.join("master"));
        let bond = bond.map(|bond| format!("in {}", files::name_of(&bond)));
        let link = if self.has_carrier() {
            "link up"
        } else {
            "no link"
        };
        let words = [self.name.clone()]
            .into_iter()
            .chain(self.udev_names().into_iter().take(2))
            .chain([self.mac.to_string(), self.driver(), link.to_owned()]);
        words
            .chain(bond)
            .chain(addresses)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// Parses the numbers in a PCI address such as 0000:03:00.1.
fn pci_address(folder: &Path) -> Option<[u32; 4]> {
    let numbers: Option<Vec<_>> = files::name_of(folder)
        .split([':', '.'])
        .map(|part| u32::from_str_radix(part, 16).ok())
        .collect();
    numbers?.try_into().ok()
}
