//! Warnings as values. Parsers and planners add to a list, and their caller decides what to show.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

#[derive(Default)]
pub struct Warnings {
    messages: RefCell<Vec<String>>,
}

impl Warnings {
    pub fn add(&self, message: impl Display) {
        self.messages.borrow_mut().push(message.to_string());
    }

    /// Removes and returns the warnings in the order that they were added, without duplicates.
    pub fn take(&self) -> Vec<String> {
        let (mut messages, mut seen) = (self.messages.take(), HashSet::new());
        messages.retain(|message| seen.insert(message.clone()));
        messages
    }

    /// Runs `work`, and logs the warnings that it added, whether or not it succeeded.
    pub fn logged<T>(work: impl FnOnce(&Self) -> T) -> T {
        let warnings = Self::default();
        let result = work(&warnings);
        log(&warnings.take());
        result
    }
}

pub fn log(messages: &[String]) {
    for message in messages {
        tracing::warn!("{message}");
    }
}
