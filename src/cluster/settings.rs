//! The table of settings. Each key has one row, which says who reads it, where it may appear, how
//! it merges, whether it is secret, and what a change to it takes.
//!
//! To add a setting, add its row here and read it where it is used. A test holds each reader to
//! the rows that name it.

use std::collections::HashMap;
use std::sync::LazyLock;

pub struct Setting {
    /// A key inside a map has the map's key before it, with a dot.
    pub name: &'static str,
    pub form: Form,
    pub reader: Reader,
    pub scope: Scope,
    pub merge: Merge,
    pub secrecy: Secrecy,
    pub takes: Takes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Text,
    Switch,
    /// A list, or one value that stands for a list of one.
    List,
    Map,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Every node. The cluster file passes it on as it was written.
    Node,
    /// The same, for controllers only.
    Controller,
    /// Every node, but the cluster file works out the value that the node gets.
    Derived,
    /// The code that decides what a machine is installed with.
    Installer,
    /// The same, but snippets are translated once and shared between machines.
    Snippets,
    /// glowplug-server only.
    Server,
    /// The cluster file's own structure.
    File,
    /// The reader of the map that it lies in.
    Parent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The top of the cluster file, a class or a machine.
    Anywhere,
    /// Only the top of the cluster file.
    Top,
    /// Only a machine.
    Machine,
    /// Only the top, because all nodes must agree on it. They may differ during a rollout.
    AllNodes,
    /// As `AllNodes`, and a new controller joins only controllers that have the same value.
    AllNodesBeforeJoining,
    /// Only a node's own settings.
    NodeOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Lists add up, maps merge, and a single value replaces what it inherits.
    Combine,
    /// As `Combine`, but a single value is added as a list of one.
    Append,
    /// As `Append`, and a machine's own list never replaces the cluster's.
    AlwaysAppend,
    /// As `Combine`, and a blank value takes back what is inherited.
    Clearable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    Public,
    /// It holds URLs, which may have a login.
    MayHaveLogin,
    /// Its value is never shown. Its reader decides whether it may be served.
    Hidden,
    /// Its value is never shown, and never served.
    Secret,
}

/// What brings a changed value to a running machine, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Takes {
    /// It matters only to the server, to the next install, or with the next rollout.
    Nothing,
    Rollout,
    /// A rollout that drains the node first.
    Drain,
    Reinstall,
    /// Running pods depend on the value, so only a new cluster can have another.
    Impossible,
}

impl Setting {
    const fn new(reader: Reader, name: &'static str, form: Form, takes: Takes) -> Self {
        Self {
            name,
            form,
            reader,
            scope: Scope::Anywhere,
            merge: Merge::Combine,
            secrecy: Secrecy::Public,
            takes,
        }
    }

    const fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    const fn merge(self, merge: Merge) -> Self {
        Self { merge, ..self }
    }

    const fn secrecy(self, secrecy: Secrecy) -> Self {
        Self { secrecy, ..self }
    }

    pub fn must_agree(&self) -> bool {
        matches!(self.scope, Scope::AllNodes | Scope::AllNodesBeforeJoining)
    }

    /// Whether it ends up in a node's settings file.
    pub fn is_for_nodes(&self) -> bool {
        matches!(
            self.reader,
            Reader::Node | Reader::Controller | Reader::Derived
        )
    }
}

