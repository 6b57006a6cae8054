//! Hashes the bytes that pass through a reader. Hashing is the one stage that cannot be split
//! across cores, so it runs on a dedicated thread.

use std::io::{self, Read};
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::progress::Progress;
use super::source::Image;
use crate::image::signature::Verifier;

/// The hashing thread receives this many bytes at a time, so that it is seldom woken.
const CHUNK_BYTES: usize = 512 << 10;
const CHUNKS_WAITING: usize = 2;

pub struct HashingReader<'a> {
    reader: &'a mut (dyn Read + Send),
    /// This is `None` for an unsigned image.
    hasher: Option<Hasher<'a>>,
    progress: &'a Progress,
}

struct Hasher<'a> {
    chunk: Vec<u8>,
    full: Sender<Vec<u8>>,
    spare: Receiver<Vec<u8>>,
    thread: ScopedJoinHandle<'a, Verifier<'a>>,
}

impl<'a> HashingReader<'a> {
    pub fn new(
        scope: &'a Scope<'a, '_>,
        image: &'a Image<'_>,
        reader: &'a mut (dyn Read + Send),
        progress: &'a Progress,
    ) -> Result<Self> {
        let hasher = image
            .signature
            .as_ref()
            .map(|seal| Hasher::start(scope, seal.verifier()?))
            .transpose()?;
        Ok(Self {
            reader,
            hasher,
            progress,
        })
    }

    /// Checks the signature, and returns the digest.
    pub fn finish(mut self) -> Result<Option<String>> {
        // The signature covers whatever the decoder left unread, too.
        io::copy(&mut self, &mut io::sink())?;
        self.hasher.map(Hasher::finish).transpose()
    }
}

impl Read for HashingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&buffer[..count]);
        }
        self.progress.read.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

impl<'a> Hasher<'a> {
    fn start(scope: &'a Scope<'a, '_>, mut verifier: Verifier<'a>) -> Result<Self> {
        let ((full, chunks), (done, spare)) = (bounded::<Vec<u8>>(CHUNKS_WAITING), unbounded());
        let hash = move || {
            for mut chunk in chunks {
                verifier.update(&chunk);
                chunk.clear();
                let _ = done.send(chunk);
            }
            verifier
        };
        let thread = Builder::new()
            .name("hash".into())
            .spawn_scoped(scope, hash)
            .context("starting the hashing thread")?;
        Ok(Self {
            chunk: Vec::new(),
            full,
            spare,
            thread,
        })
    }

    fn update(&mut self, bytes: &[u8]) {
        self.chunk.extend_from_slice(bytes);
        if self.chunk.len() >= CHUNK_BYTES {
            // If the thread has stopped, `finish` reports the error.
            let _ = self.full.send(std::mem::replace(
                &mut self.chunk,
                self.spare.try_recv().unwrap_or_default(),
            ));
        }
    }

    fn finish(self) -> Result<String> {
        drop(self.full);
        let mut verifier = self
            .thread
            .join()
            .map_err(|_| anyhow!("the hashing thread stopped"))?;
        verifier.update(&self.chunk);
        verifier.finish()
    }
}
