//! Builds the install boot of a machine that glowplug installs. The Ignition config has the same
//! form as Typhoon's. Either glowplug reads it as PID 1, or a live image applies it.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::warnings::Warnings;
use glowplug_ignition::model::{Config, Dropin, References, Section, Unit};
use glowplug_ignition::{INSTALLER_PATH, INSTALLER_UNIT, load};
use glowplug_installer::boot::profile;
use glowplug_installer::boot::script::{self, After};
use glowplug_installer::disk::names::BOOT_DISK;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL, STORAGE_INITRD};
use glowplug_installer::net::plan::Uplink;
use glowplug_installer::os::ignition_config::{assemble, fetched, file};
use glowplug_installer::os::provisioner::{self, Boot, Netboot};
use glowplug_installer::storage;

use super::assets::glowplug_asset_path;
use super::kernel_args::KernelArgs;
use super::payload;
use crate::cluster_file::provisioning::Provisioning;
use crate::cluster_file::{Cluster, Machine};

const SNIPPET_PATH: &str = "/opt/install-disk.ign";

pub fn stage(
    cluster: &Cluster,
    machine: &Machine,
    arguments: &KernelArgs,
    netboot: &Netboot,
    warnings: &Warnings,
) -> Result<(Boot, provisioner::Config)> {
    let provisioning = &machine.provisioning;
    let snippets = provisioning
        .os
        .install_snippets
        .iter()
        .map(|snippet| Config::clone(snippet));
    let (mut after_image, merged): (Vec<_>, Vec<_>) =
        snippets.partition(|snippet| must_follow_image(snippet, provisioning, arguments));
    let script = script(
        cluster,
        machine,
        arguments,
        netboot,
        !after_image.is_empty(),
    );
    let installer = file(INSTALLER_PATH, 0o500, &script);
    let mut files = vec![installer.clone()];
    let outbound = payload::outbound(cluster, machine);
    let mut checksums_url = None;
    if let Some(live) = provisioning.live_image() {
        let binary = payload::glowplug_binary(cluster, machine);
        files.push(fetched(&binary));
        checksums_url = binary.checksums_url;
        // In a live image glowplug does not see this config, so it gets the proxy and CA settings
        // as files.
        let outbound_files = outbound.files(live.ca_folder).into_iter();
        files.extend(outbound_files.map(|(path, mode, text)| file(&path, mode, &text)));
    }
    if !after_image.is_empty() {
        let snippet = load::combine(after_image.remove(0), after_image)?;
        storage::section::of_snippets(&snippet)?;
        files.push(file(SNIPPET_PATH, 0o600, &snippet.to_string()));
    }
    let keys = &provisioning.os.ssh_keys;
    let units = units(checksums_url.as_deref());
    let config = assemble(netboot.admin, keys, files, units, &outbound, merged)?;
    if provisioning.boots_live_image {
        load::check_for_ignition("install_snippets", &config)?;
        netboot
            .system
            .check_config(provisioning.os.version(), &config, Uplink::Port, warnings)?;
        let is_replaced = config
            .file(INSTALLER_PATH)
            .is_none_or(|script| script.contents != installer.contents)
            || config.ignition.config.has(References::replace);
        ensure!(
            !is_replaced || arguments.overrides.flags.is_empty(),
            "a snippet replaces {INSTALLER_PATH}, so no glowplug.* kernel argument would reach the install; leave one of them out"
        );
    } else if !provisioning.os.install_snippets.is_empty() {
        let id = netboot
            .live_image
            .as_ref()
            .map(|_| provisioning.os.provisioner.id());
        let hint = id
            .map(|id| format!(", unlike installer: {id}"))
            .unwrap_or_default();
        check_as_pid_1(&config, cluster.served.is_some())
            .with_context(|| format!("glowplug's initramfs would refuse it{hint}"))?;
    }
    let boot = boot(cluster, provisioning, netboot, &config);
    Ok((boot, provisioner::Config::Ignition(config.into())))
}

/// Returns whether a snippet must be applied after the disk image is written. In a live image
/// Ignition runs first, so the disk image would overwrite the snippet's partitions. Ignition also
/// does not know which data must be kept.
fn must_follow_image(
    snippet: &Config,
    provisioning: &Provisioning,
    arguments: &KernelArgs,
) -> bool {
    let partitions_target = snippet.storage.disks.iter().any(|disk| {
        // Without `install_disk`, any disk that a snippet names may turn out to be the target.
        let may_be_target = provisioning
            .os
            .disk
            .as_ref()
            .is_none_or(|name| disk.device == *name);
        disk.device == BOOT_DISK || (may_be_target && !disk.partitions.is_empty())
    });
    let may_erase = snippet.storage.has_devices() || snippet.refers_to_others();
    let protects_data = arguments.protects_data() || !provisioning.kept_labels.is_empty();
    provisioning.boots_live_image && (partitions_target || (may_erase && protects_data))
}

