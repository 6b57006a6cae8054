//! The keys that `glowplug-server rotate` replaces, and the phases in which it does so.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyKind {
    Ca,
    EtcdCa,
    ServerCa,
    FrontProxyCa,
    ServiceAccountKey,
    EncryptionKey,
}

impl KeyKind {
    pub const ALL: [Self; 6] = [
        Self::Ca,
        Self::EtcdCa,
        Self::ServerCa,
        Self::FrontProxyCa,
        Self::ServiceAccountKey,
        Self::EncryptionKey,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ca => "ca",
            Self::EtcdCa => "etcd-ca",
            Self::ServerCa => "server-ca",
            Self::FrontProxyCa => "front-proxy-ca",
            Self::ServiceAccountKey => "service-account-key",
            Self::EncryptionKey => "encryption-key",
        }
    }

    /// Whether workers need turns too, and not only controllers.
    pub fn concerns_workers(self) -> bool {
        matches!(self, Self::Ca | Self::ServerCa)
    }

    /// Whether a running pod may keep something that depends on this key: the CA that it trusts, or
    /// its token.
    pub fn concerns_pods(self) -> bool {
        matches!(self, Self::Ca | Self::ServiceAccountKey)
    }

    /// Says what happens to this key in a phase.
    pub fn effect(self, phase: Phase) -> &'static str {
        match (self, phase) {
            (Self::Ca, Phase::Trust) => "nodes, API servers and new pods also trust the new CA",
            (Self::Ca, Phase::Use) => {
                "every node gets new keys and certificates; old kubeconfigs and pods still work"
            }
            (Self::Ca, Phase::Drop) => "old certificates and kubeconfigs are refused",
            (Self::EtcdCa, Phase::Trust) => "etcd and the API servers also trust the new CA",
            (Self::EtcdCa, Phase::Use) => "etcd and the API servers get new keys and certificates",
            (Self::EtcdCa, Phase::Drop) => "old members and clients are refused",
            (Self::ServerCa, Phase::Trust) => "nodes also pin the new CA",
            (Self::ServerCa, Phase::Use) => "the server's certificate is valid under both CAs",
            (Self::ServerCa, Phase::Drop) => "nodes refuse a server with the old CA",
            (Self::FrontProxyCa, Phase::Trust) => {
                "API servers also trust the new CA, and publish it to aggregated APIs"
            }
            (Self::FrontProxyCa, Phase::Use) => "API servers present the new client certificate",
            (Self::FrontProxyCa, Phase::Drop) => "the old client certificate is refused",
            (Self::ServiceAccountKey, Phase::Trust) => {
                "API servers also accept the new key's tokens"
            }
            (Self::ServiceAccountKey, Phase::Use) => {
                "the new key signs, and token Secrets get new tokens"
            }
            (Self::ServiceAccountKey, Phase::Drop) => "old tokens are refused",
            (Self::EncryptionKey, Phase::Trust) => "API servers can also read with the new key",
            (Self::EncryptionKey, Phase::Use) => {
                "every Secret is rewritten, until a scan of etcd finds none with an old key"
            }
            (Self::EncryptionKey, Phase::Drop) => {
                "controllers lose the old key; the server keeps it for old snapshots"
            }
        }
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

pub fn list(keys: &[KeyKind], separator: &str) -> String {
    Vec::from_iter(keys.iter().map(|key| key.name())).join(separator)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Trust,
    Use,
    Drop,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Trust, Self::Use, Self::Drop];

    pub fn number(self) -> usize {
        self as usize + 1
    }

    pub fn next(self) -> Option<Self> {
        Self::ALL.get(self.number()).copied()
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = match self {
            Self::Trust => "trust the new",
            Self::Use => "use the new",
            Self::Drop => "drop the old",
        };
        write!(out, "phase {} of 3, {title}", self.number())
    }
}
