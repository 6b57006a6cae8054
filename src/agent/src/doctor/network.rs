//! The clock, DNS and the proxy.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};

use glowplug_base::fetch::{Fetcher, PROXY_PATH, Proxies, Request, Route, Url, redacted};
use glowplug_base::pki::validity::Validity;
use glowplug_base::sys::rtc::BUILD_TIME;
use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_cluster::kube::kubelet::{
    BOOTSTRAP_CA_PATH, BOOTSTRAP_KUBECONFIG_PATH, CERTIFICATE_FOLDER,
};
use glowplug_cluster::kube::names;

use super::finding::{Broken, Checked, CheckedNode, Finding, broken};
use crate::api::{self, Client, User};
use crate::settings::Credentials;

const DEADLINE: Duration = Duration::from_secs(5);
/// cfssl and Kubernetes date a certificate back by as much.
const MAX_SKEW_SECONDS: i64 = 300;
const SET_CLOCK: &str =
    "set it with timedatectl set-ntp true, or with date --set, and see that a time server answers";

fn signer_urls<'a>(patient: &CheckedNode<'a>) -> Vec<&'a Url> {
    let (settings, mut urls) = (patient.settings, Vec::new());
    if let Credentials::Issuer { signer, .. } = &settings.credentials {
        urls.extend(signer.urls());
    }
    let etcd = settings.controller.iter().flat_map(|own| &own.etcd_signer);
    urls.extend(etcd.flat_map(|own| own.urls()));
    urls
}

fn proxies(patient: &CheckedNode<'_>) -> Result<Proxies> {
    match Proxies::of_file(&patient.options.root.path(PROXY_PATH)?)? {
        Some(own) => Ok(own),
        None => Proxies::of_environment(),
    }
}

pub fn clock(patient: &CheckedNode<'_>) -> Checked {
    let (now, root) = (text::unix_now(), &patient.options.root);
    let says = format!("it says {}", text::date(now));
    if now + MAX_SKEW_SECONDS < BUILD_TIME {
        return broken(format!("{says}, before glowplug was built"), SET_CLOCK);
    }
    let own = format!("{CERTIFICATE_FOLDER}/node.pem");
    for path in [&own, BOOTSTRAP_CA_PATH, &api::kubelet_certificate(root)] {
        let dates = Validity::in_pem(&root.read(path).unwrap_or_default());
        if let Some(first) = dates.first().filter(|own| now < own.not_before) {
            let start = text::date(first.not_before);
            return broken(format!("{says}, and {path} starts on {start}"), SET_CLOCK);
        }
    }
    Ok(Finding::Good(match other_clock(patient) {
        Some((whose, time)) if (text::unix_now() - time).abs() > MAX_SKEW_SECONDS => {
            let cause = format!("{says}, and {whose} says {}", text::date(time));
            return broken(
                cause,
                format!("{SET_CLOCK}; if this one is right, set that one"),
            );
        }
        Some((whose, _)) => format!("{}, as on {whose}", text::date(now)),
        None => text::date(now),
    }))
}

/// By the `Date` of an answer. One that does not come is a later check's to explain.
fn other_clock(patient: &CheckedNode<'_>) -> Option<(&'static str, i64)> {
    let of_api = || {
        Client::open(&patient.options.root, User::Kubelet)
            .ok()?
            .hasty()
            .time()
    };
    let of_signer = || {
        let urls = signer_urls(patient);
        let plain = urls.into_iter().find(|url| url.scheme() == "http")?;
        let fetcher = Fetcher::new(Duration::ZERO, Route::Environment, &[]).ok()?;
        let reply = fetcher.exchange_any(&Request::get(plain), 1 << 20);
        reply.ok()?.date
    };
    (of_api().map(|time| ("the API server", time))).or_else(|| Some(("the signer", of_signer()?)))
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let name = (host.to_owned(), port);
    let found = threads::within(DEADLINE, move || name.to_socket_addrs());
    Ok(found.context("no name server answers")??.collect())
}

fn host_of(url: &str) -> Option<String> {
    names::host_and_port(url).map(|(host, _)| host)
}

pub fn dns(patient: &CheckedNode<'_>) -> Checked {
    let (settings, root) = (patient.settings, &patient.options.root);
    let api = match &settings.credentials {
        Credentials::Issuer { server, .. } => Some(server.clone()),
        Credentials::Bootstrap { server, .. } => server
            .clone()
            .or_else(|| api::server_in(root, BOOTSTRAP_KUBECONFIG_PATH)),
    };
    let proxies = proxies(patient).unwrap_or_default();
    let mut hosts: BTreeSet<_> = api.iter().filter_map(|url| host_of(url)).collect();
    hosts.extend(proxies.texts().into_iter().flatten().filter_map(host_of));
    let members = settings.controller.iter().flat_map(|own| &own.members);
    hosts.extend(members.map(|member| member.domain.clone()));
    // A proxy may know a signer's name where the node does not.
    let signers = signer_urls(patient).into_iter();
    let signers = signers.filter_map(|url| host_of(url.as_str()));
    hosts.extend(signers.filter(|host| proxies.is_empty() || proxies.except.contains(host)));
    hosts.retain(|host| host.parse::<IpAddr>().is_err());
    for host in &hosts {
        if let Err(error) = resolve(host, 0) {
            return broken(
                format!("{host} does not resolve: {error}"),
                "give it a record, or correct the name in the settings; /etc/resolv.conf lists the name servers",
            );
        }
    }
    Ok(match hosts.is_empty() {
        true => Finding::Skipped("the settings have only addresses"),
        false => Finding::Good(Vec::from_iter(hosts).join(", ")),
    })
}

pub fn proxy(patient: &CheckedNode<'_>) -> Checked {
    let remedy = format!("start the proxy, or correct it in {PROXY_PATH} or the environment");
    let proxies = proxies(patient).or_else(|error| broken(error, &remedy))?;
    let urls: BTreeSet<_> = [proxies.http, proxies.https]
        .into_iter()
        .flatten()
        .collect();
    let reach = |url: &Url| -> Result<String, Broken> {
        let connect = || {
            let (host, port) = names::host_and_port(url.as_str()).context("it has no host")?;
            let addresses = resolve(&host, port)?.into_iter();
            let tries = addresses.map(|own| TcpStream::connect_timeout(&own, DEADLINE));
            let best = tries.take(3).reduce(|first, next| first.or(next));
            anyhow::Ok(best.context("it has no address")??)
        };
        match connect() {
            Ok(_) => Ok(redacted(url)),
            Err(error) => broken(format!("{}: {error}", redacted(url)), &remedy),
        }
    };
    let reached: Vec<_> = urls.iter().map(reach).collect::<Result<_, _>>()?;
    Ok(match reached.is_empty() {
        true => Finding::Skipped("there is none"),
        false => Finding::Good(reached.join(", ")),
    })
}
