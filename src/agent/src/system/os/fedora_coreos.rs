//! Fedora CoreOS's updater, which makes a new deployment beside the running one. Each deployment
//! has its own kernel arguments and its own /etc.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host::RunningNode;
use crate::root::Root;
use crate::system::kernel_arguments::ArgumentChange;

/// The streams, in the order of the numbers (from 1) that stand for them in a version.
pub const STREAMS: [&str; 3] = ["next", "testing", "stable"];
pub const BUILDS_URL: &str = "https://builds.coreos.fedoraproject.org";
const IMAGE: &str = "docker://quay.io/fedora/fedora-coreos";
/// The policy by which rpm-ostree checks an image's signature. It arrived during Fedora 42.
const SIGNING_POLICY: &str = "/usr/lib/coreos/coreos-containers-policy.json";
/// Older releases are not published as container images.
const FIRST_FEDORA_AS_IMAGE: u64 = 42;
const TIMEOUT: Duration = Duration::from_secs(300);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns the path of the file that lists a stream's barriers, under `BUILDS_URL` or a mirror.
pub fn barriers_path(stream: &str) -> String {
    format!("updates/{stream}.json")
}

fn numbers(version: &str) -> Result<[u64; 4]> {
    let numbers: Option<Vec<_>> = version.split('.').map(|part| part.parse().ok()).collect();
    (numbers.and_then(|numbers| numbers.try_into().ok())).with_context(|| {
        format!("{version} is not a version of Fedora CoreOS, such as 44.20260707.3.1")
    })
}

pub(crate) fn stream_of(version: &str) -> Result<&'static str> {
    let [_, _, number, _] = numbers(version)?;
    let stream = (1..).zip(STREAMS).find(|(known, _)| *known == number);
    Ok(stream.context("that version belongs to no stream")?.1)
}

/// Returns the release to boot next. A barrier release brings keys and migrations that later ones
/// need, so it is never skipped, and never gone back over.
pub(crate) fn next_stop(running: &str, wanted: &str, barriers: &[u8]) -> Result<String> {
    let list: Value = serde_json::from_slice(barriers).context("the list of barrier releases")?;
    let releases = list["releases"]
        .as_array()
        .context("the list of barrier releases is empty")?;
    let barriers = (releases.iter()).filter(|release| release["metadata"]["barrier"].is_object());
    let (from, to) = (numbers(running)?, numbers(wanted)?);
    let mut stops = vec![(to, wanted)];
    for version in barriers.filter_map(|release| release["version"].as_str()) {
        let barrier = numbers(version)?;
        ensure!(
            !(to < barrier && barrier <= from),
            "Fedora CoreOS cannot go back from {running} to before the barrier release {version}; reinstall the machine"
        );
        stops.extend((from < barrier && barrier < to).then_some((barrier, version)));
    }
    let ([fedora, ..], version) = stops.into_iter().min().unwrap_or((to, wanted));
    ensure!(
        fedora >= FIRST_FEDORA_AS_IMAGE,
        "the next release on the way is {version}, and only those from {FIRST_FEDORA_AS_IMAGE} on can be fetched; reinstall the machine"
    );
    Ok(version.to_owned())
}

pub(super) struct Deployments {
    pub booted: String,
    /// The deployment that the next boot starts.
    next: String,
}

impl Deployments {
    /// Each deployment's line is `NAME CHECKSUM.SERIAL`, with a star for the booted one. The lines
    /// with its details are indented further.
    pub fn read(node: &dyn RunningNode) -> Result<Self> {
        let status = node.run(Command::new("ostree").args(["admin", "status"]), TIMEOUT)?;
        let id = |line: &str| {
            let id = line.trim_start_matches(['*', ' ']).split(' ').nth(1);
            id.map(str::to_owned)
        };
        let booted = status.lines().find(|line| line.starts_with('*'));
        let found = booted.and_then(id).zip(status.lines().next().and_then(id));
        let (booted, next) = found.context("ostree lists no booted deployment")?;
        Ok(Self { booted, next })
    }
}

fn rpm_ostree(arguments: &[&str]) -> Command {
    let mut command = Command::new("rpm-ostree");
    command.args(arguments);
    command
}

/// A release without the policy refuses to check an image. It checks the OSTree commit inside it.
fn verification(root: &Root) -> Result<&'static str> {
    let [fedora, ..] = numbers(&super::running_version(root).unwrap_or_default())?;
    let has_policy = fedora > FIRST_FEDORA_AS_IMAGE || root.path(SIGNING_POLICY)?.exists();
    Ok(match has_policy {
        true => "ostree-image-signed",
        false => "ostree-remote-image:fedora",
    })
}

pub(super) fn stage(
    node: &dyn RunningNode,
    root: &Root,
    version: Option<&str>,
    arguments: &ArgumentChange,
) -> Result<()> {
    if let Some(version) = version {
        let image = format!("{}:{IMAGE}:{version}", verification(root)?);
        // Zincati registers as the driver of updates even while it is told to make none.
        node.run(
            &mut rpm_ostree(&["rebase", "--bypass-driver", &image]),
            UPDATE_TIMEOUT,
        )
        .with_context(|| format!("updating to Fedora CoreOS {version}"))?;
    }
    if !arguments.is_empty() {
        let mut command = rpm_ostree(&["kargs"]);
        let flag = |flag: &'static str| move |word: &String| format!("--{flag}={word}");
        command.args(arguments.removed.iter().map(flag("delete-if-present")));
        command.args(arguments.added.iter().map(flag("append-if-missing")));
        node.run(&mut command, TIMEOUT)?;
    }
    Ok(())
}

/// Returns whether the old deployment is the one that is running.
pub(super) fn go_back(node: &dyn RunningNode, old: &str) -> Result<bool> {
    let Deployments { booted, next } = Deployments::read(node)?;
    if next != old {
        let arguments: &[_] = if booted == old {
            &["cleanup", "--pending"]
        } else {
            &["rollback"]
        };
        node.run(&mut rpm_ostree(arguments), TIMEOUT)?;
    }
    Ok(booted == old)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_barrier_is_skipped_or_gone_back_over() {
        let list = br#"{"releases": [
            {"version": "41.20250331.3.0", "metadata": {"barrier": {"reason": "a"}}},
            {"version": "43.20260413.3.2", "metadata": {"barrier": {"reason": "b"}}},
            {"version": "42.20250929.3.0", "metadata": {"barrier": {"reason": "c"}}},
            {"version": "43.20251024.3.0", "metadata": {"rollout": {}}}]}"#;
        let next = |from, to| next_stop(from, to, list).map_err(|error| error.to_string());
        let newest = "44.20260707.3.1";
        assert_eq!(next("42.20250705.3.0", newest).unwrap(), "42.20250929.3.0");
        assert_eq!(next("42.20250929.3.0", newest).unwrap(), "43.20260413.3.2");
        assert_eq!(next("43.20260413.3.2", newest).unwrap(), newest);
        assert_eq!(next(newest, "43.20260413.3.2").unwrap(), "43.20260413.3.2");
        assert!(
            next(newest, "43.20251024.3.0")
                .unwrap_err()
                .contains("cannot go back")
        );
        assert!(
            next("41.20250105.3.0", newest)
                .unwrap_err()
                .contains("from 42 on")
        );
    }
}
