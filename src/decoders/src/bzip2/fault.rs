//! Why a block or a stream cannot be decoded.

use crate::piece::Damaged;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The input ran out, so the marker that ended the segment may have been a false match.
    OutOfBits,
    Invalid(&'static str),
}

pub fn describe(fault: Fault) -> anyhow::Error {
    match fault {
        Fault::OutOfBits => damaged("it ends early, as a truncated file does"),
        Fault::Invalid(reason) => damaged(reason),
    }
}

pub fn damaged(reason: &str) -> anyhow::Error {
    Damaged(format!("bzip2: {reason}")).into()
}
