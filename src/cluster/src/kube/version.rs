//! Versions of Kubernetes and etcd.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

/// A major, minor and patch number. Parsing drops any suffix, such as `-rc.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u16; 3]);

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(input: &str) -> Result<Self> {
        let bare = input.trim_start_matches(['v', 'V']);
        let numbers = bare.split(['-', '+']).next().unwrap_or_default().split('.');
        let numbers: Option<Vec<u16>> = numbers.map(|number| number.parse().ok()).collect();
        numbers
            .and_then(|numbers| numbers.try_into().ok())
            .map(Self)
            .context("expected a full version, such as v1.34.3")
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(out, "v{major}.{minor}.{patch}")
    }
}

impl Version {
    /// Returns the major and minor numbers. The version skew rules ignore the patch number.
    pub fn major_minor(self) -> (u16, u16) {
        (self.0[0], self.0[1])
    }

    pub fn patch(self) -> u16 {
        self.0[2]
    }

    /// Finds the first version in a program's `--version` output.
    pub fn find(output: &str) -> Option<Self> {
        output.split_whitespace().find_map(|word| word.parse().ok())
    }
}

pub fn is_at_least(version: &str, series: (u16, u16)) -> bool {
    version
        .parse::<Version>()
        .is_ok_and(|version| version.major_minor() >= series)
}
