//! HTTP to one BMC, whose certificate is pinned. Each request carries the login, so there is no session
//! that could be left open. A BMC has only a few, and locks everyone out once they are used up.

use std::cell::Cell;
use std::fmt;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::CertificateDer;
use serde_json::Value;

use glowplug_base::fetch::{Fetcher, Method, Reply, Request, RetryError, Route, Url, tls};
use glowplug_base::sys::threads;
use glowplug_base::text;

const ROOT_PATH: &str = "/redfish/v1/";
const MAX_BODY_BYTES: u64 = 2 << 20;
const MAX_MEMBERS: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Some BMCs answer an insert only once they have reached the image.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const READ_TRIES: usize = 3;
/// The messages with which iDRAC, iLO and others say that they are busy.
const BUSY_MESSAGES: [&str; 4] = [
    "SYS518",
    "InvalidOperationForSystemState",
    "UnableToModifyDuringSystemPOST",
    "ServiceTemporarilyUnavailable",
];

pub struct Connection {
    origin: Url,
    fetcher: Fetcher,
    login: Option<(String, String)>,
    deadline: Instant,
    /// Compression spoils ETags, but some iLOs refuse a request that forbids it.
    forbids_compression: Cell<bool>,
    has_wrong_login: Cell<bool>,
    pub root: Value,
}

pub struct Resource {
    pub path: String,
    pub body: Value,
    etag: Option<String>,
}

/// The BMC has not answered, and may do so at another try.
#[derive(Debug)]
struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("no answer")
    }
}

/// The BMC has answered with an error.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    /// The whole answer, for finding the ids and the properties that it names.
    body: String,
    message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            403 => write!(out, "the BMC does not allow this to its user (HTTP 403)")?,
            status => write!(out, "the BMC answered HTTP {status}")?,
        }
        match self.message.as_str() {
            "" => Ok(()),
            message => write!(out, ": {message}"),
        }
    }
}

impl std::error::Error for Refusal {}

impl Refusal {
    fn of(reply: &Reply) -> Self {
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let (error, task) = (&body["error"], &body["Messages"][0]);
        let details = &error["@Message.ExtendedInfo"][0];
        let texts = [
            &details["Message"],
            &task["Message"],
            &details["MessageId"],
            &error["message"],
        ];
        Self {
            status: reply.status.0,
            message: text::shorten(
                texts
                    .into_iter()
                    .find_map(Value::as_str)
                    .unwrap_or_default(),
                300,
            ),
            body: body.to_string(),
        }
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.body.contains(word)
    }
}

pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error
        .downcast_ref::<Refusal>()
        .map(|refusal| refusal.status)
}

/// Returns the path that a property links to.
pub fn link(property: &Value) -> Option<&str> {
    property["@odata.id"].as_str()
}

/// Returns the certificate that the BMC presents, without sending it anything.
pub fn certificate_of(address: &Url, deadline: Instant) -> Result<CertificateDer<'static>> {
    let timeout = CONNECT_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()));
    let host = address
        .host_str()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_owned();
    let port = address.port_or_known_default().unwrap_or_default();
    let fetch = move || {
        let mut addresses = (host.as_str(), port)
            .to_socket_addrs()
            .ok()
            .context("DNS does not know its name")?;
        (addresses.find_map(|address| tls::served_certificate(address, &host, timeout)))
            .context("it does not answer over HTTPS; check its address, and that it offers TLS 1.2 or later with forward secrecy")
    };
    threads::within(timeout, fetch).context("it does not answer; check its address")?
}

