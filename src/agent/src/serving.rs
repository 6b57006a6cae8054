//! What the kubelet really serves. Kubernetes 1.31 and later reload the certificate by themselves,
//! but 1.34 still gives the old one to clients that dial its address, as the API server does.
//! Looking is surer than judging by version.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use glowplug_base::fetch::{pem, tls};
use glowplug_base::pki::validity::{OVERDUE_SHARE, Validity};
use glowplug_base::sys::wait;
use glowplug_base::text;

use super::desired::{Desired, KUBELET};
use super::objects::{self, KubeletConfig};
use super::root::Root;

const RELOAD_PATIENCE: Duration = Duration::from_secs(10);
const ANSWER_DEADLINE: Duration = Duration::from_secs(2);

/// Whether only a restart will do: the kubelet does not reload at all, or the certificate that it
/// goes on giving some clients is near its end.
pub fn is_stale(desired: &Desired<'_>, root: &Root) -> bool {
    let config: KubeletConfig = objects::read_or_default(&desired.kubelet_config);
    let uses_ours = !desired.groups.is_empty()
        && config.tls_cert_file == Some(KUBELET.certificate())
        && !config.server_tls_bootstrap;
    let Some(stored) = root
        .read(&KUBELET.certificate())
        .and_then(|chain| pem::certificates(&chain).ok())
        .filter(|_| uses_ours)
    else {
        return false;
    };
    let address = config.address.filter(|address| !address.is_unspecified());
    let port = config.port.unwrap_or(10250);
    let address = SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
    let old = |name: &str| {
        tls::served_certificate(address, name, ANSWER_DEADLINE)
            .filter(|served| *served != stored[0])
    };
    let is_late = |served| {
        Validity::in_der(&served)
            .is_none_or(|validity| text::unix_now() >= validity.time_at(OVERDUE_SHARE))
    };
    !wait::until(RELOAD_PATIENCE, || old("localhost").is_none())
        || old(&address.ip().to_string()).is_some_and(is_late)
}
