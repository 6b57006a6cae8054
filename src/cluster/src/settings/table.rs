//! The rows of the table of settings. Defaults and descriptions are in Markdown, because the
//! manual's reference is generated from them.

use super::row::ChangeRequires::{self, Drain, Impossible, Nothing, Reboot, Reinstall, Rollout};
use super::row::Form::{self, Any, Choice, List, Map, Switch, Text};
use super::row::Merge::{AlwaysAppend, Append, Clearable};
use super::row::Reader::{
    self, Controller, Derived, File, Installer, Nobody, Node, Parent, Server, Snippets,
};
use super::row::Scope::{AllNodes, AllNodesBeforeJoining, BelowTop, Machine, NodeOnly, Top};
use super::row::Secrecy::{Hidden, MayHaveLogin, Secret};
use super::row::Setting;

const fn row(reader: Reader, name: &'static str, form: Form, requires: ChangeRequires) -> Setting {
    Setting::new(reader, name, form, requires)
}

/// Keys are written to a node's settings in this order, so reordering the rows would change every
/// rendered config.
#[rustfmt::skip]
pub static TABLE: &[Setting] = &[
    row(Node, "master_address", Text, Rollout)
        .default("Each node's own [balancer](api-access.md#the-balancer), if the file lists controllers")
        .about("The address of your load balancer for the API, or of an existing cluster, as `HOST` or \
            `HOST:PORT`. If the file lists controllers and you give no port, the port is \
            `external_apiserver_port` (default 6443). Write `HOST:443` for a load balancer on that port."),
    row(Node, "cfssl", Map, Rollout).secrecy(MayHaveLogin)
        .about("The [cfssl servers](cfssl.md#reaching-cfssl) that sign the cluster's certificates. \
            If you leave this out, glowplug-server signs them itself."),
    row(Parent, "cfssl.auth_key", Text, Rollout).secrecy(Secret)
        .about("The key that authenticates requests to cfssl."),
    row(Node, "server", Map, Rollout)
        .about("How the node reaches [glowplug-server](identity.md). It is used instead of \
            `cfssl`. The server sets it for the nodes that it installs."),
    row(Node, "kubeconfig", Any, Rollout).secrecy(Hidden)
        .about("A kubeconfig for the kubelet's [TLS bootstrap](node.md#tls-bootstrap). Use it \
            instead of `cfssl`."),
    row(Node, "cloud_provider", Choice(&["aws", "gce"]), Drain)
        .about("The cloud that the node runs in. The node gets its name, address and provider ID \
            from that cloud's metadata service, and the kubelet runs with \
            `--cloud-provider=external`. A new Node then stays tainted until a cloud controller \
            manager runs."),
    row(Node, "service_cidr", List, Impossible).scope(AllNodes)
        .default("`10.3.0.0/16`")
        .about("The address range for Services. For dual stack, give one range for each [address \
            family](node.md#addresses)."),
    row(Node, "cluster_dns", List, Drain)
        .default("The tenth address of `service_cidr`")
        .about("The DNS servers that pods use. For each `service_cidr`, CoreDNS's Service gets the \
            first of these addresses that is in that range."),
    row(Node, "cluster_domain_suffix", Text, Impossible).scope(AllNodes)
        .default("`cluster.local`")
        .about("The DNS domain of Services and pods."),
    row(Node, "node_labels", List, Rollout).merge(Append)
        .about("Labels for the Node, as `key=value`. glowplug adds `role=worker` unless you set \
            `role`. If you use `kubeconfig`, it adds `node.kubernetes.io/node` instead. A change \
            also updates an existing Node, without touching its other labels."),
    row(Node, "node_taints", List, Rollout).merge(Append)
        .about("Taints for the Node, as `key=value:Effect`. Kubernetes applies them only when the Node is \
            first created."),
    row(Node, "feature_gates", Map, Drain)
        .about("Kubernetes feature gates, as a map from each name to `true` or `false`."),
    row(Node, "eviction_threshold_memory_hard", Text, Drain)
        .default("`100Mi`")
        .about("The kubelet evicts pods immediately when available memory falls below this \
            quantity or percentage."),
    row(Node, "eviction_threshold_memory_soft", Text, Drain)
        .about("The kubelet evicts pods when available memory stays below this quantity or \
            percentage for one minute."),
    row(Node, "system_reserved_cpu", Text, Drain)
        .default("`100m`")
        .about("The CPU that the kubelet reserves for system daemons."),
    row(Node, "system_reserved_memory", Text, Drain)
        .default("`256Mi`")
        .about("The memory that the kubelet reserves for system daemons."),
    row(Node, "cfssl_node_renew_timer", Text, Rollout)
        .default("`*-*-* 05:45:00`")
        .about("When the node checks whether its certificates need renewal, in the format of \
            systemd's `OnCalendar`. If you give a time zone, use its IANA name."),
    row(Node, "kubelet_config", Map, Drain)
        .about("Any fields of a KubeletConfiguration. They override glowplug's values, and `null` \
            removes a field."),
    row(Node, "extra_args", Map, Rollout)
        .about("Extra [flags](controllers.md#flags-volumes-and-manifests) for each component. A \
            worker uses only the flags under `kubelet`."),
    row(Node, "downloads", Map, Rollout).secrecy(MayHaveLogin)
        .default("The official releases")
        .about("Where to download `kubelet`, `cni` and `etcd` during an install or [an \
            upgrade](rollouts.md#upgrading-one-machine). Give each as `{url, hash}`."),
    row(Node, "etcd_version", Text, Rollout)
        .default("Set by [`defaults`](defaults.md)")
        .about("The version of the official etcd release to install on controllers."),
    row(Node, "pod_cidr", List, Impossible).scope(AllNodes)
        .default("`10.2.0.0/16`")
        .about("The address range for pods. It must have the same [address \
            families](node.md#addresses) as `service_cidr`, and room for every machine. The \
            default has room for 256."),
    row(Node, "api_backends", List, Rollout).scope(AllNodes)
        .default("The controllers, unless you set `master_address`")
        .about("The API servers behind each node's [balancer](api-access.md#the-balancer), as `HOST` or \
            `HOST:PORT`. The default port is 6443. You can list up to 16."),
    row(Node, "secret_files", List, Rollout)
        .about("[Files whose contents are stored secrets](secrets.md#files), each as `{path, secret, mode}`. \
            The default mode is `0600`."),
    row(Node, "registries", Map, Rollout)
        .about("[Mirrors, CAs and logins](registries.md) for container registries, as a map from each \
            registry's host to `{mirror, ca, secret}`."),
    row(Controller, "controllers", List, Rollout).scope(AllNodes)
        .about("The machines that run the control plane and etcd. In a cluster file, write each as \
            `{name, mac, domain}`. In a node's settings file, write each as `{name, domain}`. If \
            there are no controllers, the workers join the existing cluster at `master_address`."),
    row(Controller, "etcd_cfssl", Map, Rollout).secrecy(MayHaveLogin)
        .about("The cfssl servers that sign etcd's certificates. etcd needs its own CA, such as a \
            second `label` in multirootca, and the cluster's CA must not be issued by it. \
            Otherwise any worker could access etcd."),
    row(Parent, "etcd_cfssl.auth_key", Text, Rollout).secrecy(Secret)
        .about("The key that authenticates requests to etcd's cfssl."),
    row(Controller, "etcd_shares_ca", Switch, Rollout).scope(AllNodesBeforeJoining)
        .default("`false`")
        .about("Whether to sign etcd's certificates with the cluster's CA. This lets any worker \
            access etcd."),
    row(Controller, "etcd_initial_cluster_state", Choice(&["new", "existing"]), Rollout)
        .default("`new`")
        .about("Whether a controller may start a new etcd cluster. With `existing`, it [never \
            starts an empty etcd](etcd.md#joining)."),
    row(Controller, "etcd_servers", List, Rollout)
        .default("The controller's own member, or all controllers if you set `master_address`")
        .about("The hosts that run etcd. The API server connects to each at `https://HOST:2379`."),
    row(Controller, "secrets", Map, Rollout).secrecy(MayHaveLogin)
        .default("`{dir: /etc/glowplug/secrets}`")
        .about("Where a controller gets [the shared secrets](controllers.md#settings). Set `dir` \
            to read them from a folder, or `url` to fetch them with HTTP Basic auth. With `url`, \
            also set `password` or `password_file`, and optionally `user` (default `apiserver`). \
            The controller keeps the secrets that it fetches. Use `--force` to fetch them again."),
    row(Parent, "secrets.password", Text, Rollout).secrecy(Secret)
        .about("The password for `secrets.url`."),
    row(Controller, "api_servers", List, Rollout).scope(AllNodes)
        .default("The host of `master_address`, if you set that")
        .about("More host names and addresses of the API. All of them go into the API server's \
            certificate. `glowplug-server kubeconfig` uses the first one, unless you set `api_vip` or \
            `master_address`."),
    row(Controller, "external_apiserver_port", Text, Rollout).scope(AllNodes)
        .default("The port of `master_address`, or 6443")
        .about("The port at which clients reach the hosts in `api_servers`. The API server itself \
            listens on 6443."),
    row(Controller, "api_vip", List, Rollout).scope(AllNodes)
        .about("A free address in the controllers' subnet, [which one healthy controller \
            holds](api-access.md#the-virtual-address) for clients outside the cluster. For dual stack, \
            give one for each address family."),
    row(Controller, "enable_aggregation", Switch, Rollout).scope(AllNodesBeforeJoining)
        .default("On if the front proxy's secrets are available")
        .about("Whether to enable the API aggregation layer, which metrics-server needs. The front \
            proxy must have its own CA."),
    row(Controller, "networking", Choice(&["flannel", "cilium", "none"]), Rollout).scope(AllNodes)
        .default("`flannel`")
        .about("The pod network. flannel needs IPv4. Cilium also replaces kube-proxy."),
    row(Controller, "components", Map, Rollout).scope(AllNodes)
        .default("All on")
        .about("Which add-ons to run. For example, `{coredns: {enable: false}}` turns off CoreDNS. \
            The other add-ons are `kube_proxy`, `flannel` and `cilium`. `{enable: false}` turns \
            off all of them."),
    row(Controller, "flannel_interface", List, Rollout).scope(AllNodes)
        .default("The interface that has the node's `node_ip`")
        .about("The name of the [interface that flannel uses](add-ons.md#flannel) between nodes. If \
            you list several, each node uses the first one that it has."),
    row(Controller, "dns_forwarding", Switch, Rollout).scope(AllNodes)
        .default("`true`, unless no machine has a name server")
        .about("Whether CoreDNS passes names from outside the cluster on to its node's name servers."),
    row(Controller, "trusted_certs_dir", Text, Rollout)
        .default("`/etc/ssl/certs`")
        .about("The host folder of root CAs to mount into the control plane's pods. With a cluster \
            file, Fedora machines default to their folder under `/etc/pki`."),
    row(Controller, "container_images", Map, Rollout)
        .default("Set by `kubernetes_version` and `defaults`")
        .about("Images to use instead of the default ones. The keys are `kube_apiserver`, \
            `kube_controller_manager`, `kube_scheduler`, `kube_proxy`, `coredns`, `flannel`, \
            `flannel_cni`, `cilium_agent` and `cilium_operator`."),
    row(Controller, "extra_volumes", Map, Rollout)
        .about("[Host folders](controllers.md#flags-volumes-and-manifests) to mount into the control \
            plane's pods."),
    row(Controller, "encrypt_secrets", Text, Rollout).scope(AllNodesBeforeJoining)
        .default("`true` with `defaults: 3`, else `false`")
        .about("Whether the API server [encrypts Secrets in \
            etcd](controllers.md#encryption-and-audit). With `read`, it can still read encrypted \
            Secrets, but it writes Secrets unencrypted."),
    row(Controller, "audit_policy", Map, Rollout)
        .about("An [audit Policy](controllers.md#encryption-and-audit) for the API server."),
    row(Controller, "service_account_issuer", Text, Rollout).scope(AllNodesBeforeJoining)
        .default("`https://kubernetes.default.svc.` followed by `cluster_domain_suffix`")
        .about("The issuer of new service-account tokens."),
    row(Controller, "kubelet_bootstrap", Switch, Rollout).scope(AllNodes)
        .default("`false`")
        .about("Whether the control plane also accepts [Typhoon's \
            kubelets](../guides/moving-from-typhoon.md#what-is-carried-over), which bootstrap with \
            a token. Controllers then need the CA's key, as the secret `ca-key.pem`."),
    row(Controller, "former_api_names", List, Nothing).scope(AllNodes)
        .default("The names from earlier settings")
        .about("[Old names that stay in the API server's \
            certificate](controllers.md#renaming-the-api-or-the-token-issuer) after you rename the \
            API."),
    row(Controller, "accepted_service_account_issuers", List, Nothing).scope(AllNodes)
        .default("The issuers from earlier settings")
        .about("[Other issuers](controllers.md#renaming-the-api-or-the-token-issuer) whose tokens \
            the API server accepts."),
    row(Controller, "extra_manifests", List, Rollout).scope(AllNodes).secrecy(Hidden)
        .about("Extra [Kubernetes objects](controllers.md#flags-volumes-and-manifests) for the \
            controllers to apply."),
    row(Controller, "etcd_snapshots", Text, Rollout)
        .default("8")
        .about("How many snapshots [the backup timer](etcd.md#backups) keeps. Set it to 0 to turn \
            the timer off."),
    row(Derived, "defaults", Choice(&["1", "2", "3"]), Rollout).scope(AllNodes)
        .default("The edition that was recorded at first use")
        .about("Which [edition of glowplug's default values](defaults.md) to use."),
    row(Derived, "kubernetes_version", Text, Drain)
        .default("The version that was recorded at first use")
        .about("The version of Kubernetes. It selects the control plane's images and the official \
            kubelet. A worker may set its own version, up to three minor versions older."),
    row(Derived, "node_ip", List, Drain).scope(Machine)
        .default("The machine's [fixed address](network.md#fixed-addresses), or else the default route's source address")
        .about("The node's [addresses](node.md#addresses), which go into its certificates and the \
            kubelet's `--node-ip`."),
    row(Derived, "node_name", Text, Reinstall).scope(NodeOnly)
        .default("`hostname -f`")
        .about("The Node's name, in lower case. It also goes into the node's certificates. The \
            limit is 63 characters, unless you set `kubernetes.io/hostname` in `node_labels`."),
    row(Derived, "proxy_login", Map, Rollout).scope(NodeOnly)
        .about("A cluster file's `proxy`, if that has a `secret`. The node adds the login to it."),
    row(Derived, "role", Choice(&["worker", "controller"]), Reinstall).scope(NodeOnly)
        .default("`worker`")
        .about("Whether the node is a worker or a [controller](controllers.md)."),
    row(Installer, "os", Choice(&["flatcar", "fedora-coreos", "fedora-atomic"]), Reinstall)
        .default("`flatcar`")
        .about("The operating system. See [Fedora CoreOS](fedora-coreos.md#in-a-cluster-file) and [Fedora \
            Atomic](cluster-file.md#fedora-atomic-and-other-systems)."),
    row(Installer, "installer", Choice(&["glowplug", "flatcar"]), Nothing)
        .default("`glowplug`")
        .about("Which image the machine boots to install itself. With `flatcar`, it boots \
            Flatcar's PXE image, which then downloads and runs glowplug."),
    row(Installer, "os_channel", Choice(&["flatcar-stable", "flatcar-beta", "flatcar-alpha", "flatcar-lts"]), Reboot)
        .default("`flatcar-stable`")
        .about("Flatcar's release channel. A rollout changes it only if `os_version` names a version."),
    row(Installer, "os_stream", Choice(&["next", "testing", "stable"]), Reboot)
        .default("`stable`")
        .about("Fedora CoreOS's release stream. Setting it is an error if no machine runs Fedora \
            CoreOS. A rollout changes it only if `os_version` names a version."),
    row(Installer, "os_version", Text, Reboot)
        .default("`current`, or 27 for Fedora Atomic")
        .about("The release to install: a version, `current`, or an LTS stream such as `current-2024`. A machine [stays on a named version](../guides/upgrades.md#update-the-operating-system)."),
    row(Installer, "architecture", Choice(&["amd64", "arm64", "x86_64", "aarch64"]), Reinstall)
        .default("`amd64`")
        .about("The machine's CPU architecture. See [arm64](media.md#arm64)."),
    row(Installer, "secure_boot", Switch, Nothing)
        .default("`false`")
        .about("Whether the server boots the machine [through shim](media.md#secure-boot), for \
            Secure Boot. `glowplug render` ignores it."),
    row(Installer, "kexec", Switch, Nothing)
        .default("`false`")
        .about("Whether glowplug's installer [starts the new system directly](kernel-arguments.md#kexec), \
            without a second pass through the firmware. It has no effect with any other installer."),
    row(Installer, "root_mirror", Text, Reinstall).merge(Clearable)
        .about("A second disk, to put [the ROOT partition on a RAID 1](disks.md#a-mirrored-root). \
            The install erases this disk too."),
    row(Installer, "network", Map, Reboot).merge(Clearable)
        .default("DHCP and IPv6")
        .about("The machine's [ports, bond, VLANs, addresses and routes](network.md)."),
    row(Parent, "network.name_servers", List, Reboot).merge(Append)
        .about("The machine's DNS servers."),
    row(Installer, "ssh_authorized_key", List, Rollout).merge(Append)
        .default("None. `render` requires one")
        .about("The SSH public keys that may log in. Give one key, the contents of an \
            `authorized_keys` file, or a list of either. A key that sshd could not read is refused."),
    row(Installer, "download_protocol", Choice(&["https", "http"]), Nothing)
        .default("`https`")
        .about("The protocol that iPXE uses to download Flatcar's PXE files when they are not \
            cached."),
    row(Installer, "cached_install", Switch, Nothing)
        .default("`false`")
        .about("Whether machines get the OS image and other downloads from the server's cache, or \
            from Matchbox's assets."),
    row(Installer, "install_disk", Text, Reinstall)
        .default("`auto`")
        .about("The disk to install on, as a device path or a \
            [selector](disks.md#choosing-the-disk). `auto` picks [the machine's only disk, or the \
            disk that it is already installed on](disks.md#when-no-disk-is-named)."),
    row(Installer, "kernel_args", List, Nothing).merge(Append)
        .about("Extra [kernel arguments](cluster-file.md#kernel-arguments) for the install boot. \
            They do not apply to the installed system."),
    row(Installer, "oem_type", Text, Reinstall).merge(Clearable)
        .about("Installs Flatcar's image for this platform, such as `vmware`."),
    row(Installer, "proxy", Map, Rollout).secrecy(MayHaveLogin)
        .about("The [HTTP proxy](cluster-file.md#a-proxy-cas-and-kept-partitions) that the \
            installer and the installed system use, as `{http, https, no_proxy, secret}`."),
    row(Parent, "proxy.no_proxy", List, Rollout).merge(Append)
        .about("The host names, domains, addresses and ranges to reach without the proxy."),
    row(Installer, "trusted_cas", List, Rollout).merge(Append)
        .about("[Extra CAs](cluster-file.md#a-proxy-cas-and-kept-partitions) for the installer and \
            the installed system to trust. Give each as PEM text or as a file path."),
    row(Installer, "write_hosts", Switch, Rollout)
        .default("`true` if the machine has no name server")
        .about("Whether [`/etc/hosts`](network.md#without-dhcp-or-dns) lists the controllers' \
            fixed addresses."),
    row(Installer, "keep_partitions", List, Nothing).merge(AlwaysAppend)
        .about("The partitions that an install must not erase, as GPT partition names or \
            [patterns](disks.md#keeping-partitions)."),
    row(Installer, "strict_snippets", Switch, Nothing)
        .default("`true`")
        .about("Whether to treat Butane's warnings about a machine's snippets as errors."),
    row(Snippets, "snippets", Any, Reboot)
        .about("Butane configs for the installed system. Give a list in which each item is inline \
            YAML or a file path. You can also give a map from machine names to such lists. Their disks, \
            filesystems and accounts [change only at a reinstall](system-changes.md#what-takes-a-reinstall)."),
    row(Snippets, "install_snippets", Any, Reinstall)
        .about("Butane configs that are [applied during the install](snippets.md). Write them in \
            the same way as `snippets`."),
    row(Server, "server_address", Text, Rollout).scope(Top)
        .default("Required by the server")
        .about("The host name or address at which machines reach glowplug-server."),
    row(Server, "admission", Choice(&["approve", "address", "tpm"]), Nothing)
        .default("`approve`")
        .about("[How the server decides to trust a machine's key](identity.md#admission)."),
    row(Server, "backups", Map, Nothing).scope(Top)
        .about("[Scheduled backups](backups.md#scheduled-backups), as `{to, encrypt_to, every, keep}`."),
    row(Server, "bmc", Map, Nothing)
        .about("The machine's [BMC](power.md), as `{address, secret, sha256, boot, mac}`."),
    row(Server, "certificate_lifetime", Text, Nothing).scope(Top)
        .default("`1y`")
        .about("How long the certificates that the server signs are valid, such as `90d`."),
    row(Server, "unknown_machines", Choice(&["ignore", "inventory"]), Nothing).scope(Top)
        .default("`ignore`")
        .about("What happens when a machine that is not in the file boots from the network. With \
            `inventory`, it [reports its hardware](server.md#machine-states)."),
    row(Server, "tpm_ek_sha256", Text, Nothing).scope(Machine)
        .about("The SHA-256 digest of the endorsement key in the machine's TPM. Setting it implies \
            `admission: tpm`."),
    row(File, "cluster_name", Text, Impossible).scope(Top)
        .default("Required")
        .about("The cluster's name."),
    row(File, "matchbox_http_endpoint", Text, Nothing).scope(Top)
        .default("Required by `render`")
        .about("The URL of Matchbox. Use it instead of `server_address`."),
    row(File, "k8s_domain_name", Text, Rollout).scope(Top)
        .about("Typhoon's name for `master_address`. If you give no port, the port is \
            `external_apiserver_port` (default 6443)."),
    row(File, "workers", List, Nothing).scope(Top)
        .about("The machines that run your pods. Write each as `{name, mac, domain}`."),
    row(File, "classes", Any, Nothing)
        .about("At the top of the file, this defines [named sets of \
            settings](cluster-file.md#classes). On a machine, it lists the classes that the \
            machine uses."),
    row(File, "replace", List, Nothing).scope(BelowTop)
        .about("The keys whose lists [replace the inherited ones](cluster-file.md#classes), \
            instead of adding to them."),
    row(File, "name", Text, Nothing).scope(Machine)
        .default("Required")
        .about("The name that you use for the machine in commands. For a controller, it is also \
            the name of its etcd member."),
    row(File, "mac", Text, Nothing).scope(Machine)
        .default("Required")
        .about("The MAC address of the network port that the machine boots from."),
    row(File, "domain", Text, Reinstall).scope(Machine)
        .default("Required")
        .about("The machine's host name, which is also the name of its Node."),
    row(File, "worker_node_labels", Map, Rollout).scope(Top)
        .about("Typhoon's way to label single workers: a map from each worker's name to its \
            `node_labels`."),
    row(File, "worker_node_taints", Map, Rollout).scope(Top)
        .about("Typhoon's way to taint single workers: a map from each worker's name to its \
            `node_taints`."),
    row(Nobody, "asset_dir", Text, Nothing).scope(Top)
        .about("A Typhoon variable that glowplug ignores, with a warning."),
    row(Nobody, "enable_reporting", Text, Nothing).scope(Top)
        .about("A Typhoon variable that glowplug ignores, with a warning."),
    row(Nobody, "network_mtu", Text, Nothing).scope(Top)
        .about("A Typhoon variable that glowplug ignores, with a warning."),
    row(Nobody, "network_ip_autodetection_method", Text, Nothing).scope(Top)
        .about("A Typhoon variable that glowplug ignores, with a warning."),
];
