//! Finds a release's image, either in the stream's metadata or by its file name.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tracing::info;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::text;

use super::choice::UPSTREAM;
use super::version::FILE_NAME_PREFIX;
use crate::image::signature::{ListedDigest, MAX_SIGNATURE_BYTES};
use crate::os::release::{CURRENT, checked_word};
use crate::os::system::{Release, ReleaseImage};

const MAX_STREAM_BYTES: u64 = 4 << 20;

/// A stream's metadata file. It lists only the newest release, and is not signed.
pub struct Stream {
    pub bytes: Vec<u8>,
    location: Location,
    version: String,
    /// The bare-metal images for the chosen architecture, by format.
    formats: Value,
}

pub fn image(fetcher: &Fetcher, release: Release, sector_size: u64) -> Result<ReleaseImage> {
    // The cache is tried first, since a site that has a cache may be unable to reach anything else.
    if let Some(folder) = &release.cache {
        let location = folder.child(&file_name(&release, sector_size));
        if let Some(image) = signed_image(fetcher, &release, &location)? {
            let base = folder.clone();
            let stream = Stream::read(
                fetcher,
                &Release {
                    base,
                    ..release.clone()
                },
            )?;
            let listed = stream.filter(|stream| stream.has_image(sector_size));
            let listed = listed
                .map(|stream| stream.image(&release, sector_size))
                .transpose()?;
            let digest = listed.and_then(|image| image.digest);
            return Ok(ReleaseImage { digest, ..image });
        }
        info!(
            "the cache lacks {location}, so the image comes from {}",
            release.base
        );
    }
    let stream = Stream::read(fetcher, &release)?;
    locate(fetcher, release, stream.as_ref(), sector_size)
}

/// Finds the image on the mirror. If `stream` is `None`, `release` must name a specific version.
pub fn locate(
    fetcher: &Fetcher,
    mut release: Release,
    stream: Option<&Stream>,
    sector_size: u64,
) -> Result<ReleaseImage> {
    let listed = stream
        .map(|stream| stream.image(&release, sector_size))
        .transpose()?;
    release = listed
        .as_ref()
        .map_or(release, |image| image.release.clone());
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
        return Ok(listed.unwrap_or(ReleaseImage::at(release, in_builds)));
    }
    // A mirror's copy of the stream still has the URLs of the server that it was copied from, so
    // the mirror's own folders are tried before those URLs.
    let digest = listed.as_ref().and_then(|image| image.digest.clone());
    let with_digest = |image| ReleaseImage { digest, ..image };
    if let Some(image) = signed_image(fetcher, &release, &release.base.child(&name))? {
        return Ok(with_digest(image));
    }
    Ok(match listed {
        Some(listed) if listed.location == in_builds => listed,
        Some(listed) if !is_upstream(&listed.location) => {
            signed_image(fetcher, &release, &in_builds)?.map_or(listed, with_digest)
        }
        _ => with_digest(ReleaseImage::at(release, in_builds)),
    })
}

pub fn is_upstream(location: &Location) -> bool {
    let host = UPSTREAM.trim_start_matches("https://");
    matches!(location, Location::Url(url) if url.host_str() == Some(host))
}

/// Returns the image at `location` if there is a signature beside it.
fn signed_image(
    fetcher: &Fetcher,
    release: &Release,
    location: &Location,
) -> Result<Option<ReleaseImage>> {
    let mut image = ReleaseImage::at(release.clone(), location.clone());
    image.fetched_signature = fetcher.read_if_present(&image.signature, MAX_SIGNATURE_BYTES)?;
    Ok(image.fetched_signature.is_some().then_some(image))
}

pub fn file_name(Release { version, board, .. }: &Release, sector_size: u64) -> String {
    let platform = if sector_size == 4096 {
        "metal4k"
    } else {
        "metal"
    };
    format!("{FILE_NAME_PREFIX}{version}-{platform}.{board}.raw.xz")
}

impl Stream {
    /// Fetches the stream. Returns `None` if the release names a version that the stream does not
    /// list.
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
        Ok(Some(stream).filter(|stream| is_current || stream.version == release.version))
    }

    fn parse(bytes: Vec<u8>, location: Location, architecture: &str) -> Result<Self> {
        let document =
            text::decode(&bytes).and_then(|text| Ok(serde_json::from_str::<Value>(text)?));
        let document = document.context("it is not JSON; check -b")?;
        let Some(architectures) = document["architectures"].as_object() else {
            bail!("it lists no architectures, so it is not a Fedora CoreOS stream; check -b");
        };
        let metal = architectures
            .get(architecture)
            .map(|entry| &entry["artifacts"]["metal"]);
        let metal = metal.filter(|entry| entry.is_object()).with_context(|| {
            let listed = text::excerpt(&Vec::from_iter(architectures.keys().cloned()).join(", "));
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
                format!("{list} gives its {format} image no {key}; fix the mirror")
            })
        };
        let resolve_location = |key| {
            self.resolve_location(field(key)?)
                .with_context(|| format!("{list}: {key}"))
        };
        let sha256 = field("sha256")?.to_lowercase();
        ensure!(
            hex::decode(&sha256).is_ok_and(|bytes| bytes.len() == 32),
            "{list} gives its {format} image a sha256 that is not a valid digest; fix the mirror"
        );
        Ok(ReleaseImage {
            release: Release {
                version: self.version.clone(),
                ..release.clone()
            },
            location: resolve_location("location")?,
            signature: resolve_location("signature")?,
            fetched_signature: None,
            digest: Some(ListedDigest { sha256, list }),
        })
    }

    fn resolve_location(&self, reference: &str) -> Result<Location> {
        match (&self.location, reference.parse()?) {
            (_, url @ Location::Url(_)) => Ok(url),
            (Location::Path(base), Location::Path(path)) => {
                Ok(Location::Path(base.with_file_name("").join(path)))
            }
            (Location::Url(base), Location::Path(_)) => {
                let url = base.join(reference)?;
                ensure!(
                    url.scheme() == base.scheme(),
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
