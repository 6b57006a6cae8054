use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::process::{Command, Stdio};

use super::kernels::Kernels;
use super::split::BLOCK_MARKER;
use super::{bits, mtf};
use crate::piece::Damaged;

fn pack(data: &[u8], level: u32) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::new(level));
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// A reader that returns its bytes in reads of random sizes, as a network does.
struct UnevenReader<'a>(&'a [u8], fastrand::Rng);

impl Read for UnevenReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let max_len = 1 << self.1.usize(0..18);
        let count = buffer.len().min(self.1.usize(1..=max_len));
        self.0.read(&mut buffer[..count])
    }
}

fn limits(seed: usize) -> super::Limits {
    super::Limits {
        workers: 1 + seed % 3,
        blocks_per_worker: 1 + seed % super::MAX_BLOCKS_PER_WORKER,
        works_ahead: !seed.is_multiple_of(5),
    }
}

fn unpack(packed: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut output = Vec::new();
    let mut input = UnevenReader(packed, fastrand::Rng::with_seed(packed.len() as u64));
    super::decode(&mut input, limits(packed.len()), &mut |piece| {
        piece.append_to(&mut output);
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(output)
}

/// Generates noise, text, runs and periodic data in random proportions.
fn mixture(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut data = Vec::new();
    while data.len() < len {
        let max_len = 1 << rng.usize(1..18);
        let count = rng.usize(1..max_len);
        match rng.u8(0..5) {
            0 => data.extend((0..count).map(|_| rng.u8(..))),
            1 => data.extend(
                (0..count).map(|_| b"etaoin shrdlu\n"[rng.usize(0..14).min(rng.usize(0..14))]),
            ),
            2 => data.resize(data.len() + count, [0, 0xff, rng.u8(..)][rng.usize(0..3)]),
            3 => data.extend((0..count).map(|_| rng.u8(0..2))),
            _ => data.extend((0..count).map(|index| (index % 7) as u8)),
        }
    }
    data.truncate(len);
    data
}

#[test]
fn decodes_mixtures_at_every_level() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..45 {
        let max_len = 1 << (round / 2).min(21);
        let len = rng.usize(max_len / 2..=max_len);
        let data = mixture(&mut rng, len);
        assert!(
            unpack(&pack(&data, 1 + round % 9)).unwrap() == data,
            "round {round}"
        );
    }
}

#[test]
fn decodes_runs_of_every_length_and_periodic_blocks() {
    let runs = (0..600)
        .flat_map(|len| vec![(len % 3) as u8; len])
        .collect();
    let periodic = [
        b"ab".repeat(200_000),
        b"abcde".repeat(19_000),
        vec![0; 255 * 30_000],
        vec![7; 4],
    ];
    for data in periodic.into_iter().chain([runs]) {
        assert!(unpack(&pack(&data, 9)).unwrap() == data);
    }
}

#[test]
fn decodes_many_streams_with_empty_ones_between() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (mut data, mut packed) = (Vec::new(), Vec::new());
    for len in [0, 5, 0, 0, 250_000, 1, 120_000, 0] {
        let part = mixture(&mut rng, len);
        packed.extend(pack(&part, rng.u32(1..=9)));
        data.extend(part);
    }
    assert!(unpack(&packed).unwrap() == data);
}

#[test]
fn decodes_what_the_bzip2_and_lbzip2_programs_write() {
    let mut rng = fastrand::Rng::with_seed(3);
    let data = [
        mixture(&mut rng, 1_500_000),
        vec![0; 30_000_000],
        mixture(&mut rng, 300_000),
    ]
    .concat();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&data).unwrap();
    for (program, level) in [
        ("bzip2", "-1"),
        ("bzip2", "-9"),
        ("lbzip2", "-1"),
        ("lbzip2", "-9"),
    ] {
        let output = Command::new(program)
            .args([level, "-c"])
            .arg(file.path())
            .stderr(Stdio::inherit())
            .output();
        let packed = output.expect("tests/run installs bzip2 and lbzip2").stdout;
        assert!(unpack(&packed).unwrap() == data, "{program} {level}");
    }
}

