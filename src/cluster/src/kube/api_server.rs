//! The API server's flags, and the config files that they refer to.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::control_plane::{
    API_PORT, API_SERVER, AUDIT_FOLDER, ControlPlane, Encryption, FRONT_PROXY_FILES, ISSUER_FLAG,
    SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC_KEY,
};
use super::flags::Overrides;
use super::version::is_at_least;
use super::{etcd, names};

pub const ENCRYPTION_CONFIG: &str = "encryption.yaml";
const AUTHENTICATION_CONFIG: &str = "authentication.yaml";
const AUDIT_POLICY: &str = "audit-policy.yaml";

#[derive(PartialEq, Eq, serde::Serialize)]
pub struct EncryptionKey {
    /// Each encrypted value in etcd starts with its key's name.
    pub name: String,
    /// The key, in base64.
    pub secret: String,
}

type DefaultFlags = Vec<(&'static str, String)>;

/// Whether anonymous requests are allowed for `/livez` and `/readyz`, and for nothing else. This
/// needs an authentication config file, which the API server refuses to combine with the flags that
/// are checked here.
pub fn has_open_probes(plane: &ControlPlane) -> bool {
    let mut user_flags = plane.extra_args.of("kube_apiserver").keys();
    is_at_least(&plane.baseline.kubernetes_version, (1, 32))
        && !user_flags.any(|flag| {
            flag.starts_with("oidc-") || flag == "anonymous-auth" || flag == "authentication-config"
        })
}

/// Returns the API server's non-secret config files, with their names in its folder. The contents
/// are `None` for a file that these settings do not need.
pub fn public_files(plane: &ControlPlane) -> [(&'static str, Option<Value>); 2] {
    let is_stable = is_at_least(&plane.baseline.kubernetes_version, (1, 34));
    let authentication = json!({
        "apiVersion": format!("apiserver.config.k8s.io/{}", if is_stable { "v1" } else { "v1beta1" }),
        "kind": "AuthenticationConfiguration",
        "anonymous": { "enabled": true, "conditions": [{ "path": "/livez" }, { "path": "/readyz" }] },
    });
    [
        (
            AUTHENTICATION_CONFIG,
            has_open_probes(plane).then_some(authentication),
        ),
        (AUDIT_POLICY, plane.audit_policy.clone()),
    ]
}

/// Returns the EncryptionConfiguration. The API server writes Secrets with the first provider, and
/// its first key, and can read them with any.
pub fn encryption_config(encryption: Encryption, keys: &[EncryptionKey]) -> Value {
    let mut providers = [
        json!({ "secretbox": { "keys": keys } }),
        json!({ "identity": {} }),
    ];
    if encryption != Encryption::On {
        providers.reverse();
    }
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{ "resources": ["secrets"], "providers": providers }],
    })
}

/// Returns the API server's default flags. If `proxy_name` is `None`, the aggregation layer is off.
pub fn flags(
    plane: &ControlPlane,
    address: Option<IpAddr>,
    proxy_name: Option<&str>,
) -> DefaultFlags {
    let file = |name: &str| API_SERVER.file(name);
    let etcd_hosts = match plane.uses_local_etcd {
        true => &["127.0.0.1".to_owned()][..],
        false => &plane.etcd_servers,
    };
    let etcd_urls: Vec<_> = etcd_hosts
        .iter()
        .map(|host| names::https_url(host, etcd::CLIENT_PORT))
        .collect();
    let mut flags = vec![
        (
            "advertise-address",
            address.map_or("$(POD_IP)".into(), |address| address.to_string()),
        ),
        ("secure-port", API_PORT.to_string()),
        ("tls-cert-file", file("apiserver.pem")),
        ("tls-private-key-file", file("apiserver-key.pem")),
        ("client-ca-file", file("ca.pem")),
        if has_open_probes(plane) {
            ("authentication-config", file(AUTHENTICATION_CONFIG))
        } else {
            ("anonymous-auth", "false".into())
        },
        ("authorization-mode", "Node,RBAC".into()),
        ("enable-admission-plugins", "NodeRestriction".into()),
        ("allow-privileged", "true".into()),
        (
            "service-cluster-ip-range",
            names::joined(&plane.service_cidrs),
        ),
        ("etcd-servers", etcd_urls.join(",")),
        ("etcd-cafile", file("etcd-ca.pem")),
        ("etcd-certfile", file("etcd-client.pem")),
        ("etcd-keyfile", file("etcd-client-key.pem")),
        ("kubelet-certificate-authority", file("ca.pem")),
        ("kubelet-client-certificate", file("kubelet-client.pem")),
        ("kubelet-client-key", file("kubelet-client-key.pem")),
        (
            "kubelet-preferred-address-types",
            "InternalIP,ExternalIP,Hostname".into(),
        ),
    ];
    flags.extend(
        issuers(plane)
            .into_iter()
            .map(|issuer| (ISSUER_FLAG, issuer)),
    );
    flags.extend([
        ("service-account-key-file", file(SERVICE_ACCOUNT_PUBLIC_KEY)),
        (
            "service-account-signing-key-file",
            file(SERVICE_ACCOUNT_KEY),
        ),
    ]);
    if plane.signs_for_kubelets {
        // A kubelet that bootstraps with a token has a self-signed serving certificate, which the
        // API server cannot verify.
        flags.retain(|(name, _)| *name != "kubelet-certificate-authority");
        flags.push(("enable-bootstrap-token-auth", "true".into()));
    }
    flags.extend(proxy_name.into_iter().flat_map(front_proxy_flags));
    flags.extend(optional_flags(plane));
    flags
}

