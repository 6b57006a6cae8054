//! Fetches Ignition configs, and copes with Matchbox's missing or wrong answers.

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location, Rejected, Request, RetryError, Status};
use glowplug_base::warnings::Warnings;
use glowplug_ignition::load::{self, Loaded, ReadBy};
use glowplug_ignition::model::{Config, Resource, Storage};
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{MAX_CONFIG_BYTES, resolve};

use super::options::Install;
use crate::storage;

const INSTALL_CONFIG: &str = "it is the install boot's own config, which would make the installed \
    system install itself again; Matchbox answers os=installed with that while the \
    machine has no group for it, so create that group";

/// Fetches the installed system's config. Returns the bytes to place on the disk, and the parsed
/// config.
pub fn installed(
    fetcher: &Fetcher,
    location: &Location,
    install: &Install,
) -> Result<(Vec<u8>, Config)> {
    let reason_to_retry = |bytes: &[u8]| {
        glowplug_ignition::parse(bytes)
            .is_ok_and(|config| glowplug_ignition::is_installer(&config))
            .then_some(INSTALL_CONFIG)
    };
    let bytes = if let Some(text) = &install.ignition_text {
        text.clone().into_bytes()
    } else if install.awaits_config {
        await_profile(fetcher, location, reason_to_retry)?
    } else {
        fetcher.read(location, MAX_CONFIG_BYTES)?
    };
    let release = &install.source.release;
    let converts = release.system.converts_spec_2(&release.version);
    let Loaded { config, json } = Warnings::logged(|warnings| {
        load::load_for(
            &location.to_string(),
            &bytes,
            options(install, ReadBy::Ignition),
            converts,
            warnings,
        )
    })?;
    if glowplug_ignition::is_installer(&config) {
        bail!(INSTALL_CONFIG);
    }
    Ok((
        json.into_bytes(),
        with_references(fetcher, config, install)?,
    ))
}

/// Returns the config as Ignition will see it, with embedded configs merged in. Remote configs are
/// normally left for the installed system to fetch. They are fetched here only if partitions are to
/// be kept, because they might wipe those.
fn with_references(fetcher: &Fetcher, config: Config, install: &Install) -> Result<Config> {
    const UNCHECKED: &str =
        "--keep-partition: the configs that it refers to cannot be checked for a wipe";
    ensure!(
        !install.keeps_partitions()
            || config.ignition_version.is_none()
            || !config.storage.has_devices(),
        "--keep-partition: a config of spec 1 cannot be checked for a wipe; write it in spec 3"
    );
    let is_legacy = version::of(&config)? == Spec::Legacy;
    match (is_legacy, !install.keeps_partitions()) {
        _ if !config.refers_to_others() => Ok(config),
        (true, true) => Ok(config),
        (true, false) => bail!("{UNCHECKED}; write it in Ignition spec 3"),
        (false, true) => {
            let merged = Warnings::logged(|warnings| {
                resolve::resolve(
                    config.clone(),
                    &|_| bail!("not fetched"),
                    ReadBy::Ignition,
                    warnings,
                )
            });
            Ok(merged.unwrap_or(config))
        }
        (false, false) => Warnings::logged(|warnings| {
            resolve::resolve(config, &remote(fetcher), ReadBy::Ignition, warnings)
        })
        .context(UNCHECKED),
    }
}

/// Merges in the configs that `config` refers to, if they can be fetched, to learn which existing
/// data the first boot reuses.
pub fn look_into_references(fetcher: &Fetcher, config: &mut Config) {
    if config.refers_to_others() {
        match Warnings::logged(|warnings| {
            resolve::resolve(
                config.clone(),
                &remote(&fetcher.with_short_timeout()),
                ReadBy::Ignition,
                warnings,
            )
        }) {
            Ok(merged) => *config = merged,
            Err(error) => warn!(
                "the configs that the Ignition config refers to may reuse old data, so everything beyond \
                 the image is left as it is: {error:#}"
            ),
        }
    }
}

/// Returns the storage section of the install boot's config with the snippets merged over it.
pub fn snippets(fetcher: &Fetcher, install: &Install) -> Result<Storage> {
    let read = |location: &Location| {
        let name = location.to_string();
        let loaded = Warnings::logged(|warnings| {
            load::load(
                &name,
                &fetcher.read(location, MAX_CONFIG_BYTES)?,
                options(install, ReadBy::Glowplug),
                warnings,
            )
        })?;
        ensure!(
            version::of(&loaded.config)? != Spec::Legacy,
            "{name}: a snippet must be of Ignition spec 3"
        );
        Warnings::logged(|warnings| {
            resolve::resolve(loaded.config, &remote(fetcher), ReadBy::Glowplug, warnings)
        })
        .context(name)
    };
    let mut configs = install
        .boot_config
        .clone()
        .into_iter()
        .chain(load::all(install.snippets.iter().map(read))?);
    match configs.next() {
        Some(first) => storage::section::of_snippets(&load::combine(first, configs.collect())?),
        None => Ok(Storage::default()),
    }
}

fn options(install: &Install, read_by: ReadBy) -> load::Options<'_> {
    load::Options {
        files_dir: install.files_dir.as_deref(),
        note: None,
        strict: false,
        read_by,
    }
}

/// Fetches a config that may not have been created yet: machines are often powered on while
/// Terraform is still at work.
pub fn await_profile(
    fetcher: &Fetcher,
    location: &Location,
    reason_to_retry: impl Fn(&[u8]) -> Option<&'static str>,
) -> Result<Vec<u8>> {
    let Location::Url(url) = location else {
        return fetcher.read(location, MAX_CONFIG_BYTES);
    };
    let awaited = fetcher.backoff().retry(&location.to_string(), || {
        let reply = fetcher.exchange(&Request::get(url), MAX_CONFIG_BYTES)?;
        if reply.status == Status::NOT_FOUND {
            return Err(RetryError::transient(
                anyhow!(Rejected(reply.status)).context("there is no profile for this machine yet"),
            ));
        }
        let bytes = reply.success()?;
        reason_to_retry(&bytes).map_or(Ok(bytes), |reason| {
            Err(RetryError::transient(anyhow!(reason)))
        })
    });
    awaited.with_context(|| format!("fetching {location}"))
}

/// Returns a function that fetches the resources that a config points to.
pub fn remote(fetcher: &Fetcher) -> impl Fn(&Resource) -> Result<Vec<u8>> {
    glowplug_agent::fetches::remote(fetcher, MAX_CONFIG_BYTES)
}
