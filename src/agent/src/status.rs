//! Reports the node's state, and what a run would change. No server is contacted, and nothing is
//! written.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use glowplug_base::pki::leaf::{Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::pki::validity::{OVERDUE_SHARE, Validity};
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{API_SERVER, FRONT_PROXY_FILES};

use super::certificates::{self, Group};
use super::desired::Desired;
use super::file::File;
use super::identity::Identity;
use super::options::Options;
use super::pair_store::PairPaths;
use super::root::Root;
use super::settings::{Credentials, NodeSettings};
use super::stored_secrets::StoredSecrets;
use super::{api, labels, secrets};

/// How long before expiry a certificate that glowplug cannot renew is reported as expiring.
const NOTICE_SECONDS: i64 = 30 * 86_400;
/// A kubelet that used TLS bootstrap renews between these fractions of its certificate's lifetime.
const KUBELET_ROTATION: [f64; 2] = [0.7, 0.9];

#[derive(Serialize)]
pub struct Status {
    pub node_name: String,
    pub role: &'static str,
    pub healthy: bool,
    pub certificates: Vec<Certificate>,
    pub changes: Vec<Change>,
}

#[derive(Serialize)]
pub struct Certificate {
    pub path: String,
    /// One of `ok`, `due`, `overdue`, `expiring`, `unused` and `invalid`.
    pub state: &'static str,
    pub problem: Option<String>,
    pub not_after: Option<String>,
    pub renews_at: Option<String>,
    /// For a CA, the digest that the `ca_sha256` setting takes.
    pub key_sha256: Option<String>,
    #[serde(skip)]
    pub expiry: Option<i64>,
}

impl Certificate {
    fn new(path: String, state: &'static str, validity: Option<Validity>) -> Self {
        let expiry = validity.map(|validity| validity.not_after);
        Self {
            path,
            state,
            problem: None,
            not_after: expiry.map(text::date),
            renews_at: None,
            key_sha256: None,
            expiry,
        }
    }

    /// Whether the certificate needs no attention. One that is merely due counts as good, because
    /// the timer renews it on its next run.
    pub fn is_good(&self) -> bool {
        matches!(self.state, "ok" | "due" | "unused")
    }

    /// Describes a certificate that glowplug cannot renew.
    fn not_renewable(path: String, validity: Validity, now: i64) -> Self {
        if validity.includes(now) {
            Self::new(
                path,
                if is_expiring(validity, now) {
                    "expiring"
                } else {
                    "ok"
                },
                Some(validity),
            )
        } else {
            Self {
                problem: Some(format!("it {}", validity.explain_invalid(now))),
                ..Self::new(path, "invalid", Some(validity))
            }
        }
    }
}

fn is_expiring(validity: Validity, now: i64) -> bool {
    now >= validity
        .time_at(OVERDUE_SHARE)
        .max(validity.not_after - NOTICE_SECONDS)
}

#[derive(Serialize)]
pub struct Change {
    /// One of `issue`, `secure`, `get`, `write`, `remove` and `send`.
    pub action: &'static str,
    pub path: String,
    pub reason: Option<String>,
    #[serde(skip)]
    pub diff: String,
}

impl Change {
    fn new(action: &'static str, path: String, reason: Option<String>) -> Self {
        Self {
            action,
            path,
            reason,
            diff: String::new(),
        }
    }

    pub fn is_renewal(&self) -> bool {
        matches!(self.action, "issue" | "secure")
    }
}

/// Returns the paths that a full run would change after a renewal. Errors are only logged, because
/// they must not fail the renewal.
pub fn left_by_renewal(
    settings: &NodeSettings,
    full_run: Options,
    renewal_is_pending: bool,
) -> Vec<String> {
    let status = inspect(settings, &full_run).inspect_err(|error| tracing::warn!("{error:#}"));
    let changes = status.into_iter().flat_map(|status| status.changes);
    let left = changes.filter(|change| !(renewal_is_pending && change.is_renewal()));
    left.map(|change| change.path).collect()
}

