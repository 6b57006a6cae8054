//! Refreshes what the system derives from files, and would not refresh even at a reboot.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::os::Os;
use crate::host::RunningNode;
use crate::root::Root;

/// The programs with which Fedora CoreOS and Flatcar rebuild their stores of trusted CAs.
const TRUST_PROGRAMS: [&str; 2] = [
    "/usr/bin/update-ca-trust",
    "/usr/sbin/update-ca-certificates",
];
const RESTORECON: &str = "/usr/sbin/restorecon";
/// This keeps a command line well below the kernel's limit.
const PATHS_PER_COMMAND: usize = 200;
const TIMEOUT: Duration = Duration::from_secs(300);

fn has(root: &Root, program: &str) -> bool {
    root.path(program).is_ok_and(|path| path.exists())
}

pub fn update_trust_store(node: &dyn RunningNode, root: &Root) -> Result<()> {
    match TRUST_PROGRAMS.into_iter().find(|name| has(root, name)) {
        Some(program) => node.run(&mut Command::new(program), TIMEOUT).map(drop),
        None => Ok(()),
    }
}

/// Gives the paths and their folders the SELinux labels that Ignition would have given them. A new
/// file would otherwise keep its folder's label. Only Fedora CoreOS enforces these labels.
pub fn relabel<'a>(
    paths: impl Iterator<Item = &'a Path>,
    node: &dyn RunningNode,
    root: &Root,
) -> Result<()> {
    if !has(root, RESTORECON) || Os::running(root).ok() != Some(Os::FedoraCoreos) {
        return Ok(());
    }
    let mut paths = BTreeSet::from_iter(paths.flat_map(Path::ancestors));
    paths.retain(|path| path.file_name().is_some());
    for paths in Vec::from_iter(paths).chunks(PATHS_PER_COMMAND) {
        // -i skips the paths that were removed.
        node.run(Command::new(RESTORECON).arg("-i").args(paths), TIMEOUT)?;
    }
    Ok(())
}
