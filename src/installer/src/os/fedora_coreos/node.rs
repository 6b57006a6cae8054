//! The files and units that Fedora CoreOS needs to run as a Kubernetes node.

use glowplug_agent::systemd::units::SELINUX;
use glowplug_ignition::model::{Node, Section, Unit};

use crate::os::ignition_config::file;

/// The image's containerd config looks for CNI plugins under /usr, and uses a different cgroup
/// driver from the kubelet's. This config replaces it.
const CONTAINERD: &str = r#"version = 2
oom_score = -999

[plugins."io.containerd.grpc.v1.cri"]
enable_selinux = true

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
"#;

/// Disables automatic updates. Otherwise every node would reboot after an update without being
/// drained.
const ZINCATI: &str = "[updates]\nenabled = false\n";

/// Keeps NetworkManager away from the pods' interfaces, which the network add-on manages.
const NETWORK_MANAGER: &str = "[keyfile]
unmanaged-devices=interface-name:cni0;interface-name:flannel*;interface-name:cilium_*;interface-name:lxc*;interface-name:veth*
";

/// Stops udev from changing the MAC address that flannel has announced.
const FLANNEL: &str = "[Match]\nOriginalName=flannel*\n\n[Link]\nMACAddressPolicy=none\n";

pub fn files() -> Vec<Node> {
    let files = [
        ("/etc/containerd/config.toml", CONTAINERD),
        ("/etc/zincati/config.d/50-glowplug.toml", ZINCATI),
        ("/etc/systemd/network/50-flannel.link", FLANNEL),
        ("/etc/NetworkManager/conf.d/glowplug.conf", NETWORK_MANAGER),
    ];
    files
        .map(|(path, text)| file(path, 0o644, text).with(Node::overwrite, true))
        .into()
}

pub fn units() -> Vec<Unit> {
    vec![
        Unit::from(&SELINUX),
        Unit::named("containerd.service").with(Unit::enabled, true),
        Unit::named("docker.service").with(Unit::mask, true),
    ]
}
