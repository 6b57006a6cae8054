//! `-D` saves a release's image and signature. Neither gets its final name until the image is
//! verified.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files::{self, TemporaryFile};

use super::options::Source;
use super::progress::Progress;
use crate::image::signature::{MAX_SIGNATURE_BYTES, UncheckedSignatures};
use crate::image::trust::{self, Trusted};

/// flatcar-install saves its files with a umask of 077.
const MODE: u32 = 0o600;

pub struct Download<'a> {
    fetcher: &'a Fetcher,
    pub location: Location,
    pub path: PathBuf,
    signature: Vec<u8>,
    trusted: Trusted,
    /// Saving the publisher's key under this name lets `-f` verify the image with no network.
    key_name: Option<&'static str>,
}

/// A verified image that is still in a temporary file.
pub struct Fetched<'a>(Download<'a>, TemporaryFile);

impl<'a> Download<'a> {
    pub fn plan(fetcher: &'a Fetcher, source: &Source, folder: &Path) -> Result<Self> {
        let image = source.release.clone().find_image(fetcher, None)?;
        let (location, publisher) = (image.location, image.release.system.publisher());
        let hint = image.release.system.release_options_hint();
        let signature = match image.fetched_signature {
            Some(signature) => signature,
            None => fetcher
                .read(&image.signature, MAX_SIGNATURE_BYTES)
                .with_context(|| format!("the signature ({hint})"))?,
        };
        let claim =
            UncheckedSignatures::parse(&signature).with_context(|| image.signature.to_string())?;
        let mut trusted = trust::find(fetcher, &claim, &location, source.key.as_ref(), publisher)?;
        trusted.signature = trusted.signature.with_digest(image.digest);
        let path = folder.join(location.file_name());
        Ok(Self {
            fetcher,
            location,
            path,
            signature,
            trusted,
            key_name: publisher
                .filter(|_| source.key.is_none())
                .and_then(|publisher| Some(publisher.pin()?.key_file_name)),
        })
    }

    pub fn fetch(self) -> Result<Fetched<'a>> {
        let mut stream = self.fetcher.open(&self.location)?;
        let mut temporary = TemporaryFile::new(&self.path, MODE)?;
        let mut verifier = self.trusted.signature.verifier()?;
        let mut buffer = vec![0; 1 << 20];
        Progress::show("downloading", stream.len, None, |progress| {
            while let count @ 1.. = stream.reader.read(&mut buffer)? {
                verifier.update(&buffer[..count]);
                temporary.write(&buffer[..count])?;
                progress.read.fetch_add(count as u64, Relaxed);
            }
            Ok(())
        })?;
        verifier.finish()?;
        Ok(Fetched(self, temporary))
    }
}

impl Fetched<'_> {
    pub fn save(self) -> Result<PathBuf> {
        let Self(download, temporary) = self;
        if let Some(name) = download.key_name {
            files::replace(
                &download.path.with_file_name(name),
                &download.trusted.key_file,
                MODE,
            )?;
        }
        // The signature is saved first, because an image without one beside it would be installed
        // unverified.
        files::replace(
            &download.path.with_added_extension("sig"),
            &download.signature,
            MODE,
        )?;
        temporary.publish()?;
        Ok(download.path)
    }
}
