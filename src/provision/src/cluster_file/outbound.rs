//! Reads `proxy` and `trusted_cas`, which control how a machine reaches hosts outside its cluster.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{MAX_CA_BYTES, Proxies, Url, pem, web_url};
use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;

use super::reading::Sources;

/// Returns the proxies, and the name of the secret that holds their login.
pub fn proxies(field: &Field<'_>) -> (Proxies, Option<String>) {
    if !field.is_map()
        || ["http_proxy", "https_proxy"]
            .iter()
            .any(|key| field.get(key).is_some())
    {
        field.reject("expected {http: URL}, and optionally https, no_proxy and secret");
        return Default::default();
    }
    field.fields(|fields| {
        (
            read_proxies(fields),
            fields.parse("secret", names::secret_name),
        )
    })
}

fn read_proxies(fields: &mut Fields<'_>) -> Proxies {
    let [http, https] = ["http", "https"].map(|key| fields.parse(key, proxy_url));
    let items = fields.one_or_more("no_proxy");
    let except = items.iter().filter_map(|item| item.parse(exceptions));
    Proxies {
        https: https.or(http.clone()),
        http,
        except: except.flatten().collect(),
    }
}

/// Parses a proxy URL. The URL is written to an environment file, so it may hold only a host, a
/// port and a login.
fn proxy_url(written: &str) -> Result<Url> {
    const FORM: &str = "expected a proxy's URL, such as http://proxy.example.com:3128";
    let url = web_url(written).ok().context(FORM)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
    ensure!(is_bare && names::host(host).is_ok(), FORM);
    Ok(url)
}

/// Parses `no_proxy` entries, and accepts only the forms that Go, curl and glowplug all support.
fn exceptions(written: &str) -> Result<Vec<String>> {
    let parse_item = |item: &str| {
        let name = match item.strip_prefix("*.").or(item.strip_prefix('.')) {
            _ if item == "*" => Ok(item.to_owned()),
            _ if item.contains('/') => names::cidr(item).map(|range| range.to_string()),
            Some(domain) => names::dns_name(domain).map(|domain| format!(".{domain}")),
            None => names::host(item),
        };
        name.ok().with_context(|| {
            format!(
                "{:?} is not a name, a .domain, an address or a range such as 10.0.0.0/8; give no port",
                text::excerpt(item)
            )
        })
    };
    let items = written.split([',', ' ']).filter(|item| !item.is_empty());
    items.map(parse_item).collect()
}

/// Returns each trusted CA certificate as a separate PEM text, without duplicates.
pub fn trusted_cas(field: &Field<'_>, sources: &Sources<'_>) -> Vec<Arc<str>> {
    let mut cas: Vec<Arc<str>> = Vec::new();
    for item in field.one_or_more() {
        let Some(written) = item.text().map(str::trim) else {
            continue;
        };
        let mut cache = sources.cas.borrow_mut();
        if !cache.contains_key(written) {
            let parsed = item.check(certificates(written, sources));
            cache.insert(written.to_owned(), parsed.unwrap_or_default());
        }
        cas.extend(cache[written].iter().cloned());
    }
    let mut seen = HashSet::new();
    cas.retain(|certificate| seen.insert(certificate.clone()));
    cas
}

fn certificates(written: &str, sources: &Sources<'_>) -> Result<Vec<Arc<str>>> {
    let bytes = if written.contains("-----") || written.contains('\n') {
        written.as_bytes().to_vec()
    } else {
        let path = sources.folder.join(written);
        sources.reading.includes.read(&path, MAX_CA_BYTES)?
    };
    ensure!(
        pem::private_key(&bytes).is_none(),
        "it holds a private key; give only the CA's certificate"
    );
    let certificates = pem::certificates(&bytes)?;
    Ok(certificates
        .iter()
        .map(|certificate| pem::encode([certificate]).into())
        .collect())
}
