//! Flatcar's updater, which writes a release to the one of two partitions that is not running.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use glowplug_base::fetch::Proxies;
use glowplug_base::sys::{cmdline, files};
use glowplug_base::text;

use crate::host::RunningNode;
use crate::node_status::REBOOT_MARK;
use crate::root::Root;
use crate::system::derived;
use crate::system::kernel_arguments::ArgumentChange;
use crate::system::path_state::{Attributes, PathState};

pub const UPDATE_CONFIG: &str = "/etc/flatcar/update.conf";
/// Lists the optional system extensions. A boot fails if it lacks one and cannot download it.
pub const EXTENSIONS_PATH: &str = "/etc/flatcar/enabled-sysext.conf";
/// The payload that holds the system itself. Any other payloads are extensions.
pub const MAIN_PAYLOAD: &str = "flatcar_production_update.gz";
/// This path leads to the OEM partition in every release.
const GRUB_CONFIG: &str = "/usr/share/oem/grub.cfg";
const GRUB_CONFIG_OF_NEWER_RELEASES: &str = "/oem/grub.cfg";
const APPEND: &str = "set linux_append=\"";
const TIMEOUT: Duration = Duration::from_secs(60);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) fn running_partition(node: &dyn RunningNode) -> Result<String> {
    node.run(Command::new("rootdev").args(["-s", "/usr"]), TIMEOUT)
}

pub(super) fn stage(
    node: &dyn RunningNode,
    root: &Root,
    version: &str,
    payloads: &[PathBuf],
) -> Result<()> {
    discard_pending_update(node, root)?;
    let mut command = Command::new("flatcar-update");
    command.args(["--to-version", version]);
    // The updater refuses to run if its ports are taken, and its defaults include Prometheus's.
    let [first, second] = free_ports().context("finding free ports for flatcar-update")?;
    command.args(["--listen-port-1", &first, "--listen-port-2", &second]);
    if payloads.is_empty() {
        // The updater downloads with curl, and an install adds no CA to the bundle that curl reads.
        derived::update_trust_store(node, root)?;
    }
    for payload in payloads {
        let is_main = payload.ends_with(MAIN_PAYLOAD);
        let flag = if is_main {
            "--to-payload"
        } else {
            "--extension"
        };
        command.arg(flag).arg(payload);
    }
    let proxies = Proxies::of_machine(|path| root.path(path))?;
    command.envs(proxies.iter().flat_map(Proxies::variables));
    // The updater points this file at itself while it runs, and may not put it back exactly.
    let config = PathState::read(root, UPDATE_CONFIG)?;
    let updated = node.run(&mut command, UPDATE_TIMEOUT);
    config.write(root, UPDATE_CONFIG)?;
    updated
        .map(drop)
        .with_context(|| format!("updating to Flatcar {version}"))
}

fn free_ports() -> std::io::Result<[String; 2]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (first, second) = (bind()?, bind()?);
    Ok([first.local_addr()?, second.local_addr()?].map(|address| address.port().to_string()))
}

/// The updater refuses to run while an earlier update waits for a reboot.
fn discard_pending_update(node: &dyn RunningNode, root: &Root) -> Result<()> {
    // This fails if update-engine is not running, and then no update is pending.
    let _ = node.run(
        Command::new("update_engine_client").arg("-reset_status"),
        TIMEOUT,
    );
    PathState::Absent.write(root, REBOOT_MARK)
}

pub(super) fn go_back(node: &dyn RunningNode, root: &Root, partition: &str) -> Result<()> {
    discard_pending_update(node, root)?;
    node.run(
        Command::new("cgpt").args(["prioritize", partition]),
        TIMEOUT,
    )
    .map(drop)
}

/// Returns the path and the new state of the file that holds the kernel arguments.
pub(in crate::system) fn grub_config(
    root: &Root,
    change: &ArgumentChange,
) -> Result<(String, PathState)> {
    let has_old_layout = root.path(files::folder_of(GRUB_CONFIG.as_ref()))?.is_dir();
    let path = if has_old_layout {
        GRUB_CONFIG
    } else {
        GRUB_CONFIG_OF_NEWER_RELEASES
    };
    let present = PathState::read(root, path)?;
    let script = text::decode(present.contents().unwrap_or_default()).context(path)?;
    let state = PathState::File(Attributes::root(0o644), edited(script, change)?.into());
    Ok((path.to_owned(), state))
}

/// Edits the lines that set `linux_append`. An indented line applies only to the first boot.
fn edited(script: &str, change: &ArgumentChange) -> Result<String> {
    let escaped = |word: &String| word.replace('$', "\\$");
    let unwanted = Vec::from_iter(change.removed.iter().chain(&change.added).map(escaped));
    let edit = |line: &str| {
        let Some(words) = (line.strip_prefix(APPEND)).and_then(|rest| rest.strip_suffix('"'))
        else {
            return Some(format!("{line}\n"));
        };
        let mut words = Vec::from_iter(words.split_whitespace());
        words.retain(|word| !unwanted.iter().any(|unwanted| unwanted == word));
        (words != ["$linux_append"]).then(|| format!("{APPEND}{}\"\n", words.join(" ")))
    };
    let mut script: String = script.lines().filter_map(edit).collect();
    if !change.added.is_empty() {
        let words = cmdline::in_grub_quotes(&change.added)?;
        script += &format!("{APPEND}$linux_append {words}\"\n");
    }
    Ok(script)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_changed_arguments_are_edited() {
        let script = "set oem_id=a\nset linux_append=\"$linux_append a=1 b\"\nset linux_append=\"$linux_append c\"\n\
            if x; then\n    set linux_append=\"$linux_append c\"\nfi";
        let change = ArgumentChange {
            added: vec!["a=$2".into()],
            removed: vec!["a=1".into(), "c".into()],
        };
        let once = edited(script, &change).unwrap();
        assert_eq!(
            once,
            "set oem_id=a\nset linux_append=\"$linux_append b\"\nif x; then\n    set linux_append=\"$linux_append c\"\nfi\n\
             set linux_append=\"$linux_append a=\\$2\"\n"
        );
        assert_eq!(edited(&once, &change).unwrap(), once);
    }
}
