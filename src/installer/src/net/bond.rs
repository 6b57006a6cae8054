//! dracut's `bond=NAME[:PORT,PORT[:OPTION=VALUE,...[:MTU]]]`, and its options as networkd has them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::text;

use super::words::{self, port_name};

pub const LACP: &str = "802.3ad";
const ACTIVE_BACKUP: &str = "active-backup";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bond {
    pub name: String,
    pub ports: Vec<String>,
    /// By the kernel's names, in the order of `OPTIONS`, with the mode first.
    pub options: Vec<(&'static str, String)>,
    /// The port that is active whenever it has a link.
    pub primary: Option<String>,
    pub mtu: Option<u32>,
}

enum Form {
    /// The kernel takes a word's place in the list too.
    Word(&'static [&'static str]),
    Milliseconds,
    Count,
    Addresses,
}
use Form::*;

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

/// The kernel's name, networkd's, and the form. A delay can be set only after `miimon`.
#[rustfmt::skip]
const OPTIONS: [(&str, &str, Form); 12] = [
    ("mode", "Mode", Word(&MODES)),
    ("miimon", "MIIMonitorSec", Milliseconds),
    ("updelay", "UpDelaySec", Milliseconds),
    ("downdelay", "DownDelaySec", Milliseconds),
    ("lacp_rate", "LACPTransmitRate", Word(&["slow", "fast"])),
    ("ad_select", "AdSelect", Word(&["stable", "bandwidth", "count"])),
    ("min_links", "MinLinks", Count),
    ("xmit_hash_policy", "TransmitHashPolicy", Word(&HASHES)),
    ("primary_reselect", "PrimaryReselectPolicy", Word(&["always", "better", "failure"])),
    ("fail_over_mac", "FailOverMACPolicy", Word(&["none", "active", "follow"])),
    ("arp_interval", "ARPIntervalSec", Milliseconds),
    ("arp_ip_target", "ARPIPTargets", Addresses),
];

pub fn option_names() -> impl Iterator<Item = &'static str> {
    OPTIONS.iter().map(|(name, ..)| *name).chain(["primary"])
}

/// The value as the kernel spells it.
pub fn option_value(name: &str, written: &str) -> Result<String> {
    if name == "primary" {
        return port_name(written);
    }
    let Some((.., form)) = OPTIONS.iter().find(|(known, ..)| *known == name) else {
        let known: Vec<_> = option_names().collect();
        let name = text::excerpt(name);
        bail!("the option {name} is unknown; use {}", known.join(", "));
    };
    let value = written.to_lowercase();
    match form {
        Word(_) if name == "mode" && value == "lacp" => Ok(LACP.to_owned()),
        Word(words) => {
            let numbered = value.parse().ok().and_then(|it: usize| words.get(it));
            let word = numbered.or(words.iter().find(|word| **word == value));
            let word = word.with_context(|| format!("{name} is one of {}", words.join(", ")))?;
            Ok((*word).to_owned())
        }
        Milliseconds | Count => {
            let number = value.parse::<u16>().ok();
            Ok(number
                .with_context(|| format!("{name} is a number up to 65535"))?
                .to_string())
        }
        Addresses => {
            let are_sound = value.split(';').all(|it| it.parse::<Ipv4Addr>().is_ok());
            ensure!(are_sound, "{name} takes IPv4 addresses, with ; between");
            Ok(value)
        }
    }
}

impl Bond {
    pub fn parse(value: &str) -> Result<Self> {
        let fields = words::fields(value);
        ensure!(
            fields.len() <= 4,
            "expected NAME:PORT,PORT:OPTION=VALUE,...:MTU; write a MAC address with hyphens"
        );
        let field = |index: usize| fields.get(index).copied().filter(|it| !it.is_empty());
        let name = port_name(field(0).unwrap_or("bond0"))?;
        ensure!(
            name.parse::<Mac>().is_err(),
            "it starts with the bond's own name, such as bond0"
        );
        let ports = field(1).unwrap_or("eth0,eth1").split(',');
        let mut given = BTreeMap::new();
        for option in field(2).iter().flat_map(|all| all.split(',')) {
            let (name, value) = option.split_once('=').with_context(|| {
                format!(
                    "expected OPTION=VALUE, such as mode={LACP}, not {:?}",
                    text::excerpt(option)
                )
            })?;
            let value = option_value(name, value)?;
            let earlier = given.insert(name, value.clone());
            ensure!(
                earlier.is_none_or(|it| it == value),
                "{name} has two values"
            );
        }
        given.entry("mode").or_insert(MODES[0].to_owned());
        // Without either, the kernel never notices a link that is lost.
        if given.get("arp_interval").is_none_or(|it| it == "0") {
            given.entry("miimon").or_insert("100".to_owned());
        }
        let options = OPTIONS.iter().map(|(name, ..)| *name);
        let bond = Self {
            name,
            ports: ports.map(port_name).collect::<Result<_>>()?,
            options: options
                .filter_map(|name| Some((name, given.remove(name)?)))
                .collect(),
            primary: given.remove("primary"),
            mtu: field(3).map(words::mtu).transpose()?,
        };
        bond.check().map(|()| bond)
    }

    fn check(&self) -> Result<()> {
        let has = |name: &str| (self.options.iter()).any(|it| it.0 == name && it.1 != "0");
        let mode = &self.options[0].1;
        let has_primary = [ACTIVE_BACKUP, MODES[5], MODES[6]].contains(&&**mode);
        let can_ask = !self.is_lacp() && ![MODES[5], MODES[6]].contains(&&**mode);
        for (name, fits, need) in [
            ("lacp_rate", self.is_lacp(), "mode=802.3ad"),
            ("updelay", has("miimon"), "miimon"),
            ("downdelay", has("miimon"), "miimon"),
            ("arp_interval", can_ask, "a mode such as active-backup"),
            ("arp_interval", !has("miimon"), "miimon=0"),
            ("arp_interval", has("arp_ip_target"), "arp_ip_target"),
        ] {
            ensure!(fits || !has(name), "{name} needs {need}");
        }
        let mut least = self.options.iter().filter(|it| it.0 == "min_links");
        ensure!(
            least.all(|(_, count)| count.parse().is_ok_and(|it: usize| it <= self.ports.len())),
            "min_links is more than the bond has ports"
        );
        ensure!(
            has_primary || self.primary.is_none(),
            "primary needs mode={ACTIVE_BACKUP}"
        );
        Ok(())
    }

    pub fn is_lacp(&self) -> bool {
        self.options[0].1 == LACP
    }

    /// The lines of a `[Bond]` section.
    pub fn networkd_options(&self) -> String {
        let line = |(name, value): &(&str, String)| {
            let (_, key, form) = OPTIONS.iter().find(|(known, ..)| known == name)?;
            let unit = if let Milliseconds = form { "ms" } else { "" };
            Some(format!("{key}={}{unit}\n", value.replace(';', " ")))
        };
        self.options.iter().filter_map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_get_the_kernels_words_and_order() {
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
