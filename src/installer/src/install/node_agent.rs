//! Adds what makes the installed system a node: the glowplug binary, its settings and its units.

use anyhow::{Context, Result, ensure};

use glowplug_agent::settings::{DEFAULT_PATH, MAX_SETTINGS_BYTES, NodeSettings};
use glowplug_agent::systemd::units::{self, Unit};
use glowplug_base::fetch::Fetcher;
use glowplug_base::warnings;
use glowplug_ignition::{Config, resource};

use super::configs;
use super::options::Install;
use crate::os::setup::Setup;

/// Does nothing unless `--node-config` or the Ignition config gives a node's settings.
pub fn add(fetcher: &Fetcher, install: &Install, setup: &mut Setup) -> Result<()> {
    let settings = match (&install.node_config, setup.config.file(DEFAULT_PATH)) {
        (None, None) => return Ok(()),
        (Some(location), in_config) => {
            ensure!(
                in_config.is_none(),
                "the Ignition config holds {DEFAULT_PATH}, which would replace --node-config; give only one of them"
            );
            let bytes = fetcher
                .read(location, MAX_SETTINGS_BYTES)
                .context("--node-config")?;
            let settings = NodeSettings::parse(&bytes, None)
                .with_context(|| format!("--node-config {location}"))?;
            setup.files.push((DEFAULT_PATH.to_owned(), bytes, 0o600));
            Some(settings)
        }
        // Settings that Ignition fetches at the first boot are checked later, by the node.
        (None, Some(file)) if !file.contents.is_embedded() => None,
        (None, Some(file)) => {
            let settings = resource::file_contents(file, &configs::remote(fetcher))
                .and_then(|bytes| NodeSettings::parse(&bytes, None));
            Some(settings.with_context(|| format!("{DEFAULT_PATH} in the Ignition config"))?)
        }
    };
    if let Some(settings) = &settings {
        warnings::log(&settings.warnings);
        let version = &settings.baseline.kubernetes_version;
        setup.kubernetes_version = settings.specifies_programs.then(|| version.clone());
    }
    if let Some(calendar) = settings.and_then(|settings| settings.renewal_calendar) {
        let dropin = units::calendar_dropin(&calendar).into_bytes();
        setup
            .files
            .push((units::CALENDAR_PATH.to_owned(), dropin, 0o644));
    }
    let node_units = units::NODE.into_iter().chain([units::KUBELET]);
    setup.units = node_units
        .filter(|unit| !is_defined_by_user(unit, &setup.config))
        .collect();

    let release = &install.source.release;
    ensure!(
        release.architecture == std::env::consts::ARCH
            || (install.dry_run && install.real_disk_guard.is_some()),
        "this glowplug cannot run on the board {}, so it cannot be installed there; use a build for that board",
        release.board
    );
    let binary = std::fs::read("/proc/self/exe").context("reading glowplug's own file")?;
    // A dry run only lists the files that it would add, so it need not copy or compress the binary.
    setup.binary = Some(if install.dry_run { Vec::new() } else { binary });
    Ok(())
}

/// Whether the user's config defines this unit itself. glowplug's unit is then left out: merging
/// the two would enable the user's unit, which is wrong for Typhoon's kubelet, or clash with the
/// user's file.
fn is_defined_by_user(unit: &Unit, config: &Config) -> bool {
    let mut user_units = config.systemd.units.iter();
    user_units.any(|user_unit| user_unit.name == unit.name && !user_unit.contents.is_empty())
        || config.file(&unit.path()).is_some()
}
