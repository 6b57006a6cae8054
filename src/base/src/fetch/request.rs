//! An HTTP request, and the rules for which parts of it may follow a redirect.

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::*;
use reqwest::blocking::Response;
use reqwest::{Url, header};

use super::client::Client;
use super::location::redacted;
use super::response::Status;
use super::retry::RetryError;

const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Delete,
    Get,
    Patch,
    Post,
    Put,
}

/// An HTTP request. Its headers, credentials and body are sent only to the origin (scheme, host and
/// port) of its URL, unless the body was set with `public_body`.
#[derive(Clone)]
pub struct Request {
    pub(super) method: Method,
    pub(super) url: Url,
    headers: Vec<(String, String)>,
    /// The media type and the body.
    body: Option<(&'static str, Vec<u8>)>,
    has_public_body: bool,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self {
            method,
            url,
            headers: Vec::new(),
            body: None,
            has_public_body: false,
        }
    }

    pub fn get(url: &Url) -> Self {
        Self::new(Method::Get, url.clone())
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn login(self, user: &str, password: &str) -> Self {
        self.header(
            "authorization",
            &format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{password}"))
            ),
        )
    }

    pub fn body(self, media_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: Some((media_type, body.into())),
            ..self
        }
    }

    /// Sets a body that contains no secret, and so may follow a redirect to any server.
    pub fn public_body(self, media_type: &'static str, body: String) -> Self {
        Self {
            has_public_body: true,
            ..self.body(media_type, body)
        }
    }

    /// Sends the request and follows redirects. Every server on the way gets `common_headers`.
    pub(super) fn send(
        &self,
        client: &Client,
        common_headers: &header::HeaderMap,
    ) -> Result<Response, RetryError> {
        let mut request = self.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = request
                .send_once(client, common_headers)
                .map_err(|error| RetryError::of_request(error, client.proxy_for(&request.url)))?;
            match (
                Status::of(&response),
                response.headers().get(header::LOCATION),
            ) {
                (status @ Status(301..=303 | 307 | 308), Some(location)) => {
                    let location = String::from_utf8_lossy(location.as_bytes());
                    request = request
                        .redirected(status, &location)
                        .map_err(RetryError::Final)?;
                }
                _ => return Ok(response),
            }
        }
        Err(RetryError::Final(anyhow!(
            "more than {MAX_REDIRECTS} redirects"
        )))
    }

    fn send_once(
        &self,
        client: &Client,
        common_headers: &header::HeaderMap,
    ) -> reqwest::Result<Response> {
        let method = match self.method {
            Method::Delete => reqwest::Method::DELETE,
            Method::Get => reqwest::Method::GET,
            Method::Patch => reqwest::Method::PATCH,
            Method::Post => reqwest::Method::POST,
            Method::Put => reqwest::Method::PUT,
        };
        let request = client
            .http
            .request(method, self.url.clone())
            .headers(common_headers.clone());
        let request = self.headers.iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        });
        match &self.body {
            Some((media_type, body)) => request
                .header(header::CONTENT_TYPE, *media_type)
                .body(body.clone())
                .send(),
            None => request.send(),
        }
    }

    fn redirected(mut self, status: Status, location: &str) -> Result<Self> {
        let mut url = self
            .url
            .join(location)
            .context("a redirect leads to an invalid URL")?;
        ensure!(
            matches!(url.scheme(), "http" | "https"),
            "a redirect leads to a URL that is not http or https"
        );
        ensure!(
            url.scheme() == "https" || self.url.scheme() == "http",
            "a redirect leads from HTTPS to plain HTTP; use that URL directly if you trust it"
        );
        if status == Status(303) || (self.method == Method::Post && matches!(status.0, 301 | 302)) {
            (self.method, self.body) = (Method::Get, None);
        }
        if url.origin() != self.url.origin() {
            ensure!(
                self.body.is_none() || self.has_public_body,
                "a redirect would take the request's credentials to another server, {}; use that URL directly if you trust it",
                redacted(&url)
            );
            self.headers.clear();
        } else if url.username().is_empty() && url.password().is_none() {
            let _ = (
                url.set_username(self.url.username()),
                url.set_password(self.url.password()),
            );
        }
        Ok(Self { url, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(method: Method) -> Request {
        Request::new(method, "http://me:pw@a.example/x".parse().unwrap())
            .header("X-Token", "s3cret")
    }

    #[test]
    fn headers_and_logins_stay_with_their_origin() {
        for same in ["/y", "http://a.example:80/y", "//A.example/y"] {
            let next = request(Method::Get).redirected(Status(302), same).unwrap();
            assert_eq!(
                (next.url.as_str(), next.headers.len()),
                ("http://me:pw@a.example/y", 1)
            );
        }
        for other in [
            "//b.example/y",
            "http://a.example:81/",
            "https://a.example:80/",
            "http://sub.a.example/",
        ] {
            let next = request(Method::Get).redirected(Status(307), other).unwrap();
            assert_eq!(
                (next.url.username(), next.url.password(), next.headers.len()),
                ("", None, 0),
                "{other}"
            );
        }
        let back = request(Method::Get)
            .redirected(Status(302), "//b.example/")
            .unwrap();
        assert!(
            back.redirected(Status(302), "//a.example/")
                .unwrap()
                .headers
                .is_empty()
        );
    }

    #[test]
    fn only_a_public_body_leaves_its_origin() {
        let post = request(Method::Post).body("text/plain", "token");
        assert!(
            post.clone()
                .redirected(Status(308), "/y")
                .unwrap()
                .body
                .is_some()
        );
        assert!(
            post.clone()
                .redirected(Status(307), "//b.example/")
                .is_err()
        );
        assert!(
            post.clone()
                .redirected(Status(302), "//b.example/")
                .unwrap()
                .body
                .is_none()
        );
        assert!(
            post.public_body("text/plain", "{}".into())
                .redirected(Status(307), "//b.example/")
                .is_ok()
        );
    }
}
