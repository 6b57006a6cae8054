//! A parallel bzip2 decoder. The entry point is `decode`; it reads a stream and opens no file.
//!
//! One thread cuts the input at every block marker, workers decode the cuts, and the caller's
//! thread puts the results back in order. A marker can also occur by chance inside a block; the
//! cut before it then runs out of bits, and is joined to the next and decoded again.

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
use split::{Cut, MarkerKind, Splitter};

/// The most blocks that a worker decodes in step.
pub const MAX_IN_STEP: usize = 4;

/// Resident memory that each worker adds, with its share of the blocks in flight.
pub const fn bytes_per_worker(in_step: usize) -> u64 {
    (6 + 4 * in_step as u64) << 20
}

/// Chance puts a marker in one block in 20 million. A limit keeps crafted input from going
/// quadratic.
const MAX_FALSE_MARKERS: usize = 16;

/// A cut and what became of it. Its buffers are reused, because musl's allocator is slow.
#[derive(Default)]
struct Job {
    cut: Cut,
    block: Block,
    fault: Option<Fault>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub workers: usize,
    /// How many blocks each of them decodes at once, up to `MAX_IN_STEP`.
    pub in_step: usize,
    /// If not, no block is decoded until the sink has had the last one.
    pub works_ahead: bool,
}

/// Decodes every stream in `input` into `sink`, checking block and stream checksums.
pub fn decode(input: &mut (dyn Read + Send), limits: Limits, sink: &mut Sink<'_>) -> Result<()> {
    let Limits {
        workers,
        in_step,
        works_ahead,
    } = limits;
    // A worker that is done before an earlier one still finds some blocks to take.
    let ahead = usize::from(works_ahead) * (workers * in_step + in_step.div_ceil(2));
    let (work_tx, work_rx) = unbounded::<(Job, Sender<Job>)>();
    let (order_tx, order_rx) = bounded(ahead);
    let (spare_tx, spare_rx) = unbounded::<Job>();
    thread::scope(|scope| {
        for _ in 0..workers {
            let work_rx = work_rx.clone();
            thread::Builder::new()
                .name("bzip2".into())
                .spawn_scoped(scope, move || work(&work_rx, in_step))
                .context("starting a decoder thread")?;
        }
        thread::Builder::new()
            .name("read".into())
            .spawn_scoped(scope, move || {
                hand_out(input, &spare_rx, &work_tx, &order_tx)
            })
            .context("starting the reader thread")?;
        Assembler {
            order: order_rx,
            spare: spare_tx,
            repeating: None,
            second_try: None,
        }
        .run(sink)
    })
}

fn hand_out(
    input: &mut (dyn Read + Send),
    spare: &Receiver<Job>,
    work: &Sender<(Job, Sender<Job>)>,
    order: &Sender<Result<Receiver<Job>>>,
) {
    let mut splitter = Splitter::new(input);
    loop {
        let mut job = spare.try_recv().unwrap_or_default();
        if let Err(error) = splitter.next_into(&mut job.cut) {
            let _ = order.send(Err(error));
            return;
        }
        let is_last = job.cut.is_last;
        let (done_tx, done_rx) = bounded(1);
        if order.send(Ok(done_rx)).is_err() || work.send((job, done_tx)).is_err() || is_last {
            return;
        }
    }
}

fn work(queue: &Receiver<(Job, Sender<Job>)>, in_step: usize) {
    let mut decoder = BlockDecoder::new(Kernels::fastest());
    for first in queue {
        // A worker never waits for more: with time to wait, it has time to decode them singly.
        let waiting = queue.try_iter().take(in_step - 1);
        let jobs = std::iter::once(first).chain(waiting).collect();
        // Nobody listens once the assembler has stopped.
        decode_jobs(&mut decoder, jobs, |job, done| drop(done.send(job)));
    }
}

/// Hands each job on, with what came with it, as soon as it is done.
fn decode_jobs<T>(decoder: &mut BlockDecoder, jobs: Vec<(Job, T)>, mut done: impl FnMut(Job, T)) {
    let cuts = jobs.iter().map(|(job, _)| &job.cut);
    let blocks: Vec<_> = cuts.filter(|cut| cut.kind == MarkerKind::Block).collect();
    let mut all_ranked = decoder.rank(&blocks).into_iter();
    for (mut job, own) in jobs {
        if job.cut.kind == MarkerKind::Block
            && let Some(ranked) = all_ranked.next()
        {
            let finished = ranked.and_then(|it| decoder.finish(&it, &job.cut, &mut job.block));
            job.fault = finished.err();
        }
        done(job, own);
    }
}

struct Assembler {
    order: Receiver<Result<Receiver<Job>>>,
    spare: Sender<Job>,
    /// A job whose cut occurs several times in a row, with the repeats that are left.
    repeating: Option<Job>,
    second_try: Option<BlockDecoder>,
}

impl Assembler {
    fn run(mut self, sink: &mut Sink<'_>) -> Result<()> {
        let mut max_symbols = 0;
        let mut stream_crc = 0u32;
        loop {
            let job = self.next_whole()?;
            if job.cut.kind == MarkerKind::Block {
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
                let joint = job.cut.joint().map_err(describe)?;
                if joint.stream_crc != std::mem::take(&mut stream_crc) {
                    return Err(damaged("a stream's checksum is wrong"));
                }
                match joint.next_level {
                    Some(level) => max_symbols = level * 100_000,
                    None => return Ok(()),
                }
            }
            if job.cut.is_last {
                return Err(describe(Fault::OutOfBits));
            }
            // Copies made for repeats would pile up: nothing is read while they are handed out.
            if self.repeating.is_none() {
                let _ = self.spare.send(job);
            }
        }
    }

    /// The next block or joint, put together again if false markers cut it up.
    fn next_whole(&mut self) -> Result<Job> {
        let mut job = self.next()?;
        for _ in 0..=MAX_FALSE_MARKERS {
            let fault = match job.cut.kind {
                MarkerKind::Block => job.fault,
                MarkerKind::Start | MarkerKind::End => job.cut.joint().err(),
            };
            match fault {
                None => return Ok(job),
                Some(Fault::OutOfBits) if !job.cut.is_last => {}
                Some(fault) => return Err(describe(fault)),
            }
            job.cut.append(&self.next()?.cut).map_err(describe)?;
            let decoder =
                (self.second_try).get_or_insert_with(|| BlockDecoder::new(Kernels::fastest()));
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
        if job.cut.repeats == 0 {
            return Ok(job);
        }
        job.cut.repeats -= 1;
        let copy = Job {
            cut: job.cut.clone(),
            block: job.block.clone(),
            fault: job.fault,
        };
        self.repeating = Some(job);
        Ok(copy)
    }
}
