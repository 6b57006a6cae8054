//! Fills the asset cache of Matchbox or glowplug-server.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_agent::settings::downloads::{self, Download, MAX_SUMS_BYTES};
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{self, Fetcher, Location};
use glowplug_base::hash::{sha256, sha256_of};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::{files, wait};
use glowplug_base::text;
use glowplug_installer::image::signature::{MAX_SIGNATURE_BYTES, UncheckedSignatures};
use glowplug_installer::image::trust::{self, Publisher};
use glowplug_installer::media::boot_folder::BINARY;
use glowplug_installer::os;
use glowplug_installer::os::provisioner::{
    CachedRelease, Installer, Netboot, ReleaseFileRole, VersionLink,
};
use glowplug_installer::os::release::{CURRENT, ReleaseArgs};

pub use super::cache::Cancellation;
use super::cache::{Asset, Proof, Reservation, partial_path};
use super::cluster_file::{Cluster, Machine};
use super::glowplug_files::GlowplugFiles;
use super::machine::running_system;

/// Beside each program in the cache is a file with this extension, against which nodes check it.
pub const CHECKSUM_EXTENSION: &str = "sha256";
const MAX_BOOT_FILE_BYTES: u64 = 1 << 30;
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const ONE_CURRENT: &str =
    "the cache has one `current` for all channels; give each channel's machines an os_version";

pub struct WantedRelease {
    netboot: &'static Netboot,
    args: ReleaseArgs,
    folder: &'static str,
    /// Whether the live image's files are required. Some releases lack them, and most machines boot
    /// glowplug's own files instead.
    needs_live_files: bool,
}

/// The files with which a running machine moves to another release.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct WantedUpdate {
    /// The URL or the folder that `paths` are relative to.
    base: String,
    folder: &'static str,
    paths: Vec<String>,
    has_checksums: bool,
}

#[derive(Default)]
pub struct Wanted {
    /// There is one release for each image. All releases share one mirror and one signing key.
    pub releases: Vec<WantedRelease>,
    pub key: Option<Location>,
    pub downloads: Vec<Download>,
    pub updates: BTreeSet<WantedUpdate>,
    pub glowplug_files: Option<GlowplugFiles>,
}

/// A release or a download that can be fetched independently of the others.
pub struct Part {
    /// The part's name. Parts with the same files have the same name.
    pub name: String,
    /// Distinguishes two sources of the same files, such as two URLs. The text may contain a login.
    pub origin: String,
    /// The path prefix of the part's files, relative to the cache folder.
    pub prefix: String,
    pub wanted: Wanted,
}

/// Returns the file that records a complete download of a part. With it, the server serves the part
/// even while it cannot reach the mirror.
fn completion_marker(cache: &Path, part_name: &str) -> PathBuf {
    cache.join(".whole").join(sha256(part_name.as_bytes()))
}

impl Part {
    pub fn is_in(&self, cache: &Path) -> bool {
        completion_marker(cache, &self.name).exists()
    }

    pub fn mark_complete(&self, cache: &Path) -> Result<()> {
        files::refresh(
            &completion_marker(cache, &self.name),
            self.name.as_bytes(),
            0o644,
        )
    }
}

pub fn forget_part(cache: &Path, part_name: &str) -> Result<()> {
    files::remove_if_present(&completion_marker(cache, part_name))
}

/// Removes a large file, with its signature, its checksum and any partial download.
pub fn remove_asset(path: &Path) -> Result<()> {
    let companions =
        ["sig", CHECKSUM_EXTENSION].map(|extension| path.with_added_extension(extension));
    let paths = [path.to_owned(), partial_path(path)]
        .into_iter()
        .chain(companions);
    paths
        .into_iter()
        .try_for_each(|path| files::remove_if_present(&path))
}

