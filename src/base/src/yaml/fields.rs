//! Reads typed values from a YAML tree, and collects every mistake with its line and key path.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

use super::node::{Content, Node};
use crate::text;
use crate::warnings::Warnings;

#[derive(Default)]
pub struct Report {
    mistakes: RefCell<Vec<Mistake>>,
    pub warnings: Warnings,
}

struct Mistake {
    line: u64,
    path: String,
    reason: String,
    may_be_duplicate: bool,
}

impl Report {
    pub fn top<'a>(&'a self, node: &'a Node) -> Field<'a> {
        Field {
            node,
            path: String::new(),
            is_merged: false,
            report: self,
        }
    }

    /// Returns `value` if no mistake was reported, and otherwise an error that lists the mistakes.
    pub fn conclude<T>(&self, value: Option<T>) -> Result<T> {
        let mut mistakes = self.mistakes.take();
        mistakes.sort_by_key(|mistake| (mistake.line, mistake.may_be_duplicate));
        let mut seen = HashSet::new();
        let mistakes: Vec<_> = mistakes
            .iter()
            .filter(|mistake| {
                seen.insert((mistake.line, &mistake.reason)) || !mistake.may_be_duplicate
            })
            .map(|mistake| {
                let colon = if mistake.path.is_empty() { "" } else { ": " };
                format!(
                    "line {}: {}{colon}{}",
                    mistake.line, mistake.path, mistake.reason
                )
            })
            .collect();
        value
            .filter(|_| mistakes.is_empty())
            .ok_or_else(|| anyhow!(text::mistakes(&mistakes)))
    }
}

/// A YAML value and its key path. If the value has the wrong form, an accessor reports a mistake
/// and returns `None` or an empty list.
#[derive(Clone)]
pub struct Field<'a> {
    pub node: &'a Node,
    path: String,
    /// Whether the tree was merged from parts of the file that are also read elsewhere, so that the
    /// same mistake may be reported more than once.
    is_merged: bool,
    report: &'a Report,
}

