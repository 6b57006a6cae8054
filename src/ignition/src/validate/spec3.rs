//! The rules that apply only to spec 3.

use super::common::{distinct, distinct_across, require_path};
use super::nodes::{self, Entry, NodeKind};
use super::{disks, shared, units};
use crate::model::{Config, KernelArguments, Node, Systemd};
use crate::problems::At;
use crate::version::Spec;

/// Validates a spec 3 config. Ignition validates a config against its own spec version, and again
/// after upgrading it to the newest version.
pub fn config(top: &At<'_, Config>, minor: u8) {
    let (spec, storage) = (Spec::V3(minor), top.get(Config::storage));
    shared::check(top, spec);
    distinct_across(
        &top.get(Config::kernel_arguments),
        &[
            KernelArguments::should_exist,
            KernelArguments::should_not_exist,
        ],
    );
    disks::volumes(&storage, spec);
    let mut entries = Vec::new();
    for (kind, node) in nodes::of(&storage) {
        require_path(&node, Node::path);
        node.error_if(
            kind == NodeKind::File && node.overwrite && node.contents.source.is_none(),
            Node::overwrite,
            "overwriting needs contents",
        );
        let path = node.path.clone();
        entries.push(Entry { kind, path, node });
    }
    let units = distinct(&top.get(Config::systemd), Systemd::units);
    nodes::check(entries, &units::systemd(&units), spec);
}
