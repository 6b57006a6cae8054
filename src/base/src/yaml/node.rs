//! The tree that YAML and JSON are read into.

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: u64,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Null,
    /// A scalar's typed value and its original text. The text matters for a value such as 00112233,
    /// which YAML reads as a number but which may be meant as a string.
    Scalar {
        value: Value,
        text: String,
        /// False if quotes or a tag force the scalar to be a string.
        is_typed: bool,
    },
    List(Vec<Node>),
    /// The entries of a map. The `line` of each value is the line of its key.
    Map(Vec<(String, Node)>),
}

impl Node {
    /// Builds a tree in which every line number is 0.
    pub fn from_json(value: Value) -> Self {
        let content = match value {
            Value::Null => Content::Null,
            Value::Array(items) => Content::List(items.into_iter().map(Self::from_json).collect()),
            Value::Object(entries) => Content::Map(
                entries
                    .into_iter()
                    .map(|(key, value)| (key, Self::from_json(value)))
                    .collect(),
            ),
            value => Content::Scalar {
                is_typed: false,
                text: value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned),
                value,
            },
        };
        Self { line: 0, content }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    /// Whether the node is null or a blank string. Terraform writes an unset variable as either.
    pub fn is_blank(&self) -> bool {
        match &self.content {
            Content::Null => true,
            Content::Scalar { text, .. } => text.trim().is_empty(),
            _ => false,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Content::Map(entries) = &self.content else {
            return None;
        };
        entries
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, node)| node)
    }

    /// Like `to_json`, but each scalar becomes a string with its original text.
    pub fn to_json_texts(&self) -> Value {
        self.convert(|_, text, _| text.into())
    }

    pub fn to_json(&self) -> Value {
        self.convert(|value, _, _| value.clone())
    }

    /// Like `to_json`, but follows YAML 1.1 as Kubernetes does: an unquoted `yes` or `off` is a
    /// boolean.
    pub fn to_kubernetes_json(&self) -> Value {
        self.convert(|value, text, is_typed| match text {
            "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" if is_typed => true.into(),
            "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" if is_typed => false.into(),
            _ => value.clone(),
        })
    }

    fn convert(&self, scalar: fn(&Value, &str, bool) -> Value) -> Value {
        match &self.content {
            Content::Null => Value::Null,
            Content::Scalar {
                value,
                text,
                is_typed,
            } => scalar(value, text, *is_typed),
            Content::List(items) => items.iter().map(|node| node.convert(scalar)).collect(),
            Content::Map(entries) => entries
                .iter()
                .map(|(key, node)| (key.clone(), node.convert(scalar)))
                .collect(),
        }
    }
}

/// Whether a value is null, empty, or an object whose fields are all blank. Matchbox and Terraform
/// write out every object, even an empty one.
pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(entries) => entries.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}
