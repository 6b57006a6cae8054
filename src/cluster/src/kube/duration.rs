//! Durations in Go's format, such as `1h30m`.

use anyhow::{Context, Result};

use glowplug_base::text::excerpt;

/// Parses a duration into seconds.
pub fn parse(input: &str) -> Result<f64> {
    let unsigned = input.strip_prefix(['+', '-']).unwrap_or(input);
    let seconds = if unsigned == "0" {
        Some(0.0)
    } else {
        total_seconds(unsigned).filter(|_| !unsigned.is_empty())
    };
    let seconds = seconds.with_context(|| {
        format!(
            "{:?} is not a duration; write it as 30s, 5m or 1h30m",
            excerpt(input)
        )
    })?;
    Ok(if input.starts_with('-') {
        -seconds
    } else {
        seconds
    })
}

fn total_seconds(mut rest: &str) -> Option<f64> {
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|letter| !is_numeric(letter))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let scale = match unit {
            "ns" => 1e-9,
            "us" | "µs" | "μs" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        (seconds, rest) = (seconds + number.parse::<f64>().ok()? * scale, after);
    }
    (seconds <= i64::MAX as f64 / 1e9).then_some(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_but_zero_needs_a_unit() {
        assert_eq!(
            ["0", "1h30m", "-1.5s", "500ms"].map(|input| parse(input).unwrap()),
            [0.0, 5400.0, -1.5, 0.5]
        );
        for bad in ["", "30", "1d", "5 m", "1m30", "s", "5M", "9999999h"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
