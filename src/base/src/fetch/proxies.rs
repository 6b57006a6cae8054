//! A machine's HTTP proxies, and the file that stores them on an installed machine.

use std::path::Path;

use anyhow::{Context, Result};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::blocking::ClientBuilder;
use reqwest::{NoProxy, Proxy, Url};

use super::location::web_url;
use crate::sys::files;
use crate::text;

/// The proxy settings file, in the format of systemd's `EnvironmentFile`.
pub const PROXY_PATH: &str = "/etc/glowplug/proxy.env";
const VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proxies {
    pub http: Option<Url>,
    pub https: Option<Url>,
    /// The names, domains, addresses and ranges that are reached directly.
    pub except: Vec<String>,
}

impl Proxies {
    pub fn is_empty(&self) -> bool {
        self.http.is_none() && self.https.is_none()
    }

    /// Uses one proxy for both HTTP and HTTPS, except for the hosts in the environment's
    /// `NO_PROXY`.
    pub fn for_both_schemes(url: Url) -> Self {
        let except = ["NO_PROXY", "no_proxy"].map(|name| std::env::var(name).ok());
        Self {
            http: Some(url.clone()),
            https: Some(url),
            except: except.into_iter().flatten().take(1).collect(),
        }
    }

    /// Reads the proxies from the environment variables.
    pub fn from_environment() -> Result<Self> {
        Self::read(|name| std::env::var(name).ok())
    }

    /// Reads the proxies from a file. Returns `None` if the file does not exist, or if the
    /// environment sets a proxy, which takes precedence.
    pub fn from_file(path: &Path) -> Result<Option<Self>> {
        if !Self::from_environment().is_ok_and(|proxies| proxies.is_empty()) {
            return Ok(None);
        }
        let read = |bytes: Vec<u8>| {
            let text = text::decode(&bytes)?;
            Self::read(|name| text::assignment(text, name).map(str::to_owned))
        };
        let from_file = files::read_if_present(path, MAX_FILE_BYTES)?.map(read);
        from_file.transpose().context(PROXY_PATH)
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let [http, https, except] = VARIABLES.map(|name| {
            let mut values = [name.to_owned(), name.to_uppercase()].into_iter();
            values.find_map(|name| variable(&name).filter(|value| !value.is_empty()))
        });
        let url = |address: String| match address.contains("://") {
            true => web_url(&address),
            false => web_url(&format!("http://{address}")),
        };
        let except = except.iter().flat_map(|list| list.split(','));
        Ok(Self {
            http: http.map(url).transpose().context(VARIABLES[0])?,
            https: https.map(url).transpose().context(VARIABLES[1])?,
            except: except.map(|host| host.trim().to_owned()).collect(),
        })
    }

    /// Returns the HTTP and HTTPS proxy URLs without a trailing slash, as other programs expect.
    pub fn url_strings(&self) -> [Option<&str>; 2] {
        [&self.http, &self.https].map(|url| Some(url.as_ref()?.as_str().trim_end_matches('/')))
    }

    /// Formats the settings file. Programs disagree on whether the variables are upper or lower
    /// case, so the file sets both.
    pub fn to_file(&self) -> String {
        let ([http, https], except) = (self.url_strings(), self.except.join(","));
        let values = VARIABLES.iter().zip([http, https, Some(&except)]);
        let lines = values.filter_map(|(name, value)| {
            let (upper, value) = (name.to_uppercase(), value?);
            Some(format!("{name}=\"{value}\"\n{upper}=\"{value}\"\n"))
        });
        lines.collect()
    }

    pub(super) fn matcher(&self) -> Matcher {
        let [http, https] = self.url_strings().map(Option::unwrap_or_default);
        let builder = Matcher::builder().http(http).https(https);
        builder.no(self.except.join(",")).build()
    }

    pub(super) fn apply(&self, mut builder: ClientBuilder) -> Result<ClientBuilder> {
        builder = builder.no_proxy();
        let proxies = [
            self.http.clone().map(Proxy::http),
            self.https.clone().map(Proxy::https),
        ];
        for proxy in proxies.into_iter().flatten() {
            let proxy = proxy.map_err(reqwest::Error::without_url);
            let except = NoProxy::from_string(&self.except.join(","));
            builder = builder.proxy(proxy.context("the proxy")?.no_proxy(except));
        }
        Ok(builder)
    }
}
