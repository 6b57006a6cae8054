//! The programs that Flatcar lacks, and where a node gets them.

use anyhow::{Context, Result, bail};

use glowplug_base::fetch::{Fetcher, Location, Url, web_url};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::defaults::Baseline;

use crate::systemd::units::{self, Unit};

/// Which download each program came from, as its `cache_path` by its key.
pub const INSTALLED_PATH: &str = "/etc/glowplug/programs.json";
const MAX_SUMS_BYTES: u64 = 1 << 20;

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

    /// Where a node puts the download, and the unit that unpacks it if it is an archive.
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
    pub proof: Proof,
    /// Under Matchbox's assets. It differs for each version, so that a cache can hold several.
    pub cache_path: String,
    /// None for the user's own.
    official_version: Option<String>,
}

#[derive(Clone)]
pub enum Proof {
    /// In Ignition's form.
    Hash(String),
    /// The makers' list of SHA-256 sums, which Ignition cannot use.
    Published(Url),
}

impl Download {
    pub fn is_for(&self, is_controller: bool) -> bool {
        is_controller || self.program != Program::Etcd
    }

    /// The user's own is taken to be for the machine that it is given to.
    pub fn on(&self, architecture: Architecture) -> Self {
        let version = self.official_version.as_deref();
        let official = version.and_then(|version| official(self.program, version, architecture));
        official.unwrap_or_else(|| self.clone())
    }

    /// In Ignition's form.
    pub fn hash(&self, fetcher: &Fetcher) -> Result<String> {
        match &self.proof {
            Proof::Hash(hash) => Ok(hash.clone()),
            Proof::Published(url) => {
                let sums = fetcher.read(&Location::Url(url.clone()), MAX_SUMS_BYTES)?;
                let name = Location::Url(self.url.clone()).file_name();
                published_hash(text::decode(&sums)?, &name)
                    .with_context(|| format!("{url} has no sum for it"))
            }
        }
    }
}

pub fn read(fields: &mut Fields<'_>, baseline: &Baseline) -> Vec<Download> {
    let own = |field: Field<'_>| {
        field.fields(|fields| {
            Program::ALL.map(|program| {
                fields
                    .get(program.key())?
                    .fields(|fields| given(program, fields))
            })
        })
    };
    let own = fields.get("downloads").map(own).unwrap_or_default();
    let etcd = fields.parse("etcd_version", super::versions::version);
    let (kubernetes, defaults) = (baseline.kubernetes_version.as_str(), baseline.defaults);
    let version = |program| match program {
        Program::Kubelet => kubernetes,
        Program::Cni => defaults.cni_version(),
        Program::Etcd => etcd.as_deref().unwrap_or(defaults.etcd_version(kubernetes)),
    };
    let official = |program| official(program, version(program), Architecture::OWN);
    Program::ALL
        .into_iter()
        .zip(own)
        .filter_map(|(program, own)| own.or_else(|| official(program)))
        .collect()
}

pub fn url_and_hash(fields: &mut Fields<'_>) -> Option<(Url, String)> {
    let url = fields.require("url").and_then(|field| field.parse(web_url));
    let hash = fields.require("hash")?.parse(hash)?;
    Some((url?, hash))
}

fn given(program: Program, fields: &mut Fields<'_>) -> Option<Download> {
    let (url, hash) = url_and_hash(fields)?;
    let cache_path = format!(
        "downloads/{0}/{1}/{0}",
        program.key(),
        &hash["sha256-".len()..][..16]
    );
    Some(Download {
        program,
        url,
        proof: Proof::Hash(hash),
        cache_path,
        official_version: None,
    })
}

fn official(program: Program, version: &str, architecture: Architecture) -> Option<Download> {
    let machine = architecture.short_name();
    let (folder, name) = match program {
        Program::Kubelet => (
            format!("https://dl.k8s.io/release/{version}/bin/linux/{machine}"),
            "kubelet".to_owned(),
        ),
        Program::Cni => (
            format!("https://github.com/containernetworking/plugins/releases/download/{version}"),
            format!("cni-plugins-linux-{machine}-{version}.tgz"),
        ),
        Program::Etcd => (
            format!("https://github.com/etcd-io/etcd/releases/download/{version}"),
            format!("etcd-{version}-linux-{machine}.tar.gz"),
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
        proof: Proof::Published(url(&sums)?),
        cache_path: match (program, architecture) {
            // The others' names tell their architecture.
            (Program::Kubelet, Architecture::Aarch64) => {
                format!("downloads/kubelet/{version}/{machine}/{name}")
            }
            _ => format!("downloads/{}/{version}/{name}", program.key()),
        },
        official_version: Some(version.to_owned()),
    })
}

fn hash(written: &str) -> Result<String> {
    let lower = written.to_lowercase();
    let (kind, digits) = lower.split_once(['-', ':']).unwrap_or(("", &lower));
    match (kind, hex::decode(digits).map(|bytes| bytes.len())) {
        ("" | "sha256", Ok(32)) => Ok(format!("sha256-{digits}")),
        ("" | "sha512", Ok(64)) => Ok(format!("sha512-{digits}")),
        _ => bail!("expected sha256- and 64 hex digits, or sha512- and 128"),
    }
}

/// From lines as sha256sum writes them, or from a bare sum.
fn published_hash(sums: &str, name: &str) -> Option<String> {
    let is_ours = |line: &&str| {
        line.split_whitespace()
            .nth(1)
            .is_none_or(|listed| listed.trim_start_matches('*').rsplit('/').next() == Some(name))
    };
    sums.lines()
        .filter(is_ours)
        .find_map(|line| hash(line.split_whitespace().next()?).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_found_bare_or_by_its_name() {
        let (ours, other) = ("a".repeat(64), "b".repeat(64));
        for sums in [
            ours.clone(),
            format!("{other}  etcd.zip\n\n{ours} *./etcd.tar.gz\r\n"),
        ] {
            assert_eq!(
                published_hash(&sums, "etcd.tar.gz"),
                Some(format!("sha256-{ours}"))
            );
        }
        assert_eq!(
            published_hash(&format!("{other}  etcd.zip"), "etcd.tar.gz"),
            None
        );
    }
}
