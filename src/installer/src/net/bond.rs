//! Parses dracut's `bond=NAME[:PORT,PORT[:OPTION=VALUE,...[:MTU]]]`, and converts its options for
//! networkd.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::text;

use super::syntax::{self, port_name};

pub const LACP: &str = "802.3ad";
const ACTIVE_BACKUP: &str = "active-backup";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bond {
    pub name: String,
    pub ports: Vec<String>,
    /// The options under their kernel names, in the order of `OPTIONS`, so the mode is first.
    pub options: Vec<(&'static str, String)>,
    /// The port that is active whenever it has a link.
    pub primary: Option<String>,
    pub mtu: Option<u32>,
}

enum ValueFormat {
    /// One of a list of keywords. The kernel also accepts a keyword's index in the list.
    Keyword(&'static [&'static str]),
    Milliseconds,
    Count,
    Addresses,
}
use ValueFormat::*;

const MODES: [&str; 7] = [
    "balance-rr",
    ACTIVE_BACKUP,
    "balance-xor",
    "broadcast",
    LACP,
    "balance-tlb",
    "balance-alb",
];
const HASHES: [&str; 5] = ["layer2", "layer3+4", "layer2+3", "encap2+3", "encap3+4"];

/// Each option's kernel name, networkd name and value format. The order matters, because a delay
/// can only be set after `miimon`.
#[rustfmt::skip]
const OPTIONS: [(&str, &str, ValueFormat); 12] = [
    ("mode", "Mode", Keyword(&MODES)),
    ("miimon", "MIIMonitorSec", Milliseconds),
    ("updelay", "UpDelaySec", Milliseconds),
    ("downdelay", "DownDelaySec", Milliseconds),
    ("lacp_rate", "LACPTransmitRate", Keyword(&["slow", "fast"])),
    ("ad_select", "AdSelect", Keyword(&["stable", "bandwidth", "count"])),
    ("min_links", "MinLinks", Count),
    ("xmit_hash_policy", "TransmitHashPolicy", Keyword(&HASHES)),
    ("primary_reselect", "PrimaryReselectPolicy", Keyword(&["always", "better", "failure"])),
    ("fail_over_mac", "FailOverMACPolicy", Keyword(&["none", "active", "follow"])),
    ("arp_interval", "ARPIntervalSec", Milliseconds),
    ("arp_ip_target", "ARPIPTargets", Addresses),
];

pub fn option_names() -> impl Iterator<Item = &'static str> {
    OPTIONS.iter().map(|(name, ..)| *name).chain(["primary"])
}

/// Validates an option's value, and returns it as the kernel spells it.
pub fn option_value(name: &str, input: &str) -> Result<String> {
    if name == "primary" {
        return port_name(input);
    }
    let Some((.., value_format)) = OPTIONS.iter().find(|(known, ..)| *known == name) else {
        let known: Vec<_> = option_names().collect();
        let name = text::excerpt(name);
        bail!("the option {name} is unknown; use {}", known.join(", "));
    };
    let value = input.to_lowercase();
    match value_format {
        Keyword(_) if name == "mode" && value == "lacp" => Ok(LACP.to_owned()),
        Keyword(words) => {
            let numbered = value.parse().ok().and_then(|index: usize| words.get(index));
            let word = numbered.or(words.iter().find(|word| **word == value));
            let word = word.with_context(|| format!("{name} is one of {}", words.join(", ")))?;
            Ok((*word).to_owned())
        }
        Milliseconds | Count => {
            let number = value.parse::<u16>().ok();
            Ok(number
                .with_context(|| format!("{name} must be a number up to 65535"))?
                .to_string())
        }
        Addresses => {
            let are_valid = value
                .split(';')
                .all(|address| address.parse::<Ipv4Addr>().is_ok());
            ensure!(are_valid, "{name} takes IPv4 addresses, separated by ;");
            Ok(value)
        }
    }
}

