//! A parallel bzip2 decoder. The entry point is `decode`, which reads a stream and opens no files.
//!
//! One thread splits the input into segments at every block marker, workers decode the segments,
//! and the caller's thread puts the results back in order. A marker's bit pattern can also occur by
//! chance inside a block. The segment before such a false marker runs out of bits, so it is joined
//! to the next segment and decoded again.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bits;
mod block;
mod buffers;
mod bwt;
mod coding;
mod fault;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod huffman;
mod kernels;
mod mtf;
#[cfg(target_arch = "aarch64")]
mod neon;
mod runs;
mod split;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::ops::ControlFlow;
use std::thread;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::piece::Sink;
use block::BlockDecoder;
use fault::{Fault, damaged, describe};
use kernels::Kernels;
use runs::Block;
use split::{MarkerKind, Segment, Splitter};

/// The maximum number of blocks that a worker decodes at the same time.
pub const MAX_BLOCKS_PER_WORKER: usize = 4;

/// Resident memory that each worker adds, with its share of the blocks in flight.
pub const fn bytes_per_worker(blocks_per_worker: usize) -> u64 {
    (6 + 4 * blocks_per_worker as u64) << 20
}

/// The limit on false markers in one block, which stops crafted input from taking quadratic time.
/// By chance, only one block in 20 million has a false marker.
const MAX_FALSE_MARKERS: usize = 16;

/// A segment and the result of decoding it. Jobs are reused with their buffers, because fresh ones
/// cause page faults.
#[derive(Default)]
struct Job {
    segment: Segment,
    block: Block,
    fault: Option<Fault>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub workers: usize,
    /// How many blocks each worker decodes at the same time, up to `MAX_BLOCKS_PER_WORKER`.
    pub blocks_per_worker: usize,
    /// If false, no block is decoded until the sink has received the previous one.
    pub works_ahead: bool,
}

/// Decodes every stream in `input` into `sink`, checking block and stream checksums.
pub fn decode(input: &mut (dyn Read + Send), limits: Limits, sink: &mut Sink<'_>) -> Result<()> {
    let Limits {
        workers,
        blocks_per_worker,
        works_ahead,
    } = limits;
    // Queue a few extra blocks, so that a worker that finishes out of order still finds work. A whole
    // extra batch would take 4 MiB more, and is no faster.
    let ahead =
        usize::from(works_ahead) * (workers * blocks_per_worker + blocks_per_worker.div_ceil(2));
    let (work_tx, work_rx) = unbounded::<(Job, Sender<Job>)>();
    let (order_tx, order_rx) = bounded(ahead);
    let (spare_tx, spare_rx) = unbounded::<Job>();
    thread::scope(|scope| {
        for _ in 0..workers {
            let work_rx = work_rx.clone();
            thread::Builder::new()
                .name("bzip2".into())
                .spawn_scoped(scope, move || work(&work_rx, blocks_per_worker))
                .context("starting a decoder thread")?;
        }
        thread::Builder::new()
            .name("read".into())
            .spawn_scoped(scope, move || {
                dispatch(input, &spare_rx, &work_tx, &order_tx)
            })
            .context("starting the reader thread")?;
        Assembler {
            order: order_rx,
            spare: spare_tx,
            repeating: None,
            retry_decoder: None,
        }
        .run(sink)
    })
}

fn dispatch(
    input: &mut (dyn Read + Send),
    spare: &Receiver<Job>,
    work: &Sender<(Job, Sender<Job>)>,
    order: &Sender<Result<Receiver<Job>>>,
) {
    let mut splitter = Splitter::new(input);
    loop {
        let mut job = spare.try_recv().unwrap_or_default();
        if let Err(error) = splitter.next_into(&mut job.segment) {
            let _ = order.send(Err(error));
            return;
        }
        let is_last = job.segment.is_last;
        let (done_tx, done_rx) = bounded(1);
        if order.send(Ok(done_rx)).is_err() || work.send((job, done_tx)).is_err() || is_last {
            return;
        }
    }
}

