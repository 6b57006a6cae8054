//! The output that decoders pass to the code that writes the image.

use std::fmt;
use std::ops::ControlFlow;

use anyhow::Result;

/// The next part of an image. Runs are not expanded, so that a disk can zero a range by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Bytes(&'a [u8]),
    Run { byte: u8, len: u64 },
}

impl<'a> Piece<'a> {
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        match *self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Run { len, .. } => len,
        }
    }

    /// Splits the piece after `count` bytes, or at its end if it is shorter.
    pub fn split_at(self, count: u64) -> (Piece<'a>, Piece<'a>) {
        let count = count.min(self.len());
        match self {
            Self::Bytes(bytes) => {
                let (first, rest) = bytes.split_at(count as usize);
                (Self::Bytes(first), Self::Bytes(rest))
            }
            Self::Run { byte, len } => (
                Self::Run { byte, len: count },
                Self::Run {
                    byte,
                    len: len - count,
                },
            ),
        }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        match self {
            Self::Bytes(more) => bytes.extend_from_slice(more),
            Self::Run { byte, len } => bytes.resize(bytes.len() + len as usize, byte),
        }
    }
}

/// Receives an image's pieces in order, and can stop the decoder early.
pub type Sink<'a> = dyn FnMut(Piece<'_>) -> Result<ControlFlow<()>> + 'a;

/// An error caused by the image's contents, rather than by the network or the disk.
#[derive(Debug)]
pub struct Damaged(pub String);

impl fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "the image is damaged or corrupt ({}); fetch it again, or repair the mirror",
            self.0
        )
    }
}

impl std::error::Error for Damaged {}

/// Whether every byte is zero. A comparison with a slice of zeros would be slower, because musl's
/// memcmp works byte by byte.
pub fn is_zeros(bytes: &[u8]) -> bool {
    (bytes.chunks(256)).all(|part| part.iter().fold(0, |any, byte| any | byte) == 0)
}