impl Connection {
    /// Reads the service's root, which needs no login. The BMC gets no request after `deadline`.
    pub fn open(address: &Url, pin: &str, deadline: Instant) -> Result<Self> {
        let timeout = REQUEST_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()));
        let fetcher = Fetcher::new(timeout, Route::Direct, &[])?.with_stall_limit(timeout);
        let mut connection = Self {
            origin: address.join("/")?,
            fetcher: fetcher.with_certificate_digest(pin),
            login: None,
            deadline,
            forbids_compression: true.into(),
            has_wrong_login: false.into(),
            root: Value::Null,
        };
        connection.root = match connection.get(ROOT_PATH) {
            // Against the standard, a few BMCs want a login even here.
            Err(error) if status_of(&error) == Some(401) => return Ok(connection),
            root => root.context("it has no Redfish service")?.body,
        };
        ensure!(
            link(&connection.root["Systems"]).is_some(),
            "it has no Redfish service that manages a system"
        );
        Ok(connection)
    }

    pub fn log_in(&mut self, user: &str, password: &str) {
        self.login = Some((user.to_owned(), password.to_owned()));
    }

    pub fn has_wrong_login(&self) -> bool {
        self.has_wrong_login.get()
    }

    pub fn systems_path(&self) -> &str {
        link(&self.root["Systems"]).unwrap_or("/redfish/v1/Systems")
    }

    pub fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Pauses before another try. Returns false if there is no time for one.
    pub fn pause(&self) -> bool {
        let has_time = self.remaining() > RETRY_INTERVAL;
        has_time
            .then(|| std::thread::sleep(RETRY_INTERVAL))
            .is_some()
    }

    fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        etag: Option<&str>,
    ) -> Result<Reply> {
        ensure!(!self.has_wrong_login(), "it refuses the login");
        ensure!(
            !self.remaining().is_zero(),
            "it took too long; --timeout allows more time"
        );
        let url = self
            .origin
            .join(path)
            .ok()
            .filter(|url| url.origin() == self.origin.origin());
        let url =
            url.with_context(|| format!("it links to another server: {}", text::excerpt(path)))?;
        let mut request = (Request::new(method, url).header("OData-Version", "4.0"))
            .header("Accept", "application/json")
            .header("Connection", "close");
        let encoding = self.forbids_compression.get().then_some("identity");
        for (name, value) in [("Accept-Encoding", encoding), ("If-Match", etag)] {
            request = value
                .into_iter()
                .fold(request, |request, value| request.header(name, value));
        }
        if let Some((user, password)) = &self.login {
            request = request.login(user, password);
        }
        if let Some(body) = body {
            request = request.body("application/json", body.to_string());
        }
        let reply = match self.fetcher.exchange_any_status(&request, MAX_BODY_BYTES) {
            Err(RetryError::Transient(error, _)) => return Err(error.context(Interrupted)),
            reply => reply?,
        };
        if reply.status.is_success() {
            return Ok(reply);
        }
        if reply.status.0 == 406 && self.forbids_compression.replace(false) {
            return self.send(method, path, body, etag);
        }
        let mut refusal = Refusal::of(&reply);
        if let Some((_, password)) = &self.login {
            refusal.message = refusal
                .message
                .replace(&format!("{password:?}"), "(hidden)");
            if password.len() > 3 {
                refusal.message = refusal.message.replace(password, "(hidden)");
            }
            if refusal.status == 401 || refusal.mentions("UnauthorizedLoginAttempt") {
                self.has_wrong_login.set(true);
                bail!("it refuses the login");
            }
        }
        Err(refusal.into())
    }

    pub fn get(&self, path: &str) -> Result<Resource> {
        let mut tries = 1..READ_TRIES;
        let reply = loop {
            match self.send(Method::Get, path, None, None) {
                Err(error)
                    if (status_of(&error) >= Some(500) || error.is::<Interrupted>())
                        && tries.next().is_some()
                        && self.pause() => {}
                reply => break reply?,
            }
        };
        let body = serde_json::from_slice(&reply.body)
            .ok()
            .filter(Value::is_object);
        let body =
            body.with_context(|| format!("its answer for {} is not JSON", text::excerpt(path)))?;
        let etag = reply.header("ETag").or(body["@odata.etag"].as_str());
        Ok(Resource {
            path: path.to_owned(),
            etag: etag
                .filter(|etag| !etag.contains(char::is_control))
                .map(str::to_owned),
            body,
        })
    }

    /// Reads each member of the collection at `path`.
    pub fn members(&self, path: &str) -> Result<Vec<Resource>> {
        let collection = self.get(path)?.body;
        let members = collection["Members"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        ensure!(
            members.len() <= MAX_MEMBERS,
            "{} has over {MAX_MEMBERS} members; for a system, give its own URL as the address",
            text::excerpt(path)
        );
        members
            .iter()
            .filter_map(link)
            .map(|path| self.get(path))
            .collect()
    }

    /// Sends a change, again while the BMC is busy, and waits for any task that it starts.
    fn write(&self, method: Method, path: &str, body: &Value, etag: Option<&str>) -> Result<()> {
        let is_busy = |error: &anyhow::Error| {
            let refusal = error.downcast_ref::<Refusal>();
            refusal.is_some_and(|refusal| BUSY_MESSAGES.iter().any(|id| refusal.mentions(id)))
        };
        let reply = loop {
            match self.send(method, path, Some(body), etag) {
                Err(error) if is_busy(&error) && self.pause() => {}
                reply => break reply?,
            }
        };
        match reply.header("Location").filter(|_| reply.status.0 == 202) {
            Some(task) => self.await_task(task),
            None => Ok(()),
        }
    }

    fn await_task(&self, location: &str) -> Result<()> {
        // The task's URL may name the BMC in another way than the cluster file does.
        let path = self.origin.join(location)?.path().to_owned();
        loop {
            let reply = match self.send(Method::Get, &path, None, None) {
                // A BMC may drop a task as soon as it has ended.
                Err(error) if matches!(status_of(&error), Some(404 | 410)) => return Ok(()),
                reply => reply?,
            };
            let task: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
            match task["TaskState"].as_str() {
                Some("Exception" | "Killed" | "Cancelled") => {
                    return Err(anyhow!("its task failed: {}", Refusal::of(&reply).message));
                }
                Some("Completed") => return Ok(()),
                None if reply.status.0 != 202 => return Ok(()),
                _ => ensure!(
                    self.pause(),
                    "its task has not ended; --timeout allows more time"
                ),
            }
        }
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<()> {
        self.write(Method::Post, path, body, None)
    }

    /// Vendors want the ETag in different forms, so each is tried.
    pub fn patch(&self, path: &str, body: &Value) -> Result<()> {
        let etag = self.get(path)?.etag;
        let bare = (etag.as_ref()).map(|etag| etag.trim_start_matches("W/").replace("-gzip", ""));
        let mut forms = vec![etag.as_deref(), bare.as_deref(), None, Some("*")];
        forms.dedup();
        let mut outcome = Ok(());
        for form in forms {
            outcome = self.write(Method::Patch, path, body, form);
            if !matches!(outcome.as_ref().err().and_then(status_of), Some(412 | 428)) {
                break;
            }
        }
        outcome
    }
}
