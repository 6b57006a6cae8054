//! Reads the keys and certificates that terraform-render-bootstrap created.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use x509_parser::prelude::{FromDer, X509Certificate};

use glowplug_agent::cluster_secrets::{self, Secrets};
use glowplug_base::fetch::pem;
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::{self, Pair};
use glowplug_base::pki::validity::Validity;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY};

use super::state::{Resource, State, Tls, parent_module};
use crate::adopt;
use crate::store::secrets::CaName;

const CA: &str = "tls_self_signed_cert";
const LEAF: &str = "tls_locally_signed_cert";
const KEY: &str = "tls_private_key";
const INCOMPLETE: &str = "the state is incomplete; use one from after a complete terraform apply";

pub struct Keys {
    /// The file name and contents of each CA and secret to store.
    pub items: Vec<(String, String)>,
    /// The DNS names and addresses in the API server's certificate, in its order.
    pub api_names: Vec<String>,
    /// The controllers' domains, as etcd's certificate has them.
    pub etcd_names: BTreeSet<String>,
    pub has_front_proxy: bool,
    /// When the first of the CAs expires.
    pub end: i64,
}

/// Returns the address of the cluster's bootstrap module. `wanted` is the value of `--module`, which
/// names the module that contains the bootstrap module.
pub fn module<'a>(state: &'a State, wanted: Option<&str>) -> Result<&'a str> {
    let cluster_cas = state
        .tls
        .iter()
        .filter(|resource| resource.name == "kube-ca");
    let modules: BTreeSet<_> = cluster_cas
        .map(|resource| resource.module.as_str())
        .collect();
    let is_wanted = |module: &&&'a str| {
        wanted.is_none_or(|name| [name, &format!("module.{name}")].contains(&parent_module(module)))
    };
    let listed = || {
        text::excerpt(
            &Vec::from_iter(modules.iter().map(|module| parent_module(module))).join(", "),
        )
    };
    match modules.iter().filter(is_wanted).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] if modules.is_empty() => bail!(
            "it has no kube-ca from terraform-render-bootstrap, so it is incomplete or comes from another module; give the state of a Typhoon bare-metal cluster"
        ),
        [] => bail!(
            "--module names no cluster of this state, which has {}",
            listed()
        ),
        _ => bail!(
            "it has several clusters; choose one of {} with --module",
            listed()
        ),
    }
}

/// The keys and certificates of one bootstrap module.
struct Module<'a>(Vec<&'a Resource<Tls>>);

impl Module<'_> {
    fn pem(
        &self,
        kind: &str,
        name: &str,
        attribute: fn(&Tls) -> &Option<String>,
    ) -> Result<Vec<u8>> {
        let mut resources = self.0.iter();
        let resource = resources.find(|resource| resource.kind == kind && resource.name == name);
        let pem = resource.and_then(|resource| attribute(&resource.attributes).as_deref());
        let pem = pem.filter(|pem| pem.contains("-----BEGIN"));
        Ok(pem
            .with_context(|| format!("{kind}.{name} is missing, so {INCOMPLETE}"))?
            .into())
    }

    fn pair(&self, kind: &str, name: &str) -> Result<Pair> {
        let pair = Pair {
            certificate: self.pem(kind, name, |tls| &tls.cert_pem)?,
            key: self.pem(KEY, name, |tls| &tls.private_key_pem)?,
        };
        ensure!(
            pair.key_matches_certificate(),
            "{KEY}.{name} does not match its certificate; use the state that the cluster runs with"
        );
        Ok(pair)
    }

    /// Checks that `ca` signed this certificate, and returns the certificate's names in order.
    fn signed(&self, name: &str, ca: &Authority) -> Result<Vec<String>> {
        let der = pem::certificates(&self.pair(LEAF, name)?.certificate)?.remove(0);
        ensure!(
            ca.has_signed(&der),
            "{LEAF}.{name} does not match its CA; use the state that the cluster runs with"
        );
        let (_, leaf) = X509Certificate::from_der(&der)
            .ok()
            .context("parsing the certificate")?;
        let names = leaf.subject_alternative_name().ok().flatten();
        let names = names
            .iter()
            .flat_map(|extension| &extension.value.general_names);
        Ok(names.map(leaf::name_text).collect())
    }
}

pub fn read(state: &State, module: &str) -> Result<Keys> {
    let resources = state
        .tls
        .iter()
        .filter(|resource| resource.module == module);
    let module = Module(resources.collect());
    for certificate in module
        .0
        .iter()
        .filter(|resource| [CA, LEAF].contains(&resource.kind.as_str()))
    {
        module.pair(&certificate.kind, &certificate.name)?;
    }
    let mut items = Vec::new();
    let mut take_ca = |name: &str, stored_as: CaName| {
        let pair = module.pair(CA, name)?;
        let (ca, key) = adopt::check_ca(&pair).with_context(|| format!("{CA}.{name}"))?;
        let names = [stored_as.certificate_file(), stored_as.key_file()];
        items.extend(names.into_iter().zip([ca.bundle, key]));
        anyhow::Ok(ca.authority)
    };
    let cas = [
        take_ca("kube-ca", CaName::Cluster)?,
        take_ca("etcd-ca", CaName::Etcd)?,
    ];
    let mut shared = Secrets::from([(SERVICE_ACCOUNT_KEY, service_account_key(&module)?)]);
    let mut ends = Vec::from(cas.each_ref().map(|ca| ca.validity.not_after));
    let has_front_proxy = module
        .0
        .iter()
        .any(|resource| resource.name == "aggregation-ca");
    if has_front_proxy {
        let Pair {
            certificate: ca,
            key,
        } = module.pair(CA, "aggregation-ca")?;
        items.push((CaName::FrontProxy.key_file(), pem::normalise(&key)?));
        let Pair { certificate, key } = module.pair(LEAF, "aggregation-client")?;
        ends.extend(
            Validity::in_pem(&ca)
                .iter()
                .map(|validity| validity.not_after),
        );
        shared.extend(FRONT_PROXY_FILES.into_iter().zip([ca, certificate, key]));
    }
    cluster_secrets::check(&shared, &cas)?;
    for (name, contents) in shared {
        items.push((
            name.to_owned(),
            cluster_secrets::normalise(name, &contents)?,
        ));
    }
    Ok(Keys {
        items,
        api_names: module.signed("apiserver", &cas[0])?,
        etcd_names: module.signed("peer", &cas[1])?.into_iter().collect(),
        has_front_proxy,
        end: ends.into_iter().min().unwrap_or_default(),
    })
}

/// Returns the service accounts' private key. It must match the public key beside it in the state,
/// because the API servers verify tokens with that.
fn service_account_key(module: &Module<'_>) -> Result<Vec<u8>> {
    const NAME: &str = "service-account";
    let key = module.pem(KEY, NAME, |tls| &tls.private_key_pem)?;
    if let Ok(public) = module.pem(KEY, NAME, |tls| &tls.public_key_pem) {
        let derived = leaf::read_key(&key).map(|pair| pair.public_key_pem());
        let der = |text: &[u8]| ::pem::parse(text).ok().map(::pem::Pem::into_contents);
        ensure!(
            derived.and_then(|pem| der(pem.as_bytes())) == der(&public),
            "{KEY}.{NAME} does not match its public key; use the state that the cluster runs with"
        );
    }
    Ok(key)
}