/// Returns the current issuers and then the accepted ones, without duplicates, which the API server
/// refuses. Unless `--api-audiences` is set, the API server also uses every issuer as an audience.
fn issuers(plane: &ControlPlane) -> Vec<String> {
    with_accepted_issuers(plane, &plane.present_issuers())
}

fn with_accepted_issuers(plane: &ControlPlane, values: &[String]) -> Vec<String> {
    let accepted = plane.accepted_issuers.values().iter();
    let missing = accepted.filter(|issuer| !values.contains(issuer));
    values.iter().chain(missing).cloned().collect()
}

/// Returns the user's `extra_args` for the API server. If they replace the issuers or the
/// audiences, the accepted issuers are appended. The audiences need them because a token's default
/// audience is its issuer.
pub fn overrides(plane: &ControlPlane) -> Overrides {
    let mut overrides = plane.extra_args.of("kube_apiserver").clone();
    for flag in [ISSUER_FLAG, "api-audiences"] {
        if let Some(values) = overrides.get_mut(flag).filter(|values| !values.is_empty()) {
            *values = with_accepted_issuers(plane, values);
        }
    }
    overrides
}

fn front_proxy_flags(proxy_name: &str) -> DefaultFlags {
    let [ca, certificate, key] = FRONT_PROXY_FILES.map(|name| API_SERVER.file(name));
    vec![
        ("proxy-client-cert-file", certificate),
        ("proxy-client-key-file", key),
        ("requestheader-client-ca-file", ca),
        ("requestheader-allowed-names", proxy_name.to_owned()),
        (
            "requestheader-extra-headers-prefix",
            "X-Remote-Extra-".into(),
        ),
        ("requestheader-group-headers", "X-Remote-Group".into()),
        ("requestheader-username-headers", "X-Remote-User".into()),
    ]
}

fn optional_flags(plane: &ControlPlane) -> DefaultFlags {
    let mut flags = DefaultFlags::new();
    if plane.encryption != Encryption::Off {
        let path = API_SERVER.file(ENCRYPTION_CONFIG);
        flags.push(("encryption-provider-config", path));
    }
    if plane.audit_policy.is_some() {
        flags.extend([
            ("audit-policy-file", API_SERVER.file(AUDIT_POLICY)),
            ("audit-log-path", format!("{AUDIT_FOLDER}/audit.log")),
            ("audit-log-maxage", "30".into()),
            ("audit-log-maxbackup", "10".into()),
            ("audit-log-maxsize", "100".into()),
        ]);
    }
    flags.extend([
        ("profiling", "false".into()),
        // On shutdown, /readyz fails at once, but the API server keeps serving for this long so
        // that a load balancer can notice.
        ("shutdown-delay-duration", "10s".into()),
        // Without this flag, open watches delay the shutdown until the API server is killed.
        ("shutdown-send-retry-after", "true".into()),
    ]);
    flags
}
