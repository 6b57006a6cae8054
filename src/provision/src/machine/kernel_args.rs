//! Works out what a machine's `kernel_args` mean for its install. Each `glowplug.*` argument is
//! accepted or refused here, so that mistakes do not first appear on a machine's console.

use anyhow::{Result, bail, ensure};

use glowplug_base::sys::cmdline::{Parameter, split};
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_installer::boot::arguments::{self, Arguments};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::script::After;
use glowplug_installer::boot::typos;
use glowplug_installer::install::options::IfInstalled;
use glowplug_installer::install::overrides::Overrides;
use glowplug_installer::net::plan::{NetworkPlan, Uplink};
use glowplug_installer::os::provisioner::Installer;

use super::served_boot::ServedBoot;
use crate::cluster_file::provisioning::{PROTECTIONS, Provisioning};

pub struct KernelArgs {
    /// All the arguments, for the boot profile.
    pub all: Vec<String>,
    /// The install options that the arguments set.
    pub overrides: Overrides,
    pub after: Option<After>,
    /// The version of the OS release to install.
    pub version: String,
    pub uplink: Uplink,
    /// Whether the network is fully configured only once the installed system's network units are
    /// active.
    pub needs_units: bool,
}

impl KernelArgs {
    /// Reads a machine's arguments. `served` holds what glowplug-server adds to this boot.
    pub fn read(
        provisioning: &Provisioning,
        of_cluster: &[String],
        served: Option<&ServedBoot<'_>>,
        warnings: &Warnings,
    ) -> Result<Self> {
        let provisioner = provisioning.os.provisioner;
        let mut inherited = protections(
            &split(&provisioning.kernel_args.join(" ")),
            split(&of_cluster.join(" ")),
        );
        if let Installer::Native(installer) = provisioner.installer()
            && !inherited.is_empty()
        {
            warnings.add(format_args!(
                "a {} machine's {} erases its whole disk, in spite of {}",
                provisioner.id(),
                installer.recipe,
                inherited.join(" ")
            ));
            inherited.clear();
        }
        let mut all = [
            provisioning.kernel_args.clone(),
            provisioning.network_args.clone(),
            inherited,
        ]
        .concat();
        all.extend(kexec_argument(provisioning));
        if let Some(served) = served.filter(|_| provisioner.netboot().is_some()) {
            ensure!(
                all.concat().matches('"').count().is_multiple_of(2),
                "a quote is not closed, and would swallow the arguments that the server adds; close it"
            );
            all.extend(served.arguments(&split(&all.join(" ")))?);
        }
        let mut words = split(&all.join(" "));
        ensure!(
            arguments::translate_foreign_arguments(&words)
                .is_ok_and(|translated| translated == words),
            "they start another installer's install; use os, install_disk and keep_partitions"
        );
        words
            .iter()
            .try_for_each(|word| check_reaches_install(provisioning, word))?;
        // Arguments with iPXE variables cannot be checked, because their values are not known yet.
        words.retain(|word| !has_variable(word));
        let arguments = Arguments::parse(&words)?;
        ensure!(
            !arguments.uses_kexec || provisioning.boots_glowplug(),
            "only glowplug's own installer can end with kexec; use installer: glowplug"
        );
        // A parse error matters only for glowplug's installer, because other installers accept more
        // forms.
        let network = match arguments::network(&words) {
            Err(_) if !provisioning.boots_glowplug() => NetworkPlan::default(),
            plan => plan?,
        };
        let version = if arguments.install.flags.is_empty() {
            provisioning.os.version().to_owned()
        } else {
            let args = arguments.over(provisioning.install_options())?;
            args.install(args.source(|_| String::new())?)?
                .source
                .release
                .version
        };
        Ok(Self {
            all,
            overrides: arguments.install,
            after: arguments.after,
            version,
            uplink: network.uplink(),
            needs_units: provisioning.boots_glowplug() && network.needs_units(),
        })
    }

