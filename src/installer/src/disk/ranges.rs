//! Arithmetic on ranges of bytes.

use std::ops::Range;

pub fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

pub fn without(mut ranges: Vec<Range<u64>>, spared: &[Range<u64>]) -> Vec<Range<u64>> {
    for hole in spared {
        let sides = ranges.iter().flat_map(|range| {
            [
                range.start..range.end.min(hole.start),
                range.start.max(hole.end)..range.end,
            ]
        });
        ranges = sides.filter(|side| !side.is_empty()).collect();
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_what_is_not_spared_remains() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut ranges = |count: usize| {
                (0..count)
                    .map(|_| rng.u64(..60))
                    .map(|start| start..start + 1 + start % 17)
                    .collect::<Vec<_>>()
            };
            let (wanted, spared) = (ranges(3), ranges(3));
            let left = without(wanted.clone(), &spared);
            let covers =
                |ranges: &[Range<u64>], byte: u64| ranges.iter().any(|range| range.contains(&byte));
            assert!((0..80).all(
                |byte| covers(&left, byte) == (covers(&wanted, byte) && !covers(&spared, byte))
            ));
        }
    }
}
