//! TLS client settings. `Anchors` says which servers a client trusts.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};

use super::pem::{self, MAX_CA_BYTES};
use crate::hash::sha256_digits;
use crate::sys::{files, threads};

/// A client certificate chain and its key, for servers that ask for one.
pub struct Identity(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

impl Clone for Identity {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone_key())
    }
}

impl Identity {
    pub fn parse(certificate: &[u8], key: &[u8]) -> Result<Self> {
        let key = pem::private_key(key).context("the key is not a PEM private key")?;
        Ok(Self(pem::certificates(certificate)?, key))
    }
}

/// Which CAs may vouch for a server.
#[derive(Clone, Debug, Default)]
pub enum Anchors {
    /// The built-in roots, the system's roots, and any that the user adds.
    #[default]
    Public,
    /// Only a CA whose public key or certificate has one of these SHA-256 digests.
    Pinned(Vec<String>),
    /// Only the added CAs. The certificate must have this name, whatever host the URL has.
    PrivateFor(ServerName<'static>),
    /// No CA. The server's own certificate, or its public key, must have this SHA-256 digest. Its
    /// names and dates are not checked.
    Certificate(String),
}

pub fn client_config(
    extra_cas: &[CertificateDer<'static>],
    anchors: &Anchors,
    identity: Option<&Identity>,
) -> Result<ClientConfig> {
    configure(extra_cas, anchors, identity, None)
}

/// Returns the certificate that a server presents for `name`, whether or not it is trusted. The
/// handshake is aborted once the certificate arrives.
pub fn served_certificate(
    address: SocketAddr,
    name: &str,
    deadline: Duration,
) -> Option<CertificateDer<'static>> {
    let (capture, captured) = crossbeam_channel::unbounded();
    let config = configure(&[], &Anchors::Public, None, Some(capture)).ok()?;
    let mut socket = TcpStream::connect_timeout(&address, deadline).ok()?;
    socket.set_read_timeout(Some(deadline)).ok()?;
    let mut client = ClientConnection::new(config.into(), name.to_owned().try_into().ok()?).ok()?;
    let closer = socket.try_clone().ok()?;
    // The read timeout alone would let a server trickle its handshake out for ever.
    threads::within(deadline, move || drop(client.complete_io(&mut socket)));
    let _ = closer.shutdown(Shutdown::Both);
    captured.try_recv().ok()
}

type CertificateSender = crossbeam_channel::Sender<CertificateDer<'static>>;

fn configure(
    extra_cas: &[CertificateDer<'static>],
    anchors: &Anchors,
    identity: Option<&Identity>,
    capture: Option<CertificateSender>,
) -> Result<ClientConfig> {
    let mut extra = RootCertStore::empty();
    for certificate in extra_cas {
        extra
            .add(certificate.clone())
            .context("a CA certificate cannot be read")?;
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = LazyRoots {
        extra,
        anchors: anchors.clone(),
        provider: provider.clone(),
        verifier: OnceLock::new(),
        capture,
    };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    match identity {
        Some(Identity(chain, key)) => builder
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .context("the client certificate and its key"),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// Reads the roots in the user's `SSL_CERT_FILE` bundle.
fn ssl_cert_file_roots() -> Vec<CertificateDer<'static>> {
    let Some(path) = std::env::var_os("SSL_CERT_FILE").filter(|path| !path.is_empty()) else {
        return Vec::new();
    };
    let roots =
        files::read(path.as_ref(), MAX_CA_BYTES).and_then(|bundle| pem::certificates(&bundle));
    roots
        .inspect_err(|error| tracing::warn!("SSL_CERT_FILE: {error:#}"))
        .unwrap_or_default()
}

/// Wraps rustls's verifier and builds it at the first handshake, because reading the system's roots
/// takes longer than a whole run over plain HTTP.
#[derive(Debug)]
struct LazyRoots {
    extra: RootCertStore,
    anchors: Anchors,
    provider: Arc<CryptoProvider>,
    verifier: OnceLock<Result<Arc<WebPkiServerVerifier>, rustls::Error>>,
    /// If set, the server's certificate is sent to this channel and the handshake is aborted.
    capture: Option<CertificateSender>,
}

impl LazyRoots {
    /// Returns the key of a certificate that is pinned as a whole. It may be of X.509 version 1, which
    /// rustls cannot read.
    fn pinned_key(&self, leaf: &CertificateDer<'_>) -> Option<SubjectPublicKeyInfoDer<'static>> {
        if !matches!(&self.anchors, Anchors::Certificate(pin) if sha256_digits(leaf) == *pin) {
            return None;
        }
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        Some(certificate.public_key().raw.to_vec().into())
    }

    fn all_roots(&self) -> RootCertStore {
        let mut roots = self.extra.clone();
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(ssl_cert_file_roots());
        roots
    }

    fn pinned_among(
        pins: &[String],
        offered: &[CertificateDer<'_>],
    ) -> Result<RootCertStore, rustls::Error> {
        let pinned = (offered.iter()).filter(|der| pins.iter().any(|pin| has_digest(der, pin)));
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(pinned.cloned()) {
            (0, _) => Err(CertificateError::ApplicationVerificationFailure.into()),
            _ => Ok(roots),
        }
    }

    fn verifier_for(
        &self,
        roots: RootCertStore,
    ) -> Result<Arc<WebPkiServerVerifier>, rustls::Error> {
        WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone())
            .build()
            .map_err(|error| rustls::Error::General(error.to_string()))
    }
}

/// Whether `pin` is the SHA-256 digest of the certificate, or of its public key.
pub fn has_digest(certificate: &CertificateDer<'_>, pin: &str) -> bool {
    let is_pin = |bytes: &[u8]| sha256_digits(bytes) == pin;
    is_pin(certificate) || public_key(certificate).is_ok_and(|key| is_pin(&key))
}

/// Returns a certificate's SubjectPublicKeyInfo, using the same parser as the handshake.
pub fn public_key(certificate: &CertificateDer<'_>) -> Result<Vec<u8>, rustls::Error> {
    let parsed = rustls::server::ParsedCertificate::try_from(certificate)?;
    Ok(parsed.subject_public_key_info().to_vec())
}

impl ServerCertVerifier for LazyRoots {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(capture) = &self.capture {
            let _ = capture.send(leaf.clone().into_owned());
            return Err(rustls::Error::General(
                "the handshake was only to read the certificate".into(),
            ));
        }
        let (verifier, name) = match &self.anchors {
            Anchors::Public => {
                let build = || self.verifier_for(self.all_roots());
                (self.verifier.get_or_init(build).clone(), name)
            }
            Anchors::Pinned(pins) => (
                self.verifier_for(Self::pinned_among(pins, intermediates)?),
                name,
            ),
            Anchors::PrivateFor(name) => (self.verifier_for(self.extra.clone()), name),
            Anchors::Certificate(pin) if has_digest(leaf, pin) => {
                return Ok(ServerCertVerified::assertion());
            }
            Anchors::Certificate(_) => {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
        };
        verifier?.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        let Some(key) = self.pinned_key(leaf) else {
            return verify_tls12_signature(message, leaf, signature, algorithms);
        };
        let key = webpki::RawPublicKeyEntity::try_from(&key);
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        let of_scheme =
            (algorithms.mapping.iter()).filter(|(scheme, _)| *scheme == signature.scheme);
        (of_scheme.flat_map(|(_, algorithms)| algorithms.iter()))
            .find_map(|algorithm| {
                (key.verify_signature(*algorithm, message, signature.signature())).ok()
            })
            .map(|()| HandshakeSignatureValid::assertion())
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        match self.pinned_key(leaf) {
            Some(key) => verify_tls13_signature_with_raw_key(message, &key, signature, algorithms),
            None => verify_tls13_signature(message, leaf, signature, algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}
