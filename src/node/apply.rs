//! Hands the cluster's manifests to this controller's API server. Server-side apply makes a second
//! time harmless, and needs no kubectl.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::controller::{ADMIN_PAIR, local_api};
use super::root::Root;
use crate::failure::Failure::{self, Failed, Refused};
use crate::fetch::{Fetcher, Location, Method, Request, Route, Setback, Status};
use crate::kube::control_plane::ADMIN;
use crate::kube::manifests;
use crate::sys::files;
use crate::{text, yaml};

const MAX_OBJECT_BYTES: u64 = 4 << 20;

/// Returns the kind and name of each object.
pub fn run(root: &Root, timeout: Duration) -> Result<Vec<String>, Failure> {
    let prepare = || {
        let paths = files::entries(&root.path(manifests::FOLDER)?);
        let paths = paths.iter().filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "yaml")
        });
        let objects = paths
            .map(|path| {
                read(&root.path(Path::new(manifests::FOLDER).join(files::name_of(path)))?)
                    .with_context(|| path.display().to_string())
            })
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            !objects.is_empty(),
            "there are no manifests in {}; run glowplug node with role: controller first",
            manifests::FOLDER
        );
        let fetcher = Fetcher::new(
            timeout,
            Route::Direct,
            &[Location::Path(root.path(ADMIN.file("ca.pem"))?)],
        )?;
        let api = Api(fetcher.with_identity(
            &root.path(ADMIN_PAIR.certificate())?,
            &root.path(ADMIN_PAIR.key())?,
        )?);
        api.call(Method::Get, "/readyz", None)
            .context("waiting for the API server")?;
        Ok((api, objects))
    };
    let (api, objects) = prepare().map_err(Refused)?;
    let apply = |object: &Value| {
        let name = format!(
            "{} {}",
            word(&object["kind"]),
            word(&object["metadata"]["name"])
        );
        api.apply(object)
            .with_context(|| format!("applying the {name}"))
            .map(|()| name)
    };
    objects
        .iter()
        .map(apply)
        .collect::<Result<_>>()
        .map_err(Failed)
}

fn read(path: &Path) -> Result<Value> {
    let object = yaml::parse(text::decode(&files::read(path, MAX_OBJECT_BYTES)?)?)?.to_json();
    let [version, kind, name] = [
        &object["apiVersion"],
        &object["kind"],
        &object["metadata"]["name"],
    ]
    .map(word);
    ensure!(
        [version, kind, name].iter().all(|part| !part.is_empty()),
        "it needs an apiVersion, a kind and a name"
    );
    Ok(object)
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

struct Api(Fetcher);

impl Api {
    fn apply(&self, object: &Value) -> Result<()> {
        let version = word(&object["apiVersion"]);
        let group = if version.contains('/') {
            format!("/apis/{version}")
        } else {
            format!("/api/{version}")
        };
        let known = self.call(Method::Get, &group, None)?;
        let mut resources = known["resources"].as_array().into_iter().flatten();
        let resource = resources.find(|resource| {
            resource["kind"] == object["kind"] && !word(&resource["name"]).contains('/')
        });
        let resource = resource.context("the API server does not know its kind")?;
        let segment = |text: &str| {
            percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC)
                .to_string()
        };
        let namespace = object["metadata"]["namespace"]
            .as_str()
            .unwrap_or("default");
        let scope = if resource["namespaced"] == true {
            format!("/namespaces/{}", segment(namespace))
        } else {
            String::new()
        };
        let path = format!(
            "{group}{scope}/{}/{}",
            word(&resource["name"]),
            segment(word(&object["metadata"]["name"]))
        );
        self.call(
            Method::Patch,
            &format!("{path}?fieldManager=glowplug&force=true&fieldValidation=Strict"),
            Some(object),
        )
        .map(drop)
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let request = Request::new(method, format!("{}{path}", local_api()).parse()?);
        let request = body.iter().fold(request, |request, body| {
            request.body("application/apply-patch+yaml", body.to_string())
        });
        self.0.patience().retry("the API server", || {
            let reply = self.0.exchange(&request, MAX_OBJECT_BYTES)?;
            let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
            let error = anyhow!(
                "HTTP {}: {}",
                reply.status,
                text::excerpt(word(&answer["message"]))
            );
            match reply.status {
                status if status.is_success() => Ok(answer),
                // A new cluster is still making its namespaces, and other controllers apply the
                // same objects.
                Status::NOT_FOUND | Status::CONFLICT => Err(Setback::transient(error)),
                _ => Err(Setback::Final(error)),
            }
        })
    }
}