impl Bond {
    pub fn parse(value: &str) -> Result<Self> {
        let fields = syntax::fields(value);
        ensure!(
            fields.len() <= 4,
            "expected NAME:PORT,PORT:OPTION=VALUE,...:MTU; write a MAC address with hyphens"
        );
        let field = |index: usize| fields.get(index).copied().filter(|field| !field.is_empty());
        let name = port_name(field(0).unwrap_or("bond0"))?;
        ensure!(
            name.parse::<Mac>().is_err(),
            "it must start with the bond's name, such as bond0"
        );
        let ports = field(1).unwrap_or("eth0,eth1").split(',');
        let mut values = BTreeMap::new();
        for option in field(2).iter().flat_map(|all| all.split(',')) {
            let (name, value) = option.split_once('=').with_context(|| {
                format!(
                    "expected OPTION=VALUE, such as mode={LACP}, not {:?}",
                    text::excerpt(option)
                )
            })?;
            let value = option_value(name, value)?;
            let earlier = values.insert(name, value.clone());
            ensure!(
                earlier.is_none_or(|earlier| earlier == value),
                "{name} has two values"
            );
        }
        values.entry("mode").or_insert(MODES[0].to_owned());
        // Without miimon or arp_interval, the kernel never notices that a link has gone down.
        if values
            .get("arp_interval")
            .is_none_or(|interval| interval == "0")
        {
            values.entry("miimon").or_insert("100".to_owned());
        }
        let options = OPTIONS.iter().map(|(name, ..)| *name);
        let bond = Self {
            name,
            ports: ports.map(port_name).collect::<Result<_>>()?,
            options: options
                .filter_map(|name| Some((name, values.remove(name)?)))
                .collect(),
            primary: values.remove("primary"),
            mtu: field(3).map(syntax::mtu).transpose()?,
        };
        bond.check().map(|()| bond)
    }

    fn check(&self) -> Result<()> {
        let has =
            |name: &str| (self.options.iter()).any(|option| option.0 == name && option.1 != "0");
        let mode = &self.options[0].1;
        let supports_primary = [ACTIVE_BACKUP, MODES[5], MODES[6]].contains(&&**mode);
        let supports_arp = !self.is_lacp() && ![MODES[5], MODES[6]].contains(&&**mode);
        for (name, is_satisfied, requirement) in [
            ("lacp_rate", self.is_lacp(), "mode=802.3ad"),
            ("updelay", has("miimon"), "miimon"),
            ("downdelay", has("miimon"), "miimon"),
            ("arp_interval", supports_arp, "a mode such as active-backup"),
            ("arp_interval", !has("miimon"), "miimon=0"),
            ("arp_interval", has("arp_ip_target"), "arp_ip_target"),
        ] {
            ensure!(is_satisfied || !has(name), "{name} needs {requirement}");
        }
        let mut min_links = self.options.iter().filter(|option| option.0 == "min_links");
        ensure!(
            min_links.all(|(_, count)| count
                .parse()
                .is_ok_and(|count: usize| count <= self.ports.len())),
            "min_links is greater than the number of ports in the bond"
        );
        ensure!(
            supports_primary || self.primary.is_none(),
            "primary needs mode={ACTIVE_BACKUP}"
        );
        Ok(())
    }

    pub fn is_lacp(&self) -> bool {
        self.options[0].1 == LACP
    }

    /// Returns the lines of a networkd `[Bond]` section.
    pub fn networkd_options(&self) -> String {
        let line = |(name, value): &(&str, String)| {
            let (_, key, value_format) = OPTIONS.iter().find(|(known, ..)| known == name)?;
            let unit = if let Milliseconds = value_format {
                "ms"
            } else {
                ""
            };
            Some(format!("{key}={}{unit}\n", value.replace(';', " ")))
        };
        self.options.iter().filter_map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_use_the_kernels_spelling_and_order() {
        let bond = Bond::parse("b:eno1,52-54-00-aa-bb-02:lacp_rate=1,updelay=200,mode=4:9000");
        let bond = bond.unwrap();
        assert_eq!(
            bond.networkd_options(),
            "Mode=802.3ad\nMIIMonitorSec=100ms\nUpDelaySec=200ms\nLACPTransmitRate=fast\n"
        );
        assert_eq!((bond.ports.len(), bond.mtu), (2, Some(9000)));
        let bare = Bond::parse("").unwrap();
        assert_eq!(
            (&*bare.name, bare.ports.join(" "), &*bare.options[0].1),
            ("bond0", "eth0 eth1".into(), "balance-rr")
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (value, cause) in [
            ("b:52:54:00:aa:bb:01", "with hyphens"),
            ("b:a,,c", "neither a port's name"),
            ("b:a:802.3ad", "OPTION=VALUE"),
            ("b:a:mode=7", "one of balance-rr"),
            ("b:a:mode=1,mode=4", "two values"),
            ("b:a:miimom=1", "miimom is unknown"),
            ("b:a:mode=1,lacp_rate=fast", "needs mode=802.3ad"),
            ("b:a:mode=4,primary=a", "needs mode=active-backup"),
            ("b:a:mode=1,arp_interval=9", "needs arp_ip_target"),
            ("b:a::big", "not an MTU"),
        ] {
            let error = format!("{:#}", Bond::parse(value).unwrap_err());
            assert!(error.contains(cause), "{value}: {error}");
        }
    }
}
