//! A machine's proxies and extra CAs, in the forms that its programs read.

use std::sync::Arc;

use glowplug_base::fetch::{CA_FOLDER, PROXY_LOGIN_PATH, PROXY_PATH, Proxies};
use glowplug_ignition::model::{Config, Dropin, Section, Unit};
use glowplug_ignition::resource;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Outbound {
    pub proxies: Proxies,
    /// The name of the stored secret that holds the proxies' login. Only the node ever has it.
    pub proxy_secret: Option<String>,
    /// The extra CAs, as one PEM certificate each.
    pub cas: Vec<Arc<str>>,
}

impl Outbound {
    pub fn is_empty(&self) -> bool {
        self.proxies.is_empty() && self.cas.is_empty()
    }

    /// Sets the config's proxies and CAs, which apply to Ignition's downloads and to those of
    /// glowplug as the installer.
    pub fn apply_to(&self, config: &mut Config) {
        let ignition = &mut config.ignition;
        if !self.proxies.is_empty() {
            let proxy = &mut ignition.proxy;
            [proxy.http_proxy, proxy.https_proxy] =
                self.proxies.url_strings().map(|url| url.map(str::to_owned));
            proxy.no_proxy = self.proxies.except.clone();
        }
        let cas = self.cas.iter().map(|pem| resource::plain(pem.as_bytes()));
        ignition.security.tls.certificate_authorities = cas.collect();
    }

    /// Returns the path, mode and text of each file. glowplug reads the proxy file and
    /// `trusted.pem`. The system's CA tool reads one certificate from each file in `ca_folder`.
    pub fn files(&self, ca_folder: &str) -> Vec<(String, u32, String)> {
        let mut files = Vec::new();
        if !self.proxies.is_empty() {
            let text = self.proxies.to_file();
            let mode = if text.contains('@') { 0o600 } else { 0o644 };
            files.push((PROXY_PATH.to_owned(), mode, text));
        }
        if !self.cas.is_empty() {
            files.push((format!("{CA_FOLDER}/trusted.pem"), 0o644, self.cas.concat()));
        }
        for (number, text) in (1..).zip(&self.cas) {
            let path = format!("{ca_folder}/glowplug-{number}.pem");
            files.push((path, 0o644, text.to_string()));
        }
        files
    }

    /// Returns proxy drop-ins for the services that download: containerd and the system's
    /// `updaters`.
    pub fn units(&self, updaters: &[&str]) -> Vec<Unit> {
        let mut text = format!("[Service]\nEnvironmentFile=-{PROXY_PATH}\n");
        if self.proxy_secret.is_some() {
            text += &format!("EnvironmentFile=-{PROXY_LOGIN_PATH}\n");
        }
        let dropin = Dropin::default()
            .with(Dropin::name, "glowplug-proxy.conf")
            .with(Dropin::contents, text);
        let names = ["containerd.service"].iter().chain(updaters);
        names
            .filter(|_| !self.proxies.is_empty())
            .map(|name| Unit::named(name).with(Unit::dropins, [dropin.clone()]))
            .collect()
    }
}
