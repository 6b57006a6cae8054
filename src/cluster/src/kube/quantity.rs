//! Kubernetes's resource quantities.

use anyhow::{Context, Result, ensure};

use glowplug_base::text::excerpt;

/// Parses a quantity into cores or bytes. Negative quantities are refused, because the kubelet
/// refuses them.
pub fn parse(input: &str) -> Result<f64> {
    let unsigned = input.strip_prefix('+').unwrap_or(input);
    let digits = unsigned
        .find(|letter: char| !letter.is_ascii_digit() && letter != '.')
        .unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(digits);
    let position = |suffixes: &[&str]| {
        suffixes
            .iter()
            .position(|&known| known == suffix)
            .map(|index| index as i32)
    };
    let binary =
        position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024f64.powi(power));
    let decimal = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])
        .map(|index| 1000f64.powi(index - 3));
    let exponent = || Some(10f64.powi(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()));
    let amount = number
        .parse::<f64>()
        .ok()
        .zip(binary.or(decimal).or_else(exponent));
    let (number, scale) = amount.with_context(|| {
        format!(
            "{:?} is not a quantity; write it as 250m, 2, 512Mi or 1G",
            excerpt(input)
        )
    })?;
    Ok(number * scale)
}

/// Parses an eviction threshold, which is a quantity above zero or a percentage of `total`.
pub fn threshold(input: &str, total: f64) -> Result<f64> {
    if let Some(number) = input.strip_suffix('%') {
        let percent = number
            .parse::<f64>()
            .ok()
            .filter(|percent| (0.0..=100.0).contains(percent));
        let percent = percent
            .with_context(|| format!("{:?} is not a percentage from 0% to 100%", excerpt(input)))?;
        // The kubelet treats both 0% and 100% as "never evict".
        return Ok(total * (percent % 100.0) / 100.0);
    }
    let amount = parse(input)?;
    ensure!(
        amount > 0.0,
        "a threshold of {input:?} stops the kubelet from starting; write 0% to turn the threshold off"
    );
    Ok(amount)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_valid_quantities_and_refuses_invalid_ones() {
        for (input, amount) in [
            ("250m", 0.25),
            ("1.5Gi", 1_610_612_736.0),
            ("1e3", 1000.0),
            ("2E", 2e18),
            ("+.5k", 500.0),
            ("0", 0.0),
        ] {
            assert_eq!(parse(input).unwrap(), amount, "{input}");
        }
        for bad in [
            "", "1GB", "1gi", "1 Gi", "-1", "1K", "Mi", "1.2.3", "1e", "inf", "10%",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
        assert_eq!(threshold("12.5%", 800.0).unwrap(), 100.0);
        assert!(threshold("0", 1.0).is_err() && threshold("101%", 1.0).is_err());
    }
}
