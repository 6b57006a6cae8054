//! Takes the storage section out of a validated config, in spec 3's form.

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model::{Config, Ignition, Json, Section, Storage};

const SECTORS_IN_MIB: u64 = 2048;

/// No number in the result is negative, or too large for its use.
pub fn of(config: &Config) -> Result<Storage> {
    let mut storage = config.storage.clone();
    check_values(&storage).context("the storage section")?;
    // Spec 2 has a filesystem's settings one level down, and counts partitions in sectors.
    for filesystem in &mut storage.filesystems {
        if let Some(mount) = filesystem.mount.take() {
            *filesystem = *mount;
            filesystem.wipe_filesystem |= filesystem.create.as_ref().is_some_and(|it| it.force);
        }
    }
    let mib =
        |sectors: Option<i64>| Some(u64::try_from(sectors?).ok()?.div_ceil(SECTORS_IN_MIB) as i64);
    for entry in storage.disks.iter_mut().flat_map(|it| &mut it.partitions) {
        entry.start_mib = entry.start_mib.or(mib(entry.start));
        entry.size_mib = entry.size_mib.or(mib(entry.size));
    }
    Ok(storage)
}

/// Ignition's rules leave some ranges open, and spec 1 is held to no rules.
fn check_values(storage: &Storage) -> Result<()> {
    fn fits<T: TryFrom<i64>>(numbers: impl IntoIterator<Item = i64>) -> Result<()> {
        let kind = std::any::type_name::<T>();
        match numbers.into_iter().find(|&it| T::try_from(it).is_err()) {
            Some(number) => bail!("invalid value: integer `{number}`, expected {kind}"),
            None => Ok(()),
        }
    }
    if let Some(key) = storage.mistyped_key() {
        bail!("the value of {key} is of the wrong type");
    }
    for entry in storage.disks.iter().flat_map(|disk| &disk.partitions) {
        fits::<u32>([entry.number])?;
        fits::<u64>(entry.start_mib.into_iter().chain(entry.size_mib))?;
    }
    fits::<usize>(storage.raid.iter().map(|array| array.spares))?;
    let nodes = [&storage.directories, &storage.files, &storage.links]
        .into_iter()
        .flatten();
    fits::<u32>(
        nodes
            .flat_map(|node| [node.user.id, node.group.id, node.mode])
            .flatten(),
    )
}

/// The same for snippets, which may ask for nothing else: there is no live system for units or
/// users to be part of.
pub fn of_snippets(config: &Config) -> Result<Storage> {
    let mut rest = config.clone();
    rest.remove(Config::storage);
    rest.ignition.remove(Ignition::version);
    // Timeouts are --timeout's to set.
    rest.ignition.remove(Ignition::timeouts);
    let names = rest.demands();
    ensure!(
        names.is_empty(),
        "only storage is applied at install time, so these cannot be honoured: {}; move them to the installed system's config",
        names.join(", ")
    );
    of(config)
}

/// Whether what fills the array is to be wiped.
pub(super) fn wipes_array(storage: &Storage, name: &str) -> bool {
    let is_on_it = |device: &str| super::stack_names::is_array_name(device, name);
    let (filesystems, volumes) = (&storage.filesystems, &storage.luks);
    filesystems
        .iter()
        .any(|it| it.wipe_filesystem && is_on_it(&it.device))
        || volumes
            .iter()
            .any(|it| it.wipe_volume && is_on_it(&it.device))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn storage(section: &str) -> Result<Storage> {
        let json = format!(r#"{{"ignition": {{"version": "2.3.0"}}, "storage": {section}}}"#);
        of(&glowplug_ignition::parse(json.as_bytes())?)
    }

    #[test]
    fn spec_2_takes_the_form_of_spec_3() {
        let found = storage(
            r#"{"disks": [{"partitions": [{"start": 2049, "sizeMiB": 5}]}],
                "filesystems": [{"mount": {"device": "/dev/a", "create": {"force": true}}}],
                "files": [{"path": "/a", "append": true}]}"#,
        )
        .unwrap();
        let (entry, filesystem) = (&found.disks[0].partitions[0], &found.filesystems[0]);
        assert_eq!((entry.start_mib, entry.size_mib), (Some(2), Some(5)));
        assert!(filesystem.device == "/dev/a" && filesystem.wipe_filesystem);
    }

    #[test]
    fn values_that_cannot_be_planned_with_are_refused() {
        for section in [
            r#"{"disks": [{"wipeTable": "true"}]}"#,
            r#"{"disks": [{"partitions": [{"number": 4294967296}]}]}"#,
            r#"{"disks": [{"partitions": [{"sizeMiB": -1}]}]}"#,
            r#"{"raid": [{"spares": -1}]}"#,
            r#"{"links": [{"user": {"id": -1}}]}"#,
        ] {
            assert!(storage(section).is_err(), "{section}");
        }
    }
}
