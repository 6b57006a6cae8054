//! Measures how much more memory this process can allocate.

use std::fs;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// Returns the smallest amount of memory left in the machine, in any enclosing cgroup, and under
/// the process's resource limits.
pub fn available() -> u64 {
    let machine =
        meminfo("MemAvailable:").or_else(|| Some(nix::sys::sysinfo::sysinfo().ok()?.ram_unused()));
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut smallest = machine
        .unwrap_or(u64::MAX)
        .min(available_under_rlimits().unwrap_or(u64::MAX));
    for line in memberships.lines() {
        let (root, files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", ["memory.max", "memory.current"], group),
            [_, "memory", group] => (
                "/sys/fs/cgroup/memory",
                ["memory.limit_in_bytes", "memory.usage_in_bytes"],
                group,
            ),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            if let [Some(limit), Some(used)] =
                files.map(|file| number_in(&Path::new(root).join(group).join(file)))
            {
                // The page cache counts as used, but the kernel can reclaim it.
                let cache = page_cache_bytes(&Path::new(root).join(group).join("memory.stat"));
                smallest = smallest.min(limit.saturating_sub(used.saturating_sub(cache)));
            }
        }
    }
    smallest
}

fn page_cache_bytes(statistics: &Path) -> u64 {
    let text = fs::read_to_string(statistics).unwrap_or_default();
    let value = |key: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.trim().parse::<u64>().ok())
    };
    ["active_file", "inactive_file"]
        .iter()
        .filter_map(|key| value(&format!("total_{key}")).or_else(|| value(key)))
        .sum()
}

/// Returns half of what the address space and data rlimits have left. These limits count mapped
/// memory, and stacks and tables map far more than they use.
fn available_under_rlimits() -> Option<u64> {
    let remaining = |(resource, key)| {
        let limit = getrlimit(resource)
            .ok()
            .map(|(soft, _)| soft)
            .filter(|&soft| soft != RLIM_INFINITY)?;
        Some(limit.saturating_sub(read_kib_as_bytes("/proc/self/status", key)?) / 2)
    };
    [
        (Resource::RLIMIT_AS, "VmSize:"),
        (Resource::RLIMIT_DATA, "VmData:"),
    ]
    .into_iter()
    .filter_map(remaining)
    .min()
}

pub fn total() -> Option<u64> {
    meminfo("MemTotal:")
}

fn meminfo(key: &str) -> Option<u64> {
    read_kib_as_bytes("/proc/meminfo", key)
}

fn read_kib_as_bytes(path: &str, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let kibibytes = text
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

fn number_in(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
