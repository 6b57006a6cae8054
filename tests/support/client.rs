//! A client that says whatever a test likes, from any address, with a key of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

pub const SIGN: &str = "/api/v1/cfssl/sign";
pub const INFO: &str = "/api/v1/cfssl/info";

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

pub fn connect(from: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((from, 0)).into())?;
    socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
    socket.set_read_timeout(Some(Duration::from_secs(120)))?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket.into())
}

/// What `glowplug node` would ask for, with `subject` as CN and O.
pub fn request(subject: [&str; 2], names: &[&str]) -> CertificateParams {
    let names: Vec<String> = names.iter().map(|&name| name.into()).collect();
    let mut wanted = CertificateParams::new(names).unwrap();
    wanted.distinguished_name = DistinguishedName::new();
    for (kind, text) in [DnType::CommonName, DnType::OrganizationName]
        .into_iter()
        .zip(subject)
    {
        if !text.is_empty() {
            wanted.distinguished_name.push(kind, text);
        }
    }
    wanted
}

/// The body of a call to sign, for a new key.
pub fn signing(wanted: &CertificateParams) -> Value {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
    json!({"certificate_request": wanted.serialize_request(&key).unwrap().pem().unwrap()})
}

pub struct Key {
    pub fingerprint: String,
    config: Arc<ClientConfig>,
}

impl Key {
    pub fn generate() -> Self {
        Self::of(&KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    pub fn of(pair: &KeyPair) -> Self {
        let certificate = CertificateParams::default().self_signed(pair).unwrap();
        let key = PrivatePkcs8KeyDer::from(pair.serialize_der());
        let config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_client_auth_cert(vec![certificate.der().clone()], key.into());
        let public = pair.subject_public_key_info();
        Self {
            fingerprint: hex(aws_lc_rs::digest::digest(
                &aws_lc_rs::digest::SHA256,
                &public,
            )),
            config: config.unwrap().into(),
        }
    }

    pub fn connect(&self, from: Ipv4Addr, port: u16) -> io::Result<Session> {
        let tls = ClientConnection::new(self.config.clone(), Ipv4Addr::LOCALHOST.into()).unwrap();
        let stream = rustls::StreamOwned::new(tls, connect(from, port)?);
        Ok(Session(BufReader::new(Box::new(stream))))
    }
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Session(BufReader<Box<dyn Stream>>);

impl Session {
    pub fn plain(from: Ipv4Addr, port: u16) -> io::Result<Self> {
        Ok(Self(BufReader::new(Box::new(connect(from, port)?))))
    }

    /// A GET if the body is null. An answer that is not JSON becomes a string.
    pub fn call(&mut self, path: &str, body: &Value) -> io::Result<(u16, Value)> {
        let (method, body) = match body {
            Value::Null => ("GET", String::new()),
            _ => ("POST", body.to_string()),
        };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {}",
            body.len()
        );
        self.0
            .get_mut()
            .write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let lines = self.0.by_ref().lines();
        let lines = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let lines: Vec<String> = lines.collect::<io::Result<_>>()?;
        let status = lines.first().and_then(|line| line.get(9..12)?.parse().ok());
        let length = |line: &String| line.strip_prefix("Content-Length: ")?.parse().ok();
        let mut body = vec![0; lines.iter().find_map(length).unwrap_or(0)];
        self.0.read_exact(&mut body)?;
        let text = || String::from_utf8_lossy(&body).into();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| text());
        Ok((status.ok_or(io::ErrorKind::UnexpectedEof)?, body))
    }

    pub fn enrol(&mut self, domain: &str) -> io::Result<(u16, Value)> {
        self.call("/v1/enrol", &json!({"node_name": domain}))
    }
}

/// The server is the test's own. The real node's check of it has a test too.
#[derive(Debug)]
struct AnyServer;

type Signed<'a> = &'a DigitallySignedStruct;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: Signed<'_>,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: Signed<'_>,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384,
        ]
    }
}
