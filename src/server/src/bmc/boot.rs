//! Has a system's next boot, and only that one, come from the network or from the virtual CD.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::connection::{Connection, link, status_of};
use super::system::System;

const TARGET: &str = "BootSourceOverrideTarget";
const ENABLED: &str = "BootSourceOverrideEnabled";
const MODE: &str = "BootSourceOverrideMode";

impl System {
    pub(super) fn boot_from_network(&self, connection: &Connection) -> Result<()> {
        self.boot_once(connection, "Pxe")
    }

    pub(super) fn boot_from_cd(&self, connection: &Connection) -> Result<()> {
        // On several generations of iDRAC, `Cd` means only a physical drive.
        let attributes = json!({ "Attributes": {
            "ServerBoot.1.FirstBootDevice": "VCD-DVD",
            "ServerBoot.1.BootOnce": "Enabled",
        } });
        let set = |manager: &str| {
            connection.patch(
                &format!("{}/Attributes", manager.trim_end_matches('/')),
                &attributes,
            )
        };
        if self.is_made_by(connection, &["dell"])
            && self.managers().any(|manager| set(manager).is_ok())
        {
            return Ok(());
        }
        let targets =
            self.resource.body["Boot"][format!("{TARGET}@Redfish.AllowableValues")].as_array();
        let has_usb_cd = targets.is_some_and(|targets| targets.contains(&"UsbCd".into()))
            && self.is_made_by(connection, &["supermicro"])
            && !self.text("Model").eq_ignore_ascii_case("ARS-111GL-NHR");
        self.boot_once(connection, if has_usb_cd { "UsbCd" } else { "Cd" })
    }

    /// Some BMCs keep an override that was set for one boot. The CD is then gone, so the disk takes
    /// its place.
    pub(super) fn stop_booting_from_cd(&self, connection: &Connection) -> Result<()> {
        let boot = &connection.get(&self.resource.path)?.body["Boot"];
        match boot[ENABLED] == "Continuous" && ["Cd", "UsbCd"].iter().any(|cd| boot[TARGET] == *cd)
        {
            true => self.boot_once(connection, "Hdd"),
            false => Ok(()),
        }
    }

    fn boot_once(&self, connection: &Connection, target: &str) -> Result<()> {
        let system = connection.get(&self.resource.path)?;
        let settings = link(&system.body["@Redfish.Settings"]["SettingsObject"]);
        let settings = settings.and_then(|path| connection.get(path).ok());
        let settings = settings.filter(|settings| settings.body["Boot"].get(TARGET).is_some());
        let path = &settings.as_ref().unwrap_or(&system).path;
        let mut outcome = Ok(());
        for boot in self.overrides(connection, &system.body["Boot"], target) {
            outcome = connection.patch(path, &json!({ "Boot": boot }));
            if outcome.as_ref().err().and_then(status_of) != Some(400) {
                break;
            }
        }
        outcome.with_context(|| format!("choosing {target} for the next boot"))?;
        let has_taken = |path: &str| {
            let boot = &connection.get(path)?.body["Boot"];
            anyhow::Ok(boot[TARGET] == target && boot[ENABLED] != "Disabled")
        };
        ensure!(
            has_taken(path)? || has_taken(&system.path)?,
            "it accepted {target} for the next boot, but did not keep that"
        );
        Ok(())
    }

    /// Returns the forms of the override to try, in order. Some BMCs need the mode or would reset it,
    /// and others refuse it. Some refuse a value that does not change.
    fn overrides(&self, connection: &Connection, present: &Value, target: &str) -> Vec<Value> {
        let plain = json!({ TARGET: target, ENABLED: "Once" });
        let mode = present[MODE].as_str().unwrap_or("UEFI");
        let mut forms = vec![
            plain,
            json!({ TARGET: target, ENABLED: "Once", MODE: mode }),
        ];
        if present[MODE].is_string()
            && self.is_made_by(connection, &["supermicro", "ami", "asrock", "asrockrack"])
        {
            forms.reverse();
        }
        forms.extend((present[ENABLED] == "Once").then(|| json!({ TARGET: target })));
        forms
    }
}
