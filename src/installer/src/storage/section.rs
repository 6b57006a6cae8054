//! Extracts the storage section from a validated config, converted to the form of spec 3.

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model::{Config, Ignition, Json, Section, Storage};

const SECTORS_IN_MIB: u64 = 2048;

/// Returns the storage section. No number in the result is negative or too large for its purpose.
pub fn of(config: &Config) -> Result<Storage> {
    let mut storage = config.storage.clone();
    check_values(&storage).context("the storage section")?;
    // Spec 2 nests a filesystem's settings under `mount`, and measures partitions in sectors.
    for filesystem in &mut storage.filesystems {
        if let Some(mount) = filesystem.mount.take() {
            *filesystem = *mount;
            filesystem.wipe_filesystem |= filesystem
                .create
                .as_ref()
                .is_some_and(|create| create.force);
        }
    }
    let mib =
        |sectors: Option<i64>| Some(u64::try_from(sectors?).ok()?.div_ceil(SECTORS_IN_MIB) as i64);
    for entry in storage
        .disks
        .iter_mut()
        .flat_map(|disk| &mut disk.partitions)
    {
        entry.start_mib = entry.start_mib.or(mib(entry.start));
        entry.size_mib = entry.size_mib.or(mib(entry.size));
    }
    Ok(storage)
}

/// Checks numeric ranges, because Ignition's validation leaves some of them open and spec 1 is not
/// validated at all.
fn check_values(storage: &Storage) -> Result<()> {
    fn fits<T: TryFrom<i64>>(numbers: impl IntoIterator<Item = i64>) -> Result<()> {
        let kind = std::any::type_name::<T>();
        match numbers
            .into_iter()
            .find(|&number| T::try_from(number).is_err())
        {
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

/// Like `of`, but for snippets, which may contain only storage. At install time there is no running
/// system to add units or users to.
pub fn of_snippets(config: &Config) -> Result<Storage> {
    let mut rest = config.clone();
    rest.remove(Config::storage);
    rest.ignition.remove(Ignition::version);
    // Timeouts are ignored, because `--timeout` sets them.
    rest.ignition.remove(Ignition::timeouts);
    let names = rest.describe_settings();
    ensure!(
        names.is_empty(),
        "only storage is applied at install time, so these cannot be honoured: {}; move them to the installed system's config",
        names.join(", ")
    );
    of(config)
}

/// Whether the config wipes a device and creates a filesystem with this label on it.
pub(super) fn recreates_label(storage: &Storage, label: &str) -> bool {
    storage
        .filesystems
        .iter()
        .any(|filesystem| filesystem.label == label && filesystem.wipe_filesystem)
}

/// Whether the config wipes the filesystem or volume on the array called `name`.
pub(super) fn wipes_array(storage: &Storage, name: &str) -> bool {
    let is_on_array = |device: &str| super::stack_names::is_array_name(device, name);
    let (filesystems, volumes) = (&storage.filesystems, &storage.luks);
    filesystems
        .iter()
        .any(|filesystem| filesystem.wipe_filesystem && is_on_array(&filesystem.device))
        || volumes
            .iter()
            .any(|volume| volume.wipe_volume && is_on_array(&volume.device))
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
        let converted = storage(
            r#"{"disks": [{"partitions": [{"start": 2049, "sizeMiB": 5}]}],
                "filesystems": [{"mount": {"device": "/dev/a", "create": {"force": true}}}],
                "files": [{"path": "/a", "append": true}]}"#,
        )
        .unwrap();
        let (entry, filesystem) = (&converted.disks[0].partitions[0], &converted.filesystems[0]);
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
