//! The node's part in `glowplug-server reinstall --now` and `remove`.

use std::fs::File;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{Method, RetryError};
use glowplug_base::sys::{files, kexec};
use glowplug_cluster::node_task::Installer;

use crate::api::{self, Api, Client, User, segment};
use crate::etcd::join;
use crate::etcd::local::LocalMember;
use crate::options::Options;
use crate::root::Root;
use crate::services::has_services;
use crate::systemd::systemctl::{Action, Services, Systemctl};
use crate::systemd::units;
use crate::upgrade::{drain, programs};

const INSTALLER_FOLDER: &str = "/var/lib/glowplug/installer";
const NEVER_START: &str =
    "# glowplug-server has removed this machine.\n[Unit]\nConditionPathExists=!/\n";

/// A controller may act on any Node, and a worker only on its own.
fn api(root: &Root) -> Result<Client, RetryError> {
    let is_controller = root.read(&User::Admin.kubeconfig_path()).is_some();
    let user = if is_controller {
        User::Admin
    } else {
        User::Kubelet
    };
    Client::open(root, user).map_err(RetryError::Final)
}

pub fn drain(node: &str, age_seconds: Option<u32>, root: &Root) -> Result<(), RetryError> {
    drain::advance(&api(root)?, node, age_seconds)
}

pub fn uncordon(node: &str, root: &Root) -> Result<(), RetryError> {
    drain::lift_cordon(&api(root)?, node)
}

pub fn delete_node(node: &str, root: &Root) -> Result<(), RetryError> {
    let path = format!("/api/v1/nodes/{}", segment(node));
    api::check_response(api(root)?.request(Method::Delete, &path, None)?).map(drop)
}

/// The member may still be stopping, so every failure is worth another try.
pub fn remove_member(name: &str, root: &Root) -> Result<(), RetryError> {
    let local = LocalMember::open(root).map_err(RetryError::Final)?;
    let members = local.members().map_err(RetryError::transient)?;
    if !members.iter().any(|member| member.label() == name) {
        return Ok(());
    }
    join::remove(&local, name).map_err(|failure| RetryError::transient(failure.into_error()))
}

/// Stops the kubelet and etcd, at later boots too. The node's certificates stay valid, so its kubelet
/// would otherwise register the Node again.
pub fn stop_for_good(root: &Root) -> Result<()> {
    let names = [units::KUBELET.name, units::ETCD.name];
    for name in names {
        let path = format!("{}/{name}.d/glowplug-removed.conf", units::FOLDER);
        files::replace(&root.path(path)?, NEVER_START.as_bytes(), 0o644)?;
    }
    if has_services(root) {
        Systemctl.reload()?;
        for name in names.into_iter().filter(|name| Systemctl.is_active(name)) {
            Systemctl.control(Action::Stop, name)?;
        }
    }
    Ok(())
}

/// Downloads the installer, and has the kernel hold it for `systemctl kexec`.
pub fn load_installer(installer: &Installer, options: &Options) -> Result<()> {
    let folder = options.root.path(INSTALLER_FOLDER)?;
    let fetch = |source, name| {
        let path = folder.join(name);
        programs::fetch(source, &path, options)?;
        anyhow::Ok(File::open(path)?)
    };
    let (kernel, initrd) = (
        fetch(&installer.kernel, "kernel")?,
        fetch(&installer.initrd, "initrd")?,
    );
    files::remove_folder(&folder)?;
    ensure!(options.root.is_live(), "--root changes only files");
    kexec::load(&kernel, Some(&initrd), &installer.arguments).context("the kernel refuses kexec")
}
