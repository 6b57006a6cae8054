//! The settings that choose an issuer and the CA to expect from it. This is the only file that
//! lists every kind of issuer.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use glowplug_base::fetch::{MAX_CA_BYTES, Url};
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::pins;
use glowplug_base::sys::files;
use glowplug_base::yaml::{Field, Fields};

use crate::issuer::cfssl;
use crate::issuer::cfssl::settings::Cfssl;
use crate::issuer::server;
use crate::issuer::{Caller, Issuer};

#[derive(Clone)]
pub struct IssuerSettings {
    kind: IssuerKind,
    /// A file of CAs to trust. CAs whose digests are in `ca_digests` are trusted too.
    ca_file: Option<PathBuf>,
    pub ca_digests: Vec<String>,
}

#[derive(Clone)]
enum IssuerKind {
    Cfssl(Box<Cfssl>),
    Server(server::Settings),
}

/// Reads the settings for one kind of issuer, and the digests that pin its CA.
type ReadKind = fn(&mut Fields<'_>) -> (IssuerKind, Vec<String>);

/// The settings keys that configure an issuer.
const KINDS: [(&str, Purpose, ReadKind); 3] = [
    ("cfssl", Purpose::Cluster, read_cfssl),
    ("etcd_cfssl", Purpose::Etcd, read_cfssl),
    // Here `ca_sha256` pins the server's TLS CA, not the cluster's CA. The node then trusts the
    // cluster CA that the pinned server sends, until a rotation pins that too.
    ("server", Purpose::Cluster, |fields| {
        (
            IssuerKind::Server(server::Settings::read(fields)),
            pins::digests(fields, "cluster_ca_sha256"),
        )
    }),
];

fn read_cfssl(fields: &mut Fields<'_>) -> (IssuerKind, Vec<String>) {
    (
        IssuerKind::Cfssl(Cfssl::read(fields).into()),
        pins::digests(fields, "ca_sha256"),
    )
}

/// Which set of certificates an issuer signs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Cluster,
    Etcd,
}

/// The section of a settings file that configures an issuer.
pub struct IssuerSection<'a> {
    pub field: Field<'a>,
    read_kind: ReadKind,
}

impl<'a> IssuerSection<'a> {
    pub fn find(fields: &mut Fields<'a>, purpose: Purpose) -> Option<Self> {
        let mut sections = KINDS
            .into_iter()
            .filter(|kind| kind.1 == purpose)
            .filter_map(|(key, _, read_kind)| Some((key, fields.get(key)?, read_kind)));
        let (first, field, read_kind) = sections.next()?;
        for (key, other, _) in sections {
            other.reject(format_args!("give {first} or {key}, not both"));
        }
        Some(Self { field, read_kind })
    }

    pub fn read(&self) -> IssuerSettings {
        self.field.fields(|fields| {
            let (kind, ca_digests) = (self.read_kind)(fields);
            IssuerSettings {
                kind,
                ca_file: fields.parse("ca_file", |input| Ok(input.into())),
                ca_digests,
            }
        })
    }
}

impl IssuerSettings {
    /// Returns the issuer that stands for glowplug-server itself, when the server reads its own
    /// cluster file.
    pub fn this_server() -> Self {
        Self {
            kind: IssuerKind::Server(server::Settings::default()),
            ca_file: None,
            ca_digests: Vec::new(),
        }
    }

    /// Whether the issuer is glowplug-server, which also stores the controllers' secrets and
    /// receives a report of each run.
    pub fn is_server(&self) -> bool {
        self.server().is_some()
    }

    pub fn server(&self) -> Option<&server::Settings> {
        match &self.kind {
            IssuerKind::Server(settings) => Some(settings),
            IssuerKind::Cfssl(_) => None,
        }
    }

    /// Returns the server URLs in the settings. URLs in cfssl's `config_file` are not included.
    pub fn urls(&self) -> &[Url] {
        match &self.kind {
            IssuerKind::Cfssl(settings) => &settings.servers,
            IssuerKind::Server(settings) => settings.url.as_slice(),
        }
    }

    /// Returns the settings for this issuer's separate etcd CA. Only glowplug-server has one.
    pub fn for_etcd(&self) -> Option<Self> {
        let IssuerKind::Server(mut settings) = self.kind.clone() else {
            return None;
        };
        settings.is_for_etcd = true;
        Some(Self {
            ca_digests: settings.etcd_ca_digests.clone(),
            kind: IssuerKind::Server(settings),
            ..self.clone()
        })
    }

    /// Returns the key digests of the CAs that a rotation has given the node, with the one that signs
    /// first. The node must trust exactly these.
    pub fn rotated_cas(&self) -> &[String] {
        match self.is_server() {
            true => &self.ca_digests,
            false => &[],
        }
    }

    /// Reads the CAs in `ca_file`.
    pub fn read_ca_file(&self) -> Result<Vec<Authority>> {
        self.ca_file.as_ref().map_or(Ok(Vec::new()), |path| {
            files::read(path, MAX_CA_BYTES)
                .and_then(|bundle| Authority::parse_all(&bundle))
                .with_context(|| format!("the ca_file {}", path.display()))
        })
    }

    /// Creates a client for the issuer. If `timeout` is zero, each server is tried once, for one
    /// second.
    pub fn connect(
        &self,
        timeout: Duration,
        caller: impl FnOnce() -> Result<Caller>,
    ) -> Result<Box<dyn Issuer>> {
        Ok(match &self.kind {
            IssuerKind::Cfssl(settings) => Box::new(cfssl::Signer::new(settings, timeout)?),
            IssuerKind::Server(settings) => {
                Box::new(server::Client::new(settings, timeout, caller()?)?)
            }
        })
    }

    /// Whether the settings alone show that both issuers use the same CA.
    pub fn shares_signer_with(&self, other: &Self) -> bool {
        match (&self.kind, &other.kind) {
            (IssuerKind::Cfssl(cfssl_settings), IssuerKind::Cfssl(other)) => {
                cfssl_settings.shares_signer_with(other)
            }
            _ => false,
        }
    }
}
