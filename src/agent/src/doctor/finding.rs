//! The input and the result of a check.

use crate::options::Options;
use crate::settings::NodeSettings;

/// The result of a check that did not fail.
pub enum Finding {
    Good(String),
    Skipped(&'static str),
}

#[derive(Debug)]
pub struct Broken {
    pub cause: String,
    pub remedy: String,
}

pub type CheckResult = Result<Finding, Broken>;

pub fn broken<T>(cause: impl std::fmt::Display, remedy: impl Into<String>) -> Result<T, Broken> {
    Err(Broken {
        cause: format!("{cause:#}"),
        remedy: remedy.into(),
    })
}

pub struct CheckedNode<'a> {
    pub settings: &'a NodeSettings,
    pub options: &'a Options,
}
