//! The table of settings. Each key has one row. The row says who reads the key, where it may
//! appear, how it merges, whether it is secret, and what it takes to apply a change.
//!
//! To add a setting, add its row in `table.rs` and read it where it is used. A test checks that
//! each reader reads exactly the rows that name it. The JSON Schema and the manual's reference are
//! generated from the rows.

mod row;
pub mod schema;
mod table;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use row::{ChangeRequires, Form, Merge, Reader, Scope, Secrecy, Setting};
pub use table::TABLE;

/// The advice for a user who expects `kernel_args` to apply to the installed system.
pub const LASTING_KERNEL_ARGUMENTS: &str = "kernel_args affects only the install boot; \
    to give the installed system an argument, set kernel_arguments.should_exist in a snippet";

/// Finds a key's row. A key inside a map is found by its last part, such as `no_proxy`.
pub fn find(key: &str) -> Option<&'static Setting> {
    static BY_KEY: LazyLock<HashMap<&str, &Setting>> = LazyLock::new(|| {
        let last_part = |name: &'static str| name.rsplit('.').next().unwrap_or(name);
        (TABLE.iter())
            .map(|setting| (last_part(setting.name), setting))
            .collect()
    });
    BY_KEY.get(key).copied()
}

/// Returns what it takes to apply a change to `key`. An unknown key comes from another release of
/// glowplug, which a rollout replaces.
pub fn change_requires(key: &str) -> ChangeRequires {
    find(key).map_or(ChangeRequires::Rollout, |setting| setting.change_requires)
}

pub fn merge_of(key: &str) -> Merge {
    find(key).map_or(Merge::Combine, |setting| setting.merge)
}

pub fn secrecy_of(key: &str) -> Secrecy {
    find(key).map_or(Secrecy::Public, |setting| setting.secrecy)
}

/// Returns the names of the rows for which `is_wanted` is true, in the table's order.
pub fn names(is_wanted: impl Fn(&Setting) -> bool) -> Vec<&'static str> {
    let rows = TABLE.iter().filter(|setting| is_wanted(setting));
    rows.map(|setting| setting.name).collect()
}

pub fn read_by(reader: Reader) -> Vec<&'static str> {
    names(|setting| setting.reader == reader)
}

/// Returns the allowed values of a `Form::Choice` setting, or nothing for any other key.
pub fn choices(key: &str) -> &'static [&'static str] {
    match find(key).map(|setting| setting.form) {
        Some(Form::Choice(words)) => words,
        _ => &[],
    }
}
