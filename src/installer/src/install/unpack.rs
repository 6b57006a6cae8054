//! Makes one pass over the whole image, which hashes it, unpacks it, and checks it against the
//! planned partition table.

use std::io::Read;
use std::ops::ControlFlow;
use std::thread;

use anyhow::{Result, ensure};

use glowplug_base::text;

use super::hashing_reader::HashingReader;
use super::progress::Progress;
use super::source::Image;
use crate::image::decompress::decompress;
use crate::image::piece::{Damaged, Piece};

/// How far an image may be padded beyond its table's end, as for upload to a cloud.
const MAX_PADDING: u64 = 2 << 30;

/// Passes `body` everything between the image's primary and backup tables. Returns the image's
/// digest, or fails if the image is incomplete or is not the one that was signed.
pub fn run(
    image: &Image<'_>,
    reader: &mut (dyn Read + Send),
    progress: &Progress,
    body: impl FnMut(Piece<'_>) -> Result<()>,
) -> Result<Option<String>> {
    thread::scope(|scope| {
        let mut hashed = HashingReader::new(scope, image, reader, progress)?;
        unpack(image, &mut hashed, body)?;
        hashed.finish()
    })
}

/// Does what `run` does, for the pass before any write. If the image is damaged and its signature
/// is bad too, the signature error is reported.
pub fn verify(
    image: &Image<'_>,
    reader: &mut (dyn Read + Send),
    progress: &Progress,
    mut body: impl FnMut(Piece<'_>),
) -> Result<Option<String>> {
    thread::scope(|scope| {
        let mut hashed = HashingReader::new(scope, image, reader, progress)?;
        let unpacked = unpack(image, &mut hashed, |piece| {
            body(piece);
            Ok(())
        });
        match unpacked {
            Err(damage) if damage.is::<Damaged>() && image.signature.is_some() => {
                Err(hashed.finish().err().unwrap_or(damage))
            }
            other => other.and_then(|()| hashed.finish()),
        }
    })
}

fn unpack(
    image: &Image<'_>,
    input: &mut (dyn Read + Send),
    mut body: impl FnMut(Piece<'_>) -> Result<()>,
) -> Result<()> {
    let table = &image.table;
    let wanted = table.body();
    let mut head = Vec::new();
    let mut offset = 0;
    decompress(input, image.budget, &mut |piece| {
        let (in_head, rest) = piece.split_at(wanted.start.saturating_sub(offset));
        in_head.append_to(&mut head);
        let (in_body, _) = rest.split_at(wanted.end.saturating_sub(offset + in_head.len()));
        offset += piece.len();
        if offset > table.disk_size() + MAX_PADDING {
            return Err(Damaged(
                "it goes on far beyond the end that its partition table gives".into(),
            )
            .into());
        }
        body(in_body).map(ControlFlow::Continue)
    })?;
    if offset < table.disk_size() {
        let sizes = [offset, table.disk_size()].map(text::size);
        return Err(Damaged(format!(
            "it is truncated: it ends after {} of {}",
            sizes[0], sizes[1]
        ))
        .into());
    }
    // The table to be committed was read on an earlier pass, which the signature check did not
    // cover.
    ensure!(
        head == table.head(),
        "the image changed while it was being read; start again"
    );
    Ok(())
}
