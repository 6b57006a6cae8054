//! What decoders hand to whoever writes the image.

use std::fmt;
use std::ops::ControlFlow;

use anyhow::Result;

/// The next stretch of an image. Runs are not expanded, so that a disk can make zeros itself.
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

    /// The first `count` bytes, or all if there are fewer, and the rest.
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

/// Takes an image's pieces in order, and can stop the decoder early.
pub type Sink<'a> = dyn FnMut(Piece<'_>) -> Result<ControlFlow<()>> + 'a;

/// The image's own bytes are at fault, rather than the network or the disk.
#[derive(Debug)]
pub struct Damaged(pub String);

impl fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "the image is damaged or corrupt ({}); fetch it again, or mend the mirror",
            self.0
        )
    }
}

impl std::error::Error for Damaged {}