    /// Returns the arguments for an install that is not booted through iPXE.
    pub fn without_ipxe(&self, warnings: &Warnings) -> Result<Vec<Parameter>> {
        let (unknown, words): (Vec<_>, _) = split(&self.all.join(" "))
            .into_iter()
            .partition(has_variable);
        for (key, _) in unknown {
            ensure!(
                option_name(&key).is_none(),
                "kernel_args: only iPXE can expand {key}; write its value out"
            );
            warnings.add(format_args!(
                "kernel_args: {key} is left out, since only iPXE can expand it"
            ));
        }
        Ok(words)
    }

    /// Returns whether some data on the disks must survive the install.
    pub fn protects_data(&self) -> bool {
        let args = &self.overrides.args;
        args.dry_run
            || args.first_install
            || args.if_installed == IfInstalled::Keep
            || !args.keep_partition.is_empty()
            || !args.keep_number.is_empty()
    }
}

/// Returns the argument that the `kexec` setting adds, if any. The setting overrides a `glowplug.after`
/// of `kexec` or `reboot` in `kernel_args`, but not `poweroff` or `halt`.
fn kexec_argument(provisioning: &Provisioning) -> Option<String> {
    let wanted = match provisioning
        .uses_kexec
        .filter(|_| provisioning.boots_glowplug())?
    {
        true => "kexec",
        false => "reboot",
    };
    let given = arguments::last_value(&split(&provisioning.kernel_args.join(" ")), "after");
    let given = given.map_or("reboot".to_owned(), |value| value.to_lowercase());
    (given != wanted && ["kexec", "reboot"].contains(&given.as_str()))
        .then(|| format!("glowplug.after={wanted}"))
}

/// Returns the cluster's data-protecting arguments that the machine's own arguments do not already
/// set.
fn protections(of_machine: &[Parameter], of_cluster: Vec<Parameter>) -> Vec<String> {
    let has = |name: &str| {
        of_machine
            .iter()
            .any(|(key, _)| option_name(key).as_deref() == Some(name))
    };
    let is_inherited = |word: &Parameter| match option_name(&word.0).as_deref() {
        Some("keep-partition" | "keep-number") => !of_machine.contains(word),
        Some("exclude-majors") => !of_machine.contains(word) && has("smallest"),
        Some(name) => PROTECTIONS.contains(&name) && !has(name),
        None => false,
    };
    of_cluster
        .into_iter()
        .filter(is_inherited)
        .map(to_text)
        .collect()
}

pub(super) fn to_text((key, value): Parameter) -> String {
    match value {
        Some(value) if value.contains(' ') => format!("{key}=\"{value}\""),
        Some(value) => format!("{key}={value}"),
        None => key,
    }
}

fn has_variable((_, value): &Parameter) -> bool {
    value.as_ref().is_some_and(|value| value.contains("${"))
}

fn check_reaches_install(provisioning: &Provisioning, word @ (key, _): &Parameter) -> Result<()> {
    typos::check_name(key)?;
    let (Some(name), key) = (option_name(key), text::excerpt(key)) else {
        return Ok(());
    };
    let id = provisioning.os.provisioner.id();
    ensure!(
        name != "os",
        "{key} would not change the machine's config; use the key os"
    );
    ensure!(
        name != "inventory",
        "{key} would install nothing; leave it out"
    );
    ensure!(
        name != "wipe",
        "{key} would erase the machine's disks; leave it out, and use glowplug-server remove --wipe"
    );
    ensure!(
        !matches!(name.as_str(), "medium" | "server"),
        "{key} is only for booting from an ISO; leave it out"
    );
    match provisioning.os.provisioner.installer() {
        Installer::Native(installer) => bail!(
            "{key} cannot be honoured by {id}, whose {} erases the whole disk; give this machine `replace: [kernel_args]`",
            installer.recipe
        ),
        Installer::Glowplug(netboot) if provisioning.boots_live_image => {
            ensure!(
                !matches!(name.as_str(), "log" | "ntp"),
                "{key} cannot be honoured by {}'s PXE image; leave it out, or use installer: glowplug",
                netboot.system.name()
            );
            ensure!(
                !has_variable(word),
                "with installer: {id}, {key} goes into a script, where iPXE expands no variable; write its value out"
            );
        }
        Installer::Glowplug(_) => {}
    }
    Ok(())
}
