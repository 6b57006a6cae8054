//! The Kubernetes API, as one of this node's kubeconfigs reaches it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use glowplug_base::fetch::{Fetcher, Location, Method, Request, RetryError, Route, Status};
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::control_plane::ADMIN;
use glowplug_cluster::kube::kubelet::{BOOTSTRAP_CA_PATH, KUBECONFIG_PATH};
use glowplug_cluster::kube::names;
use glowplug_cluster::kube::version::Version;

use super::objects::{self, ErrorStatus, Kubeconfig, Node, Pod, PodList, VersionInfo};
use super::root::Root;

const BOOTSTRAPPED_PATH: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// Of which one try gets a third.
const PATIENCE: Duration = Duration::from_secs(30);

/// Whose kubeconfig to use.
#[derive(Clone, Copy, Debug)]
pub enum User {
    /// A controller's own API server, with every right.
    Admin,
    Kubelet,
}

/// A media type, and what is sent as it.
pub type Body<'a> = Option<(&'static str, &'a Value)>;

/// Each call gets one try.
pub trait Api {
    /// The URL in the kubeconfig.
    fn server(&self) -> &str;

    /// Asks the API server at the URL `server`, with this kubeconfig's credentials.
    fn ask_at(
        &self,
        server: &str,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError>;

    fn ask(
        &self,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError> {
        self.ask_at(self.server(), method, path, body)
    }

    /// Nothing if there is no such object.
    fn get(&self, path: &str) -> Result<Option<Value>, RetryError> {
        found(self.ask(Method::Get, path, None)?)
    }

    fn node(&self, name: &str) -> Result<Option<Node>, RetryError> {
        read(self, &format!("/api/v1/nodes/{name}"))
    }

    /// Lists the pods at `path`, which may include a selector.
    fn pods(&self, path: &str) -> Result<Vec<Pod>, RetryError> {
        let list: PodList = read(self, path)?.unwrap_or_default();
        Ok(list.items)
    }

    fn patch_node(&self, name: &str, patch: &Value) -> Result<(), RetryError> {
        let body = Some(("application/merge-patch+json", patch));
        found(self.ask(Method::Patch, &format!("/api/v1/nodes/{name}"), body)?).map(drop)
    }

    /// Of the API server on `host`, or of this kubeconfig's own.
    fn version(&self, host: Option<&str>) -> Option<Version> {
        let (own_host, port) = names::host_and_port(self.server())?;
        let server = names::https_url(host.unwrap_or(&own_host), port);
        let (_, answer) = self.ask_at(&server, Method::Get, "/version", None).ok()?;
        VersionInfo::deserialize(answer)
            .ok()?
            .git_version?
            .parse()
            .ok()
    }
}

/// The API over HTTPS.
pub struct Client {
    fetcher: Fetcher,
    server: String,
}

/// One part of a path or of a query.
pub fn segment(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// None unless it is a list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Gets the object at `path` as a `T`. Returns `None` if there is no such object.
pub fn read<T: DeserializeOwned>(
    api: &(impl Api + ?Sized),
    path: &str,
) -> Result<Option<T>, RetryError> {
    let object = api.get(path)?.map(T::deserialize).transpose();
    object.map_err(|error| {
        RetryError::transient(anyhow!("invalid response from the API server: {error}"))
    })
}

fn kubeconfig(root: &Root, path: &str) -> Result<Kubeconfig> {
    let bytes = root.read_if_present(path)?.context("it is missing")?;
    let document = yaml::parse(text::decode(&bytes)?)?.to_json_texts();
    Ok(objects::read_or_default(&document))
}

/// Returns the API server's URL in the kubeconfig at `path`.
pub fn server_in(root: &Root, path: &str) -> Option<String> {
    Some(kubeconfig(root, path).ok()?.cluster()?.server.clone())
}

/// Returns the path of the kubelet's client certificate. If the kubeconfig names none, that is the
/// path which a TLS bootstrap will write.
pub fn kubelet_certificate(root: &Root) -> String {
    let config = kubeconfig(root, KUBECONFIG_PATH).unwrap_or_default();
    let path = config
        .user()
        .and_then(|user| user.client_certificate.as_deref());
    path.unwrap_or(BOOTSTRAPPED_PATH).to_owned()
}

impl Client {
    pub fn open(root: &Root, user: User) -> Result<Self> {
        let path = &match user {
            User::Admin => ADMIN.file("kubeconfig"),
            User::Kubelet => KUBECONFIG_PATH.to_owned(),
        };
        let open = || {
            let config = kubeconfig(root, path)?;
            let cluster = config.cluster().context("it names no API server")?;
            let (certificate, key) = (config.user())
                .and_then(|user| {
                    user.client_certificate
                        .as_ref()
                        .zip(user.client_key.as_ref())
                })
                .context("it has no client-certificate and client-key")?;
            // The kubeconfig that a kubelet writes after its TLS bootstrap names no CA file,
            // because it embeds the CA.
            let ca = cluster.certificate_authority.as_deref();
            let ca = Location::Path(root.path(ca.unwrap_or(BOOTSTRAP_CA_PATH))?);
            anyhow::Ok(Self {
                fetcher: Fetcher::new(PATIENCE, Route::Direct, &[ca])?
                    .with_identity(&root.path(certificate)?, &root.path(key)?)?,
                server: cluster.server.trim_end_matches('/').to_owned(),
            })
        };
        open().with_context(|| format!("the kubeconfig {path}"))
    }

    /// The same, for somebody who is waiting for the answer.
    pub fn hasty(self) -> Self {
        Self {
            fetcher: self.fetcher.with_timeout(PATIENCE / 2),
            ..self
        }
    }

    /// The API server's time, from its Date header.
    pub fn time(&self) -> Option<i64> {
        let request = Request::get(&format!("{}/version", self.server).parse().ok()?);
        let reply = self.fetcher.exchange_any(&request, MAX_ANSWER_BYTES);
        reply.ok()?.date
    }
}

impl Api for Client {
    fn server(&self) -> &str {
        &self.server
    }

    fn ask_at(
        &self,
        server: &str,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError> {
        let url = format!("{server}{path}").parse();
        let mut request = Request::new(
            method,
            url.map_err(|_| RetryError::Final(anyhow!("{server} is no URL")))?,
        );
        if let Some((media_type, body)) = body {
            request = request.body(media_type, body.to_string());
        }
        let reply = self.fetcher.exchange_any(&request, MAX_ANSWER_BYTES)?;
        let answer = serde_json::from_slice(&reply.body).unwrap_or_default();
        Ok((reply.status, answer))
    }
}

fn error_message(answer: &Value) -> String {
    objects::read_or_default::<ErrorStatus>(answer).message
}

pub fn refusal(status: Status, answer: &Value) -> anyhow::Error {
    let message = text::shorten(&error_message(answer), 600);
    anyhow!("the API server answered HTTP {status}: {message}")
}

pub fn found((status, answer): (Status, Value)) -> Result<Option<Value>, RetryError> {
    match status {
        status if status.is_success() => Ok(Some(answer)),
        Status::NOT_FOUND => Ok(None),
        // One that has just started may not know its roles yet.
        Status(403) | Status::CONFLICT => Err(RetryError::transient(refusal(status, &answer))),
        // It has no other status for an object that does not fit its kind.
        Status(500) if error_message(&answer).contains("typed patch object") => {
            Err(RetryError::Final(refusal(status, &answer)))
        }
        status if status.is_transient() => Err(RetryError::transient(refusal(status, &answer))),
        _ => Err(RetryError::Final(refusal(status, &answer))),
    }
}
