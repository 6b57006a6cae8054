//! A web server on loopback that signs as cfssl does, and serves the downloads.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair,
    PublicKeyData, SignatureAlgorithm,
};
use serde_json::{Value, json};
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use glowplug_base::hash::sha256;

pub const OLD_KUBERNETES: &str = "v1.33.4";
pub const NEW_KUBERNETES: &str = "v1.34.3";
/// A Kubernetes that needs a newer containerd than the fake host has.
pub const FUTURE_KUBERNETES: &str = "v1.38.0";
pub const OLD_ETCD: &str = "3.5.26";
pub const NEW_ETCD: &str = "3.6.5";
/// An etcd that never becomes healthy.
pub const BROKEN_ETCD: &str = "3.6.99";
pub const NEW_GLOWPLUG: &str = "the new glowplug";

pub struct Site {
    pub url: String,
    contents: Arc<Contents>,
}

struct Contents {
    ca_pem: String,
    ca: Issuer<'static, KeyPair>,
    downloads: HashMap<String, Vec<u8>>,
}

impl Site {
    pub fn start() -> Self {
        let key = KeyPair::generate().unwrap();
        let mut parameters = CertificateParams::default();
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let contents = Arc::new(Contents {
            ca_pem: parameters.self_signed(&key).unwrap().pem(),
            ca: Issuer::new(parameters, key),
            downloads: downloads(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            contents: contents.clone(),
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                contents.answer(stream);
            }
        });
        site
    }

    /// Returns the `{url, hash}` setting of a download.
    pub fn source(&self, name: &str) -> Value {
        let hash = sha256(&self.contents.downloads[name]);
        json!({ "url": format!("{}/{name}", self.url), "hash": hash })
    }
}

/// Builds the downloads. Each fake program contains only its version.
fn downloads() -> HashMap<String, Vec<u8>> {
    let mut downloads = HashMap::from([("glowplug".to_owned(), NEW_GLOWPLUG.into())]);
    let barrier = json!({ "version": super::updater::BARRIER, "metadata": { "barrier": {} } });
    downloads.insert(
        "barriers".to_owned(),
        json!({ "releases": [barrier] }).to_string().into(),
    );
    for version in [OLD_KUBERNETES, NEW_KUBERNETES, FUTURE_KUBERNETES] {
        downloads.insert(format!("kubelet-{version}"), version.into());
        downloads.insert(format!("cni-{version}"), archive(&["bridge"], version));
    }
    for version in [OLD_ETCD, NEW_ETCD, BROKEN_ETCD] {
        let programs = archive(&["top/etcd", "top/etcdctl"], version);
        downloads.insert(format!("etcd-{version}"), programs);
    }
    downloads
}

fn archive(paths: &[&str], contents: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("top")).unwrap();
    for path in paths {
        std::fs::write(folder.path().join(path), contents).unwrap();
    }
    let mut tar = Command::new("tar");
    tar.current_dir(folder.path()).arg("-cz").args(paths);
    tar.output().unwrap().stdout
}

impl Contents {
    fn answer(&self, mut stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length =
            (head.iter()).find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).ok()?;
        let result = |pem: &str| {
            Some(
                json!({ "result": { "certificate": pem } })
                    .to_string()
                    .into(),
            )
        };
        let reply: Option<Vec<u8>> = match head.first()?.split(' ').nth(1)? {
            "/api/v1/cfssl/info" => result(&self.ca_pem),
            "/api/v1/cfssl/sign" => result(&self.sign(&serde_json::from_slice(&body).ok()?)),
            path => self.downloads.get(&path[1..]).cloned(),
        };
        let status = if reply.is_some() { 200 } else { 404 };
        let reply = reply.unwrap_or_default();
        let length = reply.len();
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
        stream.write_all(&[head.into_bytes(), reply].concat()).ok()
    }

    fn sign(&self, request: &Value) -> String {
        let pem = pem::parse(request["certificate_request"].as_str().unwrap()).unwrap();
        let (_, parsed) = X509CertificationRequest::from_der(pem.contents()).unwrap();
        let info = parsed.certification_request_info;
        let hosts: Vec<String> = serde_json::from_value(request["hosts"].clone()).unwrap();
        let mut parameters = CertificateParams::new(hosts).unwrap();
        parameters.distinguished_name = DistinguishedName::new();
        let subject = [
            (
                DnType::OrganizationName,
                info.subject.iter_organization().next(),
            ),
            (DnType::CommonName, info.subject.iter_common_name().next()),
        ];
        for (kind, value) in subject {
            if let Some(value) = value {
                parameters
                    .distinguished_name
                    .push(kind, value.as_str().unwrap());
            }
        }
        parameters.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ClientAuth,
            ExtendedKeyUsagePurpose::ServerAuth,
        ];
        let key = RequestedKey(info.subject_pki.subject_public_key.data.to_vec());
        parameters.signed_by(&key, &self.ca).unwrap().pem()
    }
}

/// The public key of a certificate request. A node's keys are all ECDSA P-384.
struct RequestedKey(Vec<u8>);

impl PublicKeyData for RequestedKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P384_SHA384
    }
}
