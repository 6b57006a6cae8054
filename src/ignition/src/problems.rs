//! Collects a config's errors and warnings, each with its location.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::Deref;

use anyhow::{Result, ensure};

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{Content, Node};

use super::model::{Config, Key, Part, Section};
use super::schema::snake_case;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Step {
    Key(String),
    Index(usize),
}

/// A path into a config, made of JSON key names and list indexes.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Trail(Vec<Step>);

impl Trail {
    pub fn key(&self, name: &str) -> Self {
        Self([&self.0[..], &[Step::Key(name.to_owned())]].concat())
    }

    pub fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }
}

/// Finding a problem's line number takes a search, so problems beyond this limit are only counted.
const MAX_KEPT: usize = 4 * text::MAX_MISTAKES_SHOWN;

#[derive(Default)]
struct ProblemList {
    kept: Vec<(Trail, String)>,
    count: usize,
}

impl ProblemList {
    fn add(&mut self, trail: &Trail, reason: &dyn Display) {
        self.count += 1;
        if self.kept.len() < MAX_KEPT {
            self.kept.push((trail.clone(), format!("{reason:#}")));
        }
    }

    fn join(&mut self, other: Self) {
        self.count += other.count;
        self.kept.extend(other.kept);
    }

    /// Returns the messages, sorted by line number.
    fn messages(&self, origin: &Origin<'_>) -> Vec<String> {
        let mut located: Vec<_> = self
            .kept
            .iter()
            .map(|(trail, reason)| (origin.location(trail), reason))
            .collect();
        located.sort_by_key(|((line, _), _)| *line);
        located
            .into_iter()
            .map(|((_, location), reason)| format!("{location}: {reason}"))
            .collect()
    }
}

#[derive(Default)]
pub struct Problems {
    errors: RefCell<ProblemList>,
    warnings: RefCell<ProblemList>,
    /// The list entries that have the wrong type. An error has already been reported for each.
    skipped: RefCell<HashSet<Trail>>,
}

/// A check that runs after a config is read. It may add problems or drop some.
pub type Check<'a> = dyn Fn(&Config, &Problems) + 'a;

/// The file that a config came from, which is needed to describe locations in it.
pub struct Origin<'a> {
    pub name: &'a str,
    /// The parsed file, which supplies line numbers.
    pub tree: Option<&'a Node>,
    pub is_butane: bool,
}

impl Problems {
    pub fn error(&self, trail: &Trail, reason: impl Display) {
        self.errors.borrow_mut().add(trail, &reason);
    }

    pub fn warning(&self, trail: &Trail, reason: impl Display) {
        self.warnings.borrow_mut().add(trail, &reason);
    }

    pub fn has_errors(&self) -> bool {
        self.errors.borrow().count > 0
    }

    pub fn skip_entry(&self, trail: Trail) {
        self.skipped.borrow_mut().insert(trail);
    }

    pub fn turn_errors_into_warnings(&self) {
        self.warnings.borrow_mut().join(self.errors.take());
    }

    /// Adds the warnings to `warnings`, and fails with all the errors if there are any. If `strict` is set,
    /// warnings count as errors.
    pub fn conclude(self, origin: &Origin<'_>, strict: bool, warnings: &Warnings) -> Result<()> {
        let (mut errors, found) = (self.errors.into_inner(), self.warnings.into_inner());
        if strict {
            errors.join(found);
        } else {
            found
                .messages(origin)
                .iter()
                .for_each(|message| warnings.add(message));
            if found.count > found.kept.len() {
                warnings.add(format_args!(
                    "{}: {} more warnings",
                    origin.name,
                    found.count - found.kept.len()
                ));
            }
        }
        ensure!(
            errors.count == 0,
            text::first_mistakes(&errors.messages(origin), errors.count)
        );
        Ok(())
    }
}

impl<'a> Origin<'a> {
    pub fn without_lines(name: &'a str) -> Self {
        Self {
            name,
            tree: None,
            is_butane: false,
        }
    }