/// Nodes get their keys in this order. Another order would change every rendered config.
#[rustfmt::skip]
pub static TABLE: &[Setting] = {
    use Form::{List, Map, Switch, Text};
    use Merge::{AlwaysAppend, Append, Clearable};
    use Reader::{Controller, Derived, File, Installer, Node, Parent, Server, Snippets};
    use Scope::{AllNodes, AllNodesBeforeJoining, Machine, NodeOnly, Top};
    use Secrecy::{Hidden, MayHaveLogin, Secret};
    use Takes::{Drain, Impossible, Nothing, Reinstall, Rollout};
    const fn row(reader: Reader, name: &'static str, form: Form, takes: Takes) -> Setting {
        Setting::new(reader, name, form, takes)
    }
    &[
        row(Node, "master_address", Text, Rollout),
        row(Node, "cfssl", Map, Rollout).secrecy(MayHaveLogin),
        row(Parent, "cfssl.auth_key", Text, Rollout).secrecy(Secret),
        row(Node, "server", Map, Rollout),
        row(Node, "kubeconfig", Text, Rollout).secrecy(Hidden),
        row(Node, "cloud_provider", Text, Drain),
        row(Node, "service_cidr", List, Impossible).scope(AllNodes),
        row(Node, "cluster_dns", List, Drain),
        row(Node, "cluster_domain_suffix", Text, Impossible).scope(AllNodes),
        row(Node, "node_labels", List, Rollout).merge(Append),
        row(Node, "node_taints", List, Rollout).merge(Append),
        row(Node, "feature_gates", Map, Drain),
        row(Node, "eviction_threshold_memory_hard", Text, Drain),
        row(Node, "eviction_threshold_memory_soft", Text, Drain),
        row(Node, "system_reserved_cpu", Text, Drain),
        row(Node, "system_reserved_memory", Text, Drain),
        row(Node, "cfssl_node_renew_timer", Text, Rollout),
        row(Node, "kubelet_config", Map, Drain),
        row(Node, "extra_args", Map, Rollout),
        row(Node, "downloads", Map, Rollout).secrecy(MayHaveLogin),
        row(Node, "etcd_version", Text, Rollout),

        row(Controller, "controllers", List, Rollout).scope(AllNodes),
        row(Controller, "etcd_cfssl", Map, Rollout).secrecy(MayHaveLogin),
        row(Parent, "etcd_cfssl.auth_key", Text, Rollout).secrecy(Secret),
        row(Controller, "etcd_shares_ca", Switch, Rollout).scope(AllNodesBeforeJoining),
        row(Controller, "etcd_initial_cluster_state", Text, Rollout),
        row(Controller, "etcd_servers", List, Rollout),
        row(Controller, "secrets", Map, Rollout).secrecy(MayHaveLogin),
        row(Parent, "secrets.password", Text, Rollout).secrecy(Secret),
        row(Controller, "api_servers", List, Rollout).scope(AllNodes),
        row(Controller, "external_apiserver_port", Text, Rollout).scope(AllNodes),
        row(Controller, "pod_cidr", List, Impossible).scope(AllNodes),
        row(Controller, "enable_aggregation", Switch, Rollout).scope(AllNodesBeforeJoining),
        row(Controller, "networking", Text, Rollout).scope(AllNodes),
        row(Controller, "components", Map, Rollout).scope(AllNodes),
        row(Controller, "trusted_certs_dir", Text, Rollout),
        row(Controller, "container_images", Map, Rollout),
        row(Controller, "extra_volumes", Map, Rollout),
        row(Controller, "encrypt_secrets", Text, Rollout).scope(AllNodesBeforeJoining),
        row(Controller, "audit_policy", Map, Rollout),
        row(Controller, "service_account_issuer", Text, Rollout).scope(AllNodesBeforeJoining),
        row(Controller, "kubelet_bootstrap", Switch, Rollout).scope(AllNodes),
        row(Controller, "former_api_names", List, Nothing).scope(AllNodes),
        row(Controller, "accepted_service_account_issuers", List, Nothing).scope(AllNodes),
        row(Controller, "extra_manifests", List, Rollout).scope(AllNodes).secrecy(Hidden),
        row(Controller, "etcd_snapshots", Text, Rollout),

        row(Derived, "defaults", Text, Rollout).scope(AllNodes),
        row(Derived, "kubernetes_version", Text, Drain),
        row(Derived, "node_ip", List, Drain).scope(Machine),
        row(Derived, "node_name", Text, Reinstall).scope(NodeOnly),
        row(Derived, "role", Text, Reinstall).scope(NodeOnly),

        row(Installer, "os", Text, Reinstall),
        row(Installer, "installer", Text, Nothing),
        row(Installer, "os_channel", Text, Reinstall),
        row(Installer, "os_stream", Text, Reinstall),
        row(Installer, "os_version", Text, Reinstall),
        row(Installer, "architecture", Text, Reinstall),
        row(Installer, "secure_boot", Switch, Nothing),
        row(Installer, "root_mirror", Text, Reinstall).merge(Clearable),
        row(Installer, "network", Map, Reinstall).merge(Clearable),
        row(Parent, "network.name_servers", List, Reinstall).merge(Append),
        row(Installer, "ssh_authorized_key", List, Reinstall).merge(Append),
        row(Installer, "download_protocol", Text, Nothing),
        row(Installer, "cached_install", Switch, Nothing),
        row(Installer, "install_disk", Text, Reinstall),
        row(Installer, "kernel_args", List, Nothing).merge(Append),
        row(Installer, "oem_type", Text, Reinstall).merge(Clearable),
        row(Installer, "proxy", Map, Reinstall).secrecy(MayHaveLogin),
        row(Parent, "proxy.no_proxy", List, Reinstall).merge(Append),
        row(Installer, "trusted_cas", List, Reinstall).merge(Append),
        row(Installer, "keep_partitions", List, Nothing).merge(AlwaysAppend),
        row(Installer, "strict_snippets", Switch, Nothing),
        row(Snippets, "snippets", List, Reinstall),
        row(Snippets, "install_snippets", List, Reinstall),

        row(Server, "server_address", Text, Rollout).scope(Top),
        row(Server, "admission", Text, Nothing),
        row(Server, "certificate_lifetime", Text, Nothing).scope(Top),
        row(Server, "unknown_machines", Text, Nothing).scope(Top),
        row(Server, "tpm_ek_sha256", Text, Nothing).scope(Machine),

        row(File, "cluster_name", Text, Impossible).scope(Top),
        row(File, "matchbox_http_endpoint", Text, Nothing).scope(Top),
        row(File, "k8s_domain_name", Text, Rollout).scope(Top),
        row(File, "workers", List, Nothing).scope(Top),
        row(File, "classes", Map, Nothing),
        row(File, "name", Text, Nothing).scope(Machine),
        row(File, "mac", Text, Nothing).scope(Machine),
        row(File, "domain", Text, Reinstall).scope(Machine),
    ]
};