#[test]
fn a_marker_inside_a_block_is_not_taken_for_the_next_block() {
    // A block lists its byte values in 16-bit rows, so these values spell the marker in every
    // header.
    let values: Vec<u8> = (0..48)
        .filter(|bit| BLOCK_MARKER >> (47 - bit) & 1 == 1)
        .collect();
    let mut rng = fastrand::Rng::with_seed(4);
    let mut index = 0;
    let noise: Vec<u8> = (0..250_000)
        .map(|_| {
            index = (index + rng.usize(1..values.len())) % values.len();
            values[index]
        })
        .collect();
    for data in [noise, values.repeat(40_000)] {
        let packed = pack(&data, 1);
        let is_marker =
            |bit: &usize| bits::word_at(&packed, bit / 8) << (bit % 8) >> 16 == BLOCK_MARKER;
        let markers = (0..packed.len() * 8).filter(is_marker).count();
        assert_eq!(markers, 2 * data.len().div_ceil(99_981));
        assert!(unpack(&packed).unwrap() == data);
    }
}

#[test]
fn damage_is_refused_unless_the_reference_decoder_reads_the_same_bytes() {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut refused = 0;
    for _ in 0..30 {
        let len = rng.usize(1..4000);
        let clean = [pack(&mixture(&mut rng, len), 1), pack(b"second stream", 2)].concat();
        for _ in 0..50 {
            let mut packed = clean.clone();
            let index = rng.usize(..packed.len());
            packed[index] ^= 1 << rng.u8(0..8);
            let mut expected = Vec::new();
            let reference =
                bzip2::read::MultiBzDecoder::new(&packed[..]).read_to_end(&mut expected);
            match unpack(&packed) {
                Ok(output) => assert!(reference.is_ok() && output == expected, "byte {index}"),
                Err(error) => {
                    assert!(error.is::<Damaged>(), "{error:#}");
                    refused += 1;
                }
            }
        }
    }
    assert!(refused > 1200, "{refused}");
}

#[test]
fn every_truncation_and_any_trailing_byte_is_refused() {
    let packed = pack(&mixture(&mut fastrand::Rng::with_seed(6), 400), 9);
    for len in 0..packed.len() {
        assert!(unpack(&packed[..len]).unwrap_err().is::<Damaged>(), "{len}");
    }
    for tail in [&b"\0"[..], b"BZh9", b"trailing words"] {
        assert!(
            unpack(&[&packed, tail].concat())
                .unwrap_err()
                .is::<Damaged>()
        );
    }
}

#[test]
fn a_block_larger_than_its_level_is_refused() {
    let mut rng = fastrand::Rng::with_seed(1);
    let data: Vec<u8> = (0..150_000).map(|_| rng.u8(..)).collect();
    let mut packed = pack(&data, 2);
    assert!(unpack(&packed).unwrap() == data);
    packed[3] = b'1';
    let error = unpack(&packed).unwrap_err().to_string();
    assert!(error.contains("larger than its stream allows"), "{error}");
}

#[test]
fn endless_input_without_a_marker_is_refused() {
    let mut input = b"BZh91AY&SY".chain(std::io::repeat(0x55));
    let error = super::decode(&mut input, limits(1), &mut |_| {
        Ok(ControlFlow::Continue(()))
    })
    .unwrap_err();
    assert!(
        error.to_string().contains("longer than the format allows"),
        "{error}"
    );
}

#[test]
fn move_to_front_kernels_agree_with_moving_a_list() {
    let mut rng = fastrand::Rng::with_seed(7);
    let cases = [0, 1, 3, 70, 255]
        .map(|highest_rank| [0, 1, 15, 16, 17, 200].map(|batches| (highest_rank, batches)));
    for &(highest_rank, batches) in cases.as_flattened() {
        let mut alphabet: [u8; 256] = std::array::from_fn(|byte| byte as u8);
        rng.shuffle(&mut alphabet);
        let ranks: Vec<u8> = (0..batches * mtf::BATCH)
            .map(|_| rng.u8(0..=highest_rank))
            .collect();
        let mut list = alphabet;
        let move_to_front = |&rank: &u8| {
            list[..=usize::from(rank)].rotate_right(1);
            list[0]
        };
        let expected: Vec<u8> = ranks.iter().map(move_to_front).collect();
        for kernels in Kernels::all() {
            let mut symbols = ranks.clone();
            kernels.undo_mtf(&alphabet, &mut symbols);
            assert!(
                symbols == expected,
                "{kernels:?}: {batches} batches of ranks up to {highest_rank}"
            );
        }
    }
}
