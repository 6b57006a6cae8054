//! Disk selectors, such as `transport=nvme,size>400G,smallest`.

use std::cmp::Ordering;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use glowplug_base::text;

const KEYS: [&str; 7] = [
    "serial",
    "wwn",
    "model",
    "path",
    "transport",
    "rotational",
    "size",
];
const TRANSPORTS: [&str; 13] = [
    "nvme", "sata", "sas", "scsi", "fc", "iscsi", "virtio", "xen", "mmc", "usb", "loop", "virtual",
    "other",
];
/// The two-character operators come first, so that `>=` is not parsed as `>`.
const OPERATORS: [(&str, &[Ordering]); 6] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("=", &[Ordering::Equal]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
];

/// The properties of a disk that a selector can test.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DiskInfo {
    pub path: String,
    pub size: u64,
    pub serial: Option<String>,
    pub wwn: Option<String>,
    pub model: Option<String>,
    pub transport: String,
    pub rotational: bool,
    pub removable: bool,
    /// The disk's links under /dev, such as those in /dev/disk/by-id.
    pub links: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Selector {
    terms: Vec<Term>,
    /// Whether the smallest (`Less`) or the largest (`Greater`) disk wins when several match.
    pub prefers: Option<Ordering>,
    input: String,
}

#[derive(Clone, Debug)]
struct Term {
    key: &'static str,
    accepted: &'static [Ordering],
    value: String,
    input: String,
}

impl Selector {
    /// Whether the value of `--disk` is a selector rather than a path.
    pub fn is_selector(input: &str) -> bool {
        !input.starts_with(['/', '.'])
            && (input.contains(['=', '<', '>'])
                || matches!(input.trim().to_lowercase().as_str(), "smallest" | "largest"))
    }

    pub fn parse(input: &str) -> Result<Self> {
        let mut selector = Self {
            input: input.to_owned(),
            ..Self::default()
        };
        for part in input.split(',').map(str::trim) {
            match part.to_lowercase().as_str() {
                word @ ("smallest" | "largest") => {
                    let order = if word == "smallest" {
                        Ordering::Less
                    } else {
                        Ordering::Greater
                    };
                    ensure!(
                        selector.prefers.replace(order).is_none(),
                        "a selector may contain smallest or largest only once"
                    );
                }
                _ => selector.terms.push(
                    Term::parse(part)
                        .with_context(|| format!("the selector term {:?}", text::excerpt(part)))?,
                ),
            }
        }
        Ok(selector)
    }

    /// Returns the first term that the disk does not match.
    pub fn failed_term(&self, disk: &DiskInfo) -> Option<&str> {
        self.terms
            .iter()
            .find(|term| !term.accepts(disk))
            .map(|term| term.input.as_str())
    }

    /// Whether a term matches the disk by a kernel name such as sda, which can change between
    /// boots.
    pub fn uses_kernel_name(&self, disk: &DiskInfo) -> bool {
        let without_links = DiskInfo {
            links: Vec::new(),
            ..disk.clone()
        };
        self.terms.iter().any(|term| {
            term.key == "path" && term.accepted == [Ordering::Equal] && term.accepts(&without_links)
        })
    }

    /// Whether the selector identifies disks specifically, rather than only by properties that many
    /// disks share, such as size.
    pub fn names_a_disk(&self) -> bool {
        self.terms.iter().any(|term| {
            term.accepted == [Ordering::Equal]
                && !matches!(term.key, "size" | "rotational")
                && term.value != "*"
        })
    }
}

/// Returns a selector that matches `disk` and no other disk in `all`, using the most stable
/// identifier that is unique.
pub fn unique_selector_for(disk: &DiskInfo, all: &[DiskInfo]) -> String {
    let serial = disk.serial.iter().map(|serial| format!("serial={serial}"));
    let wwn = disk.wwn.iter().map(|wwn| format!("wwn={wwn}"));
    let links = disk.links.iter().map(|link| format!("path={link}"));
    let is_unique = |input: &String| {
        Selector::parse(input).is_ok_and(|selector| {
            let matches = |facts: &DiskInfo| selector.failed_term(facts).is_none();
            matches(disk) && all.iter().filter(|facts| matches(facts)).count() == 1
        })
    };
    serial
        .chain(wwn)
        .chain(links)
        // Text that comes from a disk must be made safe to print and to paste into a cluster file.
        .map(|input| {
            let is_plain =
                |letter: char| letter.is_ascii_alphanumeric() || "=/:._-".contains(letter);
            input
                .replace(' ', "_")
                .replace(|letter| !is_plain(letter), "?")
        })
        .find(is_unique)
        .unwrap_or_else(|| format!("path={}", disk.path))
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.input)
    }
}