impl Wanted {
    /// Splits the releases and downloads into parts. glowplug's own files are left out.
    pub fn into_parts(self) -> Vec<Part> {
        let releases = self.releases.into_iter().map(|release| {
            let (args, folder) = (&release.args, release.folder);
            let version = args
                .os_version
                .as_deref()
                .filter(|version| !version.starts_with(CURRENT));
            let live = release.needs_live_files.then(|| "live".to_owned());
            let words = [&args.channel, &args.os_version, &args.oem, &live];
            Part {
                name: words
                    .into_iter()
                    .flatten()
                    .fold(folder.to_owned(), |name, word| name + " " + word),
                origin: args.base_url.clone().unwrap_or_default(),
                prefix: format!(
                    "{folder}/{}",
                    version
                        .map(release.netboot.cache_prefix)
                        .unwrap_or_default()
                ),
                wanted: Self {
                    releases: vec![release],
                    key: self.key.clone(),
                    ..Self::default()
                },
            }
        });
        let downloads = self.downloads.into_iter().map(|download| Part {
            name: download.cache_path.clone(),
            origin: match &download.checksum {
                downloads::Checksum::Hash(hash) => format!("{} {hash}", download.url),
                downloads::Checksum::Published(sums) => format!("{} {sums}", download.url),
            },
            prefix: download.cache_path.clone(),
            wanted: Self {
                downloads: vec![download],
                ..Self::default()
            },
        });
        let updates = self.updates.into_iter().map(|update| Part {
            name: format!("{}/{}", update.folder, update.paths.join(" ")),
            origin: update.base.clone(),
            prefix: format!("{}/{}", update.folder, update.paths[0]),
            wanted: Self {
                updates: [update].into(),
                ..Self::default()
            },
        });
        releases.chain(downloads).chain(updates).collect()
    }

    /// Adds what the machine needs to move to its release, if it gets that from the cache.
    pub fn add_update(&mut self, machine: &Machine, base_url: &Option<String>) {
        let os = &machine.provisioning.os;
        let is_cached = running_system::release(machine).is_some_and(|new| !new.cached.is_empty());
        let Some(netboot) = os.provisioner.netboot().filter(|_| is_cached) else {
            return;
        };
        let mirror = (base_url.as_ref()).map(|url| mirror_for(url, netboot, os.architecture));
        self.updates.insert(WantedUpdate {
            base: mirror.unwrap_or_else(|| (netboot.updates.upstream)(os.architecture)),
            folder: (netboot.cache_folder)(os.architecture),
            paths: (netboot.updates.paths)(os),
            has_checksums: netboot.updates.have_checksums,
        });
    }

    pub fn add_release(&mut self, args: ReleaseArgs) -> Result<()> {
        let system = os::named(args.os.as_deref())?;
        if let Some(netboot) = os::netboot_of(system) {
            self.add(netboot, args, Architecture::default(), false);
        }
        Ok(())
    }

    fn add(
        &mut self,
        netboot: &'static Netboot,
        mut args: ReleaseArgs,
        architecture: Architecture,
        needs_live_files: bool,
    ) {
        args.board = Some((netboot.board)(architecture).to_owned());
        args.base_url = (args.base_url).map(|url| mirror_for(&url, netboot, architecture));
        self.releases.push(WantedRelease {
            netboot,
            args,
            folder: (netboot.cache_folder)(architecture),
            needs_live_files,
        });
    }

    /// Adds the releases and downloads that the `chosen` machines need.
    pub fn add_cluster(
        &mut self,
        cluster: &Cluster,
        chosen: impl Fn(&Machine) -> bool,
        base_url: &Option<String>,
    ) {
        let machines = || cluster.machines.iter().filter(|machine| chosen(machine));
        let (mut releases, mut warnings) = (BTreeMap::new(), BTreeSet::new());
        for provisioning in machines().map(|machine| &machine.provisioning) {
            let (os, is_live) = (
                &provisioning.os,
                provisioning.boots_live_image && provisioning.os.is_cached,
            );
            let key = (
                os.provisioner.id(),
                os.architecture,
                os.channel,
                os.version(),
                &os.oem,
                is_live,
            );
            match os.provisioner.installer() {
                Installer::Glowplug(netboot) => _ = releases.insert(key, (netboot, provisioning)),
                Installer::Native(installer) => _ = warnings.insert(installer.mirror_warning),
            }
        }
        for ((.., needs_live_files), (netboot, provisioning)) in releases {
            let mut args = provisioning.release();
            args.base_url = base_url.clone();
            self.add(
                netboot,
                args,
                provisioning.os.architecture,
                needs_live_files,
            );
        }
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let mut seen = BTreeSet::new();
        for machine in machines() {
            let downloads = cluster.downloads_of(machine);
            let new = downloads.filter(|download| {
                seen.insert((download.cache_path.clone(), download.url.clone()))
            });
            self.downloads.extend(new);
        }
    }
}

