//! Finds a release's files on a mirror.

use anyhow::{Context, Result, bail, ensure};
use tracing::info;

use glowplug_base::fetch::{self, Fetcher};
use glowplug_base::text;

use super::listing;
use crate::os::release;
use crate::os::system::Release;

pub const VERSION_FILE: &str = "version.txt";
pub const MAX_VERSION_FILE_BYTES: u64 = 64 << 10;

/// Returns the release with `current` replaced by the version that it points to now.
pub fn resolve(fetcher: &Fetcher, mut release: Release) -> Result<Release> {
    ensure!(
        release.version != "lts",
        "lts is a channel, not a version; write -C lts"
    );
    if release.version != release::CURRENT {
        return Ok(release);
    }
    let location = release.file(VERSION_FILE);
    let bytes = fetcher.read(&location, MAX_VERSION_FILE_BYTES);
    // Matchbox's cache has no `current`, and its example profile names no version, because
    // flatcar-install defaults to the running Flatcar's version.
    if bytes.as_ref().is_err_and(fetch::is_not_found) {
        match &Vec::from_iter(listing::versions(fetcher, &release.base))[..] {
            [] => {}
            [only] => {
                info!("the mirror has no current version, and holds only {only}");
                return Ok(Release {
                    version: only.clone(),
                    ..release
                });
            }
            several => bail!(
                "{} has no current version; name one of {} with -V or glowplug.os-version=",
                release.base,
                text::excerpt(&several.join(", "))
            ),
        }
    }
    let bytes = bytes
        .context("looking up the current version (check -C, -B and -b, or name one with -V)")?;
    release.version = version_in(&bytes).with_context(|| location.to_string())?;
    info!("the current version is {}", release.version);
    Ok(release)
}

fn version_in(bytes: &[u8]) -> Result<String> {
    let version = text::assignment(text::decode(bytes)?, "FLATCAR_VERSION");
    release::checked_word(
        "version",
        version.context("it has no FLATCAR_VERSION line; name a version with -V")?,
    )
}

pub fn image_name(release: &Release) -> String {
    match &release.oem {
        Some(oem) => format!("flatcar_production_{oem}_image.bin.bz2"),
        None => "flatcar_production_image.bin.bz2".to_owned(),
    }
}
