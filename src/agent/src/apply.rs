//! Applies the cluster's manifests through this controller's API server. Server-side apply is
//! idempotent, and needs no kubectl.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{Backoff, Method, RetryError, Status};
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::{self, documents};
use glowplug_cluster::kube::version::Version;

use super::api::{self, Api, Client, User, segment};
use super::etcd::local::LocalMember;
use super::objects::{self, ObjectSummary, ResourceList};
use super::root::Root;

/// One failed request does not show that another controller is down.
const VERSION_TRIES: usize = 3;

/// One object to apply.
pub struct Manifest {
    pub(crate) summary: ObjectSummary,
    /// The whole object, which is sent to the API server unchanged.
    body: Value,
}

/// Returns a manifest's kind and name, for messages.
pub fn label(manifest: &Manifest) -> String {
    let ObjectSummary { kind, metadata, .. } = &manifest.summary;
    text::excerpt(&format!("{kind} {}", metadata.name))
}

/// Applies every manifest, and returns those that were applied.
pub fn run(root: &Root, timeout: Duration) -> Result<Vec<Manifest>, Failure> {
    let open = || Ok((read(root)?, Client::open(root, User::Admin)?));
    let (objects, api) = open().map_err(Refused)?;
    apply_all(&api, root, objects, timeout)
}

/// Does the same as `run`, through the given API client.
pub fn run_with(api: &dyn Api, root: &Root, timeout: Duration) -> Result<Vec<Manifest>, Failure> {
    apply_all(api, root, read(root).map_err(Refused)?, timeout)
}

fn apply_all(
    api: &dyn Api,
    root: &Root,
    objects: Vec<Manifest>,
    timeout: Duration,
) -> Result<Vec<Manifest>, Failure> {
    Backoff::new(timeout)
        .retry("the API server", || api.get("/readyz"))
        .context("waiting for the API server")
        .map_err(Refused)?;
    let mut applied = Vec::new();
    for object in objects {
        let name = label(&object);
        let is_applied = Backoff::new(timeout)
            .retry(&name, || apply(api, root, &object))
            .with_context(|| format!("applying the {name}"))
            .map_err(Failed)?;
        applied.extend(is_applied.then_some(object));
    }
    Ok(applied)
}

/// Reads the manifests in the order to apply them. Namespaces and CRDs come before the objects that
/// need them.
fn read(root: &Root) -> Result<Vec<Manifest>> {
    let mut objects = Vec::new();
    for path in files::entries(&root.path(manifests::FOLDER)?) {
        let read = || {
            let resolved = root.path(Path::new(manifests::FOLDER).join(files::name_of(&path)))?;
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
                objects.push((is_extra, Manifest { summary, body }));
            }
        }
    }
    ensure!(
        !objects.is_empty(),
        "there are no manifests in {}; run glowplug node with role: controller first",
        manifests::FOLDER
    );
    // glowplug's manifests come before the user's, so that a mistake in the user's cannot keep the
    // pod network down.
    objects.sort_by_key(|(is_extra, object)| {
        let is_needed =
            ["Namespace", "CustomResourceDefinition"].contains(&object.summary.kind.as_str());
        (*is_extra, !is_needed)
    });
    Ok(objects.into_iter().map(|(_, object)| object).collect())
}

/// Returns false if the manifest was skipped because other controllers must be upgraded first.
fn apply(api: &dyn Api, root: &Root, manifest: &Manifest) -> Result<bool, RetryError> {
    let Manifest { summary, body } = manifest;
    let path = path_of(api, summary)?;
    let is_system_object = |kind: &str, name: &str| {
        summary.kind == kind && summary.metadata.name == name && summary.is_in_kube_system()
    };
    if is_system_object("DaemonSet", "kube-proxy")
        && let Some(host) = older_controller(api, root, summary)
        && api.get(&path)?.is_some()
    {
        info!("kube-proxy is not upgraded until the API server on {host} is upgraded too");
        return Ok(false);
    }
    // A Service's address cannot be changed in place.
    let address = &summary.spec.cluster_ip;
    let address_changes = is_system_object("Service", "coredns")
        && address.is_some()
        && api::read::<ObjectSummary>(api, &path)?
            .is_some_and(|current| current.spec.cluster_ip != *address);
    if address_changes {
        // Only a dry run that creates a new Service shows whether the address is free.
        let mut trial = body.clone();
        trial["metadata"]["name"] = "coredns-moved".into();
        patch(api, &format!("{path}-moved"), "&dryRun=All", &trial)?;
        api::check_response(api.request(Method::Delete, &path, None)?)?;
    }
    patch(api, &path, "", body).map(|()| true)
}

fn patch(api: &dyn Api, path: &str, extra_query: &str, object: &Value) -> Result<(), RetryError> {
    let path =
        format!("{path}?fieldManager=glowplug&force=true&fieldValidation=Strict{extra_query}");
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
    let image = &proxy.main_container()?.image;
    let tag = image.split('@').next()?.rsplit(':').next()?;
    controller_before(api, root, tag.parse().ok()?)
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