impl std::fmt::Display for Change {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "would {} {}", self.action, self.path)?;
        self.reason
            .iter()
            .try_for_each(|reason| write!(out, ": {reason}"))
    }
}

pub fn inspect(settings: &NodeSettings, options: &Options) -> Result<Status> {
    let root = &options.root;
    let desired = Desired::new(
        settings,
        Identity::find(settings, options)?,
        root,
        Duration::ZERO,
    )?;
    let trusts = desired
        .groups
        .iter()
        .map(|group| group.stored_trust(root))
        .collect::<Result<Vec<_>>>()?;
    let (secrets, missing) = settings
        .controller
        .as_ref()
        .map(|controller| secrets::stored(controller, root))
        .unwrap_or_default();
    let plane = settings
        .controller
        .as_ref()
        .map(|controller| &controller.plane);
    let stored = StoredSecrets::on_node(settings, root)?;
    let mut changes: Vec<_> = missing
        .into_iter()
        .filter(|name| !plane.is_some_and(|plane| plane.is_optional_secret(name)))
        .chain(stored.missing(settings))
        .map(|name| {
            Change::new(
                "get",
                name.to_owned(),
                Some("this secret is missing".into()),
            )
        })
        .collect();
    for (group, trust) in desired.groups.iter().zip(&trusts) {
        changes.extend(pair_changes(group, trust, options));
    }
    let files = desired
        .files(&trusts, &secrets, &stored, root, None)?
        .into_iter();
    changes.extend(files.filter_map(|file| file_change(file, root)));
    changes.extend(labels::are_pending(root).then(|| {
        let reason = Some("the Node does not have the changed labels yet".into());
        Change::new("send", "node_labels".into(), reason)
    }));
    let certificates = certificates(settings, &desired, &trusts, root);
    let healthy = certificates.iter().all(Certificate::is_good)
        && changes.iter().all(|change| change.action == "issue");
    Ok(Status {
        node_name: desired.identity.name,
        role: settings.role(),
        healthy,
        certificates,
        changes,
    })
}

fn pair_changes(group: &Group<'_>, trust: &Trust, options: &Options) -> Vec<Change> {
    let wanted = group.to_issue(trust, options);
    // This check is skipped for glowplug-server. Its only credential is the machine key, and
    // connecting would create that key.
    if !wanted.is_empty()
        && !group.signer.is_server()
        && let Err(error) = group
            .connect(&options.root, Duration::ZERO)
            .and_then(|issuer| issuer.wait_for_credentials(Profile::Client))
    {
        tracing::warn!("{error:#}");
    }
    let issued = wanted
        .into_iter()
        .map(|(paths, _, reason)| Change::new("issue", paths.certificate(), Some(reason)));
    let secured = group.with_wrong_permissions(&options.root).map(|paths| {
        Change::new(
            "secure",
            paths.key(),
            Some("its mode or owner is wrong".into()),
        )
    });
    issued.chain(secured).collect()
}

fn file_change(file: File, root: &Root) -> Option<Change> {
    if root.has(&file) {
        return None;
    }
    let action = if file.contents.is_some() {
        "write"
    } else {
        "remove"
    };
    // A file that is to be removed has no mode of its own to say whether it is secret.
    let metadata = root
        .path(&file.path)
        .ok()
        .and_then(|path| path.metadata().ok());
    let is_private = metadata.is_some_and(|metadata| metadata.mode() & 0o004 == 0);
    let file = if is_private { file.hidden() } else { file };
    Some(Change {
        diff: file.diff(root.read(&file.path).as_deref()),
        ..Change::new(action, file.path, None)
    })
}

