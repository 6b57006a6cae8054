//! Makes sure that a second download has the same bytes as the first, for an image that does not
//! fit in memory. The first download records a digest of each chunk. The second returns no chunk
//! until its digest matches.

use std::io::{self, Cursor, Read};

use sha2::{Digest, Sha256};

const CHUNK_BYTES: usize = 1 << 20;

type ChunkDigest = [u8; 32];

#[derive(Default)]
pub struct Digests {
    finished: Vec<ChunkDigest>,
    current: Sha256,
    current_len: usize,
}

impl Digests {
    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.current_len));
            self.current.update(now);
            self.current_len += now.len();
            if self.current_len == CHUNK_BYTES {
                self.finished.push(self.current.finalize_reset().into());
                self.current_len = 0;
            }
            bytes = later;
        }
    }

    /// Wraps the second download. The first chunk is checked at once, so that a replaced file is
    /// noticed before anything is erased.
    pub fn verify_against<R: Read>(mut self, reader: R) -> io::Result<SecondDownload<R>> {
        // The last chunk is always short, and may be empty, so a longer file does not match either.
        self.finished.push(self.current.finalize().into());
        let mut download = SecondDownload {
            reader,
            expected: self.finished.into_iter(),
            chunk: Cursor::default(),
            has_failed: false,
        };
        download.next_chunk()?;
        Ok(download)
    }
}

pub struct SecondDownload<R> {
    reader: R,
    expected: std::vec::IntoIter<ChunkDigest>,
    /// The current chunk. It only ever holds bytes whose digest has matched.
    chunk: Cursor<Vec<u8>>,
    has_failed: bool,
}

impl<R: Read> SecondDownload<R> {
    fn next_chunk(&mut self) -> io::Result<()> {
        let Some(expected) = self.expected.next() else {
            return Ok(());
        };
        self.has_failed = true;
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        (&mut self.reader)
            .take(CHUNK_BYTES as u64)
            .read_to_end(&mut bytes)?;
        if ChunkDigest::from(Sha256::digest(&bytes)) != expected {
            return Err(differs());
        }
        (self.chunk, self.has_failed) = (Cursor::new(bytes), false);
        Ok(())
    }
}

impl<R: Read> Read for SecondDownload<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.has_failed {
            return Err(differs());
        }
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.next_chunk()?;
        }
        self.chunk.read(buffer)
    }
}

fn differs() -> io::Error {
    io::Error::other(
        "the second download differs from the one that was verified; try again once the mirror has stopped changing",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the bytes that the second download yields, and whether it ends without an error.
    fn replay(first: &[u8], second: &[u8]) -> (Vec<u8>, bool) {
        let mut digests = Digests::default();
        first.chunks(70_001).for_each(|part| digests.update(part));
        let mut output = Vec::new();
        let outcome = digests
            .verify_against(second)
            .and_then(|mut download| download.read_to_end(&mut output));
        (output, outcome.is_ok())
    }

    #[test]
    fn only_the_verified_bytes_are_given_out() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [2 * CHUNK_BYTES, 2 * CHUNK_BYTES + 5] {
            let first: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
            assert!(replay(&first, &first) == (first.clone(), true));

            let mut changed = first.clone();
            changed[CHUNK_BYTES + 9] ^= 1;
            assert!(replay(&first, &changed) == (first[..CHUNK_BYTES].to_vec(), false));
            for second in [&first[..len - 1], &[&first[..], &[0]].concat(), &[]] {
                let (output, is_ok) = replay(&first, second);
                assert!(!is_ok && first.starts_with(&output));
            }
        }
    }
}
