//! One computer on a BMC: which one it is, and its power.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use glowplug_base::mac::Mac;
use glowplug_base::text;

use super::connection::{Connection, Resource, link, status_of};

/// How long an operating system may take to shut down, before its power is cut.
const GRACE: Duration = Duration::from_secs(90);
/// iDRAC10 refuses to switch a machine on for about this long after it has switched it off.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Power {
    On,
    Off,
}

impl Power {
    pub fn name(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Off => "off",
        }
    }
}

pub struct Port {
    pub mac: Mac,
    pub has_link: bool,
}

pub struct System {
    pub resource: Resource,
    pub ports: Vec<Port>,
}

impl System {
    /// Returns the system at `path`, or else every system that can boot. A GPU board is a system too.
    pub fn all(connection: &Connection, path: Option<&str>) -> Result<Vec<Self>> {
        let mut resources = match path {
            Some(path) => vec![connection.get(path)?],
            None => connection.members(connection.systems_path())?,
        };
        // A GPU board may have `Boot`, with nothing in it to set.
        for pointer in ["/Boot", "/Boot/BootSourceOverrideTarget"] {
            let has_it = |resource: &Resource| resource.body.pointer(pointer).is_some();
            if resources.iter().any(has_it) {
                resources.retain(has_it);
            }
        }
        let with_ports = |resource: Resource| {
            let ports = ports_of(connection, &resource.body)?;
            Ok(Self { resource, ports })
        };
        resources.into_iter().map(with_ports).collect()
    }

    pub fn text(&self, property: &str) -> &str {
        self.resource.body[property].as_str().unwrap_or_default()
    }

    /// Returns what tells this system from another that has no MAC addresses either.
    pub fn description(&self) -> String {
        let properties = ["Manufacturer", "Model", "SerialNumber", "UUID"];
        let values = properties.map(|property| self.text(property).trim());
        let known = values.into_iter().filter(|value| !value.is_empty());
        text::excerpt(
            &Vec::from_iter([self.resource.path.as_str()].into_iter().chain(known)).join(", "),
        )
    }

    pub(super) fn is_made_by(&self, connection: &Connection, vendors: &[&str]) -> bool {
        let root_vendor = connection.root["Vendor"].as_str().unwrap_or_default();
        let names = format!("{} {root_vendor}", self.text("Manufacturer")).to_lowercase();
        let mut words = names.split(|letter: char| !letter.is_alphanumeric());
        words.any(|word| vendors.contains(&word))
    }

    pub(super) fn managers(&self) -> impl Iterator<Item = &str> {
        let managers = self.resource.body["Links"]["ManagedBy"].as_array();
        managers.into_iter().flatten().filter_map(link).take(4)
    }

