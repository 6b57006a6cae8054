//! A client for the Kubernetes API, using one of this node's kubeconfigs.

use std::path::PathBuf;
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

const BOOTSTRAPPED_CERTIFICATE_PATH: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// The fetcher's timeout. Each request gets a third of it.
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

/// The user whose kubeconfig to use.
#[derive(Clone, Copy, Debug)]
pub enum User {
    /// Full rights on this controller's own API server.
    Admin,
    Kubelet,
}

/// A request's media type and body, if it has one.
pub type Body<'a> = Option<(&'static str, &'a Value)>;

/// The Kubernetes API. No call is retried.
pub trait Api {
    /// The URL in the kubeconfig.
    fn server(&self) -> &str;

    /// Sends a request to the API server at the URL `server`, with this kubeconfig's credentials.
    fn request_at(
        &self,
        server: &str,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError>;

    fn request(
        &self,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError> {
        self.request_at(self.server(), method, path, body)
    }

    /// Returns `None` if there is no such object.
    fn get(&self, path: &str) -> Result<Option<Value>, RetryError> {
        check_response(self.request(Method::Get, path, None)?)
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
        check_response(self.request(Method::Patch, &format!("/api/v1/nodes/{name}"), body)?)
            .map(drop)
    }

    /// Returns the version of the API server on `host`, or by default of the one in the kubeconfig.
    fn version(&self, host: Option<&str>) -> Option<Version> {
        let (default_host, port) = names::host_and_port(self.server())?;
        let server = names::https_url(host.unwrap_or(&default_host), port);
        let (_, answer) = self
            .request_at(&server, Method::Get, "/version", None)
            .ok()?;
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

/// Percent-encodes one path segment or query value.
pub fn segment(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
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

/// Lists every object at `path`, which may include a selector, one page at a time.
pub fn read_all<T: DeserializeOwned>(api: &dyn Api, path: &str) -> Result<Vec<T>, RetryError> {
    #[derive(Deserialize)]
    struct Page<T> {
        items: Vec<T>,
        metadata: Value,
    }
    let separator = if path.contains('?') { '&' } else { '?' };
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let page = read::<Page<T>>(api, &format!("{path}{separator}limit=500&continue={token}"))?;
        let mut page = page.ok_or_else(|| RetryError::Final(anyhow!("the API has no {path}")))?;
        items.append(&mut page.items);
        token = segment(page.metadata["continue"].as_str().unwrap_or_default());
        if token.is_empty() {
            return Ok(items);
        }
    }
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
    path.unwrap_or(BOOTSTRAPPED_CERTIFICATE_PATH).to_owned()
}

impl User {
    pub fn kubeconfig_path(self) -> String {
        match self {
            Self::Admin => ADMIN.file("kubeconfig"),
            Self::Kubelet => KUBECONFIG_PATH.to_owned(),
        }
    }
}

/// What a kubeconfig says about the connection to the API server.
pub struct Access {
    pub server: String,
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Access {
    pub fn read(root: &Root, user: User) -> Result<Self> {
        let path = user.kubeconfig_path();
        let read = || {
            let config = kubeconfig(root, &path)?;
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
            anyhow::Ok(Self {
                server: cluster.server.trim_end_matches('/').to_owned(),
                ca: root.path(ca.unwrap_or(BOOTSTRAP_CA_PATH))?,
                certificate: root.path(certificate)?,
                key: root.path(key)?,
            })
        };
        read().with_context(|| format!("the kubeconfig {path}"))
    }
}

impl Client {
    pub fn open(root: &Root, user: User) -> Result<Self> {
        let access = Access::read(root, user)?;
        let fetcher = Fetcher::new(FETCH_TIMEOUT, Route::Direct, &[Location::Path(access.ca)])
            .and_then(|fetcher| fetcher.with_identity(&access.certificate, &access.key))
            .with_context(|| format!("the kubeconfig {}", user.kubeconfig_path()))?;
        Ok(Self {
            fetcher,
            server: access.server,
        })
    }

    /// Halves the timeout, for commands where a person is waiting for the answer.
    pub fn with_short_timeout(self) -> Self {
        Self {
            fetcher: self.fetcher.with_timeout(FETCH_TIMEOUT / 2),
            ..self
        }
    }

    /// The API server's time, from its Date header.
    pub fn time(&self) -> Option<i64> {
        let request = Request::get(&format!("{}/version", self.server).parse().ok()?);
        let reply = self.fetcher.exchange_any_status(&request, MAX_ANSWER_BYTES);
        reply.ok()?.date
    }
}

impl Api for Client {
    fn server(&self) -> &str {
        &self.server
    }

    fn request_at(
        &self,
        server: &str,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError> {
        let url = format!("{server}{path}").parse();
        let mut request = Request::new(
            method,
            url.map_err(|_| RetryError::Final(anyhow!("{server} is not a valid URL")))?,
        );
        if let Some((media_type, body)) = body {
            request = request.body(media_type, body.to_string());
        }
        let reply = self
            .fetcher
            .exchange_any_status(&request, MAX_ANSWER_BYTES)?;
        let answer = serde_json::from_slice(&reply.body).unwrap_or_default();
        Ok((reply.status, answer))
    }
}

fn error_message(answer: &Value) -> String {
    objects::read_or_default::<ErrorStatus>(answer).message
}

pub fn response_error(status: Status, answer: &Value) -> anyhow::Error {
    let message = text::shorten(&error_message(answer), 600);
    anyhow!("the API server answered HTTP {status}: {message}")
}

/// Returns the body of a successful response, or `None` for a 404. Other statuses become errors
/// that say whether a retry may help.
pub fn check_response((status, answer): (Status, Value)) -> Result<Option<Value>, RetryError> {
    match status {
        status if status.is_success() => Ok(Some(answer)),
        Status::NOT_FOUND => Ok(None),
        // An API server that has just started may not have loaded its RBAC roles yet.
        Status(403) | Status::CONFLICT => {
            Err(RetryError::transient(response_error(status, &answer)))
        }
        // The API server answers 500 to an object that does not match its kind's schema.
        Status(500) if error_message(&answer).contains("typed patch object") => {
            Err(RetryError::Final(response_error(status, &answer)))
        }
        status if status.is_transient() => {
            Err(RetryError::transient(response_error(status, &answer)))
        }
        _ => Err(RetryError::Final(response_error(status, &answer))),
    }
}