pub(super) fn certificates(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    trusts: &[Trust],
    root: &Root,
) -> Vec<Certificate> {
    let now = text::unix_now();
    let mut certificates = Vec::new();
    for (group, trust) in desired.groups.iter().zip(trusts) {
        let members: Vec<_> = group
            .members
            .iter()
            .map(|(paths, request)| member(group, paths, request, trust, root))
            .collect();
        let all_members_valid = members
            .iter()
            .all(|certificate| certificate.state != "invalid");
        certificates.extend(trust.damage.iter().map(|damage| Certificate {
            problem: Some(damage.cause.clone()),
            ..Certificate::new(group.ca_path(), "invalid", None)
        }));
        certificates.extend(trust.authorities.iter().map(|ca| {
            let certificate = Certificate::not_renewable(group.ca_path(), ca.validity, now);
            // Before and after a rotation, the file holds a CA that no certificate needs.
            let state = if certificate.state == "invalid" && all_members_valid {
                "unused"
            } else {
                certificate.state
            };
            Certificate {
                state,
                key_sha256: Some(ca.key_digest()),
                ..certificate
            }
        }));
        certificates.extend(members);
    }
    certificates.extend(front_proxy(settings, root));
    if let Credentials::Bootstrap { .. } = settings.credentials {
        certificates.extend(bootstrapped(root));
    }
    certificates
}

/// Describes the certificate that the kubelet got through TLS bootstrap, if it has one yet.
fn bootstrapped(root: &Root) -> Option<Certificate> {
    let (path, now) = (api::kubelet_certificate(root), text::unix_now());
    let Some(&validity) = Validity::in_pem(&root.read(&path)?).first() else {
        return Some(Certificate {
            problem: Some("it holds no certificate".into()),
            ..Certificate::new(path, "invalid", None)
        });
    };
    let [first, last] = KUBELET_ROTATION.map(|share| validity.time_at(share));
    let state = match now {
        _ if !validity.includes(now) => {
            return Some(Certificate::not_renewable(path, validity, now));
        }
        _ if now > last => "overdue",
        _ if now >= first => "due",
        _ => "ok",
    };
    Some(Certificate {
        renews_at: Some(text::date(first)),
        ..Certificate::new(path, state, Some(validity))
    })
}

fn member(
    group: &Group<'_>,
    paths: &PairPaths,
    request: &Request,
    trust: &Trust,
    root: &Root,
) -> Certificate {
    let (path, now) = (paths.certificate(), text::unix_now());
    let chain = dates(root, &path);
    let validity = match certificates::check_stored(root, paths, request, trust) {
        Ok(validity) => validity,
        Err(problem) => {
            return Certificate {
                problem: Some(problem),
                ..Certificate::new(path, "invalid", chain.first().copied())
            };
        }
    };
    let due = validity.renewal_time(&group.node_name);
    let state = if now >= validity.time_at(OVERDUE_SHARE) {
        "overdue"
    } else if chain
        .iter()
        .skip(1)
        .any(|&intermediate| is_expiring(intermediate, now))
    {
        "expiring"
    } else if now >= due {
        "due"
    } else {
        "ok"
    };
    Certificate {
        renews_at: Some(text::date(due)),
        ..Certificate::new(path, state, Some(validity))
    }
}

/// Describes the front proxy's files. The CA file is rated by its longest-lived valid certificate,
/// and the client's chain by the certificate that fails first.
pub(super) fn front_proxy(settings: &NodeSettings, root: &Root) -> Vec<Certificate> {
    if !settings
        .controller
        .as_ref()
        .is_some_and(|controller| controller.plane.wants_aggregation())
    {
        return Vec::new();
    }
    let now = text::unix_now();
    let [ca, client, _] = FRONT_PROXY_FILES.map(|name| API_SERVER.file(name));
    let rank = |validity: &Validity| (validity.includes(now), validity.not_after);
    let best = dates(root, &ca).into_iter().max_by_key(rank);
    let worst = dates(root, &client).into_iter().min_by_key(rank);
    [(ca, best), (client, worst)]
        .into_iter()
        .filter_map(|(path, validity)| Some(Certificate::not_renewable(path, validity?, now)))
        .collect()
}

fn dates(root: &Root, path: &str) -> Vec<Validity> {
    Validity::in_pem(&root.read(path).unwrap_or_default())
}
