//! Reads a tree against what is expected of it, noting each mistake with its line and path.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

use super::node::{Content, Node};
use crate::text;

#[derive(Default)]
pub struct Report {
    mistakes: RefCell<Vec<Mistake>>,
}

struct Mistake {
    line: u64,
    path: String,
    reason: String,
    may_be_repeat: bool,
}

impl Report {
    pub fn top<'a>(&'a self, node: &'a Node) -> Field<'a> {
        Field {
            node,
            path: String::new(),
            is_laid: false,
            report: self,
        }
    }

    /// The value that was read, unless anything was wrong.
    pub fn conclude<T>(&self, value: Option<T>) -> Result<T> {
        let mut mistakes = self.mistakes.take();
        mistakes.sort_by_key(|own| (own.line, own.may_be_repeat));
        let mut seen = HashSet::new();
        let mistakes: Vec<_> = mistakes
            .iter()
            .filter(|own| seen.insert((own.line, &own.reason)) || !own.may_be_repeat)
            .map(|own| {
                let colon = if own.path.is_empty() { "" } else { ": " };
                format!("line {}: {}{colon}{}", own.line, own.path, own.reason)
            })
            .collect();
        value
            .filter(|_| mistakes.is_empty())
            .ok_or_else(|| anyhow!(text::mistakes(&mistakes)))
    }
}

/// A value, and where it is. Accessors note a mistake and return nothing if it has the wrong form.
#[derive(Clone)]
pub struct Field<'a> {
    pub node: &'a Node,
    path: String,
    /// Its tree holds copies of parts that are read elsewhere too.
    is_laid: bool,
    report: &'a Report,
}

impl<'a> Field<'a> {
    pub fn reject(&self, reason: impl Display) {
        self.reject_at(self.node.line, reason);
    }

    /// For a part of it that is no longer at hand.
    pub fn reject_at(&self, line: u64, reason: impl Display) {
        self.report.mistakes.borrow_mut().push(Mistake {
            line: line.max(1),
            path: self.path.clone(),
            reason: format!("{reason:#}"),
            may_be_repeat: self.is_laid,
        });
    }

    pub fn reject_as_unknown<'k>(
        &self,
        reason: &str,
        word: &str,
        known: impl IntoIterator<Item = &'k str>,
    ) {
        // The search is slow, and only the first mistakes are shown.
        let is_early = self.report.mistakes.borrow().len() < 10 * text::MAX_MISTAKES_SHOWN;
        match is_early.then(|| text::closest(word, known)).flatten() {
            Some(known) => self.reject(format_args!("{reason}; did you mean {known}?")),
            None => self.reject(reason),
        }
    }

    /// Another tree in its place.
    pub fn with_node(&self, node: &'a Node) -> Self {
        Self {
            node,
            ..self.clone()
        }
    }

    /// The same for one that is put together from parts of the file. A mistake in such a part is
    /// reported once.
    pub fn laid(&self, node: &'a Node) -> Self {
        Self {
            is_laid: true,
            ..self.with_node(node)
        }
    }

    /// One value of a map whose keys are judged elsewhere, unless it is absent or blank.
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
            is_laid: self.is_laid,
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

    /// Parses the text, without the space around it.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
        self.check(parse(self.text()?.trim()))
    }

    pub fn boolean(&self) -> Option<bool> {
        text::boolean(self.text()?).or_else(|| self.expected("true or false"))
    }

    /// One of a few words, in any case.
    pub fn choice(&self, words: &[&'static str]) -> Option<&'static str> {
        self.parse(|written| {
            let word = words
                .iter()
                .copied()
                .find(|word| word.eq_ignore_ascii_case(written));
            word.ok_or_else(|| {
                anyhow!(
                    "{:?} is unknown; use {}",
                    text::excerpt(written),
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

    /// A list, or one value that stands for a list of one. Empty items are dropped.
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

    /// Reads a map with fixed keys. Any that `read` does not ask for is a mistake.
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
    /// The key's value, unless it is absent or blank.
    pub fn get(&mut self, key: &'a str) -> Option<Field<'a>> {
        self.known.push(key);
        self.entries
            .iter()
            .find(|(name, field)| *name == key && !field.node.is_blank())
            .map(|(_, field)| field.clone())
    }

    /// Scalars stay text, so that a key of 00112233 does not become a number on the way to a node.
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

    /// The keys that `read` asks an empty map for, each once, in the order of asking. Tests compare
    /// them with the table of settings.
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
            let firsts = fields.known.iter().filter(|&&key| seen.insert(key));
            firsts.map(|&key| key.to_owned()).collect()
        })
    }

    /// Whether the key is there at all, even blank.
    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|(name, _)| *name == key)
    }

    /// Off unless it is set.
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
