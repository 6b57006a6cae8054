//! Arithmetic on byte ranges.

use std::ops::Range;

pub fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

pub fn without(mut ranges: Vec<Range<u64>>, excluded: &[Range<u64>]) -> Vec<Range<u64>> {
    for hole in excluded {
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
    fn exactly_the_excluded_ranges_are_removed() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut ranges = |count: usize| {
                (0..count)
                    .map(|_| rng.u64(..60))
                    .map(|start| start..start + 1 + start % 17)
                    .collect::<Vec<_>>()
            };
            let (wanted, excluded) = (ranges(3), ranges(3));
            let left = without(wanted.clone(), &excluded);
            let covers =
                |ranges: &[Range<u64>], byte: u64| ranges.iter().any(|range| range.contains(&byte));
            assert!(
                (0..80).all(|byte| covers(&left, byte)
                    == (covers(&wanted, byte) && !covers(&excluded, byte)))
            );
        }
    }
}
