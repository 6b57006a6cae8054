//! Applies the cluster's manifests through this controller's API server. Server-side apply is
//! idempotent, and needs no kubectl.

mod balancers;
mod dns;
mod pod_network;
mod rounds;
mod takeover;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{Backoff, Method, RetryError, Status};
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::{self, cilium, coredns, documents, flannel};
use glowplug_cluster::kube::version::Version;

use super::api::{self, Api, Client, User, segment};
use super::etcd::local::LocalMember;
use super::objects::{self, ObjectSummary, ResourceList};
use super::root::Root;

/// The name under which the API server records the fields that glowplug sets.
const FIELD_MANAGER: &str = "glowplug";
/// One failed request does not show that another controller is down.
const VERSION_TRIES: usize = 3;

/// One object to apply.
pub struct Manifest {
    pub(crate) summary: ObjectSummary,
    body: Value,
    /// Whether it comes from `extra_manifests`. Such an object is sent exactly as it was written.
    is_extra: bool,
}

impl Manifest {
    /// Whether this is the object of that kind and name in kube-system.
    fn is(&self, kind: &str, name: &str) -> bool {
        let summary = &self.summary;
        summary.kind == kind && summary.metadata.name == name && summary.is_in_kube_system()
    }

    fn is_add_on_workload(&self) -> bool {
        let is_named = |name| self.is("DaemonSet", name) || self.is("Deployment", name);
        !self.is_extra && manifests::WORKLOADS.into_iter().any(is_named)
    }
}

/// Returns a manifest's kind and name, for messages.
pub fn label(manifest: &Manifest) -> String {
    let ObjectSummary { kind, metadata, .. } = &manifest.summary;
    text::excerpt(&format!("{kind} {}", metadata.name))
}

/// Applies every manifest, and returns those that were applied. An error lists all that failed.
pub fn run(root: &Root, timeout: Duration) -> Result<Vec<Manifest>, Failure> {
    let open = || Ok((read_all(root)?, Client::open(root, User::Admin)?));
    let (objects, api) = open().map_err(Refused)?;
    apply_all(&api, root, objects, timeout)
}

/// Does the same as `run`, through the given API client.
pub fn run_with(api: &dyn Api, root: &Root, timeout: Duration) -> Result<Vec<Manifest>, Failure> {
    apply_all(api, root, read_all(root).map_err(Refused)?, timeout)
}

fn apply_all(
    api: &dyn Api,
    root: &Root,
    mut objects: Vec<Manifest>,
    timeout: Duration,
) -> Result<Vec<Manifest>, Failure> {
    Backoff::local(timeout)
        .retry("the API server", || api.get("/readyz"))
        .context("waiting for the API server")
        .map_err(Refused)?;
    balancers::bypass_if_missing(api, root, &mut objects, timeout).map_err(Refused)?;
    let user_runs_dns = (objects.iter()).any(|object| object.is("Deployment", coredns::NAME));
    rounds::run(objects, timeout, |object| {
        apply(api, root, object, user_runs_dns)
    })
    .map_err(Failed)
}

fn read_all(root: &Root) -> Result<Vec<Manifest>> {
    let objects = read(root, manifests::FOLDER)?;
    ensure!(
        !objects.is_empty(),
        "there are no manifests in {}; run glowplug node with role: controller first",
        manifests::FOLDER
    );
    Ok(objects)
}

/// Reads the manifests in the order to apply them. Namespaces and CRDs come before the objects that
/// need them, and an add-on's pods after their accounts and ConfigMaps.
fn read(root: &Root, folder: &str) -> Result<Vec<Manifest>> {
    let mut objects = Vec::new();
    for path in files::entries(&root.path(folder)?) {
        let read = || {
            let resolved = root.path(Path::new(folder).join(files::name_of(&path)))?;
            documents::objects(text::decode(&files::read(
                &resolved,
                manifests::MAX_BYTES,
            )?)?)
        };
        if path
            .extension()
            .is_some_and(|extension| extension == "yaml")
        {
            let is_extra = files::name_of(&path).starts_with(manifests::EXTRA_PREFIX);
            for body in read().with_context(|| path.display().to_string())? {
                let summary = objects::read_or_default(&body);
                objects.push(Manifest {
                    summary,
                    body,
                    is_extra,
                });
            }
        }
    }
    // glowplug's manifests come before the user's, so that a mistake in the user's cannot keep the
    // pod network down.
    objects.sort_by_key(|object| {
        let is_needed =
            ["Namespace", "CustomResourceDefinition"].contains(&object.summary.kind.as_str());
        (
            object.is_extra,
            !is_needed,
            dns::is_service(object),
            object.is_add_on_workload(),
        )
    });
    Ok(objects)
}

