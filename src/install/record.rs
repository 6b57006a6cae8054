//! The record of an install, and `--if-installed keep`, which reads it.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::{probe, volume};
use crate::os;

pub const PATH: &str = "/glowplug/install.json";
pub const FORMAT: u32 = 1;

/// Later formats may add fields, and every field may be absent.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    pub install_id: Option<String>,
    pub time: String,
    pub installer: String,
    pub version: Option<String>,
    pub channel: Option<String>,
    pub image: String,
    /// Of the file as it was signed.
    pub image_digest: Option<String>,
    pub signer: Option<String>,
    pub ignition_digest: Option<String>,
}

pub enum Present {
    Nothing,
    /// A finished install, with another id than the wanted one.
    Superseded(String),
    /// A finished install with the wanted id, if any is wanted.
    Wanted(Table),
}

pub fn finished_install(target: &Target, wanted_id: Option<&str>) -> Result<Present> {
    // glowplug writes the table last.
    let Some(table) = target.primary_table()? else {
        return check_undamaged(target).map(|()| Present::Nothing);
    };
    let Some(system) = os::installed_on(&table) else {
        return Ok(Present::Nothing);
    };
    if !system.is_finished(target, &table)? {
        return Ok(Present::Nothing);
    }
    if let Some((wanted, home)) = wanted_id.zip(system.record_partition(&table)) {
        let bytes = volume::inspect(target, &system.layout().part(home), |volume| {
            volume.read(PATH.as_ref())
        });
        let record = bytes.and_then(|bytes| {
            Ok(bytes
                .map(|bytes| serde_json::from_slice::<Record>(&bytes))
                .transpose()?)
        });
        let record = record.context(
            "reading the record of the present install; --if-installed replace does without it",
        )?;
        let recorded = record.and_then(|record| record.install_id);
        if recorded.as_deref() != Some(wanted) {
            return Ok(Present::Superseded(recorded.unwrap_or_default()));
        }
    }
    Ok(Present::Wanted(table))
}

/// Fails if a disk with no primary table may hold a finished install all the same.
fn check_undamaged(target: &Target) -> Result<()> {
    let may_be_install = match target
        .table()?
        .map_or_else(|| target.stray_table(), |it| Ok(Some(it)))?
    {
        Some(backup) => os::installed_on(&backup).is_some(),
        None => probe::contents(target, 0..target.size)?.contains(&"GPT"),
    };
    ensure!(
        !may_be_install || target.has_unfinished_commit()?,
        "--if-installed keep: the disk may hold a finished install, but its partition table is \
         damaged; mend it with gdisk, or use --if-installed replace"
    );
    Ok(())
}

/// Where a running system may have its record.
pub fn paths() -> impl Iterator<Item = String> {
    let folders = os::systems().flat_map(|system| system.record_site().mount_points);
    folders.map(|folder| format!("{folder}{PATH}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_unknown_fields_are_passed_over() {
        let stored = r#"{"format":1,"install_id":"a","time":"2026-01-01T00:00:00Z","installer":"glowplug 0.1.0","version":"1.2.3",
            "channel":"stable","image":"http://m/i","image_digest":"sha512-00","signer":"AB","ignition_digest":null,"later":1}"#;
        let record: Record = serde_json::from_str(stored).unwrap();
        assert_eq!(
            (record.install_id.as_deref(), record.version.as_deref()),
            (Some("a"), Some("1.2.3"))
        );
    }
}
