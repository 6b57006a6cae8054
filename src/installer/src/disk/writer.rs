//! Writes a stream to a disk from background threads, and asks the device to zero long runs of
//! zeros itself.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use glowplug_decoders::piece::is_zeros;

use super::target::{ALIGNMENT, Target};

const BUFFER_BYTES: usize = 1 << 20;
/// With several requests in flight, the device does not sit idle between them, or during a flush.
const THREADS: usize = 4;
/// The device's cache is flushed after this much data, while the decoder works on. Otherwise the
/// install would wait for all of it at the end.
const FLUSH_BYTES: u64 = 32 << 20;
/// A shorter run of zeros is cheaper to write together with the surrounding data.
const MIN_ZERO_REQUEST: u64 = 256 << 10;
/// Limits the size of one request, so that progress keeps updating on a device that has to be sent
/// every zero.
const MAX_ZERO_REQUEST: u64 = 256 << 20;

/// A buffer whose address is aligned for direct I/O.
pub struct AlignedBuffer(Vec<u8>);

impl AlignedBuffer {
    pub fn new(len: usize) -> Self {
        Self(vec![0; len + ALIGNMENT as usize])
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let (start, len) = (
            self.0.as_ptr().align_offset(ALIGNMENT as usize),
            self.0.len() - ALIGNMENT as usize,
        );
        &mut self.0[start..][..len]
    }
}

enum Request {
    Write {
        offset: u64,
        buffer: AlignedBuffer,
        len: usize,
    },
    Zero(Range<u64>),
}

impl Request {
    fn summary(&mut self) -> (Range<u64>, Option<u64>) {
        match self {
            Self::Write {
                offset,
                buffer,
                len,
            } => (
                *offset..*offset + *len as u64,
                Some(crc64(&buffer.bytes()[..*len])),
            ),
            Self::Zero(range) => (range.clone(), None),
        }
    }
}

pub struct Writer {
    requests: Sender<Request>,
    free_buffers: Receiver<AlignedBuffer>,
    failures: Receiver<anyhow::Error>,
    buffer: AlignedBuffer,
    /// The disk offset of the buffer's first byte.
    offset: u64,
    filled: usize,
    /// The number of zeros that follow the buffered bytes. They are held back until the length of
    /// the run is known.
    zeros: u64,
}

fn crc64(bytes: &[u8]) -> u64 {
    let mut digest = crc64fast::Digest::new();
    digest.write(bytes);
    digest.sum64()
}

/// Records each written range with its checksum, or with `None` if the range was zeroed.
pub type Journal = Mutex<Vec<(Range<u64>, Option<u64>)>>;

/// Reads back everything that was written, bypassing the page cache, and compares it with the
/// journal.
pub fn read_back(target: &Target, journal: Journal, done: &AtomicU64) -> Result<()> {
    let mut buffer = AlignedBuffer::new(BUFFER_BYTES);
    for (range, checksum) in journal.into_inner().unwrap_or_else(PoisonError::into_inner) {
        for offset in range.clone().step_by(BUFFER_BYTES) {
            let bytes =
                &mut buffer.bytes()[..(range.end - offset).min(BUFFER_BYTES as u64) as usize];
            target.read_past_cache(offset, bytes)?;
            let is_same =
                checksum.map_or_else(|| is_zeros(bytes), |checksum| checksum == crc64(bytes));
            ensure!(
                is_same,
                "read-back: {} does not hold what was written near byte {offset}; the disk, its cable or its controller is faulty",
                target.path.display()
            );
            done.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        }
    }
    Ok(())
}

/// Counts the bytes that have reached the device.
#[derive(Default)]
pub struct Written {
    pub data: AtomicU64,
    pub zeros: AtomicU64,
    /// The time spent zeroing, in nanoseconds.
    pub zeros_time: AtomicU64,
}

/// Calls `produce` to write a stream from offset `start`, and returns once all of it has reached
/// the device.
pub fn write_stream<T>(
    target: &Target,
    start: u64,
    done: &Written,
    journal: Option<&Journal>,
    produce: impl FnOnce(&mut Writer) -> Result<T>,
) -> Result<T> {
    let (request_tx, request_rx) = bounded::<Request>(1);
    let (free_buffer_tx, free_buffers) = unbounded();
    let (failure_tx, failures) = unbounded();
    let produced = thread::scope(|scope| {
        for _ in 0..THREADS {
            let serve = || {
                for mut request in &request_rx {
                    if let Some(journal) = journal {
                        let entry = request.summary();
                        journal
                            .lock()
                            .unwrap_or_else(PoisonError::into_inner)
                            .push(entry);
                    }
                    if let Err(error) = perform(target, request, &free_buffer_tx, done) {
                        let _ = failure_tx.send(error);
                    }
                }
            };
            thread::Builder::new()
                .name("write".into())
                .spawn_scoped(scope, serve)
                .context("starting a writer thread")?;
        }
        let buffer = AlignedBuffer::new(BUFFER_BYTES);
        let mut writer = Writer {
            requests: request_tx,
            free_buffers,
            failures: failures.clone(),
            buffer,
            offset: start,
            filled: 0,
            zeros: 0,
        };
        let produced = produce(&mut writer)?;
        writer.write_pending_zeros()?;
        writer.flush()?;
        Ok::<T, anyhow::Error>(produced)
    })?;
    failures.try_recv().map_or(Ok(produced), Err)
}

