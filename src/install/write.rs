//! Step 4: writes all but the image's tables, while downloading, hashing and unpacking it.

use anyhow::Result;
use tracing::info;

use super::clear::Cleared;
use super::progress::Progress;
use super::source::Image;
use super::unpack;
use crate::disk::target::Target;
use crate::disk::writer::{Journal, read_back, write_stream};
use crate::image::piece::Piece;

/// A disk that holds the whole of an image whose signature has passed.
pub struct Verified<'a> {
    target: &'a Target,
    pub digest: Option<String>,
}

impl<'a> Verified<'a> {
    pub fn target(&self) -> &'a Target {
        self.target
    }
}

pub fn run<'a>(
    cleared: Cleared<'a>,
    image: &mut Image<'_>,
    reads_back: bool,
) -> Result<Verified<'a>> {
    let target = cleared.target();
    let body = image.table.body();
    let mut reader = image.open()?;
    let (mut digest, journal) = (None, reads_back.then(Journal::default));
    Progress::show("writing", image.len, Some(body.clone()), |progress| {
        digest = write_stream(
            target,
            body.start,
            &progress.unpacked,
            journal.as_ref(),
            |writer| {
                unpack::run(image, &mut reader, progress, |piece| match piece {
                    Piece::Bytes([]) => Ok(()),
                    Piece::Bytes(bytes) => writer.write(bytes),
                    Piece::Run { byte, len } => writer.repeat(byte, len),
                })
            },
        )?;
        // The image's backup table would lie here, where an earlier install's may still.
        target.zero(body.end..image.table.disk_size())?;
        target.sync()
    })?;
    if image.seal.is_some() {
        info!("the signature is good");
    }
    if let Some(journal) = journal {
        Progress::show(
            "reading back",
            Some(body.end - body.start),
            None,
            |progress| read_back(target, journal, &progress.read),
        )?;
    }
    Ok(Verified { target, digest })
}
