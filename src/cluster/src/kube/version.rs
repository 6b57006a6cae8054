//! Versions of Kubernetes and etcd.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

/// Without any suffix, such as `-rc.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u16; 3]);

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(written: &str) -> Result<Self> {
        let bare = written.trim_start_matches(['v', 'V']);
        let numbers = bare.split(['-', '+']).next().unwrap_or_default().split('.');
        let numbers: Option<Vec<u16>> = numbers.map(|number| number.parse().ok()).collect();
        numbers
            .and_then(|numbers| numbers.try_into().ok())
            .map(Self)
            .context("expected a whole version, such as v1.34.3")
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(out, "v{major}.{minor}.{patch}")
    }
}

impl Version {
    /// The major and minor numbers, which are all that the rules of skew look at.
    pub fn series(self) -> (u16, u16) {
        (self.0[0], self.0[1])
    }

    /// The first in what a program prints for `--version`.
    pub fn find(printed: &str) -> Option<Self> {
        printed
            .split_whitespace()
            .find_map(|word| word.parse().ok())
    }
}

pub fn is_at_least(version: &str, series: (u16, u16)) -> bool {
    version
        .parse::<Version>()
        .is_ok_and(|version| version.series() >= series)
}
