//! Finds a release's image, by its stream's file or by its name.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tracing::info;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::text;

use super::choice::UPSTREAM;
use super::version::NAME_START;
use crate::image::signature::{ListedDigest, MAX_SIGNATURE_BYTES};
use crate::os::release::{CURRENT, checked_word};
use crate::os::system::{Release, ReleaseImage};

const MAX_STREAM_BYTES: u64 = 4 << 20;

/// A stream's file, which lists only the newest release. Nobody signs it.
pub struct Stream {
    pub bytes: Vec<u8>,
    location: Location,
    version: String,
    /// This architecture's images for bare metal.
    formats: Value,
}

pub fn image(fetcher: &Fetcher, release: Release, sector_size: u64) -> Result<ReleaseImage> {
    // A cache is asked first, since a site that has one may reach nothing else.
    let cached = release
        .cache
        .as_ref()
        .filter(|_| release.version != CURRENT);
    if let Some(folder) = cached {
        let location = folder.child(&file_name(&release, sector_size));
        if is_signed(fetcher, &location)? {
            let base = folder.clone();
            let stream = Stream::read(
                fetcher,
                &Release {
                    base,
                    ..release.clone()
                },
            )?;
            let listed = stream.filter(|own| own.has_image(sector_size));
            let listed = listed
                .map(|own| own.image(&release, sector_size))
                .transpose()?;
            let digest = listed.and_then(|own| own.digest);
            return Ok(ReleaseImage {
                digest,
                ..at(release, location)
            });
        }
        info!(
            "the cache lacks {location}, so the image comes from {}",
            release.base
        );
    }
    let stream = Stream::read(fetcher, &release)?;
    locate(fetcher, release, stream.as_ref(), sector_size)
}

/// Without `stream`, the release is one that is named.
pub fn locate(
    fetcher: &Fetcher,
    mut release: Release,
    stream: Option<&Stream>,
    sector_size: u64,
) -> Result<ReleaseImage> {
    let listed = stream
        .map(|own| own.image(&release, sector_size))
        .transpose()?;
    release = listed.as_ref().map_or(release, |own| own.release.clone());
    let name = file_name(&release, sector_size);
    let steps = [
        "prod",
        "streams",
        &release.channel,
        "builds",
        &release.version,
        &release.board,
        &name,
    ];
    let in_builds = steps
        .iter()
        .fold(release.base.clone(), |folder, step| folder.child(step));
    if is_upstream(&release.base) {
        return Ok(listed.unwrap_or(at(release, in_builds)));
    }
    // A mirror's copy of the stream still names the places that it was copied from.
    let digest = listed.as_ref().and_then(|own| own.digest.clone());
    let own = |location| ReleaseImage {
        digest: digest.clone(),
        ..at(release.clone(), location)
    };
    let beside = release.base.child(&name);
    Ok(match listed {
        _ if is_signed(fetcher, &beside)? => own(beside),
        Some(listed) if listed.location == in_builds => listed,
        Some(listed) if !is_upstream(&listed.location) && !is_signed(fetcher, &in_builds)? => {
            listed
        }
        _ => own(in_builds),
    })
}

pub fn is_upstream(location: &Location) -> bool {
    let host = UPSTREAM.trim_start_matches("https://");
    matches!(location, Location::Url(url) if url.host_str() == Some(host))
}

fn is_signed(fetcher: &Fetcher, image: &Location) -> Result<bool> {
    Ok(fetcher
        .read_if_present(&image.signature(), MAX_SIGNATURE_BYTES)?
        .is_some())
}

fn at(release: Release, location: Location) -> ReleaseImage {
    ReleaseImage {
        release,
        signature: location.signature(),
        location,
        digest: None,
    }
}

pub fn file_name(Release { version, board, .. }: &Release, sector_size: u64) -> String {
    let platform = if sector_size == 4096 {
        "metal4k"
    } else {
        "metal"
    };
    format!("{NAME_START}{version}-{platform}.{board}.raw.xz")
}

