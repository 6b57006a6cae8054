//! Checks the clock, DNS and the proxy.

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

use super::finding::{Broken, CheckResult, CheckedNode, Finding, broken};
use crate::api::{self, Client, User};
use crate::settings::Credentials;

const TIMEOUT: Duration = Duration::from_secs(5);
/// cfssl and Kubernetes backdate certificates by this much, so a smaller skew is harmless.
const MAX_SKEW_SECONDS: i64 = 300;
const SET_CLOCK: &str = "set it with timedatectl set-ntp true, or with date --set, and check that a time server answers";

fn signer_urls<'a>(node: &CheckedNode<'a>) -> Vec<&'a Url> {
    let (settings, mut urls) = (node.settings, Vec::new());
    if let Credentials::Issuer { signer, .. } = &settings.credentials {
        urls.extend(signer.urls());
    }
    let etcd = settings
        .controller
        .iter()
        .flat_map(|controller| &controller.etcd_signer);
    urls.extend(etcd.flat_map(|signer| signer.urls()));
    urls
}

fn proxies(node: &CheckedNode<'_>) -> Result<Proxies> {
    match Proxies::of_machine(|path| node.options.root.path(path))? {
        Some(proxies) => Ok(proxies),
        None => Proxies::from_environment(),
    }
}

pub fn clock(node: &CheckedNode<'_>) -> CheckResult {
    let (now, root) = (text::unix_now(), &node.options.root);
    let local_time = format!("the clock says {}", text::date(now));
    if now + MAX_SKEW_SECONDS < BUILD_TIME {
        return broken(
            format!("{local_time}, which is before glowplug was built"),
            SET_CLOCK,
        );
    }
    let node_certificate = format!("{CERTIFICATE_FOLDER}/node.pem");
    for path in [
        &node_certificate,
        BOOTSTRAP_CA_PATH,
        &api::kubelet_certificate(root),
    ] {
        let dates = Validity::in_pem(&root.read(path).unwrap_or_default());
        if let Some(first) = dates.first().filter(|validity| now < validity.not_before) {
            let start = text::date(first.not_before);
            return broken(
                format!("{local_time}, but {path} is not valid before {start}"),
                SET_CLOCK,
            );
        }
    }
    Ok(Finding::Good(match other_clock(node) {
        Some((source, time)) if (text::unix_now() - time).abs() > MAX_SKEW_SECONDS => {
            let cause = format!("{local_time}, but {source} says {}", text::date(time));
            return broken(
                cause,
                format!("{SET_CLOCK}; if this clock is right, correct the other one"),
            );
        }
        Some((source, _)) => format!("{}, in step with {source}", text::date(now)),
        None => text::date(now),
    }))
}

/// Reads another machine's time from the `Date` header of a response. If nothing answers, a later
/// check reports why.
fn other_clock(node: &CheckedNode<'_>) -> Option<(&'static str, i64)> {
    let api_time = || {
        Client::open(&node.options.root, User::Kubelet)
            .ok()?
            .with_short_timeout()
            .time()
    };
    let signer_time = || {
        let urls = signer_urls(node);
        let plain = urls.into_iter().find(|url| url.scheme() == "http")?;
        let fetcher = Fetcher::new(Duration::ZERO, Route::Environment, &[]).ok()?;
        let reply = fetcher.exchange_any_status(&Request::get(plain), 1 << 20);
        reply.ok()?.date
    };
    (api_time().map(|time| ("the API server", time)))
        .or_else(|| Some(("the signer", signer_time()?)))
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let name = (host.to_owned(), port);
    let addresses = threads::within(TIMEOUT, move || name.to_socket_addrs());
    Ok(addresses.context("no name server answers")??.collect())
}

fn host_of(url: &str) -> Option<String> {
    names::host_and_port(url).map(|(host, _)| host)
}

pub fn dns(node: &CheckedNode<'_>) -> CheckResult {
    let (settings, root) = (node.settings, &node.options.root);
    let api = match &settings.credentials {
        Credentials::Issuer { server, .. } => Some(server.clone()),
        Credentials::Bootstrap { server, .. } => server
            .clone()
            .or_else(|| api::server_in(root, BOOTSTRAP_KUBECONFIG_PATH)),
    };
    let proxies = proxies(node).unwrap_or_default();
    let mut hosts: BTreeSet<_> = api.iter().filter_map(|url| host_of(url)).collect();
    hosts.extend(
        proxies
            .url_strings()
            .into_iter()
            .flatten()
            .filter_map(host_of),
    );
    let members = settings
        .controller
        .iter()
        .flat_map(|controller| &controller.members);
    hosts.extend(members.map(|member| member.domain.clone()));
    // A proxy may be able to resolve a signer's name even if the node cannot.
    let signers = signer_urls(node).into_iter();
    let signers = signers.filter_map(|url| host_of(url.as_str()));
    hosts.extend(signers.filter(|host| proxies.is_empty() || proxies.except.contains(host)));
    hosts.retain(|host| host.parse::<IpAddr>().is_err());
    for host in &hosts {
        if let Err(error) = resolve(host, 0) {
            return broken(
                format!("{host} does not resolve: {error}"),
                "add a DNS record for it, or correct the name in the settings; /etc/resolv.conf lists the name servers",
            );
        }
    }
    Ok(match hosts.is_empty() {
        true => Finding::Skipped("the settings have only IP addresses"),
        false => Finding::Good(Vec::from_iter(hosts).join(", ")),
    })
}

pub fn proxy(node: &CheckedNode<'_>) -> CheckResult {
    let remedy = format!("start the proxy, or correct it in {PROXY_PATH} or the environment");
    let proxies = proxies(node).or_else(|error| broken(error, &remedy))?;
    let urls: BTreeSet<_> = [proxies.http, proxies.https]
        .into_iter()
        .flatten()
        .collect();
    let reach = |url: &Url| -> Result<String, Broken> {
        let connect = || {
            let (host, port) = names::host_and_port(url.as_str()).context("it has no host")?;
            let addresses = resolve(&host, port)?.into_iter();
            let tries = addresses.map(|address| TcpStream::connect_timeout(&address, TIMEOUT));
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
        true => Finding::Skipped("no proxy is configured"),
        false => Finding::Good(reached.join(", ")),
    })
}
