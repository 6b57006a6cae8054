//! Kubernetes's resource quantities.

use anyhow::{Context, Result, ensure};

use glowplug_base::text::excerpt;

/// The amount, in cores or bytes. Negative ones are refused, as the kubelet refuses them.
pub fn parse(written: &str) -> Result<f64> {
    let unsigned = written.strip_prefix('+').unwrap_or(written);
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
            excerpt(written)
        )
    })?;
    Ok(number * scale)
}

/// An eviction threshold: a quantity above zero, or a percentage of `whole`.
pub fn threshold(written: &str, whole: f64) -> Result<f64> {
    if let Some(number) = written.strip_suffix('%') {
        let percent = number
            .parse::<f64>()
            .ok()
            .filter(|percent| (0.0..=100.0).contains(percent));
        let percent = percent.with_context(|| {
            format!("{:?} is not a percentage from 0% to 100%", excerpt(written))
        })?;
        // The kubelet takes both ends to mean "never".
        return Ok(whole * (percent % 100.0) / 100.0);
    }
    let amount = parse(written)?;
    ensure!(
        amount > 0.0,
        "a threshold of {written:?} stops the kubelet; write 0% to turn it off"
    );
    Ok(amount)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_and_no_other() {
        for (written, amount) in [
            ("250m", 0.25),
            ("1.5Gi", 1_610_612_736.0),
            ("1e3", 1000.0),
            ("2E", 2e18),
            ("+.5k", 500.0),
            ("0", 0.0),
        ] {
            assert_eq!(parse(written).unwrap(), amount, "{written}");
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