    /// Waits while the system is on its way from one state to the other.
    pub fn power(&self, connection: &Connection) -> Result<Power> {
        loop {
            if let Some(power) = self.settled_power(connection)? {
                return Ok(power);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn settled_power(&self, connection: &Connection) -> Result<Option<Power>> {
        let body = connection.get(&self.resource.path)?.body;
        match body["PowerState"]
            .as_str()
            .map(str::to_lowercase)
            .as_deref()
        {
            Some("on" | "paused") => Ok(Some(Power::On)),
            Some("off") => Ok(Some(Power::Off)),
            Some("poweringon" | "poweringoff") => Ok(None),
            Some(other) => bail!(
                "it reports the unknown power state {}",
                text::excerpt(other)
            ),
            None => bail!("it reports no power state"),
        }
    }

    /// Returns whether the system reached the state within `limit`.
    fn awaits(&self, connection: &Connection, wanted: Power, limit: Duration) -> Result<bool> {
        let end = Instant::now() + limit;
        while self.settled_power(connection)? != Some(wanted) {
            if Instant::now() + POLL_INTERVAL * 2 > end {
                return Ok(false);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    }

    fn reset_action(&self) -> &Value {
        &self.resource.body["Actions"]["#ComputerSystem.Reset"]
    }

    /// A BMC that lists no types is taken to have them all.
    fn allows(&self, connection: &Connection, reset_type: &str) -> bool {
        let action = self.reset_action();
        let in_info = || {
            let info = connection
                .get(action["@Redfish.ActionInfo"].as_str()?)
                .ok()?
                .body;
            let mut parameters = info["Parameters"].as_array()?.iter();
            parameters.find(|parameter| parameter["Name"] == "ResetType")?["AllowableValues"]
                .as_array()
                .cloned()
        };
        let types = action["ResetType@Redfish.AllowableValues"]
            .as_array()
            .cloned()
            .or_else(in_info);
        types.is_none_or(|types| types.is_empty() || types.contains(&reset_type.into()))
    }

    fn reset(&self, connection: &Connection, reset_type: &str, wanted: Power) -> Result<()> {
        let target = self.reset_action()["target"]
            .as_str()
            .context("it offers no way to switch the power")?;
        let started = Instant::now();
        loop {
            match connection.post(target, &json!({ "ResetType": reset_type })) {
                Err(error) if let Some(status @ (400 | 409)) = status_of(&error) => {
                    // Either may only mean that the system is in that state already.
                    if self.settled_power(connection)? == Some(wanted) {
                        return Ok(());
                    }
                    if status == 400 || started.elapsed() > CONFLICT_TIMEOUT || !connection.pause()
                    {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    fn switch(&self, connection: &Connection, reset_type: &str, wanted: Power) -> Result<()> {
        let name = wanted.name();
        (self.reset(connection, reset_type, wanted))
            .with_context(|| format!("switching the machine {name}"))?;
        ensure!(
            self.awaits(connection, wanted, connection.remaining())?,
            "it took the command, but the machine is still not {name}; --timeout allows more time"
        );
        Ok(())
    }

    pub(super) fn switch_on(&self, connection: &Connection) -> Result<()> {
        let reset_type = ["On", "ForceOn"]
            .into_iter()
            .find(|name| self.allows(connection, name));
        self.switch(connection, reset_type.unwrap_or("On"), Power::On)
    }

    /// With `is_graceful`, the operating system is first asked to shut down.
    pub(super) fn switch_off(&self, connection: &Connection, is_graceful: bool) -> Result<()> {
        const GRACEFUL: &str = "GracefulShutdown";
        let is_off = self.settled_power(connection)? == Some(Power::Off)
            || (is_graceful
                && self.allows(connection, GRACEFUL)
                && self.reset(connection, GRACEFUL, Power::Off).is_ok()
                && self.awaits(
                    connection,
                    Power::Off,
                    GRACE.min(connection.remaining() / 2),
                )?);
        match is_off {
            true => Ok(()),
            false => self.switch(connection, "ForceOff", Power::Off),
        }
    }
}

fn ports_of(connection: &Connection, system: &Value) -> Result<Vec<Port>> {
    let interfaces = match link(&system["EthernetInterfaces"]).map(|path| connection.members(path))
    {
        Some(Err(error)) if status_of(&error) == Some(404) => Vec::new(),
        interfaces => interfaces.transpose()?.unwrap_or_default(),
    };
    let mut ports: Vec<Port> = Vec::new();
    // `ToManager` is the USB link between the system and its BMC.
    for Resource { body, .. } in interfaces
        .iter()
        .filter(|port| !port.path.trim_end_matches('/').ends_with("/ToManager"))
    {
        let written = ["PermanentMACAddress", "MACAddress"].map(|key| body[key].as_str());
        for mac in written
            .into_iter()
            .filter_map(|text| text?.parse::<Mac>().ok())
        {
            if ![[0; 6], [0xff; 6]].contains(&mac.0) && ports.iter().all(|port| port.mac != mac) {
                let has_link = body["LinkStatus"] == "LinkUp";
                ports.push(Port { mac, has_link });
            }
        }
    }
    Ok(ports)
}
