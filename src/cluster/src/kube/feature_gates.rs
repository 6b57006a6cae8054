//! Kubernetes's feature gates. A component refuses to start with an unknown gate, or with a
//! different value for a locked gate.

use glowplug_base::text;

use super::version::Version;

/// The gates of one minor version.
struct Series {
    minor: u16,
    /// A patch release occasionally adds a gate, so the list may be incomplete for later ones.
    last_patch: u16,
    /// Each word is `NAME`, or `NAME=VALUE` for a locked gate. Kubernetes defines them in
    /// `pkg/features`, in client-go and in component-base.
    gates: &'static str,
}

const SERIES: [Series; 3] = [
    Series {
        minor: 34,
        last_patch: 7,
        gates: include_str!("feature_gates/1.34.txt"),
    },
    Series {
        minor: 35,
        last_patch: 7,
        gates: include_str!("feature_gates/1.35.txt"),
    },
    Series {
        minor: 36,
        last_patch: 5,
        gates: include_str!("feature_gates/1.36.txt"),
    },
];

/// Why a component would refuse a gate.
#[derive(Debug)]
pub struct GateProblem {
    pub message: String,
    /// This is false if glowplug has no list for the version, and judged by the nearest one.
    pub is_certain: bool,
}

impl Series {
    fn gates(&self) -> impl Iterator<Item = (&'static str, Option<bool>)> {
        self.gates.split_whitespace().map(|word| {
            let (name, locked_value) = word.split_once('=').unwrap_or((word, ""));
            (name, locked_value.parse().ok())
        })
    }

    fn has(&self, name: &str) -> bool {
        self.gates().any(|(known, _)| known == name)
    }
}

pub fn check(version: Version, name: &str, is_on: bool) -> Option<GateProblem> {
    let (major, minor) = version.major_minor();
    let series = (SERIES.iter()).min_by_key(|series| series.minor.abs_diff(minor))?;
    let is_same_series = (major, minor) == (1, series.minor);
    let problem = |finding: String, remedy: &str, is_certain: bool| GateProblem {
        message: format!(
            "Kubernetes 1.{} {finding}, and would refuse to start; {remedy}",
            series.minor
        ),
        is_certain: is_same_series && is_certain,
    };
    if let Some((_, locked_value)) = series.gates().find(|(known, _)| *known == name) {
        let finding = format!("has the feature gate {name} locked to {}", !is_on);
        return (locked_value == Some(!is_on)).then(|| problem(finding, "leave it out", true));
    }
    if (SERIES.iter()).any(|older| older.minor < series.minor && older.has(name)) {
        let finding = format!("no longer has the feature gate {name}");
        return Some(problem(finding, "leave it out", true));
    }
    let hint = text::closest(name, series.gates().map(|(known, _)| known));
    Some(problem(
        format!("has no feature gate {}", text::excerpt(name)),
        &hint.map_or("leave it out".to_owned(), |known| {
            format!("did you mean {known}?")
        }),
        version.patch() <= series.last_patch,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::defaults::Defaults;

    fn is_certain(version: &str, name: &str, is_on: bool) -> Option<bool> {
        check(version.parse().unwrap(), name, is_on).map(|problem| problem.is_certain)
    }

    #[test]
    fn the_gates_of_every_default_version_are_known() {
        for edition in Defaults::names().map(Defaults::from_name) {
            let version = edition.unwrap().baseline().kubernetes_version;
            assert_eq!(is_certain(&version, "Made", true), Some(true), "{version}");
        }
    }

    #[test]
    fn a_gate_is_judged_by_its_own_version() {
        for (version, name, is_on, expected) in [
            ("1.35.0", "CSIMigrationPortworx", true, None),
            ("1.35.0", "CSIMigrationPortworx", false, Some(true)),
            ("1.36.99", "CSIMigrationPortworx", true, Some(true)),
            ("1.37.0", "CSIMigrationPortworx", true, Some(false)),
            ("1.35.7", "ImageVolume", false, None),
            ("1.36.99", "ImageVolume", false, Some(true)),
            ("1.35.7", "PodsAPI", true, Some(true)),
            ("1.35.99", "PodsAPI", true, Some(false)),
            ("1.36.0", "PodsAPI", true, None),
            ("1.33.4", "NodeSwap", false, Some(false)),
        ] {
            assert_eq!(
                is_certain(version, name, is_on),
                expected,
                "{version} {name}"
            );
        }
    }
}
