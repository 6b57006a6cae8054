//! Stand-ins for the two systems' updaters and boot loaders, which refuse what the real ones refuse.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use glowplug_base::sys::files;

/// Only this release of Fedora CoreOS has the key that later ones are signed with.
pub const BARRIER: &str = "43.20260413.3.2";
/// A release with which the machine does not get past its boot loader.
pub const UNBOOTABLE: &str = "9999.6.6";
pub const CA_PATH: &str = "/etc/pki/ca-trust/source/anchors/a.pem";

/// Two partitions on Flatcar, or the deployments on Fedora CoreOS.
#[derive(Clone, Default)]
pub struct Updater {
    pub is_coreos: bool,
    /// Each place's release.
    pub releases: Vec<String>,
    pub booted: usize,
    pub next: usize,
    previous: usize,
    is_pending: bool,
    /// Whether `CA_PATH` was there when the trust store was last rebuilt.
    pub trusts_ca: bool,
    pub relabelled: Vec<String>,
}

impl Updater {
    pub fn running(is_coreos: bool, release: &str) -> Self {
        Self {
            is_coreos,
            releases: vec![release.to_owned()],
            ..Self::default()
        }
    }

    pub fn boot(&mut self, root: &Path) {
        if self.releases.is_empty() {
            return;
        }
        if self.releases[self.next] == UNBOOTABLE {
            self.next = self.booted;
        }
        if self.is_coreos && self.next != self.booted {
            // A new deployment starts with a copy of /etc. An old one has the /etc that it had.
            let etc_of = |place: usize| root.join(format!("deployment-{place}"));
            let copy = |from: PathBuf, to: PathBuf| {
                files::remove_folder(&to).unwrap();
                assert!(
                    Command::new("cp")
                        .arg("-a")
                        .args([from, to])
                        .status()
                        .unwrap()
                        .success()
                );
            };
            copy(root.join("etc"), etc_of(self.booted));
            if !self.is_pending {
                copy(etc_of(self.next), root.join("etc"));
            }
            self.previous = self.booted;
        }
        (self.booted, self.is_pending) = (self.next, false);
        let id = if self.is_coreos {
            "VARIANT_ID=coreos"
        } else {
            "ID=flatcar"
        };
        let release = format!("{id}\nVERSION_ID={}\n", self.releases[self.booted]);
        files::replace(&root.join("usr/lib/os-release"), release.as_bytes(), 0o644).unwrap();
    }

    fn stage(&mut self, release: &str) {
        self.releases.push(release.to_owned());
        (self.next, self.is_pending) = (self.releases.len() - 1, true);
    }

    pub fn run(&mut self, words: &[&str], root: &Path) -> Result<String> {
        match (self.is_coreos, words) {
            (false, ["rootdev", "-s", "/usr"]) => return Ok(self.booted.to_string()),
            (false, ["cgpt", "prioritize", place]) => self.next = place.parse()?,
            (false, ["update_engine_client", "-reset_status"]) => self.is_pending = false,
            (false, ["flatcar-update", "--to-version", release, ports @ ..]) => {
                ensure!(
                    matches!(ports, ["--listen-port-1", first, "--listen-port-2", second] if first != second),
                    "Prometheus is using port 9090"
                );
                ensure!(!self.is_pending, "an earlier update waits for a reboot");
                files::replace(
                    &root.join("etc/flatcar/update.conf"),
                    b"SERVER=localhost",
                    0o644,
                )?;
                self.stage(release);
            }
            (true, ["ostree", "admin", "status"]) => {
                let line = |place| {
                    format!(
                        "{} coreos {place}\n    Version: 1\n",
                        if place == self.booted { '*' } else { ' ' }
                    )
                };
                return Ok([self.next, self.booted]
                    .map(line)
                    .concat()
                    .trim()
                    .to_owned());
            }
            (true, ["rpm-ostree", "rebase", "--bypass-driver", image]) => {
                let release = image.rsplit(':').next().unwrap();
                ensure!(
                    image.starts_with("ostree-remote-image:fedora:")
                        == self.releases[self.booted].starts_with("42."),
                    "the policy does not allow this way to verify the image"
                );
                ensure!(
                    release <= BARRIER || *self.releases[self.booted] >= *BARRIER,
                    "the signing key is unknown"
                );
                self.stage(release);
            }
            (true, ["rpm-ostree", "cleanup", "--pending"]) => {
                (self.next, self.is_pending) = (self.booted, false)
            }
            (true, ["rpm-ostree", "rollback"]) if self.next == self.booted => {
                self.next = self.previous
            }
            (true, ["rpm-ostree", "rollback"]) => self.next = self.booted,
            (_, ["/usr/bin/update-ca-trust"]) => self.trusts_ca = root.join(&CA_PATH[1..]).exists(),
            (true, ["/usr/sbin/restorecon", "-i", paths @ ..]) => self
                .relabelled
                .extend(paths.iter().map(ToString::to_string)),
            _ => bail!("unknown command {words:?}"),
        }
        Ok(String::new())
    }
}