    /// Returns a line number and a description of the location. If the file lacks the exact key,
    /// the line is that of its nearest parent.
    fn location(&self, trail: &Trail) -> (u64, String) {
        let mut node = self.tree;
        let (mut line, mut path) = (node.map_or(0, |top| top.line), String::new());
        for step in &trail.0 {
            node = match step {
                Step::Index(index) => {
                    path += &format!("[{index}]");
                    self.entry(node, *index)
                }
                Step::Key(name) => {
                    let name = if self.is_butane && self.field(node, name).is_none() {
                        snake_case(name)
                    } else {
                        name.clone()
                    };
                    path += &format!(".{}", text::excerpt(&name));
                    self.field(node, &name)
                }
            };
            line = node.map_or(line, |node| node.line);
        }
        let at_line = if line > 0 {
            format!(", line {line}")
        } else {
            String::new()
        };
        (
            line,
            format!("{}{at_line}{}", self.name, path.replacen('.', ": ", 1)),
        )
    }

    fn entry(&self, list: Option<&'a Node>, index: usize) -> Option<&'a Node> {
        let Content::List(items) = &list?.content else {
            return None;
        };
        let mut counted = items
            .iter()
            .filter(|item| !(self.is_butane && item.is_null()));
        counted.nth(index)
    }

    fn field(&self, object: Option<&'a Node>, wanted: &str) -> Option<&'a Node> {
        let Content::Map(entries) = &object?.content else {
            return None;
        };
        let is_wanted =
            |key: &str| key == wanted || (!self.is_butane && key.eq_ignore_ascii_case(wanted));
        entries
            .iter()
            .rfind(|(key, _)| is_wanted(key))
            .map(|(_, node)| node)
    }
}

/// A part of a config together with its location, so that problems can be reported against it.
#[derive(Clone)]
pub struct At<'a, T> {
    pub value: &'a T,
    trail: Trail,
    problems: &'a Problems,
}

impl<T> Deref for At<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value
    }
}

impl<'a> At<'a, Config> {
    pub fn top(value: &'a Config, problems: &'a Problems) -> Self {
        Self {
            value,
            trail: Trail::default(),
            problems,
        }
    }

    pub fn has_errors(&self) -> bool {
        self.problems.has_errors()
    }
}

impl<'a, T> At<'a, T> {
    pub fn error(&self, reason: impl Display) {
        self.problems.error(&self.trail, reason);
    }

    /// Wraps another value, whose problems are reported at this location.
    pub fn holding<U>(&self, value: &'a U) -> At<'a, U> {
        At {
            value,
            trail: self.trail.clone(),
            problems: self.problems,
        }
    }
}

impl<'a, S: Section> At<'a, S> {
    pub fn get<T>(&self, key: Key<S, T>) -> At<'a, T> {
        At {
            value: (key.get)(self.value),
            trail: self.trail.key(key.name.json),
            problems: self.problems,
        }
    }

    /// Returns a struct that spec 2 nests inside another of the same type.
    pub fn nested(&self, key: Key<S, Option<Box<S>>>) -> Option<Self> {
        let at = self.get(key);
        Some(at.holding(at.value.as_deref()?))
    }

    /// Returns every entry of a list.
    pub fn all<T>(&self, key: Key<S, Vec<T>>) -> Vec<At<'a, T>> {
        let At {
            value,
            trail,
            problems,
        } = self.get(key);
        let entry = |(index, value)| At {
            value,
            trail: trail.index(index),
            problems,
        };
        value.iter().enumerate().map(entry).collect()
    }

    /// Returns the entries of a list, except those that had the wrong type.
    pub fn each<T>(&self, key: Key<S, Vec<T>>) -> Vec<At<'a, T>> {
        let (mut entries, skipped) = (self.all(key), self.problems.skipped.borrow());
        entries.retain(|entry| !skipped.contains(&entry.trail));
        entries
    }

    /// Returns whether the field differs from the zero value that Go gives an absent field.
    pub fn is_set<T: Part>(&self, key: Key<S, T>) -> bool {
        *(key.get)(self.value) != T::default()
    }

    pub fn check<T, R>(&self, key: Key<S, T>, result: Result<R>) -> Option<R> {
        result.map_err(|error| self.get(key).error(error)).ok()
    }

    pub fn error_if<T>(&self, is_wrong: bool, key: Key<S, T>, reason: impl Display) {
        if is_wrong {
            self.problems.error(&self.trail.key(key.name.json), reason);
        }
    }

    pub fn warn_if<T>(&self, is_suspicious: bool, key: Key<S, T>, reason: impl Display) {
        if is_suspicious {
            self.problems
                .warning(&self.trail.key(key.name.json), reason);
        }
    }
}
