//! Fedora Atomic, which is installed by a kickstart as in Typhoon. Only `render` supports it.

mod kickstart;

use anyhow::{Context, Result, ensure};

use super::cloud_init::cloud_config;
use super::provisioner::{
    Boot, Config, Host, Installer, NativeInstaller, OsSettings, Payload, Provisioner,
};

const VERSION: &str = "27";

static ANACONDA: NativeInstaller = NativeInstaller {
    recipe: "kickstart",
    profile: "cached-fedora-install",
    mirror_warning: "Fedora's files are not mirrored; put them in fedora/VERSION/ yourself",
    stage,
};

pub struct FedoraAtomic;

impl Provisioner for FedoraAtomic {
    fn id(&self) -> &'static str {
        "fedora-atomic"
    }

    fn default_version(&self) -> &'static str {
        VERSION
    }

    fn check(&self, os: &OsSettings) -> Result<()> {
        ensure!(
            os.version().parse::<u16>().is_ok(),
            "fedora-atomic needs an os_version such as {VERSION}, not {}",
            os.version()
        );
        ensure!(
            os.snippets.is_empty() && os.install_snippets.is_empty(),
            "fedora-atomic runs no Ignition; give this machine `replace: [snippets, install_snippets]`, and no snippets of its own"
        );
        ensure!(
            os.outbound.is_empty(),
            "fedora-atomic does not support proxy or trusted_cas; move them to a class that this machine is not in"
        );
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/-_.:".contains(letter);
        let disk = os.disk.as_deref().context(
            "fedora-atomic's kickstart cannot choose a disk; give this machine an install_disk, such as /dev/sda",
        )?;
        ensure!(
            disk.starts_with("/dev/") && disk.chars().all(is_plain),
            "a kickstart's install_disk must be a plain path under /dev"
        );
        Ok(())
    }

    fn trusted_certs_dir(&self) -> Option<&'static str> {
        Some("/etc/pki/tls/certs")
    }

    fn installed_config(&self, host: &Host<'_>, payload: Payload) -> Result<Config> {
        cloud_config::text(host, payload).map(Config::Generic)
    }

    fn installer(&self) -> Installer {
        Installer::Native(&ANACONDA)
    }
}

fn stage(host: &Host<'_>) -> (Boot, Config) {
    let (endpoint, folder) = (
        host.endpoint,
        format!("/assets/fedora/{}", host.os.version()),
    );
    let boot = Boot {
        kernel: format!("{folder}/vmlinuz"),
        initrd: format!("{folder}/initrd.img"),
        arguments: vec![
            format!("inst.repo={endpoint}{folder}/Server/x86_64/os/"),
            format!("inst.ks={endpoint}/generic?mac={}", host.mac),
            "inst.text".to_owned(),
        ],
    };
    (boot, Config::Generic(kickstart::text(host, &folder)))
}
