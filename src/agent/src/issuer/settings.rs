//! Which issuer signs, and which CA to expect behind it. Every kind of issuer is listed here alone.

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
    /// The CAs to accept: those in this file, and those with these digests.
    ca_file: Option<PathBuf>,
    pub ca_digests: Vec<String>,
}

#[derive(Clone)]
enum IssuerKind {
    Cfssl(Box<Cfssl>),
    Server(server::Settings),
}

/// Also returns the digests that pin the CA.
type ReadKind = fn(&mut Fields<'_>) -> (IssuerKind, Vec<String>);

/// The keys of a settings file that name an issuer.
const KINDS: [(&str, Purpose, ReadKind); 3] = [
    ("cfssl", Purpose::Cluster, read_cfssl),
    ("etcd_cfssl", Purpose::Etcd, read_cfssl),
    // Its `ca_sha256` pins the server, whose word on the cluster's CA can then be taken.
    ("server", Purpose::Cluster, |fields| {
        (
            IssuerKind::Server(server::Settings::read(fields)),
            Vec::new(),
        )
    }),
];

fn read_cfssl(fields: &mut Fields<'_>) -> (IssuerKind, Vec<String>) {
    (
        IssuerKind::Cfssl(Cfssl::read(fields).into()),
        pins::digests(fields),
    )
}

/// Whose certificates an issuer signs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Cluster,
    Etcd,
}

/// The part of a settings file that names an issuer.
pub struct IssuerSection<'a> {
    pub field: Field<'a>,
    read_kind: ReadKind,
}

impl<'a> IssuerSection<'a> {
    pub fn find(fields: &mut Fields<'a>, purpose: Purpose) -> Option<Self> {
        let mut given = KINDS
            .into_iter()
            .filter(|kind| kind.1 == purpose)
            .filter_map(|(key, _, read_kind)| Some((key, fields.get(key)?, read_kind)));
        let (first, field, read_kind) = given.next()?;
        for (key, other, _) in given {
            other.reject(format_args!("give {first} or {key}, not both"));
        }
        Some(Self { field, read_kind })
    }

    pub fn read(&self) -> IssuerSettings {
        self.field.fields(|fields| {
            let (kind, ca_digests) = (self.read_kind)(fields);
            IssuerSettings {
                kind,
                ca_file: fields.parse("ca_file", |written| Ok(written.into())),
                ca_digests,
            }
        })
    }
}

impl IssuerSettings {
    /// glowplug-server, as its own cluster file sees it.
    pub fn this_server() -> Self {
        Self {
            kind: IssuerKind::Server(server::Settings::default()),
            ca_file: None,
            ca_digests: Vec::new(),
        }
    }

    /// glowplug-server also holds the controllers' secrets, and likes to hear of each run.
    pub fn is_server(&self) -> bool {
        self.server().is_some()
    }

    pub fn server(&self) -> Option<&server::Settings> {
        match &self.kind {
            IssuerKind::Server(settings) => Some(settings),
            IssuerKind::Cfssl(_) => None,
        }
    }

    /// Those that the settings themselves name.
    pub fn urls(&self) -> &[Url] {
        match &self.kind {
            IssuerKind::Cfssl(settings) => &settings.servers,
            IssuerKind::Server(settings) => settings.url.as_slice(),
        }
    }

    /// The same issuer's CA for etcd, if it has one.
    pub fn for_etcd(&self) -> Option<Self> {
        let IssuerKind::Server(mut settings) = self.kind.clone() else {
            return None;
        };
        settings.is_for_etcd = true;
        Some(Self {
            kind: IssuerKind::Server(settings),
            ..self.clone()
        })
    }

    /// The CAs in `ca_file`.
    pub fn pinned(&self) -> Result<Vec<Authority>> {
        self.ca_file.as_ref().map_or(Ok(Vec::new()), |path| {
            files::read(path, MAX_CA_BYTES)
                .and_then(|bundle| Authority::parse_all(&bundle))
                .with_context(|| format!("the ca_file {}", path.display()))
        })
    }

    /// With no `timeout`, each of its servers gets one try of a second.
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

    /// Whether the two surely reach one CA.
    pub fn shares_signer_with(&self, other: &Self) -> bool {
        match (&self.kind, &other.kind) {
            (IssuerKind::Cfssl(own), IssuerKind::Cfssl(other)) => own.shares_signer_with(other),
            _ => false,
        }
    }
}
