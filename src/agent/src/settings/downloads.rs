//! The programs that Flatcar does not ship, and where a node downloads them from.

use anyhow::{Context, Result, bail};

use glowplug_base::fetch::{Fetcher, Location, Url, web_url};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::defaults::Baseline;

use crate::systemd::units::{self, Unit};

/// The file that records which download each installed program came from. It maps the program's key
/// to the download's `cache_path`.
pub const INSTALLED_PATH: &str = "/etc/glowplug/programs.json";
pub const MAX_SUMS_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Kubelet,
    Cni,
    Etcd,
}

impl Program {
    pub const ALL: [Self; 3] = [Self::Kubelet, Self::Cni, Self::Etcd];

    pub fn key(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::Cni => "cni",
            Self::Etcd => "etcd",
        }
    }

    /// Returns the download's path on a node and, for an archive, the unit that unpacks it.
    pub fn destination(self) -> (&'static str, Option<Unit>) {
        match self {
            Self::Kubelet => ("/opt/bin/kubelet", None),
            Self::Cni => ("/opt/downloads/cni.tar.gz", Some(units::UNPACK_CNI)),
            Self::Etcd => ("/opt/downloads/etcd.tar.gz", Some(units::UNPACK_ETCD)),
        }
    }
}

#[derive(Clone)]
pub struct Download {
    pub program: Program,
    pub url: Url,
    pub checksum: Checksum,
    /// The path relative to Matchbox's assets folder. Each version has a different path, so that a
    /// cache can hold several versions.
    pub cache_path: String,
    /// The version of the official release, or `None` if the user gave a custom URL.
    official_version: Option<String>,
}

#[derive(Clone)]
pub enum Checksum {
    /// A hash in Ignition's format, such as `sha256-HEX`.
    Hash(String),
    /// The URL of the upstream project's SHA-256 checksum file, which Ignition cannot use directly.
    Published(Url),
}

impl Download {
    pub fn is_for(&self, is_controller: bool) -> bool {
        is_controller || self.program != Program::Etcd
    }

    /// Returns the download for `architecture`. A custom download is returned unchanged, because it
    /// is assumed to suit the machine that it is configured for.
    pub fn for_architecture(&self, architecture: Architecture) -> Self {
        // `read` has made the download for this program's own architecture.
        let is_foreign = architecture != Architecture::NATIVE;
        let version = self.official_version.as_deref().filter(|_| is_foreign);
        let official = version.and_then(|version| official(self.program, version, architecture));
        official.unwrap_or_else(|| self.clone())
    }

    /// Returns the download's hash in Ignition's format, fetching the published checksums if
    /// needed.
    pub fn hash(&self, fetcher: &Fetcher) -> Result<String> {
        match &self.checksum {
            Checksum::Hash(hash) => Ok(hash.clone()),
            Checksum::Published(checksums) => look_up_hash(fetcher, &self.url, checksums),
        }
    }
}

/// Fetches the file `checksums`, and returns the hash that it lists for the download at `url`.
pub fn look_up_hash(fetcher: &Fetcher, url: &Url, checksums: &Url) -> Result<String> {
    let sums = fetcher.read(&Location::Url(checksums.clone()), MAX_SUMS_BYTES)?;
    let name = Location::Url(url.clone()).file_name();
    published_hash(text::decode(&sums)?, &name)
        .with_context(|| format!("{checksums} has no checksum for {name}"))
}

pub fn read(fields: &mut Fields<'_>, baseline: &Baseline) -> Vec<Download> {
    let read_custom = |field: Field<'_>| {
        field.fields(|fields| {
            Program::ALL.map(|program| {
                fields
                    .get(program.key())?
                    .fields(|fields| custom_download(program, fields))
            })
        })
    };
    let custom = fields.get("downloads").map(read_custom).unwrap_or_default();
    let etcd = fields.parse("etcd_version", super::versions::version);
    let (kubernetes, defaults) = (baseline.kubernetes_version.as_str(), baseline.defaults);
    let version = |program| match program {
        Program::Kubelet => kubernetes,
        Program::Cni => defaults.cni_version(),
        Program::Etcd => etcd.as_deref().unwrap_or(defaults.etcd_version(kubernetes)),
    };
    let official = |program| official(program, version(program), Architecture::NATIVE);
    Program::ALL
        .into_iter()
        .zip(custom)
        .filter_map(|(program, custom)| custom.or_else(|| official(program)))
        .collect()
}

