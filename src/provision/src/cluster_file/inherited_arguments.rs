//! Keeps a machine with its own `kernel_args` from silently inheriting one of the cluster's that
//! decides what the install erases. Such a machine may well have other disks.

use glowplug_base::sys::cmdline;
use glowplug_base::text;
use glowplug_base::yaml::Field;
use glowplug_installer::boot::option_names::option_name;

/// The install options that choose a disk, or that let the install erase more.
const ERASING_OPTIONS: [&str; 8] = [
    "clear-other-installs",
    "disk",
    "erase-data",
    "include-majors",
    "release-in-use",
    "root-mirror",
    "smallest",
    "snippet",
];

/// Reports each such argument in `of_cluster` that is still in the machine's `merged` arguments,
/// unless the `machine` gives the same option itself.
pub fn check(machine: &Field<'_>, of_cluster: &[String], merged: &[String]) {
    let Some(field) = machine.get("kernel_args") else {
        return;
    };
    let options = |argument: &str| {
        let words = cmdline::split(argument).into_iter();
        words.filter_map(|(key, _)| option_name(&key))
    };
    let items = field.one_or_more();
    let written: Vec<_> = items
        .iter()
        .filter_map(Field::text)
        .flat_map(options)
        .collect();
    let is_unconfirmed =
        |name: String| ERASING_OPTIONS.contains(&name.as_str()) && !written.contains(&name);
    for argument in of_cluster
        .iter()
        .filter(|argument| merged.contains(argument))
    {
        if options(argument).any(is_unconfirmed) {
            field.reject(format_args!(
                "this machine would also get the cluster's {}, which decides what is erased; \
                 list it here too if it should, or else add `replace: [kernel_args]`",
                text::excerpt(argument)
            ));
        }
    }
}
