//! The rows of the table of settings. Defaults and descriptions are Markdown, as the manual's
//! reference shows them.

use super::row::ChangeTakes::{self, Drain, Impossible, Nothing, Reinstall, Rollout};
use super::row::Form::{self, Any, Choice, List, Map, Switch, Text};
use super::row::Merge::{AlwaysAppend, Append, Clearable};
use super::row::Reader::{
    self, Controller, Derived, File, Installer, Nobody, Node, Parent, Server, Snippets,
};
use super::row::Scope::{AllNodes, AllNodesBeforeJoining, Machine, NodeOnly, Top};
use super::row::Secrecy::{Hidden, MayHaveLogin, Secret};
use super::row::Setting;

const fn row(reader: Reader, name: &'static str, form: Form, takes: ChangeTakes) -> Setting {
    Setting::new(reader, name, form, takes)
}

/// Nodes get their keys in this order. Another order would change every rendered config.
#[rustfmt::skip]
pub static TABLE: &[Setting] = &[
    row(Node, "master_address", Text, Rollout)
        .about("The address at which nodes reach the API server, as `HOST` or `HOST:PORT`. If the file lists \
            controllers and you give no port, the port is `external_apiserver_port` (default 6443). \
            Write `HOST:443` for a load balancer on that port."),
    row(Node, "cfssl", Map, Rollout).secrecy(MayHaveLogin)
        .about("The [cfssl servers](cfssl.md#reaching-cfssl) that sign the cluster's certificates. \
            glowplug-server signs them itself if you leave this out."),
    row(Parent, "cfssl.auth_key", Text, Rollout).secrecy(Secret)
        .about("The key with which requests to cfssl are authenticated."),
    row(Node, "server", Map, Rollout)
        .about("Where the node reaches [glowplug-server](identity.md), in place of `cfssl`. The server \
            writes this for its own nodes."),
    row(Node, "kubeconfig", Any, Rollout).secrecy(Hidden)
        .about("A kubeconfig for the kubelet's [TLS bootstrap](node.md#tls-bootstrap), in place of \
            `cfssl`."),
    row(Node, "cloud_provider", Choice(&["aws", "gce"]), Drain)
        .about("Takes the node's name, address and provider ID from this cloud's metadata, and gives the \
            kubelet `--cloud-provider=external`. A new Node then stays tainted until a cloud controller \
            manager runs."),
    row(Node, "service_cidr", List, Impossible).scope(AllNodes)
        .default("`10.3.0.0/16`")
        .about("The address range of Services, or one range for each [address family](node.md#addresses)."),
    row(Node, "cluster_dns", List, Drain)
        .default("The tenth address of `service_cidr`")
        .about("The DNS servers that pods use. CoreDNS's Service gets the first address that lies in each \
            `service_cidr`."),
    row(Node, "cluster_domain_suffix", Text, Impossible).scope(AllNodes)
        .default("`cluster.local`")
        .about("The DNS domain of Services and pods."),
    row(Node, "node_labels", List, Rollout).merge(Append)
        .about("Labels for the Node, as `key=value`. `role=worker` is added unless you set `role`; with \
            `kubeconfig`, `node.kubernetes.io/node` is added instead. A change reaches the existing \
            Node, and leaves its other labels alone."),
    row(Node, "node_taints", List, Rollout).merge(Append)
        .about("Taints for the Node, as `key=value:Effect`. Kubernetes applies them only when the Node is \
            first created."),
    row(Node, "feature_gates", Map, Drain)
        .about("Kubernetes's feature gates, each set to `true` or `false`."),
    row(Node, "eviction_threshold_memory_hard", Text, Drain)
        .default("`100Mi`")
        .about("The kubelet evicts pods at once when less memory than this is free. It is a quantity or a \
            percentage."),
    row(Node, "eviction_threshold_memory_soft", Text, Drain)
        .about("The kubelet evicts pods when less memory than this has been free for one minute. It is a \
            quantity or a percentage."),
    row(Node, "system_reserved_cpu", Text, Drain)
        .default("`100m`")
        .about("The CPU time that the kubelet keeps for the system."),
    row(Node, "system_reserved_memory", Text, Drain)
        .default("`256Mi`")
        .about("The memory that the kubelet keeps for the system."),
    row(Node, "cfssl_node_renew_timer", Text, Rollout)
        .default("`*-*-* 05:45:00`")
        .about("When the node checks whether its certificates are due, as systemd's `OnCalendar`. A time \
            zone must be an IANA name."),
    row(Node, "kubelet_config", Map, Drain)
        .about("Any fields of a KubeletConfiguration. They are merged last, and `null` removes a field."),
    row(Node, "extra_args", Map, Rollout)
        .about("Further [flags](controllers.md#flags-volumes-and-manifests) for each component. A worker \
            uses only those under `kubelet`."),
    row(Node, "downloads", Map, Rollout).secrecy(MayHaveLogin)
        .default("The official releases")
        .about("Where `kubelet`, `cni` and `etcd` come from, each as `{url, hash}`, for an install or [an \
            upgrade](rollouts.md#upgrading-one-machine)."),
    row(Node, "etcd_version", Text, Rollout)
        .default("By [`defaults`](defaults.md)")
        .about("The official release of etcd that controllers get."),
    row(Controller, "controllers", List, Rollout).scope(AllNodes)
        .about("The machines that run the control plane and etcd. A cluster file lists each as `{name, mac, \
            domain}`, and a node's own settings as `{name, domain}`. With no controllers, workers join \
            `master_address`."),
    row(Controller, "etcd_cfssl", Map, Rollout).secrecy(MayHaveLogin)
        .about("The cfssl servers that sign etcd's certificates. etcd needs a CA of its own, such as another \
            `label` of multirootca, and that CA may not be above the cluster's. Otherwise any worker \
            could open etcd."),
    row(Parent, "etcd_cfssl.auth_key", Text, Rollout).secrecy(Secret)
        .about("The key with which requests to etcd's cfssl are authenticated."),
    row(Controller, "etcd_shares_ca", Switch, Rollout).scope(AllNodesBeforeJoining)
        .default("`false`")
        .about("Signs etcd's certificates with the cluster's CA, although any worker can then open etcd."),
    row(Controller, "etcd_initial_cluster_state", Choice(&["new", "existing"]), Rollout)
        .default("`new`")
        .about("With `existing`, a controller [never starts an empty etcd](etcd.md#joining)."),
    row(Controller, "etcd_servers", List, Rollout)
        .default("The controllers' domains")
        .about("The hosts at which the API server reaches etcd, as `https://HOST:2379`."),
    row(Controller, "secrets", Map, Rollout).secrecy(MayHaveLogin)
        .default("`{dir: /etc/glowplug/secrets}`")
        .about("Where a controller gets [the shared secrets](controllers.md#settings): from the folder \
            `dir`, or from `url` with Basic auth. That takes `user` (default `apiserver`), and \
            `password` or `password_file`. Fetched secrets are kept, and `--force` fetches them again."),
    row(Parent, "secrets.password", Text, Rollout).secrecy(Secret)
        .about("The password for `secrets.url`."),
    row(Controller, "api_servers", List, Rollout).scope(AllNodes)
        .default("The host of `master_address`")
        .about("The names and addresses of the API, which go into its certificate. Pods are given the first, \
            and so are nodes if there is no `master_address`."),
    row(Controller, "external_apiserver_port", Text, Rollout).scope(AllNodes)
        .default("The port of `master_address`, or 6443")
        .about("The port that goes with `api_servers`. The API server itself listens on 6443."),
    row(Controller, "pod_cidr", List, Impossible).scope(AllNodes)
        .default("`10.2.0.0/16`")
        .about("The address range of pods. It must have the same [address families](node.md#addresses) as \
            `service_cidr`."),
    row(Controller, "enable_aggregation", Switch, Rollout).scope(AllNodesBeforeJoining)
        .default("On if its secrets are there")
        .about("Turns on the API's aggregation layer, which metrics-server needs. Its front proxy must have \
            a CA of its own."),
    row(Controller, "networking", Choice(&["flannel", "cilium", "none"]), Rollout).scope(AllNodes)
        .default("`flannel`")
        .about("The pod network. flannel needs IPv4. Cilium also takes kube-proxy's place."),
    row(Controller, "components", Map, Rollout).scope(AllNodes)
        .default("All on")
        .about("Turns add-ons off, as in `{coredns: {enable: false}}`. The others are `kube_proxy`, \
            `flannel` and `cilium`, and `enable` stands for all."),
    row(Controller, "trusted_certs_dir", Text, Rollout)
        .default("`/etc/ssl/certs`")
        .about("The host's folder of root CAs, which is mounted into the control plane's pods. A cluster \
            file gives each Fedora its folder under `/etc/pki`."),
    row(Controller, "container_images", Map, Rollout)
        .default("By `kubernetes_version` and `defaults`")
        .about("Other images for any of `kube_apiserver`, `kube_controller_manager`, `kube_scheduler`, \
            `kube_proxy`, `coredns`, `flannel`, `flannel_cni`, `cilium_agent` and `cilium_operator`."),
    row(Controller, "extra_volumes", Map, Rollout)
        .about("[Host folders](controllers.md#flags-volumes-and-manifests) to mount into the control \
            plane's pods."),
    row(Controller, "encrypt_secrets", Text, Rollout).scope(AllNodesBeforeJoining)
        .default("`true` with `defaults: 3`, else `false`")
        .about("Whether the API server [encrypts Secrets in etcd](controllers.md#encryption-and-audit). \
            With `read`, it reads encrypted Secrets and writes them in the clear."),
    row(Controller, "audit_policy", Map, Rollout)
        .about("An [audit Policy](controllers.md#encryption-and-audit) for the API server."),
    row(Controller, "service_account_issuer", Text, Rollout).scope(AllNodesBeforeJoining)
        .default("`https://kubernetes.default.svc.` and the cluster's domain")
        .about("The issuer that new service-account tokens name."),
    row(Controller, "kubelet_bootstrap", Switch, Rollout).scope(AllNodes)
        .default("`false`")
        .about("Also serves [Typhoon's kubelets](../guides/moving-from-typhoon.md#what-is-carried-over), which bootstrap with a \
            token. It needs the CA's key as the secret `ca-key.pem`."),
    row(Controller, "former_api_names", List, Nothing).scope(AllNodes)
        .default("What earlier settings had")
        .about("[Names that stay in the API's \
            certificate](controllers.md#renaming-the-api-or-the-token-issuer) after it is renamed."),
    row(Controller, "accepted_service_account_issuers", List, Nothing).scope(AllNodes)
        .default("What earlier settings had")
        .about("[Further issuers](controllers.md#renaming-the-api-or-the-token-issuer) whose tokens the \
            API server accepts."),
    row(Controller, "extra_manifests", List, Rollout).scope(AllNodes).secrecy(Hidden)
        .about("[Kubernetes objects](controllers.md#flags-volumes-and-manifests) that the controllers \
            apply."),
    row(Controller, "etcd_snapshots", Text, Rollout)
        .default("8")
        .about("How many snapshots [the backup timer](etcd.md#backups) keeps. 0 turns the timer off."),
    row(Derived, "defaults", Choice(&["1", "2", "3"]), Rollout).scope(AllNodes)
        .default("As recorded at first use")
        .about("[The edition of glowplug's defaults](defaults.md)."),
    row(Derived, "kubernetes_version", Text, Drain)
        .default("As recorded at first use")
        .about("The tag of the control plane's images, and the version of the official kubelet. A worker may \
            have its own, up to three minor versions behind."),
    row(Derived, "node_ip", List, Drain).scope(Machine)
        .default("The default route's source address")
        .about("The node's [addresses](node.md#addresses), which go into its certificates and the \
            kubelet's `--node-ip`."),
    row(Derived, "node_name", Text, Reinstall).scope(NodeOnly)
        .default("`hostname -f`")
        .about("The name of the Node and of its certificates, in lower case. It may have 63 characters, or \
            more if `node_labels` gives `kubernetes.io/hostname`."),
    row(Derived, "role", Choice(&["worker", "controller"]), Reinstall).scope(NodeOnly)
        .default("`worker`")
        .about("Whether the node is a worker or a [controller](controllers.md)."),
    row(Installer, "os", Choice(&["flatcar", "fedora-coreos", "fedora-atomic"]), Reinstall)
        .default("`flatcar`")
        .about("The operating system. See [Fedora CoreOS](fedora-coreos.md#in-a-cluster-file) and [Fedora \
            Atomic](cluster-file.md#fedora-atomic-and-other-systems)."),
    row(Installer, "installer", Choice(&["glowplug", "flatcar"]), Nothing)
        .default("`glowplug`")
        .about("What the install boots. With `flatcar`, Flatcar's own PXE image fetches and runs glowplug."),
    row(Installer, "os_channel", Choice(&["flatcar-stable", "flatcar-beta", "flatcar-alpha", "flatcar-lts"]), Reinstall)
        .default("`flatcar-stable`")
        .about("Flatcar's release channel."),
    row(Installer, "os_stream", Choice(&["next", "testing", "stable"]), Reinstall)
        .default("`stable`")
        .about("Fedora CoreOS's release stream. It is a mistake if no machine has that system."),
    row(Installer, "os_version", Text, Reinstall)
        .default("`current`; 27 for Fedora Atomic")
        .about("The release to install: a version, `current`, or an LTS stream such as `current-2024`."),
    row(Installer, "architecture", Choice(&["amd64", "arm64", "x86_64", "aarch64"]), Reinstall)
        .default("`amd64`")
        .about("The machine's processor. See [arm64](media.md#arm64)."),
    row(Installer, "secure_boot", Switch, Nothing)
        .default("`false`")
        .about("Has the server boot the machine [through shim](media.md#secure-boot). `render` does not \
            use it."),
    row(Installer, "root_mirror", Text, Reinstall).merge(Clearable)
        .about("A second disk, which is erased, for [ROOT on a RAID 1](disks.md#a-mirrored-root)."),
    row(Installer, "network", Map, Reinstall).merge(Clearable)
        .default("DHCP and IPv6")
        .about("The machine's [ports, bond, VLANs, addresses and routes](network.md)."),
    row(Parent, "network.name_servers", List, Reinstall).merge(Append)
        .about("The machine's DNS servers."),
    row(Installer, "ssh_authorized_key", List, Reinstall).merge(Append)
        .default("Required")
        .about("The SSH keys that may log in: one key, the text of an `authorized_keys` file, or a list of \
            either."),
    row(Installer, "download_protocol", Choice(&["https", "http"]), Nothing)
        .default("`https`")
        .about("How iPXE fetches Flatcar's PXE files when they are not cached."),
    row(Installer, "cached_install", Switch, Nothing)
        .default("`false`")
        .about("Takes the image and the downloads from the server's cache, or from Matchbox's assets."),
    row(Installer, "install_disk", Text, Reinstall)
        .default("`auto`")
        .about("The disk to install on: a device or a [selector](disks.md#choosing-the-disk). `auto` \
            takes [the only disk, or the one that holds the machine's \
            install](disks.md#when-no-disk-is-named)."),
    row(Installer, "kernel_args", List, Nothing).merge(Append)
        .about("[Kernel arguments](cluster-file.md#kernel-arguments) for the install boot only."),
    row(Installer, "oem_type", Text, Reinstall).merge(Clearable)
        .about("The platform whose image of Flatcar is installed, such as `vmware`."),
    row(Installer, "proxy", Map, Reinstall).secrecy(MayHaveLogin)
        .about("The [HTTP proxy](cluster-file.md#a-proxy-cas-and-kept-partitions) of the installer and the \
            installed system, as `{http, https, no_proxy}`."),
    row(Parent, "proxy.no_proxy", List, Reinstall).merge(Append)
        .about("The names, domains, addresses and ranges that are reached without the proxy."),
    row(Installer, "trusted_cas", List, Reinstall).merge(Append)
        .about("[Further CAs](cluster-file.md#a-proxy-cas-and-kept-partitions) that the installer and the \
            installed system trust, as PEM texts or paths."),
    row(Installer, "keep_partitions", List, Nothing).merge(AlwaysAppend)
        .about("The GPT names or [patterns](disks.md#keeping-partitions) of partitions that an install \
            does not erase."),
    row(Installer, "strict_snippets", Switch, Nothing)
        .default("`true`")
        .about("Whether Butane's warnings about a machine's snippets are errors."),
    row(Snippets, "snippets", Any, Reinstall)
        .about("Butane configs for the installed system: a list of texts or paths, or a map from machines' \
            names to such lists."),
    row(Snippets, "install_snippets", Any, Reinstall)
        .about("Butane configs in the same form, which are [applied during the \
            install](snippets.md)."),
    row(Server, "server_address", Text, Rollout).scope(Top)
        .default("Required by the server")
        .about("The name or address by which machines reach glowplug-server."),
    row(Server, "admission", Choice(&["approve", "address", "tpm"]), Nothing)
        .default("`approve`")
        .about("[How a machine's key comes to be trusted](identity.md#admission)."),
    row(Server, "certificate_lifetime", Text, Nothing).scope(Top)
        .default("`1y`")
        .about("How long the certificates that the server signs last, such as `90d`."),
    row(Server, "unknown_machines", Choice(&["ignore", "inventory"]), Nothing).scope(Top)
        .default("`ignore`")
        .about("With `inventory`, a machine that the file lacks [reports its \
            hardware](server.md#machine-states) when it boots from the network."),
    row(Server, "tpm_ek_sha256", Text, Nothing).scope(Machine)
        .about("The digest of the endorsement key of the machine's TPM. It implies `admission: tpm`."),
    row(File, "cluster_name", Text, Impossible).scope(Top)
        .default("Required")
        .about("The cluster's name."),
    row(File, "matchbox_http_endpoint", Text, Nothing).scope(Top)
        .default("Required by `render`")
        .about("The URL of Matchbox, in place of `server_address`."),
    row(File, "k8s_domain_name", Text, Rollout).scope(Top)
        .about("Typhoon's name for `master_address`. If you give no port, the port is \
            `external_apiserver_port` (default 6443)."),
    row(File, "workers", List, Nothing).scope(Top)
        .about("The machines that run pods, each as `{name, mac, domain}`."),
    row(File, "classes", Any, Nothing)
        .about("At the top of the file, [named sets of settings](cluster-file.md#classes). On a machine, the \
            names of the sets that it takes."),
    row(File, "name", Text, Nothing).scope(Machine)
        .default("Required")
        .about("The machine's name in commands, and in etcd if it is a controller."),
    row(File, "mac", Text, Nothing).scope(Machine)
        .default("Required")
        .about("The MAC address of the port that the machine boots from."),
    row(File, "domain", Text, Reinstall).scope(Machine)
        .default("Required")
        .about("The machine's host name, which is also its Node's name."),
    row(File, "worker_node_labels", Map, Rollout).scope(Top)
        .about("Typhoon's map from workers' names to their own `node_labels`."),
    row(File, "worker_node_taints", Map, Rollout).scope(Top)
        .about("Typhoon's map from workers' names to their own `node_taints`."),
    row(Nobody, "asset_dir", Text, Nothing).scope(Top)
        .about("A variable of Typhoon's that has no effect, and gets a warning."),
    row(Nobody, "enable_reporting", Text, Nothing).scope(Top)
        .about("A variable of Typhoon's that has no effect, and gets a warning."),
    row(Nobody, "network_mtu", Text, Nothing).scope(Top)
        .about("A variable of Typhoon's that has no effect, and gets a warning."),
    row(Nobody, "network_ip_autodetection_method", Text, Nothing).scope(Top)
        .about("A variable of Typhoon's that has no effect, and gets a warning."),
];