pub fn url_and_hash(fields: &mut Fields<'_>) -> Option<(Url, String)> {
    let url = fields.require("url").and_then(|field| field.parse(web_url));
    let hash = fields.require("hash")?.parse(parse_hash)?;
    Some((url?, hash))
}

fn custom_download(program: Program, fields: &mut Fields<'_>) -> Option<Download> {
    let (url, hash) = url_and_hash(fields)?;
    let cache_path = format!(
        "downloads/{0}/{1}/{0}",
        program.key(),
        &hash["sha256-".len()..][..16]
    );
    Some(Download {
        program,
        url,
        checksum: Checksum::Hash(hash),
        cache_path,
        official_version: None,
    })
}

fn official(program: Program, version: &str, architecture: Architecture) -> Option<Download> {
    let architecture_name = architecture.short_name();
    let (folder, name) = match program {
        Program::Kubelet => (
            format!("https://dl.k8s.io/release/{version}/bin/linux/{architecture_name}"),
            "kubelet".to_owned(),
        ),
        Program::Cni => (
            format!("https://github.com/containernetworking/plugins/releases/download/{version}"),
            format!("cni-plugins-linux-{architecture_name}-{version}.tgz"),
        ),
        Program::Etcd => (
            format!("https://github.com/etcd-io/etcd/releases/download/{version}"),
            format!("etcd-{version}-linux-{architecture_name}.tar.gz"),
        ),
    };
    let sums = if program == Program::Etcd {
        "SHA256SUMS".to_owned()
    } else {
        format!("{name}.sha256")
    };
    let url = |name: &str| Url::parse(&format!("{folder}/{name}")).ok();
    Some(Download {
        program,
        url: url(&name)?,
        checksum: Checksum::Published(url(&sums)?),
        cache_path: match (program, architecture) {
            // Only the kubelet's file name does not include the architecture.
            (Program::Kubelet, Architecture::Aarch64) => {
                format!("downloads/kubelet/{version}/{architecture_name}/{name}")
            }
            _ => format!("downloads/{}/{version}/{name}", program.key()),
        },
        official_version: Some(version.to_owned()),
    })
}

fn parse_hash(input: &str) -> Result<String> {
    let lower = input.to_lowercase();
    let (algorithm, digits) = lower.split_once(['-', ':']).unwrap_or(("", &lower));
    match (algorithm, hex::decode(digits).map(|bytes| bytes.len())) {
        ("" | "sha256", Ok(32)) => Ok(format!("sha256-{digits}")),
        ("" | "sha512", Ok(64)) => Ok(format!("sha512-{digits}")),
        _ => bail!("expected sha256- and 64 hex digits, or sha512- and 128"),
    }
}

/// Finds the hash of the file `name` in `sums`, which is either sha256sum's output or a single
/// checksum without a name.
pub fn published_hash(sums: &str, name: &str) -> Option<String> {
    let is_for_file = |line: &&str| {
        line.split_whitespace()
            .nth(1)
            .is_none_or(|listed| listed.trim_start_matches('*').rsplit('/').next() == Some(name))
    };
    sums.lines()
        .filter(is_for_file)
        .find_map(|line| parse_hash(line.split_whitespace().next()?).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_with_or_without_a_file_name() {
        let (expected, other) = ("a".repeat(64), "b".repeat(64));
        for sums in [
            expected.clone(),
            format!("{other}  etcd.zip\n\n{expected} *./etcd.tar.gz\r\n"),
        ] {
            assert_eq!(
                published_hash(&sums, "etcd.tar.gz"),
                Some(format!("sha256-{expected}"))
            );
        }
        assert_eq!(
            published_hash(&format!("{other}  etcd.zip"), "etcd.tar.gz"),
            None
        );
    }
}