impl Term {
    fn parse(input: &str) -> Result<Self> {
        let (key, rest) = input.split_at(
            input
                .find(['=', '<', '>', '!'])
                .context("expected KEY=VALUE, smallest or largest")?,
        );
        let key = KEYS
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(key.trim()))
            .with_context(|| format!("its key is unknown; use {}", KEYS.join(", ")))?;
        let (operator, accepted) = OPERATORS
            .into_iter()
            .find(|(operator, _)| rest.starts_with(operator))
            .context("its operator is unknown")?;
        let value = rest[operator.len()..].trim().to_lowercase();
        ensure!(!value.is_empty(), "its value is empty");
        match key {
            "size" => drop(parse_size(&value)?),
            _ if !matches!(operator, "=" | "!=") => {
                bail!("only size can be compared with < or >; use = or !=")
            }
            "transport" => ensure!(
                TRANSPORTS
                    .iter()
                    .any(|known| text::glob_matches(&value, known)),
                "the transports are {}",
                TRANSPORTS.join(", ")
            ),
            "rotational" => drop(text::boolean(&value).context("expected true or false")?),
            _ => {}
        }
        Ok(Self {
            key,
            accepted,
            value,
            input: input.to_owned(),
        })
    }

    fn accepts(&self, disk: &DiskInfo) -> bool {
        // udev and lsblk replace spaces with underscores.
        let glob_matches = |pattern: &str, fact: &str| {
            text::glob_matches(
                &pattern.replace(' ', "_"),
                &fact.to_lowercase().replace(' ', "_"),
            )
        };
        let matches = |fact: &Option<String>| {
            fact.as_deref()
                .is_some_and(|fact| glob_matches(&self.value, fact))
        };
        let is_equal = match self.key {
            "size" => return self.accepted.contains(&self.compare_size(disk.size)),
            "serial" => matches(&disk.serial),
            "model" => matches(&disk.model),
            "wwn" => disk
                .wwn
                .as_deref()
                .is_some_and(|wwn| glob_matches(&bare_wwn(&self.value), &bare_wwn(wwn))),
            "path" => disk.links.iter().chain([&disk.path]).any(|path| {
                glob_matches(&self.value, path)
                    || glob_matches(&self.value, path.rsplit('/').next().unwrap_or_default())
            }),
            "transport" => glob_matches(&self.value, &disk.transport),
            _ => text::boolean(&self.value) == Some(disk.rotational),
        };
        self.accepted.contains(if is_equal {
            &Ordering::Equal
        } else {
            &Ordering::Less
        })
    }

    /// A disk sold as 480 GB is slightly larger than that, so `=` and `!=` allow a difference of
    /// one percent.
    fn compare_size(&self, size: u64) -> Ordering {
        let wanted = parse_size(&self.value).unwrap_or(0);
        let is_ordering =
            self.accepted.contains(&Ordering::Less) != self.accepted.contains(&Ordering::Greater);
        if !is_ordering && size.abs_diff(wanted) <= wanted / 100 {
            Ordering::Equal
        } else {
            size.cmp(&wanted)
        }
    }
}

fn bare_wwn(input: &str) -> String {
    let bare = ["wwn-", "0x", "naa.", "eui."]
        .iter()
        .fold(input, |rest, prefix| {
            rest.strip_prefix(prefix).unwrap_or(rest)
        });
    bare.replace(':', "")
}

/// Parses a size. G and GB are powers of ten, as on a disk's label, and Gi and GiB are powers of
/// two.
fn parse_size(input: &str) -> Result<u64> {
    let (number, unit) = input.split_at(
        input
            .find(|letter: char| letter.is_ascii_alphabetic())
            .unwrap_or(input.len()),
    );
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (unit, base) = unit
        .strip_suffix('i')
        .map_or((unit, 1000f64), |unit| (unit, 1024.0));
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|&known| known == unit);
    let (number, power) = number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)
        .zip(power)
        .context("expected a size such as 400G or 1.5TiB")?;
    Ok((number * base.powi(power as i32)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggested_selector_skips_names_that_two_disks_share() {
        let disk = |name: &str, serial: &str, links: &[&str]| DiskInfo {
            path: format!("/dev/{name}"),
            serial: Some(serial.to_owned()),
            links: links.iter().map(|link| link.to_string()).collect(),
            ..DiskInfo::default()
        };
        let all = [
            disk("sda", "WD 1,2", &[]),
            disk("sdb", "0000", &["/dev/disk/by-path/pci-1"]),
            disk("sdc", "0000", &[]),
        ];
        assert_eq!(
            all.each_ref().map(|disk| unique_selector_for(disk, &all)),
            [
                "serial=WD_1?2",
                "path=/dev/disk/by-path/pci-1",
                "path=/dev/sdc"
            ]
        );
    }

    #[test]
    fn terms_match_as_people_write_them() {
        let disk = DiskInfo {
            path: "/dev/sdb".into(),
            size: 480_103_981_056,
            serial: Some("S3Z9NB0K".into()),
            wwn: Some("0x5002538e40a1b2c3".into()),
            model: Some("Samsung SSD 860".into()),
            transport: "sata".into(),
            links: vec!["/dev/disk/by-path/pci-0000:00:17.0-ata-2".into()],
            ..DiskInfo::default()
        };
        let failed = |input: &str| {
            Selector::parse(input)
                .unwrap()
                .failed_term(&disk)
                .map(str::to_owned)
        };
        let good = "Serial=s3z9*, model=Samsung_SSD 860,wwn=naa.5002538E40A1B2C3,path=pci-*-ata-2,path=/dev/sdb,transport!=usb,rotational=0,size=480GB,size>480G,size<=448GiB,largest";
        assert_eq!(failed(good), None);
        for bad in [
            "serial=S3Z9",
            "size=480GiB",
            "size<480G",
            "rotational=true",
            "transport!=sata",
            "wwn=0x6*",
        ] {
            assert_eq!(failed(bad).as_deref(), Some(bad));
        }
        for malformed in [
            "serail=x",
            "size>big",
            "model>a",
            "serial=",
            "a,b",
            "smallest,largest",
            "size=-1",
            "size!5",
        ] {
            assert!(Selector::parse(malformed).is_err(), "{malformed}");
        }
    }
}
