//! Step 4: writes all of the image except its partition tables. Unless step 2 kept the unpacked
//! image, this also reads, hashes and unpacks it.

use std::io::Read;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::clear::Cleared;
use super::progress::Progress;
use super::source::Image;
use super::unpack;
use super::verify_first::{Checked, Unpacked};
use crate::disk::target::Target;
use crate::disk::writer::{Journal, Writer, read_back, write_stream};
use crate::image::piece::Piece;

/// Proof that the disk holds the whole image, and that the image passed its signature check.
pub struct Verified<'a> {
    target: &'a Target,
    pub digest: Option<String>,
}

impl<'a> Verified<'a> {
    pub fn target(&self) -> &'a Target {
        self.target
    }
}

enum Input {
    Packed(Box<dyn Read + Send>),
    Unpacked(Unpacked),
}

pub fn run<'a>(
    cleared: Cleared<'a>,
    checked: Checked,
    image: &mut Image<'_>,
    reads_back: bool,
) -> Result<Verified<'a>> {
    let target = cleared.target();
    let body = image.table.body();
    let journal = reads_back.then(Journal::default);
    let (len, input) = match checked.into_unpacked() {
        Some(unpacked) => (Some(unpacked.pieces.data_len), Input::Unpacked(unpacked)),
        None => (image.len, Input::Packed(image.open()?)),
    };
    let is_packed = matches!(input, Input::Packed(_));
    let digest = Progress::show("writing", len, Some(body.clone()), |progress| {
        let produce = |writer: &mut Writer| {
            let mut put = |piece: Piece<'_>| match piece {
                Piece::Bytes([]) => Ok(()),
                Piece::Bytes(bytes) => writer.write(bytes),
                Piece::Run { byte, len } => writer.repeat(byte, len),
            };
            match input {
                Input::Unpacked(Unpacked { pieces, digest }) => {
                    let replayed = pieces.replay(|piece| {
                        if let Piece::Bytes(_) = piece {
                            progress.read.fetch_add(piece.len(), Relaxed);
                        }
                        put(piece)
                    });
                    replayed.map(|()| digest)
                }
                Input::Packed(mut reader) => unpack::run(image, &mut reader, progress, put),
            }
        };
        let digest = write_stream(
            target,
            body.start,
            &progress.written,
            journal.as_ref(),
            produce,
        )?;
        // This range would hold the image's backup table, and may still hold that of an earlier
        // install.
        target.zero(body.end..image.table.disk_size().min(target.mark_range().start))?;
        target.sync().map(|()| digest)
    })?;
    if is_packed {
        image.note_verified();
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