fn work(queue: &Receiver<(Job, Sender<Job>)>, blocks_per_worker: usize) {
    let mut decoder = BlockDecoder::new(Kernels::fastest());
    for first in queue {
        // A worker never waits to fill a batch. If input is that slow, there is time to decode
        // blocks one by one.
        let waiting = queue.try_iter().take(blocks_per_worker - 1);
        let jobs = std::iter::once(first).chain(waiting).collect();
        // The send fails once the assembler has stopped, which is harmless.
        decode_jobs(&mut decoder, jobs, |job, done| drop(done.send(job)));
    }
}

/// Decodes the jobs, and passes each one to `done` with its context value as soon as it is
/// finished.
fn decode_jobs<T>(decoder: &mut BlockDecoder, jobs: Vec<(Job, T)>, mut done: impl FnMut(Job, T)) {
    let segments = jobs.iter().map(|(job, _)| &job.segment);
    let blocks: Vec<_> = segments
        .filter(|segment| segment.kind == MarkerKind::Block)
        .collect();
    let mut all_ranked = decoder.rank(&blocks).into_iter();
    for (mut job, context) in jobs {
        if job.segment.kind == MarkerKind::Block
            && let Some(ranked) = all_ranked.next()
        {
            let finished =
                ranked.and_then(|ranked| decoder.finish(&ranked, &job.segment, &mut job.block));
            job.fault = finished.err();
        }
        done(job, context);
    }
}

struct Assembler {
    order: Receiver<Result<Receiver<Job>>>,
    spare: Sender<Job>,
    /// A job whose segment occurs several times in a row. `segment.repeats` counts the repeats that
    /// remain.
    repeating: Option<Job>,
    retry_decoder: Option<BlockDecoder>,
}

impl Assembler {
    fn run(mut self, sink: &mut Sink<'_>) -> Result<()> {
        let mut max_symbols = 0;
        let mut stream_crc = 0u32;
        loop {
            let job = self.next_complete()?;
            if job.segment.kind == MarkerKind::Block {
                if job.block.symbols > max_symbols {
                    return Err(damaged("a block is larger than its stream allows"));
                }
                stream_crc = stream_crc.rotate_left(1) ^ job.block.crc;
                for piece in job.block.pieces() {
                    if sink(piece)? == ControlFlow::Break(()) {
                        return Ok(());
                    }
                }
            } else {
                let boundary = job.segment.boundary().map_err(describe)?;
                if boundary.stream_crc != std::mem::take(&mut stream_crc) {
                    return Err(damaged("a stream's checksum is wrong"));
                }
                match boundary.next_level {
                    Some(level) => max_symbols = level * 100_000,
                    None => return Ok(()),
                }
            }
            if job.segment.is_last {
                return Err(describe(Fault::OutOfBits));
            }
            // Do not recycle the copies made for repeats. No input is read while they are handed
            // out, so they would pile up.
            if self.repeating.is_none() {
                let _ = self.spare.send(job);
            }
        }
    }

    /// Returns the next block or stream boundary, rejoining its segments if false markers split it.
    fn next_complete(&mut self) -> Result<Job> {
        let mut job = self.next()?;
        for _ in 0..=MAX_FALSE_MARKERS {
            let fault = match job.segment.kind {
                MarkerKind::Block => job.fault,
                MarkerKind::Start | MarkerKind::End => job.segment.boundary().err(),
            };
            match fault {
                None => return Ok(job),
                Some(Fault::OutOfBits) if !job.segment.is_last => {}
                Some(fault) => return Err(describe(fault)),
            }
            job.segment
                .append(&self.next()?.segment)
                .map_err(describe)?;
            let decoder =
                (self.retry_decoder).get_or_insert_with(|| BlockDecoder::new(Kernels::fastest()));
            let joined = vec![(std::mem::take(&mut job), ())];
            decode_jobs(decoder, joined, |done, ()| job = done);
        }
        Err(damaged("a block does not end"))
    }

    fn next(&mut self) -> Result<Job> {
        let mut job = match self.repeating.take() {
            Some(job) => job,
            None => {
                let done = self.order.recv().context("the reader thread stopped")??;
                done.recv().context("a decoder thread stopped")?
            }
        };
        if job.segment.repeats == 0 {
            return Ok(job);
        }
        job.segment.repeats -= 1;
        let copy = Job {
            segment: job.segment.clone(),
            block: job.block.clone(),
            fault: job.fault,
        };
        self.repeating = Some(job);
        Ok(copy)
    }
}
