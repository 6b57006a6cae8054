//! Finds the systemd units from the install of which this glowplug has newer versions.

use crate::file::File;
use crate::root::Root;
use crate::systemd::units::{self, Unit};

/// A unit that the user edited, replaced, linked, masked or removed is left alone.
pub fn outdated(root: &Root) -> Vec<File> {
    let is_outdated = |unit: &Unit| {
        let path = unit.path();
        let is_link = root.entry(&path).is_ok_and(|entry| entry.is_symlink());
        let present = root.read(&path).filter(|_| !is_link);
        present.is_some_and(|text| text != unit.contents.as_bytes() && unit.was_released_as(&text))
    };
    let refreshed = |unit: Unit| {
        let file = File::public(&unit.path(), unit.contents);
        // The other units need no restart, because they run once, at boot or from the timer.
        match [units::KUBELET.name, units::RENEWAL_TIMER.name].contains(&unit.name) {
            true => file.read_at_start_by(unit.name),
            false => file,
        }
    };
    units::written_at_install()
        .filter(is_outdated)
        .map(refreshed)
        .collect()
}
