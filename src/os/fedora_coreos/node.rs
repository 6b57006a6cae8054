//! What Fedora CoreOS needs to be a node.

use crate::ignition::model::{Dropin, Node, Section, Unit};
use crate::kube::control_plane::AUDIT_FOLDER;
use crate::os::ignition_config::file;
use crate::systemd::units::KUBELET;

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

pub fn files() -> Vec<Node> {
    let all = [
        ("/etc/containerd/config.toml", CONTAINERD),
        ("/etc/zincati/config.d/50-glowplug.toml", ZINCATI),
        ("/etc/NetworkManager/conf.d/glowplug.conf", NETWORK_MANAGER),
    ];
    all.map(|(path, text)| file(path, 0o644, text).with(Node::overwrite, true))
        .into()
}

pub fn units() -> Vec<Unit> {
    // Pods mount these, and SELinux lets them use only what has this type. New files inherit it.
    // Volumes are mounted below /var/lib/kubelet, so that is not gone through.
    let whole = format!("/etc/kubernetes /etc/cni/net.d /opt/cni/bin {AUDIT_FOLDER}");
    let relabel = format!(
        "[Service]\nExecStartPre=/usr/bin/mkdir -p {whole} /var/lib/kubelet\n\
         ExecStartPre=-/usr/bin/chcon -R -t container_file_t {whole}\n\
         ExecStartPre=-/usr/bin/chcon -t container_file_t /var/lib/kubelet\n"
    );
    let relabel = Dropin::default()
        .with(Dropin::name, "glowplug-selinux.conf")
        .with(Dropin::contents, relabel);
    vec![
        Unit::named(KUBELET.name).with(Unit::dropins, [relabel]),
        Unit::named("containerd.service").with(Unit::enabled, true),
        Unit::named("docker.service").with(Unit::mask, true),
    ]
}