/// What to tell a user who expects `kernel_args` to reach the installed system.
pub const LASTING_KERNEL_ARGUMENTS: &str = "kernel_args affects only the install boot; \
    to give the installed system an argument, set kernel_arguments.should_exist in a snippet";

/// The row of a key, whether it stands alone or inside a map.
pub fn find(key: &str) -> Option<&'static Setting> {
    static BY_KEY: LazyLock<HashMap<&str, &Setting>> = LazyLock::new(|| {
        let last_part = |name: &'static str| name.rsplit('.').next().unwrap_or(name);
        (TABLE.iter())
            .map(|setting| (last_part(setting.name), setting))
            .collect()
    });
    BY_KEY.get(key).copied()
}

/// A key that the table lacks comes from another release, which a rollout replaces.
pub fn takes(key: &str) -> Takes {
    find(key).map_or(Takes::Rollout, |setting| setting.takes)
}

pub fn merge_of(key: &str) -> Merge {
    find(key).map_or(Merge::Combine, |setting| setting.merge)
}

pub fn secrecy_of(key: &str) -> Secrecy {
    find(key).map_or(Secrecy::Public, |setting| setting.secrecy)
}

/// The names of the rows that `is_wanted` picks, in the table's order.
pub fn names(is_wanted: impl Fn(&Setting) -> bool) -> Vec<&'static str> {
    let rows = TABLE.iter().filter(|setting| is_wanted(setting));
    rows.map(|setting| setting.name).collect()
}

pub fn read_by(reader: Reader) -> Vec<&'static str> {
    names(|setting| setting.reader == reader)
}
