//! How the kubelet gets its certificates: from an issuer, or by TLS bootstrap.

use std::path::PathBuf;

use anyhow::Result;

use glowplug_base::yaml::{self, Content, Field};
use glowplug_cluster::kube::kubeconfig::Bootstrap;
use glowplug_cluster::kube::kubelet::Enrolment;

use crate::issuer::settings::IssuerSettings;

pub enum Credentials {
    Issuer {
        server: String,
        signer: Box<IssuerSettings>,
    },
    /// The kubelet uses TLS bootstrap. If `server` is set, it replaces the server in the
    /// kubeconfig.
    Bootstrap {
        server: Option<String>,
        kubeconfig: BootstrapSource,
    },
}

pub enum BootstrapSource {
    Inline(Bootstrap),
    File(PathBuf),
}

impl Credentials {
    /// The API server's URL, unless only a bootstrap kubeconfig knows it.
    pub fn api_url(&self) -> Option<&str> {
        match self {
            Self::Issuer { server, .. } => Some(server),
            Self::Bootstrap { server, .. } => server.as_deref(),
        }
    }

    pub fn signer(&self) -> Option<&IssuerSettings> {
        match self {
            Self::Issuer { signer, .. } => Some(signer),
            Self::Bootstrap { .. } => None,
        }
    }

    /// Whether glowplug-server issues the kubelet's certificates.
    pub fn has_server(&self) -> bool {
        matches!(self, Self::Issuer { signer, .. } if signer.is_server())
    }

    /// Requires exactly one of `issuer` and `kubeconfig`. If both or neither are set, the error is
    /// reported against `document`.
    pub(super) fn read(
        document: &Field<'_>,
        issuer: Option<IssuerSettings>,
        kubeconfig: Option<Field<'_>>,
        server: Option<String>,
    ) -> Option<Self> {
        match (issuer, kubeconfig) {
            (Some(issuer), None) => Some(Self::Issuer {
                signer: Box::new(issuer),
                server: server?,
            }),
            (None, Some(kubeconfig)) => Some(Self::Bootstrap {
                server,
                kubeconfig: kubeconfig.check(bootstrap_source(&kubeconfig))?,
            }),
            (Some(_), Some(_)) => {
                document.reject("give cfssl or kubeconfig, not both; server cannot be combined with kubeconfig either");
                None
            }
            (None, None) => {
                document.reject(
                    "cfssl is missing; set cfssl.servers, or instead set server (for glowplug-server) or kubeconfig (for Typhoon's TLS bootstrap)",
                );
                None
            }
        }
    }

    pub(super) fn enrolment(&self) -> Enrolment {
        match self {
            Self::Issuer { .. } => Enrolment::Files,
            Self::Bootstrap { .. } => Enrolment::TlsBootstrap,
        }
    }
}

fn bootstrap_source(field: &Field<'_>) -> Result<BootstrapSource> {
    match &field.node.content {
        Content::Scalar { text, .. } if text.starts_with('/') && !text.trim().contains('\n') => {
            Ok(BootstrapSource::File(text.trim().into()))
        }
        Content::Scalar { text, .. } => bootstrap(text).map(BootstrapSource::Inline),
        _ => Bootstrap::new(field.node.to_json_texts()).map(BootstrapSource::Inline),
    }
}

pub fn bootstrap(text: &str) -> Result<Bootstrap> {
    Bootstrap::new(yaml::parse(text)?.to_json_texts())
}
