//! Determines a scalar's type by the rules of Go's yaml.v3, which is the parser that Butane uses.

use anyhow::{Context, Result};
use base64::prelude::*;
use serde_json::Value;

use super::node::Content;

pub fn read(text: String, is_plain: bool, tag: Option<&str>) -> Result<Content> {
    let is_typed = tag.map_or(is_plain, |tag| {
        matches!(tag, "null" | "bool" | "int" | "float")
    });
    let text = if tag == Some("binary") {
        decode(&text)?
    } else {
        text
    };
    let value = match text.as_str() {
        text if !is_typed => text.into(),
        "" | "~" | "null" | "Null" | "NULL" => return Ok(Content::Null),
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        text => number(text).unwrap_or_else(|| text.into()),
    };
    Ok(Content::Scalar {
        value,
        text,
        is_typed,
    })
}

fn decode(encoded: &str) -> Result<String> {
    let digits: String = encoded.split_whitespace().collect();
    let bytes = BASE64_STANDARD
        .decode(digits)
        .ok()
        .context("the !!binary value is not valid base64")?;
    let advice =
        "the !!binary value is not UTF-8 text; in Butane, give it as a source of data:;base64,...";
    String::from_utf8(bytes).ok().context(advice)
}

/// Parses a number. Returns `None` for one that JSON cannot represent, such as `.inf`, which then
/// stays a string.
fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let text = text.replace('_', "").to_ascii_lowercase();
    let (sign, unsigned) = text.split_at(text.starts_with(['+', '-']).into());
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x', ..] => (16, &unsigned[2..]),
        [b'0', b'o', ..] => (8, &unsigned[2..]),
        [b'0', b'b', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let integer = i128::from_str_radix(&format!("{sign}{digits}"), radix).ok();
    let integer = integer
        .filter(|_| !digits.starts_with(['+', '-']))
        .and_then(serde_json::Number::from_i128);
    integer
        .or_else(|| serde_json::Number::from_f64(text.parse().ok()?))
        .map(Value::Number)
}
