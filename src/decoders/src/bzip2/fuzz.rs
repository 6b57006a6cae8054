//! Fuzz checks for a single block. They use no threads, and skip the checksum so that it cannot
//! hide bugs in the later stages.
//!
//! An input that starts like a block is decoded as a block. Any other input is treated as a block's
//! ranks and encoded here, so that every mutation reaches the last stage.

use std::io::Read;
use std::sync::{LazyLock, Mutex};

use super::MAX_BLOCKS_PER_WORKER;
use super::bits::word_at;
use super::block::BlockDecoder;
use super::buffers::MAX_SYMBOLS;
use super::fault::Fault;
use super::kernels::Kernels;
use super::runs::{Block, NO_RUN_LENGTH};
use super::split::{BLOCK_MARKER, END_MARKER, MARKER_BITS, Segment};

const HEADER: &[u8] = b"BZh9";

/// Returns the names of the decoder implementations that this processor can run.
pub fn paths() -> Vec<String> {
    Kernels::all().map(Kernels::name).collect()
}

/// Returns seed inputs: noise, noise with padding as in a disk image, text, runs, a short period, a
/// small alphabet, and rare bytes. Each comes both as a block and as ranks.
pub fn seeds(len: usize) -> Vec<Vec<u8>> {
    let kinds: [fn(usize, u64) -> u8; 7] = [
        |_, noise| noise as u8,
        |offset, noise| if offset % 4096 < 4000 { noise as u8 } else { 0 },
        |offset, noise| {
            b"the quick brown fox jumps\n"[(offset + usize::from(noise < 1 << 60)) % 26]
        },
        |offset, _| (offset / 5 + offset / 3000) as u8 * u8::from(offset % 3000 > 600),
        |offset, _| (offset % 7) as u8,
        |_, noise| (noise % 3) as u8,
        |_, noise| (noise.leading_zeros() * 8 + noise as u32 % 8) as u8,
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let block_and_ranks = |kind: fn(usize, u64) -> u8| {
        let data: Vec<_> = (0..len).map(|offset| kind(offset, rng.u64(..))).collect();
        [block_of(&data), [&[255, 0, 9, 9][..], &data].concat()]
    };
    kinds.into_iter().flat_map(block_and_ranks).collect()
}

/// Compresses `data` and strips the stream header, so that the result starts with a block.
pub fn block_of(data: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let encoded =
        bzip2::read::BzEncoder::new(data, bzip2::Compression::best()).read_to_end(&mut packed);
    encoded.expect("a slice can be read");
    packed.split_off(HEADER.len())
}

/// Checks that the implementation named `path` gives the same result as the portable one and the
/// `bzip2` crate, even when it decodes other blocks at the same time. Returns whether the block was
/// accepted.
pub fn check_block(path: &str, input: &[u8]) -> bool {
    // The decoders are reused, so that state left over from one block can affect the next.
    static DECODERS: LazyLock<Mutex<Vec<BlockDecoder>>> =
        LazyLock::new(|| Mutex::new(Kernels::all().map(BlockDecoder::new).collect()));
    let path_index = paths().iter().position(|name| name == path);
    let path_index = path_index.expect("this processor can run the path");
    let coded = block_of_ranks(input);
    let bytes = coded.as_deref().unwrap_or(input);

    // The input's length picks its lane and the number of other lanes. The other lanes include
    // altered copies, which end at different positions.
    let (segment, lanes) = (
        Segment::whole(bytes),
        1 + input.len() % MAX_BLOCKS_PER_WORKER,
    );
    let mut changed = segment.clone();
    changed.bytes[bytes.len() / 2..].reverse();
    let small = Segment::whole(&bytes[..bytes.len() / 3]);
    let mut segments = [&changed, &segment, &small, &segment];
    let lane = input.len() / MAX_BLOCKS_PER_WORKER % lanes;
    segments[lane] = &segment;

    let mut decoders = DECODERS.lock().expect("nothing has panicked");
    let outcome = decode(&mut decoders[path_index], &segments[..lanes], lane);
    assert!(outcome == decode(&mut decoders[0], &[&segment], 0));
    let (bits, block) = match outcome {
        Ok(decoded) => decoded,
        Err(fault) => {
            assert!(coded.is_none() || fault == NO_RUN_LENGTH, "{fault:?}");
            return false;
        }
    };
    let (mut actual, mut expected) = (Vec::new(), Vec::new());
    block
        .pieces()
        .for_each(|piece| piece.append_to(&mut actual));
    let stream = stream_of(bytes, bits, block.crc);
    let decoded = bzip2::read::BzDecoder::new(&stream[..]).read_to_end(&mut expected);
    decoded.expect("the bzip2 crate accepts every block that this decoder accepts");
    assert!(actual == expected);
    true
}

fn decode(
    decoder: &mut BlockDecoder,
    segments: &[&Segment],
    lane: usize,
) -> Result<(usize, Block), Fault> {
    let (ranked, mut block) = (decoder.rank(segments).swap_remove(lane)?, Block::default());
    decoder.finish_unchecked(&ranked, &mut block)?;
    Ok((ranked.bits, block))
}

#[derive(Default)]
struct BitWriter {
    bytes: Vec<u8>,
    window: u64,
    bits: u32,
}

impl BitWriter {
    /// Writes up to 56 bits.
    fn put(&mut self, count: u32, value: u64) {
        (self.window, self.bits) = (self.window << count | value, self.bits + count);
        while self.bits >= 8 {
            self.bits -= 8;
            self.bytes.push((self.window >> self.bits) as u8);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.put(7, 0);
        self.bytes
    }
}

/// Encodes a block from an input that holds the highest rank, three bytes for the origin, and then
/// the ranks.
fn block_of_ranks(input: &[u8]) -> Option<Vec<u8>> {
    let (&[highest, a, b, c], ranks @ [_, ..]) = input.split_first_chunk()? else {
        return None;
    };
    if u64::from(highest) == BLOCK_MARKER >> 40 {
        return None;
    }
    let ranks = &ranks[..ranks.len().min(MAX_SYMBOLS)];
    let values = u64::from(highest) + 1;
    let (mut symbols, mut run) = (Vec::new(), 0u64);
    for rank in (ranks.iter().map(|&rank| rank.min(highest).into())).chain([values]) {
        while rank != 0 && run > 0 {
            symbols.push((run - 1) % 2);
            run = (run - 1) / 2;
        }
        run += u64::from(rank == 0);
        symbols.extend((rank != 0).then_some(rank + 1));
    }

    let mut writer = BitWriter::default();
    writer.put(MARKER_BITS, BLOCK_MARKER);
    writer.put(32 + 1, 0);
    writer.put(
        24,
        u64::from_be_bytes([0, 0, 0, 0, 0, a, b, c]) % ranks.len() as u64,
    );
    writer.put(16, 0xffff);
    (0..256).for_each(|value| writer.put(1, (value < values).into()));
    // Write two tables in which all codes have the same length. Only the first is selected.
    writer.put(3, 2);
    writer.put(15, symbols.len().div_ceil(50) as u64);
    symbols.chunks(50).for_each(|_| writer.put(1, 0));
    for _ in 0..2 {
        writer.put(5, 9);
        (0..values + 2).for_each(|_| writer.put(1, 0));
    }
    symbols.into_iter().for_each(|symbol| writer.put(9, symbol));
    Some(writer.finish())
}

/// Wraps the first `bits` of a block in a complete stream, with correct markers and checksums.
fn stream_of(block: &[u8], bits: usize, crc: u32) -> Vec<u8> {
    let mut writer = BitWriter::default();
    writer.bytes.extend(HEADER);
    writer.put(MARKER_BITS, BLOCK_MARKER);
    writer.put(32, crc.into());
    writer.bytes.extend(&block[10..bits / 8]);
    let rest = bits as u32 % 8;
    writer.put(rest, word_at(block, bits / 8) >> 56 >> (8 - rest));
    writer.put(MARKER_BITS, END_MARKER);
    writer.put(32, crc.into());
    writer.finish()
}

#[test]
fn every_path_accepts_the_seeds_and_agrees_on_their_mutations() {
    let mut rng = fastrand::Rng::with_seed(1);
    for path in paths() {
        let (mut tried, mut accepted) = (0, 0);
        for seed in [seeds(100_000), seeds(3000), seeds(40)].concat() {
            assert!(check_block(&path, &seed));
            for _ in 0..4 {
                let (offset, mut input) = (rng.usize(..seed.len()), seed.clone());
                input[offset] ^= 1 << rng.u8(..8);
                input.resize(input.len() + rng.usize(..16), 1);
                (tried, accepted) = (
                    tried + 1,
                    accepted + usize::from(check_block(&path, &input)),
                );
            }
        }
        assert!(accepted > tried / 2, "{path}: {accepted} of {tried}");
    }
}