fn perform(
    target: &Target,
    request: Request,
    free_buffers: &Sender<AlignedBuffer>,
    done: &Written,
) -> Result<()> {
    match request {
        Request::Zero(range) => {
            let started = Instant::now();
            target.zero(range.clone())?;
            // On a device that zeroes slowly, all threads wait at the same time, so each counts
            // only its share.
            let time = started.elapsed() / THREADS as u32;
            done.zeros_time
                .fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
            done.zeros
                .fetch_add(range.end - range.start, Ordering::Relaxed);
        }
        Request::Write {
            offset,
            mut buffer,
            len,
        } => {
            target.write_at(offset, &buffer.bytes()[..len])?;
            let _ = free_buffers.send(buffer);
            let before = done.data.fetch_add(len as u64, Ordering::Relaxed);
            if before / FLUSH_BYTES != (before + len as u64) / FLUSH_BYTES {
                target.flush()?;
            }
        }
    }
    Ok(())
}

impl Writer {
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.write_pending_zeros()?;
        self.fill(bytes.len() as u64, |space| {
            let (now, later) = bytes.split_at(space.len());
            space.copy_from_slice(now);
            bytes = later;
        })
    }

    pub fn repeat(&mut self, byte: u8, len: u64) -> Result<()> {
        if byte != 0 {
            self.write_pending_zeros()?;
            return self.fill(len, |space| space.fill(byte));
        }
        self.zeros += len;
        if self.zeros >= MAX_ZERO_REQUEST {
            self.write_pending_zeros()
        } else {
            Ok(())
        }
    }

    fn write_pending_zeros(&mut self) -> Result<()> {
        let mut zeros = std::mem::take(&mut self.zeros);
        if zeros >= MIN_ZERO_REQUEST {
            let start = self.offset + self.filled as u64;
            let end = start + zeros;
            let aligned = start.next_multiple_of(ALIGNMENT)..end - end % ALIGNMENT;
            self.fill(aligned.start - start, |space| space.fill(0))?;
            self.flush()?;
            (self.offset, zeros) = (aligned.end, end - aligned.end);
            self.send(Request::Zero(aligned))?;
        }
        self.fill(zeros, |space| space.fill(0))
    }

    fn fill(&mut self, mut len: u64, mut source: impl FnMut(&mut [u8])) -> Result<()> {
        while len > 0 {
            // If the offset is unaligned, a short first write aligns all later writes.
            let capacity = match self.offset % ALIGNMENT {
                0 => BUFFER_BYTES,
                past => (ALIGNMENT - past) as usize,
            };
            let count = len.min((capacity - self.filled) as u64) as usize;
            source(&mut self.buffer.bytes()[self.filled..][..count]);
            self.filled += count;
            len -= count as u64;
            if self.filled == capacity {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.filled == 0 {
            return Ok(());
        }
        let buffer = std::mem::replace(&mut self.buffer, AlignedBuffer(Vec::new()));
        self.send(Request::Write {
            offset: self.offset,
            buffer,
            len: self.filled,
        })?;
        self.buffer = self
            .free_buffers
            .try_recv()
            .unwrap_or_else(|_| AlignedBuffer::new(BUFFER_BYTES));
        self.offset += std::mem::take(&mut self.filled) as u64;
        Ok(())
    }

    fn send(&self, request: Request) -> Result<()> {
        self.failures.try_recv().map_or(Ok(()), Err)?;
        self.requests
            .send(request)
            .map_err(|_| anyhow!("the writer threads stopped"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_mix_of_data_and_runs_replaces_exactly_its_range() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..12 {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut expected = vec![0xaa; 12 << 20];
            std::fs::write(&file, &expected).unwrap();
            let target = Target::open_writable(file.path()).unwrap();
            let start = rng.usize(..40) * 512;
            let (mut position, done) = (start, Written::default());
            let journal = Journal::default();
            write_stream(&target, start as u64, &done, Some(&journal), |writer| {
                while position < 8 << 20 {
                    let max_len = 1 << rng.usize(..22);
                    let part = &mut expected[position..][..rng.usize(..=max_len)];
                    position += part.len();
                    match rng.u8(..4) {
                        0 => rng.fill(part),
                        kind => {
                            part.fill(kind / 3);
                            writer.repeat(kind / 3, part.len() as u64)?;
                            continue;
                        }
                    }
                    writer.write(part)?;
                }
                Ok(())
            })
            .unwrap();
            assert!(std::fs::read(&file).unwrap() == expected);
            assert_eq!(
                done.data.into_inner() + done.zeros.into_inner(),
                (position - start) as u64
            );
            let damage = rng.bool().then(|| rng.usize(start..position));
            damage
                .iter()
                .for_each(|&index| target.write_at(index as u64, &[!expected[index]]).unwrap());
            assert_eq!(
                read_back(&target, journal, &AtomicU64::new(0)).is_err(),
                damage.is_some()
            );
        }
    }
}
