//! Downloads the programs that the settings name, and finds the installed files that they replace.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_base::fetch::{Fetcher, Location, Route, web_url};
use glowplug_base::hash::{check_hash, sha256_of};
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::Source;

use super::{archive, prefetch};
use crate::host::Host;
use crate::options::Options;
use crate::root::Root;
use crate::settings::NodeSettings;
use crate::settings::downloads::{Download, INSTALLED_PATH, Program};

pub const ETCD_PATH: &str = "/opt/bin/etcd";
const MAX_DOWNLOAD_BYTES: u64 = 1 << 30;
const ETCD_PROGRAMS: [&str; 3] = ["etcd", "etcdctl", "etcdutl"];

/// A staged file, and the installed file that it will replace.
pub struct Replacement {
    pub staged: PathBuf,
    /// The path on the node, without any `--root` prefix.
    pub target: PathBuf,
}

pub struct Staged {
    pub program: Program,
    pub cache_path: String,
    /// The files that differ from the installed ones.
    pub files: Vec<Replacement>,
}

/// Maps each installed program to the cache path of the download that it came from.
pub fn installed(root: &Root) -> BTreeMap<String, String> {
    let record = root.read(INSTALLED_PATH).unwrap_or_default();
    serde_json::from_slice(&record).unwrap_or_default()
}

/// Names the programs that are known to have drifted from the settings.
pub fn outdated(settings: &NodeSettings, root: &Root) -> Vec<String> {
    let installed = installed(root);
    let differs = |download: &&Download| {
        installed
            .get(download.program.key())
            .is_some_and(|old| *old != download.cache_path)
    };
    let outdated = settings.downloads_for_role().filter(differs);
    outdated
        .map(|download| download.program.key().to_owned())
        .collect()
}

/// Lists the downloads that are not known to be installed. A program that glowplug did not install,
/// such as Typhoon's kubelet, is left alone.
pub fn wanted<'a>(settings: &'a NodeSettings, root: &Root) -> Vec<&'a Download> {
    let installed = installed(root);
    let is_managed = |download: &&Download| {
        let path = match download.program {
            Program::Etcd => ETCD_PATH,
            Program::Kubelet | Program::Cni => Program::Kubelet.destination().0,
        };
        root.path(path).is_ok_and(|path| path.exists())
    };
    let managed = settings.downloads_for_role().filter(is_managed);
    managed
        .filter(|download| installed.get(download.program.key()) != Some(&download.cache_path))
        .collect()
}

/// Downloads `source` to `path`. The file appears there only if its digest matches.
pub fn fetch(source: &Source, path: &Path, options: &Options) -> Result<()> {
    let prefetched = prefetch::path_of(source, &options.root)?;
    if File::open(&prefetched).is_ok_and(|file| check_hash(file, &source.hash).is_ok()) {
        return files::copy(&prefetched, path, 0o700, None);
    }
    download(
        &source.url,
        Some(&source.hash),
        path,
        0o700,
        options.timeout,
    )
}

pub fn download(
    url: &str,
    hash: Option<&str>,
    path: &Path,
    mode: u32,
    timeout: Duration,
) -> Result<()> {
    let location = Location::Url(web_url(url)?);
    info!("fetching {location}");
    let stream = Fetcher::new(timeout, Route::Environment, &[])?.open(&location)?;
    let part = path.with_added_extension("part");
    TemporaryFile::from_reader(&part, stream.reader.take(MAX_DOWNLOAD_BYTES), 0o600, None)?
        .publish_unsynced()?;
    if let Some(hash) = hash {
        let checked = check_hash(File::open(&part)?, hash).with_context(|| location.to_string());
        checked.inspect_err(|_| drop(std::fs::remove_file(&part)))?;
    }
    std::fs::set_permissions(&part, std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    Ok(std::fs::rename(&part, path)?)
}

/// Prefers the server's cache, whose sources are keyed by their paths in it.
pub fn source_of(
    download: &Download,
    cached: &BTreeMap<String, Source>,
    options: &Options,
) -> Result<Source> {
    Ok(match cached.get(&download.cache_path) {
        Some(source) => source.clone(),
        None => Source {
            url: download.url.to_string(),
            hash: download.hash(&Fetcher::new(options.timeout, Route::Environment, &[])?)?,
        },
    })
}

pub fn stage(
    download: &Download,
    cached: &BTreeMap<String, Source>,
    folder: &Path,
    options: &Options,
) -> Result<Staged> {
    let source = source_of(download, cached, options)?;
    let path = folder.join(download.program.key());
    fetch(&source, &path, options)?;
    let unpacked = match download.program {
        Program::Kubelet => vec![(path, download.program.destination().0.into())],
        Program::Cni => unpack(&path, "/opt/cni/bin", 0)?,
        Program::Etcd => {
            let mut unpacked = unpack(&path, "/opt/bin", 1)?;
            unpacked.retain(|(path, _)| ETCD_PROGRAMS.contains(&&*files::name_of(path)));
            let has = |name| unpacked.iter().any(|(path, _)| path.ends_with(name));
            ensure!(
                has("etcd") && has("etcdctl"),
                "the archive lacks FOLDER/etcd or FOLDER/etcdctl"
            );
            unpacked
        }
    };
    Ok(Staged {
        program: download.program,
        cache_path: download.cache_path.clone(),
        files: unpacked
            .into_iter()
            .filter_map(|(staged, target)| replacement(staged, target, &options.root))
            .collect(),
    })
}

/// Returns `None` if the staged file is identical to the installed one.
pub fn replacement(staged: PathBuf, target: PathBuf, root: &Root) -> Option<Replacement> {
    let installed = root
        .path(&target)
        .ok()
        .and_then(|path| sha256_of(&path).ok());
    (sha256_of(&staged).ok() != installed).then_some(Replacement { staged, target })
}

/// Unpacks the files that lie `depth` folders deep in an archive. Returns the path of each, and the
/// path that it gets in the folder `target`.
fn unpack(download: &Path, target: &str, depth: usize) -> Result<Vec<(PathBuf, PathBuf)>> {
    let unpacked = archive::unpack(download, depth, &download.with_added_extension("d"))?;
    let with_target = |path: PathBuf| (path.clone(), Path::new(target).join(files::name_of(&path)));
    Ok(unpacked.into_iter().map(with_target).collect())
}

impl Staged {
    /// The replacement of the main program, or `None` if at most its helper programs change.
    pub fn main_file(&self) -> Option<&Replacement> {
        let mut files = self.files.iter();
        files.find(|file| file.target.ends_with(self.program.key()))
    }

    /// Returns the installed version and the new version, if the main program changes.
    pub fn versions(&self, host: &dyn Host, root: &Root) -> Result<Option<(Version, Version)>> {
        let Some(Replacement { staged, target }) = self.main_file() else {
            return Ok(None);
        };
        let installed = host.program_version(&root.path(target)?)?;
        Ok(Some((installed, host.program_version(staged)?)))
    }
}
