//! The record that an install leaves on its disk.

use serde::{Deserialize, Serialize};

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
    /// The digest of the image file in the form in which it was signed.
    pub image_digest: Option<String>,
    pub signer: Option<String>,
    pub ignition_digest: Option<String>,
}

/// Returns the paths at which a running system may find its record.
pub fn paths() -> impl Iterator<Item = String> {
    let folders = os::systems().flat_map(|system| system.record_location().mount_points);
    folders.map(|folder| format!("{folder}{PATH}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_unknown_fields_are_ignored() {
        let stored = r#"{"format":1,"install_id":"a","time":"2026-01-01T00:00:00Z","installer":"glowplug 0.1.0","version":"1.2.3",
            "channel":"stable","image":"http://m/i","image_digest":"sha512-00","signer":"AB","ignition_digest":null,"later":1}"#;
        let record: Record = serde_json::from_str(stored).unwrap();
        assert_eq!(
            (record.install_id.as_deref(), record.version.as_deref()),
            (Some("a"), Some("1.2.3"))
        );
    }
}
