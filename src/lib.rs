//! A first-boot agent for bare-metal Kubernetes nodes. The interface is its two commands.
//!
//! Modules import only those after them in this list: `cli`, `server`, `provision`, `boot`, `media`, `install`, `node`,
//! `os`, `storage`, `net`, `image`, `disk`, `pki`, `ignition`, `cluster`, `kube`, `systemd`, `fetch`, `sys`, `yaml`,
//! `text`, `failure`.
#![cfg_attr(fuzzing, no_main)]

mod boot;
mod cli;
mod cluster;
mod disk;
mod failure;
mod fetch;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod ignition;
mod image;
mod install;
mod kube;
mod media;
mod net;
mod node;
mod os;
mod pki;
mod provision;
#[cfg(test)]
mod reference_page;
mod server;
mod storage;
mod sys;
mod systemd;
mod text;
mod yaml;

/// Runs the command line of this process.
pub fn run() -> std::process::ExitCode {
    cli::run(std::env::args_os().collect())
}

/// The same for `glowplug-server`.
pub fn run_server() -> std::process::ExitCode {
    cli::server::run(std::env::args_os().collect())
}
