//! Downloads what a turn needs while the machine waits for it. This only saves time: the turn
//! itself downloads whatever is missing, and reports any failure.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use glowplug_base::fetch::Proxies;
use glowplug_base::hash::sha256;
use glowplug_base::sys::{files, process};
use glowplug_cluster::protocol::Source;
use glowplug_cluster::turn::Upcoming;

use super::programs;
use crate::options::Options;
use crate::registries::{HOSTS_FOLDER, HOSTS_FOLDER_FOR_CTR};
use crate::root::Root;
use crate::{node_status, record};

const FOLDER: &str = "/var/lib/glowplug/prefetched";
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
const PULL_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns where a prefetched download is kept. It gets that name only once it is verified.
pub fn path_of(source: &Source, root: &Root) -> Result<PathBuf> {
    root.path(format!("{FOLDER}/{}", sha256(source.hash.as_bytes())))
}

pub fn clear(root: &Root) -> Result<()> {
    files::remove_folder(&root.path(FOLDER)?)
}

/// Starts the downloads in the background, so that the node goes on polling.
pub fn start(upcoming: Upcoming, options: Options) {
    let work = move || {
        if let Err(error) = download(&upcoming, &options) {
            warn!("downloading ahead of this machine's turn: {error:#}");
        }
        pull_images(&upcoming.images, &options.root);
    };
    let _ = std::thread::Builder::new().spawn(work);
}

fn download(upcoming: &Upcoming, options: &Options) -> Result<()> {
    let root = &options.root;
    let is_newer =
        node_status::glowplug_digest(root).is_some_and(|own| own != upcoming.glowplug.hash);
    let mut sources = Vec::from_iter(is_newer.then(|| upcoming.glowplug.clone()));
    let mut payloads = upcoming.cached.clone();
    // Settings for a newer glowplug may be unreadable here. All that is cached is then fetched.
    if let Ok(settings) = record::parse_settings(upcoming.settings.as_bytes(), root) {
        payloads.retain(|path, _| !path.starts_with("downloads/"));
        for download in programs::wanted(&settings, root) {
            sources.push(programs::source_of(download, &upcoming.cached, options)?);
        }
    }
    sources.extend(payloads.into_values());
    let paths = sources.iter().map(|source| path_of(source, root));
    let paths = paths.collect::<Result<BTreeSet<_>>>()?;
    for stale in files::entries(&root.path(FOLDER)?)
        .iter()
        .filter(|old| !paths.contains(*old))
    {
        std::fs::remove_file(stale)?;
    }
    for source in &sources {
        let path = path_of(source, root)?;
        if !path.exists() {
            programs::fetch(source, &path, options)?;
        }
    }
    Ok(())
}

/// Has containerd pull the images that it lacks. The kubelet retries any that fail here.
pub fn pull_images(images: &[String], root: &Root) {
    let ctr = |arguments: &[&str], timeout| {
        let mut command = Command::new("ctr");
        command
            .args(["--namespace", "k8s.io", "images"])
            .args(arguments);
        let proxies = Proxies::of_machine(|path| root.path(path))?;
        command.envs(proxies.iter().flat_map(Proxies::variables));
        process::run_for_stdout(&mut command, timeout)
    };
    let has_registries = !files::entries(HOSTS_FOLDER_FOR_CTR.as_ref()).is_empty();
    let hosts = if has_registries {
        HOSTS_FOLDER_FOR_CTR
    } else {
        HOSTS_FOLDER
    };
    for image in images.iter().filter(|_| root.is_live()) {
        let present = ctr(
            &["list", "--quiet", &format!("name=={image:?}")],
            LIST_TIMEOUT,
        );
        if present.is_ok_and(|names| names.is_empty()) {
            info!("pulling {image}");
            if let Err(error) = ctr(&["pull", "--hosts-dir", hosts, image], PULL_TIMEOUT) {
                return warn!("the kubelet must pull {image} itself: {error:#}");
            }
        }
    }
}