fn mirror_for(url: &str, netboot: &Netboot, architecture: Architecture) -> String {
    (netboot.mirror_url)(&cache_url_for_system(url, netboot), architecture)
}

/// Adjusts a URL that points into another asset cache, so that it names this system's folder. The
/// systems' folders are siblings there, so one URL serves a cluster with several systems.
fn cache_url_for_system(url: &str, netboot: &Netboot) -> String {
    let folder = |netboot: &Netboot| (netboot.cache_folder)(Architecture::default());
    match url.trim_end_matches('/').rsplit_once('/') {
        Some((assets, last)) if os::netboots().any(|other| folder(other) == last) => {
            format!("{assets}/{}", folder(netboot))
        }
        _ => url.to_owned(),
    }
}

#[derive(Default)]
struct MirrorPlan {
    assets: BTreeMap<PathBuf, Asset>,
    /// The contents and modes of small files that are already in memory.
    copies: BTreeMap<PathBuf, (Vec<u8>, u32)>,
    /// The symlinks, such as `current`, and the versions that they point to.
    links: BTreeMap<PathBuf, VersionLink>,
}

/// Fills the cache, and returns a status line for each large file.
pub fn run(fetcher: &Fetcher, wanted: &Wanted, folder: &Path) -> Result<Vec<String>, Failure> {
    let plan = MirrorPlan::make(fetcher, wanted, folder).map_err(Refused)?;
    let _lock = super::lock_folder(folder).map_err(Refused)?;
    plan.apply(fetcher, &Cancellation::default())
        .map_err(Failed)
}

/// Works like `run` for one part, but lets other threads fetch other parts at the same time. Returns
/// the paths of its large files, relative to `folder`, and tells `before` of them before any download.
pub fn fetch_part(
    fetcher: &Fetcher,
    part: &Part,
    folder: &Path,
    cancellation: &Cancellation,
    before: impl FnOnce(&BTreeSet<PathBuf>) -> Result<()>,
) -> Result<BTreeSet<PathBuf>> {
    for download in &part.wanted.downloads {
        add_missing_checksum(download, folder)?;
    }
    let plan = MirrorPlan::make(fetcher, &part.wanted, folder)?;
    let shared_lock =
        File::open(folder).with_context(|| format!("opening {}", folder.display()))?;
    ensure!(
        wait::until(LOCK_TIMEOUT, || shared_lock.try_lock_shared().is_ok()),
        "{} is in use by another process, perhaps glowplug mirror; let that one finish",
        folder.display()
    );
    let relative = |path: &PathBuf| Some(path.strip_prefix(folder).ok()?.to_owned());
    let paths = plan.assets.keys().filter_map(relative).collect();
    before(&paths)?;
    plan.apply(fetcher, cancellation).map(|_| paths)
}

/// Returns the path and the contents of the checksum file for `path`, as `sha256sum` writes it.
fn checksum_file(path: &Path, hash: &str) -> (PathBuf, Vec<u8>) {
    let (digits, name) = (hash.trim_start_matches("sha256-"), files::name_of(path));
    let line = format!("{digits}  {name}\n");
    (path.with_added_extension(CHECKSUM_EXTENSION), line.into())
}

/// Writes the checksum file of a cached download that lacks one, without asking its publisher, whom
/// the server may no longer reach. A file gets its name in the cache only once it is verified.
fn add_missing_checksum(download: &Download, folder: &Path) -> Result<()> {
    let path = folder.join(&download.cache_path);
    let is_needed = matches!(download.checksum, downloads::Checksum::Published(_));
    if is_needed && path.exists() && !path.with_added_extension(CHECKSUM_EXTENSION).exists() {
        let (path, line) = checksum_file(&path, &sha256_of(&path)?);
        files::refresh(&path, &line, 0o644)?;
    }
    Ok(())
}

