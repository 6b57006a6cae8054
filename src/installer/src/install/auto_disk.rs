//! `--disk auto` chooses the machine's only disk, or the one that holds its install. If neither is
//! unambiguous, it fails rather than guesses.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::existing;
use super::options::DiskChoice;
use crate::disk::inventory::Machine;
use crate::disk::selector::{self, DiskInfo};
use crate::disk::target::Target;
use crate::disk::{choose, names};

/// Chooses the install disk. The disk that `root_mirror` names is never a candidate.
pub fn choose(machine: &Machine, root_mirror: Option<&DiskChoice>) -> Result<PathBuf> {
    let mirror = root_mirror.and_then(|choice| named_by(machine, choice));
    let disks: Vec<_> = choose::hardware(machine)
        .into_iter()
        .filter(|facts| mirror.as_deref() != Some(facts.path.as_ref()))
        .map(|facts| {
            let target = Target::open_for_planning(machine, facts.path.as_ref());
            let holds_install = target.is_ok_and(|target| existing::holds_install(&target));
            Candidate {
                facts,
                holds_install,
            }
        })
        .collect();
    pick(&disks)
}

/// Returns the one disk that `choice` names. A selector that matches several disks names none,
/// because it chooses among the disks that remain once the install disk is known.
fn named_by(machine: &Machine, choice: &DiskChoice) -> Option<PathBuf> {
    match choice {
        DiskChoice::Named(path) => {
            let target =
                Target::open_for_planning(machine, &names::locate(machine, path).ok()?.disk)
                    .ok()?;
            Some(target.device?.path())
        }
        DiskChoice::Selected(selector) => {
            let mut verdicts = choose::by_selector(machine, selector);
            verdicts.retain(|verdict| verdict.matches);
            (verdicts.len() == 1).then(|| verdicts.remove(0).facts.path.into())
        }
        DiskChoice::Auto | DiskChoice::Smallest(_) => None,
    }
}

struct Candidate {
    facts: DiskInfo,
    holds_install: bool,
}

impl Candidate {
    /// A USB stick or a BMC's virtual drive may be attached only for a while, so it is never chosen
    /// automatically.
    fn is_fixed(&self) -> bool {
        !self.facts.removable && self.facts.transport != "usb"
    }
}

fn pick(disks: &[Candidate]) -> Result<PathBuf> {
    let fixed: Vec<_> = disks.iter().filter(|disk| disk.is_fixed()).collect();
    let installed: Vec<_> = fixed.iter().filter(|disk| disk.holds_install).collect();
    let problem = match (&fixed[..], &installed[..]) {
        ([only], _) | (_, &[only]) => return Ok(only.facts.path.clone().into()),
        ([], _) => "this machine has no fixed disk".to_owned(),
        (_, []) => format!(
            "none of this machine's {} disks holds an install",
            fixed.len()
        ),
        _ => format!(
            "{} of this machine's disks hold an install",
            installed.len()
        ),
    };
    let all_facts: Vec<_> = disks.iter().map(|disk| disk.facts.clone()).collect();
    let lines: String = disks
        .iter()
        .map(|disk| {
            format!(
                "\n  {}  is {}{}",
                selector::unique_selector_for(&disk.facts, &all_facts),
                choose::summary(&disk.facts),
                if disk.holds_install {
                    ", which holds an install"
                } else {
                    ""
                }
            )
        })
        .collect();
    bail!(
        "no disk is named, and {problem}; set install_disk, or --disk, to a disk's selector{lines}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word describes a disk: `u` means that it is on USB, and `i` that it holds an install.
    fn picked(words: &str) -> String {
        let candidate = |(index, word): (usize, &str)| Candidate {
            facts: DiskInfo {
                path: format!("/dev/disk{index}"),
                serial: Some(format!("S{index}")),
                transport: if word.contains('u') { "usb" } else { "sata" }.to_owned(),
                ..DiskInfo::default()
            },
            holds_install: word.contains('i'),
        };
        let disks: Vec<_> = words
            .split_whitespace()
            .enumerate()
            .map(candidate)
            .collect();
        pick(&disks).map_or_else(|error| error.to_string(), |path| path.display().to_string())
    }

    #[test]
    fn takes_the_only_fixed_disk_or_the_only_install() {
        assert_eq!(picked("-"), "/dev/disk0");
        assert_eq!(picked("u -"), "/dev/disk1");
        assert_eq!(picked("- ui i -"), "/dev/disk2");
    }

    #[test]
    fn otherwise_refuses_with_a_selector_for_each_disk() {
        for (disks, cause) in [
            ("- -", "none of this machine's 2 disks"),
            ("i i", "2 of this machine's disks hold"),
            ("u ui", "no fixed disk"),
        ] {
            let error = picked(disks);
            assert!(error.contains(cause), "{error}");
            assert!(error.contains("serial=S0  is /dev/disk0"), "{error}");
            assert!(error.contains("serial=S1  is /dev/disk1"), "{error}");
        }
        assert!(picked("").contains("no fixed disk"));
    }
}