/// `checksums_url` lists the digest of a glowplug that Ignition downloads. Ignition cannot look a
/// digest up, so the unit does.
fn units(checksums_url: Option<&str>) -> Vec<Unit> {
    let check = checksums_url.map(|url| {
        format!(
            "ExecStartPre=/bin/sh -c 'cd /opt/bin && curl -fgsS --retry 10 {url} | sha256sum -c'\n"
        )
    });
    let check = check.unwrap_or_default();
    let installer = format!(
        "[Unit]\nRequires=network-online.target\nAfter=network-online.target\n\
         [Service]\n{check}ExecStart={INSTALLER_PATH}\nStandardOutput=journal+console\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    // Port 22 stays closed until the installed system is up, so that nobody copies secrets into the
    // live system's RAM.
    let ssh_port = Dropin::default()
        .with(Dropin::name, "10-sshd-port.conf")
        .with(
            Dropin::contents,
            "[Socket]\nListenStream=\nListenStream=2222\n",
        );
    vec![
        Unit::named(INSTALLER_UNIT)
            .with(Unit::enabled, true)
            .with(Unit::contents, installer),
        Unit::named("sshd.socket").with(Unit::dropins, [ssh_port]),
    ]
}

/// Checks that glowplug can apply the config as PID 1, where there is no live system to run units
/// or to hold files in RAM. A config that needs remote resources can be checked only at boot.
fn check_as_pid_1(config: &Config, is_served: bool) -> Result<()> {
    let cas = &config.ignition.security.tls.certificate_authorities;
    let is_self_contained = !config.refers_to_others()
        && cas.iter().all(|ca| ca.is_embedded())
        && config
            .file(INSTALLER_PATH)
            .is_some_and(|script| script.contents.is_embedded());
    if !is_self_contained {
        return Ok(());
    }
    let profile = profile::interpret(config.clone(), &|_| bail!("render fetches nothing"))?;
    ensure!(
        !is_served || script::options(&profile.flags)?.install_id.is_none(),
        "--install-id would let an edit of this file erase machines; use glowplug-server reinstall"
    );
    if let Some(rest) = profile.rest {
        storage::check_files_persist(&storage::section::of_snippets(&rest)?)?;
    }
    Ok(())
}

fn boot(
    cluster: &Cluster,
    provisioning: &Provisioning,
    netboot: &Netboot,
    config: &Config,
) -> Boot {
    let initrd = if config.storage.has_volumes() {
        STORAGE_INITRD
    } else {
        INITRD
    };
    let architecture = provisioning.os.architecture;
    let cache = format!(
        "/assets/{}/{}/",
        (netboot.cache_folder)(architecture),
        provisioning.os.version()
    );
    let (folder, names) = match (provisioning.live_image(), provisioning.os.is_cached) {
        (None, _) => (
            format!("/assets/{}", glowplug_asset_path(architecture, "")),
            [KERNEL, initrd],
        ),
        (Some(live), true) => (cache, live.files),
        (Some(live), false) => ((live.url)(&provisioning.os) + "/", live.files),
    };
    let [kernel, initrd] = names.map(|name| format!("{folder}{name}"));
    let (key, endpoint) = (netboot.config_url_keys[0], &cluster.endpoint);
    let mut arguments = vec![format!(
        "{key}={endpoint}/ignition?uuid=${{uuid}}&mac=${{mac:hexhyp}}"
    )];
    arguments.extend(
        netboot
            .live_image
            .as_ref()
            .map(|live| live.first_boot_argument.to_owned()),
    );
    Boot {
        kernel,
        initrd,
        arguments,
    }
}

fn script(
    cluster: &Cluster,
    machine: &Machine,
    arguments: &KernelArgs,
    netboot: &Netboot,
    has_snippet: bool,
) -> String {
    let (provisioning, endpoint, mac) = (&machine.provisioning, &cluster.endpoint, machine.mac);
    let mut options = provisioning.install_options();
    options.ignition = Some(format!("{endpoint}/ignition?mac={mac}&os=installed"));
    if provisioning.os.is_cached {
        let folder = (netboot.cache_folder)(provisioning.os.architecture);
        options.release.base_url = Some(format!("{endpoint}/assets/{folder}"));
    }
    if has_snippet {
        options.snippet.push(SNIPPET_PATH.to_owned());
    }
    // As PID 1, glowplug reads its arguments from the kernel command line. In a live image, only
    // this script can pass them on.
    if !provisioning.boots_live_image {
        return script::write(&options, None, Some(After::Reboot));
    }
    let after = Some(arguments.after.unwrap_or(After::Reboot))
        .filter(|&after| after != After::Reboot || !arguments.overrides.args.dry_run);
    script::write(&options, Some(&arguments.overrides), after)
}
