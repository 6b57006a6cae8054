//! Inserts and ejects a system's virtual CD.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::connection::{Connection, Refusal, Resource, link, status_of};
use super::system::System;

/// iDRAC fails an insert for a few seconds after an eject.
const INSERT_TRIES: usize = 5;

fn action<'a>(slot: &'a Resource, name: &str) -> Option<&'a str> {
    slot.body["Actions"][format!("#VirtualMedia.{name}")]["target"].as_str()
}

fn image_in(slot: &Resource) -> &str {
    slot.body["Image"].as_str().unwrap_or_default()
}

/// Lenovo's XCC has no actions, and takes a PATCH instead.
fn eject(connection: &Connection, slot: &Resource) -> Result<()> {
    match action(slot, "EjectMedia") {
        Some(target) => connection.post(target, &json!({})),
        None => connection.patch(&slot.path, &json!({ "Image": null, "Inserted": false })),
    }
}

/// Some BMCs refuse any parameter but the image, so the others are sent only once an error names them.
fn insert(connection: &Connection, slot: &Resource, url: &str) -> Result<()> {
    let Some(target) = action(slot, "InsertMedia") else {
        return connection.patch(
            &slot.path,
            &json!({ "Image": url, "Inserted": true, "WriteProtected": true }),
        );
    };
    let optional: [(&str, Value); 6] = [
        ("TransferProtocolType", "HTTP".into()),
        ("TransferMethod", "Stream".into()),
        ("UserName", "none".into()),
        ("Password", "none".into()),
        ("Inserted", true.into()),
        ("WriteProtected", true.into()),
    ];
    let (mut body, mut tries) = (json!({ "Image": url }), 1..INSERT_TRIES);
    loop {
        let Err(error) = connection.post(target, &body) else {
            return Ok(());
        };
        let is_asked_for = |name: &str| {
            error
                .downcast_ref::<Refusal>()
                .is_some_and(|refusal| refusal.mentions(name))
        };
        match (optional.iter()).find(|(name, _)| body.get(name).is_none() && is_asked_for(name)) {
            Some((name, value)) => body[name] = value.clone(),
            None if status_of(&error) >= Some(500)
                && tries.next().is_some()
                && connection.pause() => {}
            None => return Err(error),
        }
    }
}

impl System {
    /// Returns the slots that take a CD: the system's own, or else its managers'.
    fn cd_slots(&self, connection: &Connection) -> Result<Vec<Resource>> {
        let takes_cd = |slot: &Resource| {
            let mut types = slot.body["MediaTypes"].as_array().into_iter().flatten();
            types.any(|kind| kind == "CD" || kind == "DVD")
        };
        let slots_of = |owner: &Value| {
            let slots = link(&owner["VirtualMedia"]).map(|path| connection.members(path));
            anyhow::Ok(Vec::from_iter(
                slots.transpose()?.into_iter().flatten().filter(takes_cd),
            ))
        };
        let mut slots = slots_of(&self.resource.body)?;
        for manager in self.managers() {
            if slots.is_empty() {
                slots = slots_of(&connection.get(manager)?.body)?;
            }
        }
        // iDRAC10 boots only from the slot 1, and Lenovo's XCC takes a URL only in an EXT slot.
        slots.sort_by_key(|slot| {
            let id = slot.body["Id"].as_str().unwrap_or_default();
            id != "1" && !id.starts_with("EXT")
        });
        Ok(slots)
    }

    /// Every CD is ejected first, because the system might boot another one instead.
    pub(super) fn insert_cd(&self, connection: &Connection, url: &str) -> Result<()> {
        let slots = self.cd_slots(connection)?;
        for slot in slots
            .iter()
            .filter(|slot| slot.body["Inserted"] == true || !image_in(slot).is_empty())
        {
            // If the slot is really in use, the insert says so.
            let _ = eject(connection, slot);
        }
        let mut first_failure = None;
        for slot in &slots {
            match insert(connection, slot, url) {
                Err(error) if matches!(status_of(&error), Some(400 | 404 | 405)) => {
                    _ = first_failure.get_or_insert(error)
                }
                outcome => return outcome,
            }
        }
        Err(first_failure.unwrap_or_else(|| {
            anyhow!("it has no virtual CD, which may need a licence; or use boot: pxe")
        }))
    }

    /// Ejects the CD with this file name, and leaves any other. Some BMCs show only part of the URL.
    pub(super) fn eject_cd(&self, connection: &Connection, name: &str) -> Result<()> {
        let slots = self.cd_slots(connection)?;
        let mut ours = slots.iter().filter(|slot| image_in(slot).ends_with(name));
        ours.try_for_each(|slot| eject(connection, slot))
    }
}
