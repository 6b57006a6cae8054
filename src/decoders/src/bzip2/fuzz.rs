//! What must hold for any one block, with no threads, and with no checksum to hide the later stages.
//!
//! An input that starts as a block does is taken as one. Any other is read as a block's ranks, and
//! coded here, so that every change to it gets through to the last stage.

use std::io::Read;
use std::sync::{LazyLock, Mutex};

use super::MAX_IN_STEP;
use super::bits::word_at;
use super::block::BlockDecoder;
use super::buffers::MAX_SYMBOLS;
use super::fault::Fault;
use super::kernels::Kernels;
use super::runs::{Block, NO_RUN_LENGTH};
use super::split::{BLOCK_MARKER, Cut, END_MARKER, MARKER_BITS};

const HEADER: &[u8] = b"BZh9";

/// The paths through the decoder that this processor can run.
pub fn paths() -> Vec<String> {
    Kernels::all().map(Kernels::name).collect()
}

/// Noise, noise with padding as in an image, text, runs, a short period, a small alphabet and rare
/// bytes, each as a block and as ranks.
pub fn seeds(len: usize) -> Vec<Vec<u8>> {
    let kinds: [fn(usize, u64) -> u8; 7] = [
        |_, noise| noise as u8,
        |at, noise| if at % 4096 < 4000 { noise as u8 } else { 0 },
        |at, noise| b"the quick brown fox jumps\n"[(at + usize::from(noise < 1 << 60)) % 26],
        |at, _| (at / 5 + at / 3000) as u8 * u8::from(at % 3000 > 600),
        |at, _| (at % 7) as u8,
        |_, noise| (noise % 3) as u8,
        |_, noise| (noise.leading_zeros() * 8 + noise as u32 % 8) as u8,
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let both = |kind: fn(usize, u64) -> u8| {
        let data: Vec<_> = (0..len).map(|at| kind(at, rng.u64(..))).collect();
        [block_of(&data), [&[255, 0, 9, 9][..], &data].concat()]
    };
    kinds.into_iter().flat_map(both).collect()
}

/// It starts with a block, and has the rest of the stream after that.
pub fn block_of(data: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let encoded =
        bzip2::read::BzEncoder::new(data, bzip2::Compression::best()).read_to_end(&mut packed);
    encoded.expect("a slice can be read");
    packed.split_off(HEADER.len())
}

/// The path gives what the portable one does, beside other blocks too, and so does the `bzip2`
/// crate. Returns whether the block was taken.
pub fn check_block(path: &str, input: &[u8]) -> bool {
    // They are kept, so that what one block leaves behind meets the next.
    static DECODERS: LazyLock<Mutex<Vec<BlockDecoder>>> =
        LazyLock::new(|| Mutex::new(Kernels::all().map(BlockDecoder::new).collect()));
    let own = paths().iter().position(|name| name == path);
    let own = own.expect("this processor can run the path");
    let coded = block_of_ranks(input);
    let bytes = coded.as_deref().unwrap_or(input);

    // The input's length decides its lane, and how many others there are. Those end at other places.
    let (cut, lanes) = (Cut::whole(bytes), 1 + input.len() % MAX_IN_STEP);
    let mut changed = cut.clone();
    changed.bytes[bytes.len() / 2..].reverse();
    let small = Cut::whole(&bytes[..bytes.len() / 3]);
    let mut cuts = [&changed, &cut, &small, &cut];
    let lane = input.len() / MAX_IN_STEP % lanes;
    cuts[lane] = &cut;

    let mut decoders = DECODERS.lock().expect("nothing has panicked");
    let outcome = decode(&mut decoders[own], &cuts[..lanes], lane);
    assert!(outcome == decode(&mut decoders[0], &[&cut], 0));
    let (bits, block) = match outcome {
        Ok(decoded) => decoded,
        Err(fault) => {
            assert!(coded.is_none() || fault == NO_RUN_LENGTH, "{fault:?}");
            return false;
        }
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    block.pieces().for_each(|piece| piece.append_to(&mut ours));
    let stream = stream_of(bytes, bits, block.crc);
    let decoded = bzip2::read::BzDecoder::new(&stream[..]).read_to_end(&mut theirs);
    decoded.expect("the bzip2 crate takes what we do");
    assert!(ours == theirs);
    true
}

fn decode(decoder: &mut BlockDecoder, cuts: &[&Cut], lane: usize) -> Result<(usize, Block), Fault> {
    let (ranked, mut block) = (decoder.rank(cuts).swap_remove(lane)?, Block::default());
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
    /// Up to 56 bits.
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

/// The input has the highest rank, three bytes for the origin, and then the ranks.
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

    let mut out = BitWriter::default();
    out.put(MARKER_BITS, BLOCK_MARKER);
    out.put(32 + 1, 0);
    out.put(
        24,
        u64::from_be_bytes([0, 0, 0, 0, 0, a, b, c]) % ranks.len() as u64,
    );
    out.put(16, 0xffff);
    (0..256).for_each(|value| out.put(1, (value < values).into()));
    // Two tables, in each of which all codes are equally long. Only the first is selected.
    out.put(3, 2);
    out.put(15, symbols.len().div_ceil(50) as u64);
    symbols.chunks(50).for_each(|_| out.put(1, 0));
    for _ in 0..2 {
        out.put(5, 9);
        (0..values + 2).for_each(|_| out.put(1, 0));
    }
    symbols.into_iter().for_each(|symbol| out.put(9, symbol));
    Some(out.finish())
}

/// The first `bits` of a block as a whole stream, with its marker and checksums put right.
fn stream_of(block: &[u8], bits: usize, crc: u32) -> Vec<u8> {
    let mut out = BitWriter::default();
    out.bytes.extend(HEADER);
    out.put(MARKER_BITS, BLOCK_MARKER);
    out.put(32, crc.into());
    out.bytes.extend(&block[10..bits / 8]);
    let rest = bits as u32 % 8;
    out.put(rest, word_at(block, bits / 8) >> 56 >> (8 - rest));
    out.put(MARKER_BITS, END_MARKER);
    out.put(32, crc.into());
    out.finish()
}

#[test]
fn every_path_takes_the_seeds_and_agrees_on_changes_to_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for path in paths() {
        let (mut tried, mut taken) = (0, 0);
        for seed in [seeds(100_000), seeds(3000), seeds(40)].concat() {
            assert!(check_block(&path, &seed));
            for _ in 0..4 {
                let (at, mut input) = (rng.usize(..seed.len()), seed.clone());
                input[at] ^= 1 << rng.u8(..8);
                input.resize(input.len() + rng.usize(..16), 1);
                (tried, taken) = (tried + 1, taken + usize::from(check_block(&path, &input)));
            }
        }
        assert!(taken > tried / 2, "{path}: {taken} of {tried}");
    }
}
