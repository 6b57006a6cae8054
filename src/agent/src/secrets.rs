//! Finds the secrets that controllers share. They come from a folder, a URL or glowplug-server.
//! Fetched secrets are copied into the default folder.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location, Request, RetryError, Route, Status};
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{CA_KEY, FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY};

use super::certificates::Group;
use super::certificates::STALE_STATE;
use super::cluster_secrets;
use super::file::File;
use super::options::Options;
use super::root::Root;
use super::settings::controller::{Controller, SECRETS_FOLDER, SecretServer};
use crate::cluster_secrets::{MAX_SECRET_BYTES, Secrets};

/// Returns the paths at which to look for a secret, in order. `--root` does not apply to a folder
/// that the settings name. The default folder is searched both under the root and on the host.
fn candidate_paths(controller: &Controller, root: &Root, name: &str) -> Vec<PathBuf> {
    let fetched = root.path(format!("{SECRETS_FOLDER}/{name}")).ok();
    let configured = controller
        .secrets
        .folder
        .as_deref()
        .unwrap_or(SECRETS_FOLDER.as_ref())
        .join(name);
    let uses_only_configured_folder =
        controller.secrets.folder.is_some() && controller.secrets.server.is_none();
    fetched
        .filter(|_| !uses_only_configured_folder)
        .into_iter()
        .chain([configured])
        .collect()
}

/// Drops the front proxy's optional files unless all of them are present, because they only work
/// together.
fn drop_incomplete_front_proxy(controller: &Controller, secrets: &mut Secrets) {
    if !FRONT_PROXY_FILES
        .iter()
        .all(|name| secrets.contains_key(name))
    {
        secrets.retain(|name, _| !controller.plane.is_optional_secret(name));
    }
}

/// Returns the secrets that are already on disk, and the names of the missing ones.
pub fn stored(controller: &Controller, root: &Root) -> (Secrets, Vec<&'static str>) {
    let read = |name: &'static str| {
        Some((
            name,
            files::wait_for_first(
                &candidate_paths(controller, root, name),
                MAX_SECRET_BYTES,
                Duration::ZERO,
            )
            .ok()?,
        ))
    };
    let mut names = controller.plane.secret_names();
    let mut secrets: Secrets = names.iter().copied().filter_map(read).collect();
    drop_incomplete_front_proxy(controller, &mut secrets);
    names.retain(|name| !secrets.contains_key(name));
    (secrets, names)
}

