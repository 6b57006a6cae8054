//! Decodes xz with liblzma. Blocks whose headers include their sizes, as `xz -T` writes them, are
//! decoded in parallel.

use std::io::{self, BufRead, ErrorKind, Read};

use liblzma::stream::{Action, Error, MtStreamBuilder, Status, Stream};

/// The memory that a thread needs for a block of `xz -9`: a 64 MiB dictionary, and up to 192 MiB
/// each of input and output.
pub const BYTES_PER_WORKER: u64 = 450 << 20;

#[derive(Clone, Copy)]
pub struct Limits {
    pub workers: usize,
    /// The memory limit for all workers together. A block that does not fit is decoded as a stream,
    /// which needs only its dictionary.
    pub shared_bytes: u64,
    /// The largest dictionary, as a power of two.
    pub window_log: u32,
}

pub(crate) struct Decoder<R> {
    input: R,
    limits: Limits,
    /// The current stream's decoder, or `None` once that stream has ended.
    stream: Option<Stream>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R, limits: Limits) -> io::Result<Self> {
        let stream = Some(start(limits)?);
        Ok(Self {
            input,
            limits,
            stream,
        })
    }

    /// Skips the zero padding that may follow a stream, and returns whether another stream follows.
    fn has_next_stream(&mut self) -> io::Result<bool> {
        let mut padding = 0;
        loop {
            let bytes = self.input.fill_buf()?;
            let (zeros, is_end) = (
                bytes.iter().take_while(|&&byte| byte == 0).count(),
                bytes.is_empty(),
            );
            self.input.consume(zeros);
            padding += zeros;
            if zeros == 0 && padding % 4 == 0 {
                return Ok(!is_end);
            } else if zeros == 0 {
                return Err(io::Error::other(
                    "the padding after a stream is not a multiple of four bytes",
                ));
            }
        }
    }
}

fn start(limits: Limits) -> io::Result<Stream> {
    let single_thread_bytes = (1 << limits.window_log) + (1 << 20);
    let started = if limits.workers > 1 && limits.shared_bytes > single_thread_bytes {
        MtStreamBuilder::new()
            .threads(limits.workers as u32)
            .memlimit_threading(limits.shared_bytes)
            .memlimit_stop(limits.shared_bytes)
            .decoder()
    } else {
        Stream::new_stream_decoder(single_thread_bytes, 0)
    };
    started.map_err(explain)
}

fn explain(error: Error) -> io::Error {
    match error {
        Error::Mem | Error::MemLimit => ErrorKind::OutOfMemory.into(),
        other => other.into(),
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            let Some(stream) = &mut self.stream else {
                if !self.has_next_stream()? {
                    break;
                }
                self.stream = Some(start(self.limits)?);
                continue;
            };
            let input = self.input.fill_buf()?;
            // liblzma waits for its threads only once it is told that the input has ended.
            let action = if input.is_empty() {
                Action::Finish
            } else {
                Action::Run
            };
            let (in_before, out_before) = (stream.total_in(), stream.total_out());
            let status = stream.process(input, buffer, action).map_err(explain)?;
            self.input.consume((stream.total_in() - in_before) as usize);
            let count = (stream.total_out() - out_before) as usize;
            match status {
                Status::StreamEnd => self.stream = None,
                // `MemNeeded` is the crate's name for a call that could make no progress.
                Status::MemNeeded => return Err(io::Error::other("it is truncated")),
                Status::Ok | Status::GetCheck => {}
            }
            if count > 0 {
                return Ok(count);
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpacked(packed: &[u8], workers: usize, shared_bytes: u64) -> io::Result<Vec<u8>> {
        let (limits, mut bytes) = (
            Limits {
                workers,
                shared_bytes,
                window_log: 18,
            },
            Vec::new(),
        );
        let input = io::BufReader::with_capacity(1000, packed);
        Decoder::new(input, limits)?
            .read_to_end(&mut bytes)
            .map(|_| bytes)
    }

    #[test]
    fn any_number_of_threads_gives_the_same_bytes_and_finds_the_same_damage() {
        let mut rng = fastrand::Rng::with_seed(1);
        let plain: Vec<_> = (0..300_000).map(|_| rng.u8(..4)).collect();
        let encoder = MtStreamBuilder::new()
            .preset(0)
            .block_size(40_000)
            .check(liblzma::stream::Check::Crc64)
            .encoder()
            .unwrap();
        let mut packed = Vec::new();
        liblzma::read::XzEncoder::new_stream(&plain[..], encoder)
            .read_to_end(&mut packed)
            .unwrap();
        for (workers, shared) in [(1, 0), (2, 1 << 30), (5, 1400 << 10)] {
            let twice = [&packed[..], &[0; 2000], &packed, &[0; 4]].concat();
            assert!(unpacked(&twice, workers, shared).unwrap() == plain.repeat(2));
            for tail in [&[0][..], b"more"] {
                assert!(unpacked(&[&packed, tail].concat(), workers, shared).is_err());
            }
            for _ in 0..40 {
                let (offset, mut damaged) = (rng.usize(..packed.len()), packed.clone());
                damaged[offset] ^= 1 << rng.u8(..8);
                assert!(
                    unpacked(&damaged, workers, shared).is_err(),
                    "a flip at {offset}"
                );
                assert!(
                    unpacked(&packed[..offset], workers, shared).is_err(),
                    "a cut at {offset}"
                );
            }
        }
    }
}
