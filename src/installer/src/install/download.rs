//! `-D`: saves a release's image with its signature, each under its name only once verified.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files::{self, TemporaryFile};

use super::options::Source;
use super::progress::Progress;
use crate::image::signature::{Claim, MAX_SIGNATURE_BYTES};
use crate::image::trust::{self, Trusted};

/// The script saves with its umask of 077.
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

/// A verified image that is yet to get its name.
pub struct Fetched<'a>(Download<'a>, TemporaryFile);

impl<'a> Download<'a> {
    pub fn plan(fetcher: &'a Fetcher, source: &Source, folder: &Path) -> Result<Self> {
        let found = source.release.clone().find_image(fetcher, None)?;
        let (location, publisher) = (found.location, found.release.system.publisher());
        let signature = fetcher
            .read(&found.signature, MAX_SIGNATURE_BYTES)
            .context("the signature (check -V, -o and -b: the version, the OEM and the mirror)")?;
        let claim = Claim::parse(&signature).with_context(|| found.signature.to_string())?;
        let mut trusted = trust::find(fetcher, &claim, &location, source.key.as_ref(), publisher)?;
        trusted.seal = trusted.seal.with_digest(found.digest);
        let path = folder.join(location.file_name());
        Ok(Self {
            fetcher,
            location,
            path,
            signature,
            trusted,
            key_name: publisher
                .filter(|_| source.key.is_none())
                .and_then(|it| Some(it.pin()?.key_file_name)),
        })
    }

    pub fn fetch(self) -> Result<Fetched<'a>> {
        let mut stream = self.fetcher.open(&self.location)?;
        let mut draft = TemporaryFile::new(&self.path, MODE)?;
        let mut verifier = self.trusted.seal.verifier()?;
        let mut buffer = vec![0; 1 << 20];
        Progress::show("downloading", stream.len, None, |progress| {
            while let count @ 1.. = stream.reader.read(&mut buffer)? {
                verifier.update(&buffer[..count]);
                draft.write(&buffer[..count])?;
                progress.read.fetch_add(count as u64, Relaxed);
            }
            Ok(())
        })?;
        verifier.finish()?;
        Ok(Fetched(self, draft))
    }
}

impl Fetched<'_> {
    pub fn save(self) -> Result<PathBuf> {
        let Self(download, draft) = self;
        if let Some(name) = download.key_name {
            files::replace(
                &download.path.with_file_name(name),
                &download.trusted.key_file,
                MODE,
            )?;
        }
        // An image with no signature beside it would be installed unchecked, so that goes first.
        files::replace(
            &download.path.with_added_extension("sig"),
            &download.signature,
            MODE,
        )?;
        draft.publish()?;
        Ok(download.path)
    }
}
