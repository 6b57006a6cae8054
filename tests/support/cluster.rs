//! Real etcd, kube-apiserver, containerd and kubelet, inside a sandbox.

use std::os::unix::net::UnixStream;

use serde_json::Value;

use super::{Daemon, Sandbox, eventually};

/// What the kubelet needs where there is no systemd and no cgroup tree of its own.
pub const SANDBOX_KUBELET_FLAGS: &str =
    "--cgroup-driver=cgroupfs --cgroups-per-qos=false --enforce-node-allocatable= --resolv-conf=";

impl Sandbox {
    /// Gives the sandbox an address, and keeps the kubelet's writes off the host.
    pub fn become_node(&self) {
        self.sh(
            "ip link add eth0 type veth peer name eth1; ip link set eth1 up; ip link set eth0 up
                 ip address add 192.0.2.10/24 dev eth0; ip route add default via 192.0.2.1",
        );
        self.shield_host();
    }

    pub fn shield_host(&self) {
        self.sh("layers=$(mktemp -d -p /run)
            for folder in /etc /var/lib /var/log /opt /usr/libexec; do
                mkdir -p $layers$folder/{upper,work}
                mount -t overlay overlay -o lowerdir=$folder,upperdir=$layers$folder/upper,workdir=$layers$folder/work $folder
            done
            # The kubelet sets these for the whole machine unless they already hold its values.
            for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
                kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
                copy=$(mktemp -p /run); echo ${setting#*=} > $copy
                [[ ! -e /proc/sys/${setting%=*} ]] || mount --bind $copy /proc/sys/${setting%=*}
            done");
    }

    /// Starts a control plane at 192.0.2.10 that trusts ca.pem, and writes admin.conf for it.
    pub fn start_control_plane(&self, flags: &str) -> [Daemon; 2] {
        self.sh(r#"echo '{"CN":"admin","names":[{"O":"system:masters"}],"key":{"algo":"ecdsa","size":256}}' |
                cfssl gencert -ca ca.pem -ca-key ca-key.pem -hostname 192.0.2.10,10.0.2.2 - | cfssljson -bare admin
            openssl ecparam -name prime256v1 -genkey -noout -out service-account.key
            export KUBECONFIG=admin.conf
            kubectl config set-cluster c --server https://192.0.2.10:6443 --certificate-authority ca.pem
            kubectl config set-credentials u --client-certificate admin.pem --client-key admin-key.pem
            kubectl config set-context c --cluster c --user u; kubectl config use-context c"#);
        let etcd = self.start("etcd", "etcd --data-dir /run/etcd");
        let api = self.start(
            "apiserver",
            &format!(
                "kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.10 --service-cluster-ip-range 10.3.0.0/16 \
                 --tls-cert-file admin.pem --tls-private-key-file admin-key.pem --client-ca-file ca.pem \
                 --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --anonymous-auth=false \
                 --kubelet-client-certificate admin.pem --kubelet-client-key admin-key.pem --kubelet-preferred-address-types InternalIP \
                 --service-account-issuer https://kubernetes.default.svc --service-account-key-file service-account.key \
                 --service-account-signing-key-file service-account.key {flags}"
            ),
        );
        eventually("the API server", || self.kubectl("get --raw /readyz"));
        [api, etcd]
    }

    pub fn start_containerd(&self) -> Daemon {
        self.write(
            "containerd.toml",
            "version = 2\nroot = '/run/containerd-root'\n",
        );
        let containerd = self.start("containerd", "containerd --config containerd.toml");
        // A containerd that was killed leaves its socket behind, so only an answer counts.
        eventually("containerd", || {
            UnixStream::connect("/run/containerd/containerd.sock").ok()
        });
        containerd
    }

    /// Starts the kubelet with the flags in kubelet.env.
    pub fn start_kubelet(&self) -> [Daemon; 2] {
        let containerd = self.start_containerd();
        let flags = self.sh(". /etc/kubernetes/config/kubelet.env; echo $KUBELET_ARGS");
        [
            self.start(
                "kubelet",
                &format!("kubelet {flags} {SANDBOX_KUBELET_FLAGS}"),
            ),
            containerd,
        ]
    }

    pub fn kubectl(&self, arguments: &str) -> Option<String> {
        let ran = self.run(&format!(
            "kubectl --kubeconfig admin.conf --request-timeout 10s {arguments}"
        ));
        ran.output.status.success().then(|| ran.stdout())
    }

    /// Waits until the API server has something at `path`.
    #[track_caller]
    pub fn await_object(&self, path: &str) -> Value {
        serde_json::from_str(&eventually(path, || {
            self.kubectl(&format!("get --raw {path}"))
        }))
        .unwrap()
    }
}
