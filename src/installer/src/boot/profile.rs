//! Interprets the install boot's Ignition config, as Typhoon writes it. Everything in it is either
//! carried out or refused, never silently ignored.

use anyhow::{Context, Result, bail, ensure};

use rustls::pki_types::CertificateDer;

use glowplug_base::fetch::{Fetcher, Location, Proxies, pem, web_url};
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::model::{Config, Ignition, Node, Section, Unit};
use glowplug_ignition::{INSTALLER_PATH, INSTALLER_UNIT, load, resolve, resource};

use super::script::{self, After};
use crate::install::configs;
use crate::os;
use crate::storage;

#[derive(Default)]
pub struct Profile {
    pub flags: Vec<String>,
    pub after: Option<After>,
    /// The rest of the config, which is applied as a snippet.
    pub rest: Option<Config>,
    /// The proxies that the install's downloads use. They trust `cas` too.
    proxies: Proxies,
    cas: Vec<CertificateDer<'static>>,
}

impl Profile {
    pub fn extend(&self, fetcher: &Fetcher) -> Fetcher {
        fetcher.with_proxies_and_cas(&self.proxies, &self.cas)
    }

    /// Returns a profile that holds only the config's proxies and CAs.
    fn outbound(config: &Config, remote: &resource::Remote<'_>) -> Result<Self> {
        let Ignition {
            proxy, security, ..
        } = &config.ignition;
        let [http, https] = [&proxy.http_proxy, &proxy.https_proxy].map(|proxy_url| {
            let url = proxy_url.as_deref().filter(|url| !url.is_empty());
            url.map(web_url).transpose().context("its proxy")
        });
        let mut cas = Vec::new();
        for ca in &security.tls.certificate_authorities {
            let certificates =
                resource::read(ca, remote).and_then(|bytes| pem::certificates(&bytes));
            cas.extend(certificates.context("its certificate authorities")?);
        }
        Ok(Self {
            proxies: Proxies {
                http: http?,
                https: https?,
                except: proxy.no_proxy.clone(),
            },
            cas,
            ..Self::default()
        })
    }
}

/// Interprets a config. As in Ignition, whatever it refers to is fetched with its own proxies and
/// CAs.
pub fn follow(config: Config, fetcher: &Fetcher) -> Result<Profile> {
    let fetcher = Profile::outbound(&config, &configs::remote(fetcher))?.extend(fetcher);
    interpret(config, &configs::remote(&fetcher))
}

pub fn fetch(fetcher: &Fetcher, location: &Location) -> Result<Profile> {
    let name = location.to_string();
    let read = || {
        let config = Warnings::logged(|warnings| {
            load::load(
                &name,
                &configs::await_profile(fetcher, location, |_| None)?,
                load::Options {
                    read_by: load::ReadBy::Glowplug,
                    ..Default::default()
                },
                warnings,
            )
        })?
        .config;
        follow(config, fetcher)
    };
    read().context("the install profile")
}

pub fn interpret(config: Config, remote: &resource::Remote<'_>) -> Result<Profile> {
    ensure!(
        glowplug_ignition::version::of(&config)? != glowplug_ignition::version::Spec::Legacy,
        "it uses Ignition spec 1 or 2; serve it as spec 3"
    );
    let mut config = Warnings::logged(|warnings| {
        resolve::resolve(config, remote, load::ReadBy::Glowplug, warnings)
    })?;
    let read = |file: &Node| {
        resource::file_contents(file, remote).and_then(|bytes| script::parse(text::decode(&bytes)?))
    };
    let script = config
        .file(INSTALLER_PATH)
        .map(read)
        .transpose()
        .context(INSTALLER_PATH)?;
    config
        .unit(INSTALLER_UNIT)
        .map_or(Ok(()), check_would_run)?;
    config.systemd.units.retain(|unit| !is_typhoons_unit(unit));
    config
        .storage
        .files
        .retain(|file| file.path != INSTALLER_PATH);
    // Typhoon adds a user so that an administrator can watch the install over SSH. The console and
    // the log server serve that purpose here.
    let is_admin = |name: &str| os::netboots().any(|netboot| name == netboot.admin);
    config.passwd.users.retain(|user| !is_admin(&user.name));
    let outbound = Profile::outbound(&config, remote)?;
    config.ignition.remove(Ignition::proxy);
    config.ignition.remove(Ignition::security);
    storage::section::of_snippets(&config)?;
    let (flags, after) = script.map(|script| (script.flags, script.after)).unzip();
    Ok(Profile {
        flags: flags.unwrap_or_default(),
        after,
        rest: Some(config),
        ..outbound
    })
}

