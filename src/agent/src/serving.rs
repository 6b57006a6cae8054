//! Checks which certificate the kubelet actually serves. Kubernetes 1.31 and later reload the
//! certificate automatically, but 1.34 still serves the old one to clients that connect by IP
//! address, as the API server does. Connecting to the kubelet is more reliable than deciding by
//! version.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use glowplug_base::fetch::{pem, tls};
use glowplug_base::pki::validity::{OVERDUE_SHARE, Validity};
use glowplug_base::sys::wait;
use glowplug_base::text;

use super::desired::{Desired, KUBELET};
use super::objects::{self, KubeletConfig};
use super::root::Root;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether the kubelet needs a restart. It does if it never reloads its certificate, or if the old
/// certificate that it still serves to some clients is close to expiry.
pub fn is_stale(desired: &Desired<'_>, root: &Root) -> bool {
    let config: KubeletConfig = objects::read_or_default(&desired.kubelet_config);
    let uses_glowplug_certificate = !desired.groups.is_empty()
        && config.tls_cert_file == Some(KUBELET.certificate())
        && !config.server_tls_bootstrap;
    let Some(stored) = root
        .read(&KUBELET.certificate())
        .and_then(|chain| pem::certificates(&chain).ok())
        .filter(|_| uses_glowplug_certificate)
    else {
        return false;
    };
    let address = config.address.filter(|address| !address.is_unspecified());
    let port = config.port.unwrap_or(10250);
    let address = SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
    let outdated_certificate = |name: &str| {
        tls::served_certificate(address, name, HANDSHAKE_TIMEOUT)
            .filter(|served| *served != stored[0])
    };
    let is_overdue = |served| {
        Validity::in_der(&served)
            .is_none_or(|validity| text::unix_now() >= validity.time_at(OVERDUE_SHARE))
    };
    !wait::until(RELOAD_TIMEOUT, || {
        outdated_certificate("localhost").is_none()
    }) || outdated_certificate(&address.ip().to_string()).is_some_and(is_overdue)
}