/// Returns all the secrets, fetching or waiting for the missing ones. Also returns the local copies
/// to write of the fetched secrets, so that the node can boot without a server.
pub fn obtain(
    controller: &Controller,
    cluster: Option<&Group<'_>>,
    options: &Options,
) -> Result<(Secrets, Vec<File>)> {
    let (mut secrets, mut missing) = stored(controller, &options.root);
    let is_from_glowplug_server = controller.secrets.folder.is_none()
        && cluster.is_some_and(|group| group.signer.is_server());
    let are_fetched = controller.secrets.server.is_some() || is_from_glowplug_server;
    let server = cluster.and_then(|group| group.signer.server());
    let version = server.and_then(|server| server.secrets_version.clone());
    let version_path = format!("{SECRETS_FOLDER}/.version");
    // A boot never waits for the server for secrets that it has.
    let are_rotated = !options.at_boot
        && version.is_some()
        && options.root.read(&version_path).as_deref() != version.as_deref().map(str::as_bytes);
    ensure!(
        !are_rotated || (is_from_glowplug_server && controller.secrets.server.is_none()),
        "the server has rotated the controllers' secrets, so they must come from it; leave `secrets` out of the cluster file"
    );
    if (options.force || are_rotated) && are_fetched {
        missing = controller.plane.secret_names();
    }
    if options.at_boot
        && missing
            .iter()
            .all(|name| controller.plane.is_optional_secret(name))
    {
        missing.clear();
    }
    let issuer = cluster
        .filter(|_| is_from_glowplug_server && !missing.is_empty())
        .map(|group| group.connect(&options.root, options.timeout))
        .transpose()?;
    let mut copies = Vec::new();
    for name in &missing {
        let is_optional = controller.plane.is_optional_secret(name) && issuer.is_none();
        let timeout = if is_optional {
            Duration::ZERO
        } else {
            options.timeout
        };
        let (contents, is_fetched) = match (&controller.secrets.server, &issuer) {
            (Some(server), _) => (fetch(server, name, timeout), true),
            (None, Some(issuer)) => (issuer.secret(name), true),
            (None, None) => {
                let paths = candidate_paths(controller, &options.root, name);
                (
                    files::wait_for_first(&paths, MAX_SECRET_BYTES, timeout),
                    false,
                )
            }
        };
        let contents = match contents {
            Ok(contents) => contents,
            Err(_) if is_optional => continue,
            Err(error) if is_fetched => return Err(error.context(format!("the secret {name}"))),
            Err(error) => {
                let needed = missing
                    .iter()
                    .filter(|name| !controller.plane.is_optional_secret(name));
                let needed = Vec::from_iter(needed.copied()).join(", ");
                return Err(error.context(format!("the secrets that are needed ({needed})")));
            }
        };
        if let Some(present) = secrets
            .get(name)
            .filter(|_| are_rotated && *name == SERVICE_ACCOUNT_KEY)
        {
            ensure!(
                share_a_signing_key(present, &contents),
                "the server's {name} has no key that this controller trusts; {STALE_STATE}"
            );
        }
        let copy = File::secret(&format!("{SECRETS_FOLDER}/{name}"), contents.clone());
        copies.extend(is_fetched.then_some(copy));
        secrets.insert(name, contents);
    }
    if missing == controller.plane.secret_names() {
        copies.extend(version.map(|version| File::public(&version_path, version)));
    }
    if are_fetched && !controller.plane.signs_for_kubelets {
        copies.push(File::optional(
            &format!("{SECRETS_FOLDER}/{CA_KEY}"),
            None::<String>,
        ));
    }
    drop_incomplete_front_proxy(controller, &mut secrets);
    if controller.plane.wants_aggregation() && !secrets.contains_key(FRONT_PROXY_FILES[0]) {
        warn!(
            "aggregation is off because it needs the secrets {}; deliver them, or set enable_aggregation: false",
            FRONT_PROXY_FILES.join(", ")
        );
    }
    Ok((secrets, copies))
}

fn share_a_signing_key(present: &[u8], fetched: &[u8]) -> bool {
    let [present, fetched] = [present, fetched].map(cluster_secrets::token_verifying_keys);
    present.zip(fetched).is_none_or(|(present, fetched)| {
        (present.split_inclusive("END PUBLIC KEY-----\n")).any(|key| fetched.contains(key))
    })
}

fn fetch(server: &SecretServer, name: &str, timeout: Duration) -> Result<Vec<u8>> {
    let password = match &server.password_file {
        Some(path) => Some(
            text::decode(&files::wait_for_first(
                std::slice::from_ref(path),
                MAX_SECRET_BYTES,
                timeout,
            )?)?
            .trim()
            .to_owned(),
        ),
        None => server.password.clone(),
    };
    let (fetcher, location) = (
        Fetcher::new(timeout, Route::Environment, &[])?,
        Location::Url(server.url.clone()).child(name),
    );
    let Location::Url(url) = &location else {
        return fetcher.read(&location, MAX_SECRET_BYTES);
    };
    let request = Request::get(url).login(&server.user, &password.unwrap_or_default());
    fetcher.backoff().retry(&location.to_string(), || {
        let reply = fetcher.exchange(&request, MAX_SECRET_BYTES)?;
        match reply.status {
            Status::NOT_FOUND => Err(RetryError::transient(anyhow!(
                "{location} is not there yet"
            ))),
            Status::UNAUTHORIZED => Err(RetryError::Final(anyhow!(
                "{location} refuses the user or the password (HTTP 401)"
            ))),
            _ => reply.success(),
        }
    })
}
