//! Which versions of containerd a kubelet can work with.

use anyhow::{Result, bail};

use super::version::Version;

/// A major and a minor version.
type Series = (u16, u16);

/// Each row holds the first Kubernetes series of a range, and the oldest containerd that its
/// kubelet starts with. 1.26 needs version 1 of the CRI, and 1.38 needs its `RuntimeConfig` call.
const OLDEST_CONTAINERD: [(Series, Series); 2] = [((1, 26), (1, 6)), ((1, 38), (2, 0))];

/// Returns the oldest containerd that a kubelet of this version works with, if there is a limit.
pub fn oldest_for(kubernetes: Version) -> Option<Series> {
    let mut rows = OLDEST_CONTAINERD.into_iter();
    let row = rows.rfind(|&(first, _)| first <= kubernetes.major_minor());
    row.map(|(_, oldest)| oldest)
}

/// Fails if the kubelet would not start. `holder` names the machine or the OS release that has this
/// containerd, and `remedy` says how to get a newer one.
pub fn check(kubernetes: Version, containerd: Version, holder: &str, remedy: &str) -> Result<()> {
    let (major, minor) = containerd.major_minor();
    match oldest_for(kubernetes) {
        Some(oldest @ (oldest_major, oldest_minor)) if (major, minor) < oldest => bail!(
            "Kubernetes {kubernetes} needs containerd {oldest_major}.{oldest_minor} or later, and {holder} has containerd {major}.{minor}; {remedy}, or use an older kubernetes_version"
        ),
        _ => Ok(()),
    }
}