impl Stream {
    /// None for a named version that the stream does not list.
    pub fn read(fetcher: &Fetcher, release: &Release) -> Result<Option<Self>> {
        let location = release
            .base
            .child("streams")
            .child(&format!("{}.json", release.channel));
        let is_current = release.version == CURRENT;
        let bytes = fetcher.read_if_present(&location, MAX_STREAM_BYTES);
        let Some(bytes) = bytes.context("looking up the stream")? else {
            ensure!(
                !is_current,
                "the stream {location} is missing (not found, 404); check -C and -b, or name a version with -V"
            );
            return Ok(None);
        };
        let context = format!("the stream {location}");
        let stream = Self::parse(bytes, location, &release.board).context(context)?;
        if is_current {
            info!("the current version is {}", stream.version);
        }
        Ok(Some(stream).filter(|own| is_current || own.version == release.version))
    }

    fn parse(bytes: Vec<u8>, location: Location, architecture: &str) -> Result<Self> {
        let whole = text::decode(&bytes).and_then(|text| Ok(serde_json::from_str::<Value>(text)?));
        let whole = whole.context("it is not JSON; check -b")?;
        let Some(all) = whole["architectures"].as_object() else {
            bail!("it lists no architectures, so it is no stream of Fedora CoreOS's; check -b");
        };
        let metal = all.get(architecture).map(|own| &own["artifacts"]["metal"]);
        let metal = metal.filter(|own| own.is_object()).with_context(|| {
            let listed = text::excerpt(&Vec::from_iter(all.keys().cloned()).join(", "));
            format!("it has no image for the architecture {architecture} (it lists: {listed}); use another stream or mirror")
        })?;
        Ok(Self {
            version: checked_word("release", metal["release"].as_str().unwrap_or_default())?,
            formats: metal["formats"].clone(),
            bytes,
            location,
        })
    }

    pub fn has_image(&self, sector_size: u64) -> bool {
        self.formats[format(sector_size)].is_object()
    }

    fn image(&self, release: &Release, sector_size: u64) -> Result<ReleaseImage> {
        let (format, list) = (format(sector_size), format!("the stream {}", self.location));
        ensure!(
            self.has_image(sector_size),
            "{list} has no {format} image, which a disk with {sector_size}-byte sectors needs; use another mirror or disk"
        );
        let field = |key: &str| {
            let text = self.formats[format]["disk"][key].as_str();
            text.with_context(|| {
                format!("{list} gives its {format} image no {key}; mend the mirror")
            })
        };
        let place = |key| {
            self.place(field(key)?)
                .with_context(|| format!("{list}: {key}"))
        };
        let sha256 = field("sha256")?.to_lowercase();
        ensure!(
            hex::decode(&sha256).is_ok_and(|own| own.len() == 32),
            "{list} gives its {format} image a sha256 that is no digest; mend the mirror"
        );
        Ok(ReleaseImage {
            release: Release {
                version: self.version.clone(),
                ..release.clone()
            },
            location: place("location")?,
            signature: place("signature")?,
            digest: Some(ListedDigest { sha256, list }),
        })
    }

    fn place(&self, written: &str) -> Result<Location> {
        match (&self.location, written.parse()?) {
            (_, url @ Location::Url(_)) => Ok(url),
            (Location::Path(own), Location::Path(path)) => {
                Ok(Location::Path(own.with_file_name("").join(path)))
            }
            (Location::Url(own), Location::Path(_)) => {
                let url = own.join(written)?;
                ensure!(
                    url.scheme() == own.scheme(),
                    "a stream from the network cannot name a local file"
                );
                Ok(Location::Url(url))
            }
        }
    }
}

fn format(sector_size: u64) -> &'static str {
    if sector_size == 4096 {
        "4k.raw.xz"
    } else {
        "raw.xz"
    }
}