impl MirrorPlan {
    fn make(fetcher: &Fetcher, wanted: &Wanted, folder: &Path) -> Result<Self> {
        let mut plan = Self::default();
        if let Some(glowplug_files) = &wanted.glowplug_files {
            plan.add_glowplug_files(glowplug_files, folder)?;
        }
        for release in &wanted.releases {
            plan.add_release(
                fetcher,
                release,
                wanted.key.as_ref(),
                &folder.join(release.folder),
            )?;
        }
        for download in &wanted.downloads {
            plan.add_download(fetcher, download, folder)
                .with_context(|| format!("the download {}", download.program.key()))?;
        }
        for update in &wanted.updates {
            plan.add_update(fetcher, update, &folder.join(update.folder))?;
        }
        Ok(plan)
    }

    /// The updater checks each payload's signature itself, with a key that only the machine has.
    fn add_update(&mut self, fetcher: &Fetcher, update: &WantedUpdate, cache: &Path) -> Result<()> {
        let base: Location = update.base.parse()?;
        for (index, name) in update.paths.iter().enumerate() {
            let locate = |name: &str| {
                name.split('/')
                    .fold(base.clone(), |at, step| at.child(step))
            };
            let (source, path) = (locate(name), cache.join(name));
            if !update.has_checksums {
                let list = fetcher.read(&source, MAX_SUMS_BYTES)?;
                self.copies.insert(path, (list, 0o644));
                continue;
            }
            let listing = locate(&format!("{name}.{CHECKSUM_EXTENSION}"));
            let sums = match fetcher.read(&listing, MAX_SUMS_BYTES) {
                Err(error) if index > 0 && fetch::is_not_found(&error) => continue,
                sums => sums?,
            };
            let hash = downloads::published_hash(text::decode(&sums)?, &source.file_name())
                .with_context(|| format!("{listing} has no checksum"))?;
            self.add_checksum(&path, &hash);
            self.add_asset(Asset {
                source,
                path,
                proof: Proof::Hash(hash),
                is_needed: true,
            });
        }
        Ok(())
    }

    fn add_glowplug_files(&mut self, glowplug_files: &GlowplugFiles, folder: &Path) -> Result<()> {
        for (cache_path, source, mode) in glowplug_files.assets() {
            let bytes = files::read(&source, MAX_BOOT_FILE_BYTES)?;
            let path = folder.join(cache_path);
            if path.ends_with(BINARY) {
                self.add_checksum(&path, &sha256(&bytes));
            }
            self.copies.insert(path, (bytes, mode));
        }
        Ok(())
    }

    fn add_checksum(&mut self, path: &Path, hash: &str) {
        let (path, line) = checksum_file(path, hash);
        self.copies.insert(path, (line, 0o644));
    }

    fn add_release(
        &mut self,
        fetcher: &Fetcher,
        wanted: &WantedRelease,
        key: Option<&Location>,
        cache: &Path,
    ) -> Result<()> {
        let (netboot, system) = (wanted.netboot, wanted.netboot.system);
        let release = system.choose_release(&wanted.args, &|_| String::new())?;
        let CachedRelease {
            files,
            listings,
            link,
        } = (netboot.cached)(fetcher, &release)?;
        link.map_or(Ok(()), |link| self.add_link(cache, link))?;
        for (path, bytes) in listings {
            self.copies.insert(cache.join(path), (bytes, 0o644));
        }
        for file in files {
            let (source, path, is_image) = (
                file.source,
                cache.join(file.path),
                file.role == ReleaseFileRole::Image,
            );
            let is_needed =
                is_image || (file.role == ReleaseFileRole::Live && wanted.needs_live_files);
            if let Some(asset) = self.assets.get_mut(&path) {
                asset.is_needed |= is_needed;
                continue;
            }
            let read = |location| {
                fetcher
                    .read_if_present(location, MAX_SIGNATURE_BYTES)
                    .transpose()
            };
            let Some(signature) = file.signatures.iter().find_map(read).transpose()? else {
                report_unsigned(&source, is_image, is_needed)?;
                continue;
            };
            let claim = UncheckedSignatures::parse(&signature)
                .with_context(|| source.signature().to_string())?;
            let trusted = trust::find(fetcher, &claim, &source, key, system.publisher())?;
            if let Some(pin) = system.publisher().and_then(Publisher::pin) {
                let path = path.with_file_name(pin.key_file_name);
                self.copies.insert(path, (trusted.key_file, 0o644));
            }
            let proof = Proof::Signed(trusted.signature.with_digest(file.digest).into(), signature);
            self.add_asset(Asset {
                source,
                path,
                proof,
                is_needed,
            });
        }
        Ok(())
    }

