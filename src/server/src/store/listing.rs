//! Brings the table of machines to the cluster file. An edit changes nothing for a machine that has
//! a key, and never carries a reinstall to other hardware.

use std::collections::HashMap;

use anyhow::Result;

use glowplug_cluster::lifecycle::Event;

use super::events::{self, EventKind};
use super::machines::{self, Listing, Record};
use super::{Db, installs, keys, unknown};

/// Returns each one's id. Unless `opens_windows`, no address admits the key of a new machine.
pub fn sync(db: &Db, listings: Vec<Listing>, opens_windows: bool, now: i64) -> Result<Vec<i64>> {
    let known = machines::every(db)?;
    let pairs = pair_up(&known, &listings);
    let mut left: Vec<_> = known.into_iter().map(Some).collect();
    let mut ids = Vec::new();
    for (listing, index) in listings.into_iter().zip(pairs) {
        unknown::remove(db, &listing.mac)?;
        ids.push(match index.and_then(|index| left[index].take()) {
            Some(record) if record.listing == listing => record.id,
            Some(record) => edit(db, record, listing, opens_windows, now)?,
            None => {
                // Anyone could have sent what was reported before the listing.
                installs::forget_run(db, &listing.mac)?;
                machines::add(db, listing, opens_windows.then_some(now))?
            }
        });
    }
    for mut record in left.into_iter().flatten() {
        if record.listing.position.take().is_some() {
            machines::save(db, &record)?;
            machines::apply(db, record.id, Event::OrderOutdated, now)?;
            events::record(db, record.id, EventKind::Listing, "left the cluster file")?;
        }
    }
    Ok(ids)
}

/// The row of each listing: the same machine, or else the same name with a new network card, or
/// else the same card with a new name. A name that comes back with another card is a new machine.
fn pair_up(known: &[Record], listings: &[Listing]) -> Vec<Option<usize>> {
    type Mark = fn(&Listing) -> Option<(&str, &str)>;
    let marks: [Mark; 3] = [
        |own| Some((&own.name, &own.mac)),
        |own| own.position.map(|_| (own.name.as_str(), "")),
        |own| Some(("", &own.mac)),
    ];
    let (mut pairs, mut is_taken) = (vec![None; listings.len()], vec![false; known.len()]);
    for mark in marks {
        let free = known
            .iter()
            .enumerate()
            .filter(|(index, _)| !is_taken[*index]);
        let free: HashMap<_, _> = free
            .filter_map(|(index, record)| Some((mark(&record.listing)?, index)))
            .collect();
        for (listing, pair) in listings.iter().zip(&mut pairs) {
            *pair = pair.or_else(|| free.get(&mark(listing)?).copied());
            pair.inspect(|&index| is_taken[index] = true);
        }
    }
    pairs
}

fn edit(
    db: &Db,
    mut record: Record,
    listing: Listing,
    opens_windows: bool,
    now: i64,
) -> Result<i64> {
    let (old, id) = (std::mem::replace(&mut record.listing, listing), record.id);
    let new = &record.listing;
    machines::save(db, &record)?;
    let is_other = (&old.name, &old.mac) != (&new.name, &new.mac);
    if is_other {
        let text = format!("was {} with the MAC address {}", old.name, old.mac);
        events::record(db, id, EventKind::Listing, &text)?;
        machines::apply(db, id, Event::OrderOutdated, now)?;
    }
    let has_had_key = (keys::of(db, id)?.iter()).any(|key| key.status != keys::Status::Pending);
    if !has_had_key && (is_other || old.position.is_none()) {
        let event = Event::Relisted {
            opens_window: opens_windows,
            is_new_card: old.mac != new.mac,
        };
        machines::apply(db, id, event, now)?;
    }
    Ok(id)
}