/// Fails if systemd might not have started the installer's unit. A profile can use that to protect
/// a disk.
fn check_would_run(unit: &Unit) -> Result<()> {
    ensure!(
        unit.enabled != Some(false) && !unit.mask,
        "{INSTALLER_UNIT} is disabled or masked, so nothing is to be installed; enable it"
    );
    let is_condition = |line: &&str| {
        (line.starts_with("Condition") || line.starts_with("Assert"))
            && !line.ends_with(&format!("={INSTALLER_PATH}"))
    };
    match unit.contents.lines().map(str::trim).find(is_condition) {
        Some(line) => bail!(
            "{INSTALLER_UNIT}: {} cannot be honoured, as there is no systemd here; glowplug.if-installed=keep protects a finished install",
            text::excerpt(line)
        ),
        None => Ok(()),
    }
}

fn is_typhoons_unit(unit: &Unit) -> bool {
    let mut dropins = unit.dropins.iter();
    let contents = &unit.contents;
    match unit.name.as_str() {
        INSTALLER_UNIT => {
            let mut commands = contents
                .lines()
                .map(str::trim)
                .filter(|line| line.starts_with("Exec"));
            dropins.next().is_none()
                && commands.all(|line| line.strip_prefix("ExecStart=") == Some(INSTALLER_PATH))
        }
        "sshd.socket" => {
            contents.is_empty() && dropins.all(|dropin| dropin.name == "10-sshd-port.conf")
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_ignition::model::{Resource, Section};

    fn typhoon() -> Config {
        let json = r#"{
            "ignition": {"version": "3.4.0", "config": {"replace": {"verification": {}}}, "proxy": {}, "security": {"tls": {}}, "timeouts": {}},
            "kernelArguments": {},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA"]}]},
            "storage": {"files": [{"path": "/opt/installer", "user": {}, "contents": {"compression": "", "source": "data:,flatcar-install%20-d%20%2Fdev%2Fsda%0Areboot"}}]},
            "systemd": {"units": [
                {"name": "installer.service", "enabled": true, "contents": "[Service]\nExecStart=/opt/installer\n"},
                {"name": "sshd.socket", "dropins": [{"name": "10-sshd-port.conf", "contents": ""}]}
            ]}
        }"#;
        glowplug_ignition::parse(json.as_bytes()).unwrap()
    }

    #[test]
    fn an_installer_that_systemd_might_not_start_is_not_run() {
        let guarded = "[Unit]\nConditionPathExists=!/dev/disk/by-label/ROOT\n[Service]\nExecStart=/opt/installer";
        let plain = typhoon().systemd.units.remove(0);
        for (unit, cause) in [
            (plain.clone().with(Unit::enabled, false), "disabled"),
            (plain.clone().with(Unit::mask, true), "masked"),
            (
                plain.with(Unit::contents, guarded),
                "ConditionPathExists=!/dev/disk/by-label/ROOT cannot",
            ),
        ] {
            let mut config = typhoon();
            config.systemd.units[0] = unit;
            let error = interpret(config, &|_| bail!("no network"))
                .err()
                .unwrap()
                .to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn typhoons_own_parts_are_known_and_all_others_named() {
        let no_network = |_: &Resource| anyhow::bail!("no network");
        assert_eq!(
            interpret(typhoon(), &no_network).unwrap().flags,
            ["-d", "/dev/sda"]
        );
        let mut config = typhoon();
        config.systemd.units[0].contents =
            "[Service]\nExecStartPre=/bin/wipe\nExecStart=/opt/installer".into();
        config.passwd.users[0].name = "admin".into();
        config.kernel_arguments.should_exist.push("nosmt".into());
        let error = interpret(config, &no_network).err().unwrap().to_string();
        assert!(
            error.contains(": kernelArguments.shouldExist nosmt, passwd.users admin, systemd.units installer.service;"),
            "{error}"
        );
    }
}