    fn add_asset(&mut self, asset: Asset) {
        self.assets.insert(asset.path.clone(), asset);
    }

    fn add_link(&mut self, cache: &Path, wanted: VersionLink) -> Result<()> {
        let (link, version) = (cache.join(&wanted.name), wanted.version.clone());
        check_link(&link, &wanted)?;
        let earlier = self.links.insert(link, wanted);
        ensure!(
            earlier.is_none_or(|earlier| earlier.version == version),
            ONE_CURRENT
        );
        Ok(())
    }

    fn add_download(
        &mut self,
        fetcher: &Fetcher,
        download: &Download,
        folder: &Path,
    ) -> Result<()> {
        let (path, hash) = (folder.join(&download.cache_path), download.hash(fetcher)?);
        if let downloads::Checksum::Published(_) = download.checksum {
            self.add_checksum(&path, &hash);
        }
        self.add_asset(Asset {
            source: Location::Url(download.url.clone()),
            path,
            proof: Proof::Hash(hash),
            is_needed: true,
        });
        Ok(())
    }

    fn apply(self, fetcher: &Fetcher, cancellation: &Cancellation) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for asset in self.assets.values() {
            match asset.ensure(fetcher, cancellation) {
                Err(error) if !asset.is_needed && fetch::is_not_found(&error) => {
                    warn!("{} is left out, as the mirror lacks it", asset.source)
                }
                fetched => lines.push(format!(
                    "{} {}",
                    if fetched? { "fetched" } else { "good   " },
                    asset.path.display()
                )),
            }
        }
        for (path, (bytes, mode)) in &self.copies {
            files::refresh(path, bytes, *mode)?;
        }
        // Links are updated last, so that `current` never points to an incomplete release.
        for (link, wanted) in &self.links {
            // Another thread may have created the link since the plan was made.
            let _reservation = Reservation::take(link)?;
            check_link(link, wanted)?;
            if link.read_link().ok().as_deref() != Some(wanted.version.as_ref()) {
                files::replace_link(link, wanted.version.as_ref())?;
            }
        }
        Ok(lines)
    }
}

/// Fails if the link may not be pointed at the wanted version.
fn check_link(link: &Path, wanted: &VersionLink) -> Result<()> {
    ensure!(
        link.is_symlink() || !link.exists(),
        "{} is a folder, but should be a link to the version; remove it",
        link.display()
    );
    let (channel, version) = (wanted.channel_part, wanted.version.as_str());
    let present = link
        .read_link()
        .map(|target| files::name_of(&target))
        .unwrap_or_default();
    ensure!(
        channel(&present).is_none_or(|present| Some(present) == channel(version)),
        "{} points to {present}, a version of another channel than {version}; {ONE_CURRENT}, or remove the link",
        link.display()
    );
    Ok(())
}

fn report_unsigned(source: &Location, is_image: bool, is_needed: bool) -> Result<()> {
    let advice = if is_image {
        "check the version, the OEM and -b"
    } else {
        "use installer: glowplug, or another version"
    };
    ensure!(
        !is_needed,
        "the signature {} is not found; {advice}",
        source.signature()
    );
    warn!("{source} is left out, as the mirror has no signature for it");
    Ok(())
}
