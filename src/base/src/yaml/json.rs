//! Parses strict JSON into the same tree as YAML. A duplicate key appears twice in the tree.

use std::cell::Cell;
use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::node::{Content, Node};

const MAX_DEPTH: usize = 128;

pub fn parse_json(source: &str) -> serde_json::Result<Node> {
    let position = &Cell::new((0, 1));
    let mut deserializer = serde_json::Deserializer::from_str(source);
    deserializer.disable_recursion_limit();
    let node = Reader {
        source,
        position,
        depth: 0,
    }
    .deserialize(&mut deserializer)?;
    deserializer.end().map(|()| node)
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    source: &'a str,
    /// The offset and line of the last string without escapes. serde_json borrows such strings from
    /// the source, and their addresses are the only position information that it exposes.
    position: &'a Cell<(usize, u64)>,
    depth: usize,
}

impl Reader<'_> {
    fn node(self, content: Content) -> Node {
        Node {
            line: self.position.get().1,
            content,
        }
    }

    fn scalar<E>(self, value: impl Into<Value>) -> Result<Node, E> {
        Ok(self.node(Node::from_json(value.into()).content))
    }

    fn nested<E: Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!(
                "it is nested deeper than the recursion limit of {MAX_DEPTH} levels"
            )));
        }
        Ok(Self {
            depth: self.depth + 1,
            ..self
        })
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'de> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'de> {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.scalar(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        self.scalar(text)
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Node, E> {
        let ((last, line), offset) = (
            self.position.get(),
            text.as_ptr().addr() - self.source.as_ptr().addr(),
        );
        self.position.set((
            offset,
            line + self.source[last..offset].matches('\n').count() as u64,
        ));
        self.scalar(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let (nested, mut list, mut items) = (self.nested()?, self.node(Content::Null), Vec::new());
        while let Some(item) = access.next_element_seed(nested)? {
            items.push(item);
        }
        items.shrink_to_fit();
        list.content = Content::List(items);
        Ok(list)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let (nested, mut entries) = (self.nested()?, Vec::new());
        while let Some(Node {
            line,
            content: Content::Scalar { text, .. },
        }) = access.next_key_seed(nested)?
        {
            entries.push((
                text,
                Node {
                    line,
                    content: access.next_value_seed(nested)?.content,
                },
            ));
        }
        entries.shrink_to_fit();
        let line = entries
            .first()
            .map_or(self.position.get().1, |(_, first)| first.line);
        Ok(Node {
            line,
            content: Content::Map(entries),
        })
    }
}
