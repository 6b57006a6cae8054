//! The kernel arguments that glowplug-server adds to an install boot, so that a machine is never
//! erased by accident.

use anyhow::{Result, bail};

use glowplug_base::mac::Mac;
use glowplug_base::sys::cmdline::Parameter;
use glowplug_installer::boot::option_names::option_name;

/// How long an installer waits for an image that the server is still fetching.
const CACHE_WAIT_SECONDS: u32 = 3600;

pub struct ServedBoot<'a> {
    pub endpoint: &'a str,
    pub mac: Mac,
    /// The ID of the install, which is set only while a `reinstall` is pending.
    pub install_id: Option<&'a str>,
    pub awaits_cache: bool,
}

impl<'a> ServedBoot<'a> {
    /// Returns a boot with every optional argument. It stands in for all boots when a cluster file
    /// is checked.
    pub(super) fn longest(endpoint: &'a str) -> Self {
        Self {
            endpoint,
            mac: Mac([2; 6]),
            install_id: Some("00000000-0000-0000-0000-000000000000"),
            awaits_cache: true,
        }
    }

    /// Returns the arguments to append after the user's arguments.
    pub(super) fn arguments(&self, user_arguments: &[Parameter]) -> Result<Vec<String>> {
        let mut added = vec![
            "glowplug.if-installed=keep".to_owned(),
            report_argument(self.endpoint, self.mac),
        ];
        match self.install_id {
            Some(id) => added.extend([
                format!("glowplug.install-id={id}"),
                "glowplug.replace-damaged".to_owned(),
            ]),
            None => added.push("glowplug.first-install".to_owned()),
        }
        let (mut awaits_cache, mut adds_boot_entry) = (self.awaits_cache, true);
        for (key, value) in user_arguments {
            let is_keep = value
                .as_ref()
                .is_some_and(|value| value.eq_ignore_ascii_case("keep"));
            match option_name(key).as_deref() {
                Some("if-installed") if is_keep => {}
                Some("if-installed" | "install-id" | "first-install" | "replace-damaged") => bail!(
                    "{key} would let an edit of this file erase machines; leave it out, and use glowplug-server reinstall"
                ),
                Some("report") => bail!("the server sets {key} itself; leave it out"),
                // This is turned off because, if `install_disk` changes, the existing install
                // counts as one of the other installs and would be cleared.
                Some("clear-other-installs") if self.install_id.is_none() => {
                    added.push(format!("{key}=no"));
                }
                Some("add-boot-entry") => adds_boot_entry = false,
                Some("timeout") => awaits_cache = false,
                _ => {}
            }
        }
        added.extend(adds_boot_entry.then(|| "glowplug.add-boot-entry".to_owned()));
        added.extend(awaits_cache.then(|| format!("glowplug.timeout={CACHE_WAIT_SECONDS}")));
        Ok(added)
    }
}

pub(super) fn report_argument(endpoint: &str, mac: Mac) -> String {
    format!("glowplug.report={endpoint}/report?mac={mac}")
}