impl<'a> Field<'a> {
    /// The warnings about the whole file that this value is in.
    pub fn warnings(&self) -> &'a Warnings {
        &self.report.warnings
    }

    pub fn reject(&self, reason: impl Display) {
        self.reject_at(self.node.line, reason);
    }

    /// Reports a mistake at `line`, for a nested value whose `Field` is no longer available.
    pub fn reject_at(&self, line: u64, reason: impl Display) {
        self.report.mistakes.borrow_mut().push(Mistake {
            line: line.max(1),
            path: self.path.clone(),
            reason: format!("{reason:#}"),
            may_be_duplicate: self.is_merged,
        });
    }

    pub fn reject_as_unknown<'k>(
        &self,
        reason: &str,
        word: &str,
        known: impl IntoIterator<Item = &'k str>,
    ) {
        // The search for a similar word is slow and only the first mistakes are shown, so later
        // mistakes get no suggestion.
        let should_suggest = self.report.mistakes.borrow().len() < 10 * text::MAX_MISTAKES_SHOWN;
        match should_suggest.then(|| text::closest(word, known)).flatten() {
            Some(known) => self.reject(format_args!("{reason}; did you mean {known}?")),
            None => self.reject(reason),
        }
    }

    /// Returns a field with the same path and a different value.
    pub fn with_node(&self, node: &'a Node) -> Self {
        Self {
            node,
            ..self.clone()
        }
    }

    /// Like `with_node`, for a value that was merged from several parts of the file. A mistake in
    /// one of those parts is reported only once.
    pub fn with_merged_node(&self, node: &'a Node) -> Self {
        Self {
            is_merged: true,
            ..self.with_node(node)
        }
    }

    /// Returns a map's value for `key`, unless it is absent or blank. Unlike `fields`, this does
    /// not check the map for unknown keys.
    pub fn get(&self, key: &str) -> Option<Self> {
        let node = self.node.get(key).filter(|node| !node.is_blank())?;
        Some(self.child(node, format_args!(".{key}")))
    }

    pub fn check<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.reject(error)).ok()
    }

    fn expected<T>(&self, form: &str) -> Option<T> {
        self.reject(format_args!("expected {form}"));
        None
    }

    fn child(&self, node: &'a Node, step: std::fmt::Arguments<'_>) -> Self {
        let path = format!("{}{step}", self.path)
            .trim_start_matches('.')
            .to_owned();
        Self {
            node,
            path,
            is_merged: self.is_merged,
            report: self.report,
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.node.content, Content::Map(_))
    }

    pub fn text(&self) -> Option<&'a str> {
        match &self.node.content {
            Content::Scalar { text, .. } => Some(text),
            _ => self.expected("a single value"),
        }
    }

    /// Parses the scalar's text, with surrounding whitespace removed.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
        self.check(parse(self.text()?.trim()))
    }

    pub fn boolean(&self) -> Option<bool> {
        text::boolean(self.text()?).or_else(|| self.expected("true or false"))
    }

    /// Returns the entry of `words` that the value matches, ignoring case.
    pub fn choice(&self, words: &[&'static str]) -> Option<&'static str> {
        self.parse(|input| {
            let word = words
                .iter()
                .copied()
                .find(|word| word.eq_ignore_ascii_case(input));
            word.ok_or_else(|| {
                anyhow!(
                    "{:?} is unknown; use {}",
                    text::excerpt(input),
                    words.join(" or ")
                )
            })
        })
    }

    pub fn list(&self) -> Vec<Self> {
        match &self.node.content {
            Content::List(items) => items
                .iter()
                .enumerate()
                .map(|(index, node)| self.child(node, format_args!("[{index}]")))
                .collect(),
            _ => self.expected("a list").unwrap_or_default(),
        }
    }

    /// Returns a list's items, treating a single scalar as a list of one. Blank items are dropped.
    pub fn one_or_more(&self) -> Vec<Self> {
        let items = if let Content::Scalar { .. } = self.node.content {
            vec![self.clone()]
        } else {
            self.list()
        };
        items
            .into_iter()
            .filter(|item| !item.node.is_blank())
            .collect()
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        match &self.node.content {
            Content::Map(entries) => entries
                .iter()
                .map(|(key, node)| {
                    (
                        key.as_str(),
                        self.child(node, format_args!(".{}", text::excerpt(key))),
                    )
                })
                .collect(),
            Content::Null => Vec::new(),
            _ => self.expected("keys and values").unwrap_or_default(),
        }
    }

    /// Reads a map with a fixed set of keys. Any key that `read` does not ask for is reported as
    /// unknown.
    pub fn fields<T>(&self, read: impl FnOnce(&mut Fields<'a>) -> T) -> T {
        let mut fields = Fields {
            whole: self.clone(),
            entries: self.entries(),
            known: Vec::new(),
        };
        let value = read(&mut fields);
        for (key, field) in fields
            .entries
            .iter()
            .filter(|(key, _)| !fields.known.contains(key))
        {
            field.reject_as_unknown("unknown key", key, fields.known.iter().copied());
        }
        value
    }
}

pub struct Fields<'a> {
    pub whole: Field<'a>,
    entries: Vec<(&'a str, Field<'a>)>,
    known: Vec<&'a str>,
}

impl<'a> Fields<'a> {
    pub fn warnings(&self) -> &'a Warnings {
        self.whole.warnings()
    }

    /// Marks `key` as known, and returns its value unless that is absent or blank.
    pub fn get(&mut self, key: &'a str) -> Option<Field<'a>> {
        self.known.push(key);
        self.entries
            .iter()
            .find(|(name, field)| *name == key && !field.node.is_blank())
            .map(|(_, field)| field.clone())
    }

    /// Copies the values of `keys` to JSON. Scalars stay strings, so that an auth key such as
    /// 00112233 does not become a number before it reaches a node.
    pub fn as_written(&mut self, keys: &'a [impl AsRef<str>]) -> Map<String, Value> {
        let copy = |key: &'a str| Some((key.to_owned(), self.get(key)?.node.to_json_texts()));
        keys.iter().map(AsRef::as_ref).filter_map(copy).collect()
    }

    pub fn require(&mut self, key: &'a str) -> Option<Field<'a>> {
        let field = self.get(key);
        if field.is_none() {
            self.whole.reject(format_args!("{key} is missing"));
        }
        field
    }

    pub fn parse<T>(&mut self, key: &'a str, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
        self.get(key)?.parse(parse)
    }

    /// Runs `read` on an empty map, and returns the keys that it asks for, in order and without
    /// duplicates. Tests compare the result with the table of settings.
    pub fn asked_by(read: impl FnOnce(&mut Fields<'_>)) -> Vec<String> {
        let (empty, report) = (
            Node {
                line: 1,
                content: Content::Null,
            },
            Report::default(),
        );
        report.top(&empty).fields(|fields| {
            read(fields);
            let mut seen = HashSet::new();
            let unique_keys = fields.known.iter().filter(|&&key| seen.insert(key));
            unique_keys.map(|&key| key.to_owned()).collect()
        })
    }

    /// Whether the key is present, even with a blank value.
    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, _)| *name == key)
    }

    /// Reads a boolean that defaults to false.
    pub fn switch(&mut self, key: &'a str) -> bool {
        self.get(key)
            .and_then(|field| field.boolean())
            .unwrap_or(false)
    }

    pub fn choice(&mut self, key: &'a str, words: &[&'static str]) -> Option<&'static str> {
        self.get(key)?.choice(words)
    }

    pub fn one_or_more(&mut self, key: &'a str) -> Vec<Field<'a>> {
        self.get(key)
            .map(|field| field.one_or_more())
            .unwrap_or_default()
    }
}
