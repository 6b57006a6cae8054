//! A machine's HTTP proxies, and the file that stores them on an installed machine.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::blocking::ClientBuilder;
use reqwest::{NoProxy, Proxy, Url};

use super::location::web_url;
use crate::sys::files;
use crate::text;

/// The proxy settings file, in the format of systemd's `EnvironmentFile`.
pub const PROXY_PATH: &str = "/etc/glowplug/proxy.env";
/// The same settings with the proxy's login, if that comes from a secret. This file wins.
pub const PROXY_LOGIN_PATH: &str = "/etc/glowplug/proxy-login.env";
const VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

    /// Reads the proxies from the machine's files, whose real paths `locate` gives. Returns `None`
    /// if there is no such file, or if the environment sets a proxy, which takes precedence.
    pub fn of_machine(locate: impl Fn(&str) -> Result<PathBuf>) -> Result<Option<Self>> {
        if !Self::from_environment().is_ok_and(|proxies| proxies.is_empty()) {
            return Ok(None);
        }
        let read = |bytes: Vec<u8>| {
            let text = text::decode(&bytes)?;
            Self::read(|name| text::assignment(text, name).map(str::to_owned))
        };
        for path in [PROXY_LOGIN_PATH, PROXY_PATH] {
            if let Some(bytes) = files::read_if_present(&locate(path)?, MAX_FILE_BYTES)? {
                return read(bytes).map(Some).context(path);
            }
        }
        Ok(None)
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

    /// Returns the environment variables. Programs disagree on whether their names are upper or
    /// lower case, so both are set.
    pub fn variables(&self) -> Vec<(String, String)> {
        let ([http, https], except) = (self.url_strings(), self.except.join(","));
        let values = VARIABLES.into_iter().zip([http, https, Some(&except)]);
        let in_both_cases = values.filter_map(|(name, value)| {
            let value = value?;
            Some([name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned())))
        });
        in_both_cases.flatten().collect()
    }

    pub fn to_file(&self) -> String {
        let variables = self.variables().into_iter();
        (variables.map(|(name, value)| format!("{name}=\"{value}\"\n"))).collect()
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
