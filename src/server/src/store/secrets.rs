//! The CAs' certificates and keys, and the secrets that controllers share, by their file names.

use anyhow::{Context, Result};

use glowplug_agent::issuer::settings::Purpose;
use glowplug_base::pki::leaf::Pair;

use super::{Db, execute, missing, query_one};

/// A CA that the server can hold.
#[derive(Clone, Copy)]
pub enum CaName {
    Cluster,
    Etcd,
    /// Signs only the server's TLS certificate, so that no node can pose as the server.
    Server,
    /// The server has this CA's key only if it was imported.
    FrontProxy,
}

impl From<Purpose> for CaName {
    fn from(purpose: Purpose) -> Self {
        match purpose {
            Purpose::Cluster => Self::Cluster,
            Purpose::Etcd => Self::Etcd,
        }
    }
}

impl std::fmt::Display for CaName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Cluster => "ca",
            Self::Etcd => "etcd-ca",
            Self::Server => "server-ca",
            Self::FrontProxy => "proxy-ca",
        })
    }
}

impl CaName {
    pub fn certificate_file(self) -> String {
        format!("{self}.pem")
    }

    pub fn key_file(self) -> String {
        format!("{self}-key.pem")
    }
}

pub fn get(db: &Db, name: &str) -> Result<Option<String>> {
    let sql = "SELECT contents FROM secrets WHERE name = ?";
    query_one(db, sql, [name], |row| row.get(0))
}

pub fn has(db: &Db, name: &str) -> Result<bool> {
    Ok(get(db, name)?.is_some())
}

pub fn is_empty(db: &Db) -> Result<bool> {
    Ok(query_one(db, "SELECT 1 FROM secrets LIMIT 1", [], |_| Ok(()))?.is_none())
}

pub fn require(db: &Db, name: &str) -> Result<String> {
    get(db, name)?.with_context(|| missing(name))
}

pub fn set(db: &Db, name: &str, contents: &str) -> Result<()> {
    execute(db, "REPLACE INTO secrets VALUES (?, ?)", [name, contents]).map(drop)
}

pub fn remove(db: &Db, name: &str) -> Result<()> {
    execute(db, "DELETE FROM secrets WHERE name = ?", [name]).map(drop)
}

/// Returns None unless both the CA's certificate and its key are stored.
pub fn ca(db: &Db, name: CaName) -> Result<Option<Pair>> {
    let certificate = get(db, &name.certificate_file())?;
    let key = get(db, &name.key_file())?;
    Ok(certificate.zip(key).map(|(certificate, key)| Pair {
        certificate: certificate.into_bytes(),
        key: key.into_bytes(),
    }))
}

pub fn set_ca(db: &Db, name: CaName, pair: &Pair) -> Result<()> {
    set(
        db,
        &name.certificate_file(),
        str::from_utf8(&pair.certificate)?,
    )?;
    set(db, &name.key_file(), str::from_utf8(&pair.key)?)
}
