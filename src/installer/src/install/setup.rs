//! Reads and checks everything that goes into the installed system, before the first write.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::files;
use glowplug_ignition::{MAX_CONFIG_BYTES, cloud_config};

use super::options::Install;
use super::{configs, node_agent};
use crate::disk::volume::Attributes;
use crate::os::addition::Change;
use crate::os::setup::Setup;

/// Drop-ins are one folder deep. A much greater depth means that a link leads back up the tree.
const MAX_UNIT_DEPTH: usize = 4;
const MAX_UNIT_BYTES: u64 = 1 << 20;

pub fn gather(fetcher: &Fetcher, install: &Install) -> Result<Setup> {
    let mut setup = Setup {
        kernel_arguments: install.kernel_arguments.clone(),
        first_boot_arguments: install.first_boot_arguments.clone(),
        platform: install.platform.clone(),
        ..Setup::default()
    };
    if let Some(location) = &install.ignition {
        let (bytes, config) =
            configs::installed(fetcher, location, install).context("the Ignition config")?;
        (setup.ignition, setup.config) = (Some(bytes), config);
    }
    add_network(install, &mut setup);
    let token = install.enrolment_token.clone();
    (setup.files).extend(token.map(|token| (glowplug_agent::TOKEN_PATH.to_owned(), token, 0o600)));
    node_agent::add(fetcher, install, &mut setup)?;
    // Any other install from a shell leaves the system's defaults as its own installer does.
    setup.asks_dhcp_by_mac = install.is_unattended || setup.binary.is_some();
    if let Some(location) = &install.cloud_config {
        let bytes = fetcher
            .read(location, MAX_CONFIG_BYTES)
            .context("the cloud-config")?;
        let config =
            cloud_config::check(&bytes).with_context(|| format!("the cloud-config {location}"))?;
        setup.user_data = Some(config.to_vec());
    }
    if install.copy_network {
        let [from, to] = install.source.release.system.network_folders();
        ensure!(
            !files::entries(Path::new(from)).is_empty(),
            "-n: there are no network units in {from} to copy; leave -n out"
        );
        copy_units(Path::new(from), Path::new(to), 0, &mut setup).context("-n")?;
    }
    Ok(setup)
}

/// Passes on the network that PID 1 was told to set up, including its host name.
fn add_network(install: &Install, setup: &mut Setup) {
    const HOST_NAME_PATH: &str = "/etc/hostname";
    let network = &install.network;
    setup.network = network.clone();
    let name = network
        .plan
        .host_name
        .as_ref()
        .filter(|_| setup.config.file(HOST_NAME_PATH).is_none());
    let file = |name| {
        (
            HOST_NAME_PATH.to_owned(),
            format!("{name}\n").into_bytes(),
            0o644,
        )
    };
    setup.files.extend(name.map(file));
}

fn copy_units(from: &Path, to: &Path, depth: usize, setup: &mut Setup) -> Result<()> {
    ensure!(
        depth <= MAX_UNIT_DEPTH,
        "{} is more than {MAX_UNIT_DEPTH} folders deep; is there a loop of links?",
        from.display()
    );
    for source in files::entries(from) {
        let metadata =
            fs::metadata(&source).with_context(|| format!("reading {}", source.display()))?;
        let path = to.join(source.file_name().unwrap_or_default());
        let source_attributes = Attributes {
            mode: metadata.mode() & 0o7777,
            user: metadata.uid(),
            group: metadata.gid(),
            modified: metadata.modified().ok(),
        };
        let (change, attributes) = if metadata.is_dir() {
            (Change::Folder, source_attributes)
        } else if metadata.is_file() {
            (
                Change::Create(files::read(&source, MAX_UNIT_BYTES)?),
                source_attributes,
            )
        } else {
            // A link to /dev/null masks a unit, and so does an empty file.
            (Change::Create(Vec::new()), Attributes::root(0o644))
        };
        setup.copied_units.push((path.clone(), change, attributes));
        if metadata.is_dir() {
            copy_units(&source, &path, depth + 1, setup)?;
        }
    }
    Ok(())
}
