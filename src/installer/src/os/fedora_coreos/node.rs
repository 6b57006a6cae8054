//! What Fedora CoreOS needs to be a node.

use glowplug_agent::systemd::units::SELINUX;
use glowplug_ignition::model::{Node, Section, Unit};

use crate::os::ignition_config::file;

/// The image's own seeks CNI plugins under /usr, and has another cgroup driver than the kubelet.
const CONTAINERD: &str = r#"version = 2
oom_score = -999

[plugins."io.containerd.grpc.v1.cri"]
enable_selinux = true

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
"#;

/// Otherwise every node reboots by itself after an update, undrained.
const ZINCATI: &str = "[updates]\nenabled = false\n";

/// Pods' own addresses are the network add-on's to manage.
const NETWORK_MANAGER: &str = "[keyfile]
unmanaged-devices=interface-name:cni0;interface-name:flannel*;interface-name:cilium_*;interface-name:lxc*;interface-name:veth*
";

/// udev would change the address that flannel has announced.
const FLANNEL: &str = "[Match]\nOriginalName=flannel*\n\n[Link]\nMACAddressPolicy=none\n";

pub fn files() -> Vec<Node> {
    let all = [
        ("/etc/containerd/config.toml", CONTAINERD),
        ("/etc/zincati/config.d/50-glowplug.toml", ZINCATI),
        ("/etc/systemd/network/50-flannel.link", FLANNEL),
        ("/etc/NetworkManager/conf.d/glowplug.conf", NETWORK_MANAGER),
    ];
    all.map(|(path, text)| file(path, 0o644, text).with(Node::overwrite, true))
        .into()
}

pub fn units() -> Vec<Unit> {
    vec![
        Unit::from(&SELINUX),
        Unit::named("containerd.service").with(Unit::enabled, true),
        Unit::named("docker.service").with(Unit::mask, true),
    ]
}
