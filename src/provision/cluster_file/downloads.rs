//! The programs that Flatcar lacks, and where a node gets them.

use anyhow::{Result, bail};

use crate::fetch::{Url, web_url};
use crate::systemd::units::{self, Unit};
use crate::yaml::{Field, Fields};

const CNI_VERSION: &str = "v1.8.0";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Kubelet,
    Cni,
    Etcd,
}

impl Program {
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
}

#[derive(Clone)]
pub enum Proof {
    /// In Ignition's form.
    Hash(String),
    /// The makers' list of SHA-256 sums, which only `mirror` can fetch.
    Published(Url),
}

pub fn read(fields: &mut Fields<'_>, kubernetes_version: &str) -> Vec<Download> {
    const ALL: [Program; 3] = [Program::Kubelet, Program::Cni, Program::Etcd];
    let own = |field: Field<'_>| {
        field.fields(|fields| {
            ALL.map(|program| {
                fields
                    .get(program.key())?
                    .fields(|fields| given(program, fields))
            })
        })
    };
    let own = fields.get("downloads").map(own).unwrap_or_default();
    ALL.into_iter()
        .zip(own)
        .filter_map(|(program, own)| own.or_else(|| official(program, kubernetes_version)))
        .collect()
}

fn given(program: Program, fields: &mut Fields<'_>) -> Option<Download> {
    let url = fields.require("url").and_then(|field| field.parse(web_url));
    let hash = fields.require("hash")?.parse(hash)?;
    let cache_path = format!(
        "downloads/{0}/{1}/{0}",
        program.key(),
        &hash["sha256-".len()..][..16]
    );
    Some(Download {
        program,
        url: url?,
        proof: Proof::Hash(hash),
        cache_path,
    })
}

fn official(program: Program, kubernetes_version: &str) -> Option<Download> {
    let minor: u16 = kubernetes_version.split('.').nth(1)?.parse().ok()?;
    let etcd_version = if minor >= 34 { "v3.6.5" } else { "v3.5.21" };
    let (version, folder, name) = match program {
        Program::Kubelet => (
            kubernetes_version,
            format!("https://dl.k8s.io/release/{kubernetes_version}/bin/linux/amd64"),
            "kubelet".to_owned(),
        ),
        Program::Cni => (
            CNI_VERSION,
            format!(
                "https://github.com/containernetworking/plugins/releases/download/{CNI_VERSION}"
            ),
            format!("cni-plugins-linux-amd64-{CNI_VERSION}.tgz"),
        ),
        Program::Etcd => (
            etcd_version,
            format!("https://github.com/etcd-io/etcd/releases/download/{etcd_version}"),
            format!("etcd-{etcd_version}-linux-amd64.tar.gz"),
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
        cache_path: format!("downloads/{}/{version}/{name}", program.key()),
    })
}

pub fn hash(written: &str) -> Result<String> {
    let lower = written.to_lowercase();
    let (kind, digits) = lower.split_once(['-', ':']).unwrap_or(("", &lower));
    match (kind, hex::decode(digits).map(|bytes| bytes.len())) {
        ("" | "sha256", Ok(32)) => Ok(format!("sha256-{digits}")),
        ("" | "sha512", Ok(64)) => Ok(format!("sha512-{digits}")),
        _ => bail!("expected sha256- and 64 hex digits, or sha512- and 128"),
    }
}
