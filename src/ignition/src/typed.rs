//! Checks a config's tree against the schema. Unknown keys are dropped with a warning, as Ignition
//! drops them, and a value of the wrong type is an error.

use serde_json::{Map, Value, json};

use glowplug_base::text;
use glowplug_base::yaml::{self, Content, Node};

use super::model::{Config, Part};
use super::problems::{Problems, Trail};
use super::schema::{self, Key, ValueKind, snake_case};
use super::schema2;

pub struct Reader<'a> {
    pub major: u8,
    pub minor: u8,
    pub is_butane: bool,
    pub problems: &'a Problems,
}

/// Returns a config that holds only this JSON's `ignition.version`, if that is a string.
pub fn version_only(tree: &Node) -> Config {
    let reader = Reader {
        major: 3,
        minor: 0,
        is_butane: false,
        problems: &Problems::default(),
    };
    Config::from_json(reader.value(tree, &schema::VERSION, &Trail::default(), Value::Null))
}

/// Detects a mistyped octal number. A mode of 0680 must not be read as the decimal 680.
fn has_leading_zero(number: &str) -> bool {
    matches!(number.as_bytes(), [b'0', b'0'..=b'9', ..])
}

impl Reader<'_> {
    pub fn read(&self, tree: &Node) -> Config {
        let kind = if self.major == 2 {
            &schema2::CONFIG
        } else {
            &schema::CONFIG
        };
        Config::from_json(self.value(tree, kind, &Trail::default(), Value::Null))
    }

    /// Converts one value. `earlier` is the previous value of a repeated key, because Go merges a
    /// repeated object into the earlier one.
    fn value(&self, node: &Node, kind: &ValueKind, trail: &Trail, earlier: Value) -> Value {
        let expected = match (kind, &node.content) {
            (ValueKind::Object(_), Content::Null) => return earlier,
            (_, Content::Null) => return Value::Null,
            (ValueKind::Object(keys), Content::Map(entries)) => {
                let object = if let Value::Object(object) = earlier {
                    object
                } else {
                    Map::new()
                };
                return self.object(entries, keys, trail, object).into();
            }
            (ValueKind::List(kind), Content::List(items)) => return self.list(items, kind, trail),
            (_, Content::Scalar { value, text, .. })
                if let Some(scalar) = self.scalar(kind, value, text) =>
            {
                return scalar;
            }
            _ => self.expectation(kind, &node.content),
        };
        self.problems.error(trail, expected);
        Value::Null
    }

    fn scalar(&self, kind: &ValueKind, value: &Value, text: &str) -> Option<Value> {
        match (kind, value) {
            (ValueKind::Text, _) if value.is_string() || self.is_butane => Some(text.into()),
            (ValueKind::Integer, _) if value.is_i64() => Some(value.clone()),
            // Go accepts 1e3 and 8.0 as integers in YAML, but not in JSON.
            (ValueKind::Integer, _) if self.is_butane && !has_leading_zero(text) => {
                let is_whole = |real: &f64| real.fract() == 0.0 && real.abs() < 1e15;
                Some((value.as_f64().filter(is_whole)? as i64).into())
            }
            (ValueKind::Boolean, Value::Bool(_)) => Some(value.clone()),
            (ValueKind::Boolean, Value::String(word)) if self.is_butane => {
                text::boolean(word).map(Value::from)
            }
            _ => None,
        }
    }

    fn expectation(&self, kind: &ValueKind, actual: &Content) -> &'static str {
        match (kind, actual) {
            (ValueKind::Integer, Content::Scalar { value, .. }) if value.is_number() => {
                "expected a whole number of up to 18 digits, with no point; after a leading 0 it is octal"
            }
            (ValueKind::Text, Content::Map(_)) if self.is_butane => {
                "expected text; quote it if it holds a colon or braces"
            }
            (ValueKind::Text, _) => "expected text",
            (ValueKind::Integer, _) => "expected a whole number, without quotes",
            (ValueKind::Boolean, _) => "expected true or false",
            (ValueKind::List(_), _) => "expected a list",
            (ValueKind::Object(_), _) => "expected keys and values",
        }
    }

    /// Converts a list. Go drops a null item in YAML, and reads it as an empty entry in JSON. An
    /// item of the wrong type also becomes an empty entry, so that later items keep their indexes.
    fn list(&self, items: &[Node], kind: &ValueKind, trail: &Trail) -> Value {
        let item = |(index, item): (usize, &Node)| {
            let trail = trail.index(index);
            let value = self.value(item, kind, &trail, Value::Null);
            if value.is_null() && !item.is_null() {
                self.problems.skip_entry(trail);
            }
            match (value, kind) {
                (Value::Null, ValueKind::Text) => json!(""),
                (Value::Null, _) => json!({}),
                (value, _) => value,
            }
        };
        items
            .iter()
            .filter(|item| !(self.is_butane && item.is_null()))
            .enumerate()
            .map(item)
            .collect()
    }

    /// Returns the keys that this file format has, each with its spelling in that format.
    fn spellings<'k>(&self, keys: &'k [Key]) -> Vec<(String, &'k Key)> {
        let spell = |key: &'k Key| match self.is_butane {
            true => Some((snake_case(key.name), key)),
            false => (!key.is_butane_only).then(|| (key.name.to_owned(), key)),
        };
        keys.iter().filter_map(spell).collect()
    }

    fn object(
        &self,
        entries: &[(String, Node)],
        keys: &[Key],
        trail: &Trail,
        mut object: Map<String, Value>,
    ) -> Map<String, Value> {
        let keys = self.spellings(keys);
        for (written_key, node) in entries {
            // Go's JSON reader ignores the case of keys.
            match keys.iter().find(|(name, _)| {
                name == written_key || (!self.is_butane && name.eq_ignore_ascii_case(written_key))
            }) {
                Some((_, key)) if key.since <= self.minor => {
                    let (trail, earlier) = (trail.key(key.name), object.shift_remove(key.name));
                    if earlier.is_some() {
                        self.problems
                            .warning(&trail, "this key is given twice; merge the two");
                    }
                    match self.value(node, key.kind, &trail, earlier.unwrap_or_default()) {
                        Value::Null => {}
                        value => drop(object.insert(key.name.to_owned(), value)),
                    }
                }
                Some(_) if yaml::is_blank(&node.to_json()) => {}
                Some((_, key)) => self.problems.warning(
                    &trail.key(written_key),
                    format_args!(
                        "unknown key in this version; it was added in Ignition spec {}.{}",
                        self.major, key.since
                    ),
                ),
                None => {
                    // Finding the closest key is slow, so it is done only if the warning is shown.
                    let hint = std::fmt::from_fn(|formatter| {
                        let known =
                            text::closest(written_key, keys.iter().map(|(name, _)| name.as_str()));
                        known.map_or(Ok(()), |name| write!(formatter, "; did you mean {name}?"))
                    });
                    self.problems
                        .warning(&trail.key(written_key), format_args!("unknown key{hint}"));
                }
            }
        }
        object
    }
}
