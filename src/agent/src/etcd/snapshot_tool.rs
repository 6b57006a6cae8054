//! Chooses the program that verifies and restores snapshot files. etcd has no API for either.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use glowplug_base::sys::process;
use glowplug_cluster::kube::version::Version;

use super::local::LocalMember;

const VERSION_TIMEOUT: Duration = Duration::from_secs(60);
/// From this release on, only etcdutl works on snapshot files.
const FIRST_WITHOUT_ETCDCTL_RESTORE: (u16, u16) = (3, 6);

pub struct SnapshotTool<'a> {
    local: &'a LocalMember,
    name: &'static str,
    version: Option<Version>,
}

impl<'a> SnapshotTool<'a> {
    /// Prefers etcdutl, which came with etcd 3.5, and falls back to an etcdctl from before 3.6.
    pub fn find(local: &'a LocalMember) -> Result<Self> {
        Self::named(local, "etcdutl").or_else(|error| {
            let etcdctl = Self::named(local, "etcdctl").ok();
            let can_restore =
                |version: Version| version.major_minor() < FIRST_WITHOUT_ETCDCTL_RESTORE;
            etcdctl
                .filter(|tool| tool.version.is_some_and(can_restore))
                .ok_or(error)
        })
    }

    fn named(local: &'a LocalMember, name: &'static str) -> Result<Self> {
        let output = process::run_for_stdout(local.program(name)?.arg("version"), VERSION_TIMEOUT)?;
        Ok(Self {
            local,
            name,
            version: Version::find(&output),
        })
    }

    pub fn command(&self) -> Result<Command> {
        self.local.program(self.name)
    }

    /// Whether `snapshot restore` takes `--bump-revision` and `--mark-compacted`.
    pub fn can_bump_revision(&self) -> bool {
        self.version.is_some_and(has_bump_revision)
    }
}

/// The flag came with etcd 3.6.0, and was backported to 3.4.27 and 3.5.10.
fn has_bump_revision(version: Version) -> bool {
    let first = match version.major_minor() {
        (3, 4) => "3.4.27",
        _ => "3.5.10",
    };
    first.parse().is_ok_and(|first: Version| version >= first)
}

#[cfg(test)]
mod tests {
    use glowplug_base::sys::files;

    use super::*;
    use crate::root::Root;

    #[test]
    fn the_version_decides_whether_a_restore_can_bump_the_revision() {
        for (versions, expected) in [
            (["3.3.27", "3.4.26", "3.5.9"], false),
            (["3.4.27", "3.5.10", "3.6.0"], true),
        ] {
            for version in versions {
                let actual = has_bump_revision(version.parse().unwrap());
                assert_eq!(actual, expected, "{version}");
            }
        }
    }

    #[test]
    fn etcdctl_stands_in_for_etcdutl_only_before_3_6() {
        let folder = tempfile::tempdir().unwrap();
        let environment = "ETCD_NAME=c1\nETCD_DATA_DIR=/data\nETCD_INITIAL_CLUSTER=c1=https://c1:2380\n\
            ETCD_INITIAL_ADVERTISE_PEER_URLS=https://c1:2380\n";
        let path = folder.path().join("etc/etcd/etcd.env");
        files::replace(&path, environment.as_bytes(), 0o644).unwrap();
        let local = LocalMember::open(&Root(Some(folder.path().into()))).unwrap();
        // A child writes each script. If this process did, another test's fork could inherit the
        // open file, and running the script would fail with ETXTBSY.
        let install = |name: &str, script: &str| {
            let mut shell = Command::new("sh");
            shell.current_dir(folder.path());
            let write = "mkdir -p opt/bin; cat > opt/bin/$0; chmod +x opt/bin/$0";
            let script = format!("#!/bin/sh\n{script}\n");
            process::run(
                shell.args(["-c", write, name]),
                script.as_bytes(),
                VERSION_TIMEOUT,
            )
            .unwrap();
        };
        let chosen = || SnapshotTool::find(&local).ok().map(|tool| tool.name);
        install("etcdutl", "exit 1");
        install("etcdctl", "echo etcdctl version: 3.5.26");
        assert_eq!(chosen(), Some("etcdctl"));
        install("etcdctl", "echo etcdctl version: 3.6.5");
        assert_eq!(chosen(), None);
        install("etcdutl", "echo etcdutl version: 3.6.5");
        assert_eq!(chosen(), Some("etcdutl"));
    }
}