/// Returns false if the manifest was skipped because other controllers must be upgraded first.
/// `user_runs_dns` says that the user's manifests have a Deployment named coredns, which must stay.
fn apply(
    api: &dyn Api,
    root: &Root,
    manifest: &Manifest,
    user_runs_dns: bool,
) -> Result<bool, RetryError> {
    let path = path_of(api, &manifest.summary)?;
    if manifest.is("DaemonSet", "kube-proxy")
        && let Some(host) = older_controller(api, root, &manifest.summary)
        && api.get(&path)?.is_some()
    {
        info!("kube-proxy is not upgraded until the API server on {host} is upgraded too");
        return Ok(false);
    }
    let mut body = manifest.body.clone();
    if manifest.is_add_on_workload() {
        if let Some(live) = api.get(&path)? {
            pod_network::check_cilium_step(&manifest.summary, &live)?;
            takeover::keep_selector(&live, &mut body);
            takeover::claim_fields(api, &path, &live)?;
        }
    } else if manifest.is("ConfigMap", flannel::CONFIG) && !manifest.is_extra {
        pod_network::fit_flannel_config(api, &mut body)?;
    } else if manifest.is("ConfigMap", cilium::CONFIG) && !manifest.is_extra {
        pod_network::fit_cilium_config(api, &mut body)?;
    }
    let moves_dns = dns::is_service(manifest) && !user_runs_dns && dns::prepare_move(api)?;
    let holds_dns_address = manifest.is("Service", coredns::NAME);
    if holds_dns_address {
        dns::free_address(api, &path, manifest)?;
    }
    patch(api, &path, "", &body)?;
    if moves_dns && holds_dns_address {
        dns::finish_move(api)?;
    }
    Ok(true)
}

/// Returns the path of an object in kube-system. `resource` is a plural, such as `daemonsets`.
fn system_path(resource: &str, name: &str) -> String {
    let group = match resource {
        "configmaps" => "api/v1",
        _ => "apis/apps/v1",
    };
    format!("/{group}/namespaces/kube-system/{resource}/{name}")
}

fn patch(api: &dyn Api, path: &str, extra_query: &str, object: &Value) -> Result<(), RetryError> {
    let path = format!(
        "{path}?fieldManager={FIELD_MANAGER}&force=true&fieldValidation=Strict{extra_query}"
    );
    let body = Some(("application/apply-patch+yaml", object));
    match api.request(Method::Patch, &path, body)? {
        // A new cluster may still be creating its namespaces.
        (Status::NOT_FOUND, answer) => Err(RetryError::transient(api::response_error(
            Status::NOT_FOUND,
            &answer,
        ))),
        (status @ Status(403), answer) => {
            Err(RetryError::Final(api::response_error(status, &answer)))
        }
        other => api::check_response(other).map(drop),
    }
}

fn path_of(api: &dyn Api, object: &ObjectSummary) -> Result<String, RetryError> {
    let version = &object.api_version;
    let group = if version.contains('/') {
        format!("/apis/{version}")
    } else {
        format!("/api/{version}")
    };
    let discovery: ResourceList = api::read(api, &group)?.unwrap_or_default();
    let resource = (discovery.resources.iter())
        .find(|resource| resource.kind == object.kind && !resource.name.contains('/'));
    // The kind's CRD may have been applied only a moment ago, so this is worth a retry.
    let resource = resource
        .ok_or_else(|| RetryError::transient(anyhow!("the API server does not know its kind")))?;
    let namespace = object.metadata.namespace.as_deref();
    let scope = if resource.namespaced {
        format!("/namespaces/{}", segment(namespace.unwrap_or("default")))
    } else {
        String::new()
    };
    let name = segment(&object.metadata.name);
    Ok(format!("{group}{scope}/{}/{name}", resource.name))
}

/// Finds a controller that is too old for this kube-proxy. kube-proxy must not have a newer minor
/// version than any API server.
fn older_controller(api: &dyn Api, root: &Root, proxy: &ObjectSummary) -> Option<String> {
    controller_before(api, root, proxy.image_version()?)
}

/// Finds another controller whose API server answers with an older minor version than `version`.
pub fn controller_before(api: &dyn Api, root: &Root, version: Version) -> Option<String> {
    LocalMember::open(root).ok()?.other_hosts().find(|host| {
        (0..VERSION_TRIES)
            .find_map(|_| api.version(Some(host)))
            .is_some_and(|running| running.major_minor() < version.major_minor())
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// An API server of v1.33 that fails this many requests first.
    struct Flaky(Cell<usize>);

    impl Api for Flaky {
        fn server(&self) -> &str {
            "https://127.0.0.1:6443"
        }

        fn request_at(
            &self,
            _: &str,
            _: Method,
            _: &str,
            _: api::Body<'_>,
        ) -> Result<(Status, Value), RetryError> {
            match self.0.replace(self.0.get().saturating_sub(1)) {
                0 => Ok((Status(200), serde_json::json!({ "gitVersion": "v1.33.4" }))),
                _ => Err(RetryError::transient(anyhow!("connection reset"))),
            }
        }
    }

    #[test]
    fn one_failed_request_does_not_hide_an_older_controller() {
        let folder = tempfile::tempdir().unwrap();
        let environment = "ETCD_NAME=c1\nETCD_DATA_DIR=/data\nETCD_INITIAL_ADVERTISE_PEER_URLS=https://c1:2380\n\
            ETCD_INITIAL_CLUSTER=c1=https://c1:2380,c2=https://c2:2380\n";
        files::replace(
            &folder.path().join("etc/etcd/etcd.env"),
            environment.as_bytes(),
            0o644,
        )
        .unwrap();
        let root = Root(Some(folder.path().into()));
        for (failure_count, older) in [(1, Some("c2")), (100, None)] {
            let actual = controller_before(
                &Flaky(failure_count.into()),
                &root,
                "v1.34.3".parse().unwrap(),
            );
            assert_eq!(actual.as_deref(), older);
        }
    }
}
