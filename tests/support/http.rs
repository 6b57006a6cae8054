//! A web server on loopback that misbehaves as a test tells it to.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
    /// How many earlier requests had this path.
    pub repeat: usize,
}

impl Request {
    pub fn is_for_image(&self) -> bool {
        self.path.ends_with(".bz2") || self.path.ends_with(".xz")
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

#[derive(Default)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
    /// Hangs up after this much of the body.
    pub cut_at: Option<usize>,
    /// Waits this long before hanging up.
    pub linger: Duration,
    pub without_length: bool,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            body: body.into(),
            ..Self::default()
        }
    }

    pub fn header(mut self, line: impl Into<String>) -> Self {
        self.headers.push(line.into());
        self
    }

    pub fn cut_at(self, bytes: usize) -> Self {
        Self {
            cut_at: Some(bytes),
            ..self
        }
    }

    /// Honours Range and If-Range for a body whose version is `etag`.
    pub fn ranged(request: &Request, body: &[u8], etag: &str) -> Self {
        let is_current = request.header("if-range").is_none_or(|tag| tag == etag);
        let start = request
            .header("range")
            .filter(|_| is_current)
            .map(|range| range[6..range.len() - 1].parse::<usize>().unwrap());
        let response = match start {
            None => Self::new(200, body),
            Some(start) if start >= body.len() => Self::new(416, ""),
            Some(start) => Self::new(206, &body[start..]).header(format!(
                "Content-Range: bytes {start}-{}/{}",
                body.len() - 1,
                body.len()
            )),
        };
        response.header(format!("ETag: {etag}"))
    }

    pub fn file(folder: &Path, request: &Request) -> Self {
        // A proxy is sent the whole URL.
        let path = request
            .path
            .strip_prefix("http://")
            .map_or(&*request.path, |rest| &rest[rest.find('/').unwrap()..]);
        match std::fs::read(folder.join(&path[1..])) {
            Ok(body) => Self::ranged(request, &body, "\"1\""),
            Err(_) => Self::new(404, "404 page not found\n"),
        }
    }
}

pub struct Server {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::start_on(0, handler)
    }

    pub fn start_on(
        port: u16,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        Self::listen(port, handler, |stream| stream)
    }

    fn listen<Stream: Read + Write + Send + 'static>(
        port: u16,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
        wrap: impl Fn(TcpStream) -> Stream + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            log: Arc::default(),
        };
        let shared = Arc::new((handler, server.log.clone()));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().map(wrap) {
                let shared = shared.clone();
                std::thread::spawn(move || answer(stream, &shared.0, &shared.1));
            }
        });
        server
    }

    /// Serves HTTPS with a self-signed certificate, which has none of the server's names.
    pub fn start_tls(
        key: &rcgen::CertifiedKey<rcgen::KeyPair>,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let private_key = key.signing_key.serialize_der().try_into().unwrap();
        let config = (rustls::ServerConfig::builder_with_provider(provider.into()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![key.cert.der().clone()], private_key);
        let config = Arc::new(config.unwrap());
        let mut server = Self::listen(0, handler, move |stream| {
            rustls::StreamOwned::new(
                rustls::ServerConnection::new(config.clone()).unwrap(),
                stream,
            )
        });
        server.url = server.url.replace("http", "https");
        server
    }

    /// Serves a folder, unless `fault` has another answer.
    pub fn mirror(
        folder: &Path,
        fault: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        let folder = folder.to_owned();
        Self::start(move |request| {
            fault(request).unwrap_or_else(|| Response::file(&folder, request))
        })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }

    pub fn image_requests(&self) -> Vec<Request> {
        self.requests()
            .into_iter()
            .filter(Request::is_for_image)
            .collect()
    }
}

fn answer(
    mut stream: impl Read + Write,
    handler: &dyn Fn(&Request) -> Response,
    log: &Mutex<Vec<Request>>,
) -> Option<()> {
    let mut reader = BufReader::new(&mut stream);
    let mut lines = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let headers: HashMap<_, _> = lines
        .filter_map(|line| {
            line.split_once(": ")
                .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        })
        .collect();
    let mut body = vec![
        0;
        headers
            .get("content-length")
            .map_or(0, |len| len.parse().unwrap())
    ];
    reader.read_exact(&mut body).ok()?;
    let mut words = first.split(' ').map(String::from);
    let mut request = Request {
        method: words.next()?,
        path: words.next()?,
        headers,
        body,
        repeat: 0,
    };
    {
        let mut log = log.lock().unwrap();
        request.repeat = log
            .iter()
            .filter(|earlier| earlier.path == request.path)
            .count();
        log.push(request.clone());
    }

    let mut response = handler(&request);
    if !response.without_length {
        response
            .headers
            .push(format!("Content-Length: {}", response.body.len()));
    }
    // A status of zero hangs up without a word.
    if response.status != 0 {
        let headers: String = response
            .headers
            .iter()
            .map(|line| format!("{line}\r\n"))
            .collect();
        write!(
            stream,
            "HTTP/1.1 {} -\r\nConnection: close\r\n{headers}\r\n",
            response.status
        )
        .ok()?;
        stream
            .write_all(
                &response.body[..response
                    .cut_at
                    .unwrap_or(usize::MAX)
                    .min(response.body.len())],
            )
            .ok()?;
    }
    std::thread::sleep(response.linger);
    Some(())
}
