//! The flags of `glowplug upgrade` that change the operating system. In a rollout, the server sends
//! the same things.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_agent::system::network::NetworkFiles;
use glowplug_base::sys::{cmdline, files, process};
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::turn::{Network, OsRelease, Turn};
use glowplug_ignition::{MAX_CONFIG_BYTES, load, resource};
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::net::{self, plan::NetworkPlan};
use glowplug_installer::os::release::checked_word;

#[derive(clap::Args)]
pub struct SystemArgs {
    /// Apply this Ignition or Butane config in place of the one that the machine has
    #[arg(long, value_name = "FILE")]
    ignition: Option<PathBuf>,
    /// Replace the machine's network with the one in these kernel arguments, such as
    /// 'ip=192.0.2.5::192.0.2.1:24::eno1:none nameserver=192.0.2.1'
    #[arg(long, value_name = "ARGUMENTS")]
    network: Option<String>,
    /// Move the machine to this release of its operating system
    #[arg(long, value_name = "VERSION", value_parser = version)]
    os_version: Option<String>,
}

fn version(written: &str) -> Result<String> {
    ensure!(
        written.starts_with(|first: char| first.is_ascii_digit()),
        "expected a version such as 4459.2.1"
    );
    checked_word("version", written)
}

impl SystemArgs {
    pub fn turn(&self) -> Result<Turn> {
        let load = |path: &PathBuf| {
            let (name, bytes) = (path.to_string_lossy(), files::read(path, MAX_CONFIG_BYTES)?);
            let options = load::Options {
                files_dir: Some(files::folder_of(path)),
                ..load::Options::default()
            };
            let loaded = Warnings::logged(|warnings| load::load(&name, &bytes, options, warnings))?;
            ensure!(
                !glowplug_ignition::is_installer(&loaded.config),
                "{name} is the config of an install boot; give the installed system's"
            );
            Ok(loaded.json)
        };
        Ok(Turn {
            ignition: self.ignition.as_ref().map(load).transpose()?,
            network: self.network.clone().map(|arguments| Network {
                arguments,
                boot_mac: None,
            }),
            release: self.os_version.clone().map(|version| OsRelease {
                version,
                cached: Vec::new(),
            }),
            ..Turn::default()
        })
    }
}

/// Returns the node's settings, if the turn's Ignition config has them.
pub fn settings_in(turn: &Turn) -> Option<String> {
    let config = glowplug_ignition::parse(turn.ignition.as_ref()?.as_bytes()).ok()?;
    resource::text_at(&config, DEFAULT_PATH)
}

/// Returns an open file in memory that holds the text, and its path.
pub fn temporary(text: &str) -> Result<(std::fs::File, PathBuf)> {
    let (mut file, path) = process::empty_file(0)?;
    file.write_all(text.as_bytes())?;
    Ok((file, path))
}

/// Returns the files that an install with this network would write. Its ports must exist.
pub fn network_files(network: &Network) -> Result<NetworkFiles> {
    let words = cmdline::split(&network.arguments);
    if let Some((key, _)) = words.iter().find(|word| !is_network(word)) {
        anyhow::bail!(
            "--network: {} is not an argument for the network",
            text::excerpt(key)
        );
    }
    let boot_mac = network.boot_mac.as_deref().map(str::parse).transpose()?;
    let config = NetworkPlan::parse(&words, boot_mac).and_then(net::predict);
    let config = config.context("the new network")?;
    Ok(NetworkFiles {
        networkd: config.networkd_files(),
        keyfiles: config.keyfiles(),
    })
}
