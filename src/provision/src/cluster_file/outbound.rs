//! `proxy` and `trusted_cas`: how a machine reaches what lies outside its cluster.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{MAX_CA_BYTES, Proxies, Url, pem, web_url};
use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;

use super::reading::Sources;

pub fn proxies(field: &Field<'_>) -> Proxies {
    if !field.is_map()
        || ["http_proxy", "https_proxy"]
            .iter()
            .any(|key| field.get(key).is_some())
    {
        field.reject("expected {http: URL}, and perhaps https and no_proxy");
        return Proxies::default();
    }
    field.fields(read_proxies)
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

/// It goes into a file of variables, so it holds nothing but a host, a port and a login.
fn proxy_url(written: &str) -> Result<Url> {
    const FORM: &str = "expected a proxy's URL, such as http://proxy.example.com:3128";
    let url = web_url(written).ok().context(FORM)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
    ensure!(is_bare && names::host(host).is_ok(), FORM);
    Ok(url)
}

/// The forms that Go, curl and glowplug all know.
fn exceptions(written: &str) -> Result<Vec<String>> {
    let one = |item: &str| {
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
    items.map(one).collect()
}

/// Each certificate by itself, in PEM.
pub fn trusted_cas(field: &Field<'_>, sources: &Sources<'_>) -> Vec<Arc<str>> {
    let mut all: Vec<Arc<str>> = Vec::new();
    for item in field.one_or_more() {
        let Some(written) = item.text().map(str::trim) else {
            continue;
        };
        let mut known = sources.cas.borrow_mut();
        if !known.contains_key(written) {
            let found = item.check(certificates(written, sources));
            known.insert(written.to_owned(), found.unwrap_or_default());
        }
        all.extend(known[written].iter().cloned());
    }
    let mut seen = HashSet::new();
    all.retain(|own| seen.insert(own.clone()));
    all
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
    let all = pem::certificates(&bytes)?;
    Ok(all.iter().map(|own| pem::encode([own]).into()).collect())
}
