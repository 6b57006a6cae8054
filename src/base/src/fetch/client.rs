//! The HTTP client, together with the proxies that it uses, so that an error can name the proxy.

use std::sync::Arc;

use anyhow::{Context, Result};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::Url;
use reqwest::blocking::ClientBuilder;

use super::Route;
use super::proxies::Proxies;

#[derive(Clone)]
pub struct Client {
    pub http: reqwest::blocking::Client,
    /// reqwest does not tell which proxy it chose. It chooses with a matcher like this one.
    proxies: Arc<Matcher>,
}

impl Client {
    pub fn new(builder: ClientBuilder, route: &Route) -> Result<Self> {
        let explicit = match route {
            Route::Environment => Proxies::of_machine(|path| Ok(path.into()))?,
            Route::Direct => Some(Proxies::default()),
            Route::Through(proxies) => Some(proxies.clone()),
        };
        let (builder, proxies) = match explicit {
            Some(proxies) => (proxies.apply(builder)?, proxies.matcher()),
            None => (builder, Matcher::from_env()),
        };
        Ok(Self {
            http: builder.build().context("setting up HTTP")?,
            proxies: Arc::new(proxies),
        })
    }

    /// Returns the address of the proxy that a request for `url` goes through. It has no login.
    pub fn proxy_for(&self, url: &Url) -> Option<String> {
        let origin = url.origin().ascii_serialization().parse().ok()?;
        let proxy = self.proxies.intercept(&origin)?;
        Some(proxy.uri().to_string().trim_end_matches('/').to_owned())
    }
}
