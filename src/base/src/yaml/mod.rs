//! Parses YAML and JSON into a tree with line numbers, so that all mistakes can be reported at
//! once. `parse` and `parse_json` build the tree, `Fields` reads settings from it, and `render`
//! writes YAML. This module opens no files and does not know what any key means.

mod fields;
mod json;
mod node;
mod read;
mod scalar;

use anyhow::{Context, Result};
use serde::Serialize;

pub use fields::{Field, Fields, Report};
pub use json::parse_json;
pub use node::{Content, Node, is_blank};
pub use read::{parse, parse_all};

/// Renders block-style YAML. Every string is written on one line, and is quoted if a YAML 1.1 or
/// 1.2 parser would read it as another type.
pub fn render(value: &impl Serialize) -> Result<String> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options).context("writing YAML")
}

/// Like `render`, but writes multi-line strings as block scalars if the result parses back to the
/// same value.
pub fn render_for_people(value: &serde_json::Value) -> Result<String> {
    let text = serde_saphyr::to_string(value).context("writing YAML")?;
    match parse(&text) {
        Ok(tree) if tree.to_json() == *value => Ok(text),
        _ => render(value),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_keep_the_text_that_was_written() {
        for written in [
            "00112233",
            "00112299",
            "1234e567",
            "12e3",
            "123456789012345678901234567890123456",
            "4081.20",
            "True",
            "0x1F",
        ] {
            let node = parse(&format!("é: 1\r\nkey: {written} # note\r\n")).unwrap();
            let Content::Map(entries) = node.content else {
                panic!()
            };
            assert!(
                matches!(&entries[1].1, Node { line: 2, content: Content::Scalar { text, .. } } if text == written),
                "{entries:?}"
            );
        }
    }

    #[test]
    fn strings_that_yaml_1_1_would_retype_are_quoted() {
        for text in [
            "yes",
            "N",
            "off",
            "0644",
            "1e3",
            "1_000",
            "12:30",
            "2024-01-01",
            "~",
            "",
            "a: b",
            "#x",
            "a\nb",
            "0x1f",
            "<<",
            "=",
        ] {
            let rendered = render(&json!({ "key": text })).unwrap();
            assert!(
                rendered.starts_with("key: \"") || rendered.starts_with("key: '"),
                "{rendered}"
            );
            assert_eq!(parse(&rendered).unwrap().to_json()["key"], text);
        }
    }

    #[test]
    fn any_text_comes_back_as_a_key_and_as_a_value() {
        let pieces = [
            "no", "Y", "null", "~", "1", "0", ".", "e3", "_", ":", " ", "#", "-", "\n", "\r", "\t",
            "'", "\"", "\\", "<<", "é", "\u{85}", "\u{2028}", "\u{feff}", "\0", "0x", "inf", "[",
            "{", ",", "&", "*", "!", "|", "%", "---", "?",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        let short = (0..3000).map(|_| {
            (0..rng.usize(..5))
                .map(|_| pieces[rng.usize(..pieces.len())])
                .collect()
        });
        for text in short.chain(["long words ".repeat(300), "k".repeat(3000)]) {
            let value = json!({ "map": { &text: text }, "list": [text] });
            assert_eq!(parse(&render(&value).unwrap()).unwrap().to_json(), value);
        }
        assert_eq!(
            render(&json!({"no": 1, "0755": 2})).unwrap(),
            "\"no\": 1\n\"0755\": 2\n"
        );
    }

    #[test]
    fn values_are_those_that_go_reads() {
        for (source, expected) in [
            ("k: |\n  a", json!("a")),
            ("k: |+\n  a", json!("a")),
            ("k: >\n  a\n  b", json!("a b")),
            ("k: |\r\n  a\r\n  b\r\n", json!("a\nb\n")),
            ("k: |-\n  1\n", json!("1")),
            (
                "k: [0644, 0o644, 0x1F, -0b11, 1_000, 1e3, 089, +1]",
                json!([420, 420, 31, -3, 1000, 1e3, 89.0, 1]),
            ),
            (
                "k: [12:30, 2024-01-01, nULL, .inf, 1e999]",
                json!(["12:30", "2024-01-01", "nULL", ".inf", "1e999"]),
            ),
            (
                "k: [~, '~', !!str 1, !!int '1', !!binary aGk=, ! 1]",
                json!([null, "~", "1", 1, "hi", "1"]),
            ),
            (
                "k: {null: 1, 010: 2, '<<': 3}",
                json!({"null": 1, "010": 2, "<<": 3}),
            ),
            (
                "a: &a {x: 1, y: 1}\nk: {<<: [*a, {y: 2, z: 2}], x: 3}",
                json!({"x": 3, "y": 1, "z": 2}),
            ),
            ("---\n# a\n---\nk: 1\n...\n---\n# b\n", json!(1)),
        ] {
            assert_eq!(parse(source).unwrap().to_json()["k"], expected, "{source}");
        }
    }

    #[test]
    fn mistakes_name_their_line() {
        for (source, cause) in [
            ("a: 1\n---\nb: 2", "line 3: a second YAML document"),
            ("a: 1\nb: 2\na: 3", "line 3: duplicate key a"),
            (
                "a: 1\nb: {{ name }}",
                "line 2: a key must be a single value; fill in a {{ placeholder }}",
            ),
            ("a: &a\n  - *a", "line 2: an alias is inside its own anchor"),
            ("a:\u{a0}1\nb: 2", "line 1 has a no-break space"),
            ("a: 1\n<<: 2", "line 2: << takes"),
            ("a:\n\tb: 1", "line 2"),
        ] {
            let error = format!("{:#}", parse(source).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn large_real_files_are_below_every_limit() {
        let comments = "  # - name: old\n".repeat(5000);
        assert_eq!(
            parse(&format!("k:\n{comments}  - a\n{comments}"))
                .unwrap()
                .to_json(),
            json!({"k": ["a"]})
        );
        let shared: String = (0..100).map(|index| format!("k{index}: 1, ")).collect();
        let anchors: String = (0..60_000)
            .map(|index| format!("- &a{index} x\n"))
            .collect();
        let source = format!(
            "- &shared {{{shared}}}\n{}{anchors}",
            "- {<<: *shared, name: a}\n".repeat(2000)
        );
        assert_eq!(parse(&source).unwrap().to_json()[2000]["k99"], 1);
    }

    #[test]
    fn depth_is_limited_where_the_manual_says() {
        let nested = |depth: usize, innermost: &str| {
            format!("{}{innermost}{}", "[".repeat(depth), "]".repeat(depth))
        };
        assert!(parse(&nested(64, "")).is_ok() && parse_json(&nested(128, "")).is_ok());
        assert!(
            parse_json(&nested(129, ""))
                .unwrap_err()
                .to_string()
                .contains("limit of 128 levels")
        );
        let aliased = |depth| format!("- &a {}\n- {}", nested(32, ""), nested(depth, "*a"));
        assert!(parse(&aliased(31)).is_ok());
        for source in [
            nested(65, ""),
            format!("- {}", nested(64, "")),
            "- ".repeat(65),
            aliased(32),
        ] {
            assert!(
                parse(&source)
                    .unwrap_err()
                    .to_string()
                    .contains("limit of 64 levels"),
                "{source}"
            );
        }
    }

    #[test]
    fn deep_nesting_and_alias_bombs_are_refused() {
        assert!(parse(&"[".repeat(100_000)).is_err());
        let levels =
            (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
        assert!(parse(&format!("a0: &a0 x\n{}", levels.collect::<String>())).is_err());
    }
}
