//! Updates the table of machines to match the cluster file. An edit changes nothing for a machine
//! that has a key, and never carries a reinstall over to other hardware.

use std::collections::HashMap;

use anyhow::Result;

use glowplug_cluster::lifecycle::Event;

use super::events::{self, EventKind};
use super::machines::{self, Listing, Record};
use super::{Db, installs, keys, unknown};

/// Returns the id of each listed machine. If `opens_windows` is false, a new machine gets no
/// enrolment window, so its key is not admitted by address.
pub fn sync(db: &Db, listings: Vec<Listing>, opens_windows: bool, now: i64) -> Result<Vec<i64>> {
    let known = machines::every(db)?;
    let pairs = pair_up(&known, &listings);
    let mut unmatched: Vec<_> = known.into_iter().map(Some).collect();
    let mut ids = Vec::new();
    for (listing, index) in listings.into_iter().zip(pairs) {
        unknown::remove(db, &listing.mac)?;
        ids.push(match index.and_then(|index| unmatched[index].take()) {
            Some(record) if record.listing == listing => record.id,
            Some(record) => edit(db, record, listing, opens_windows, now)?,
            None => {
                // Anyone could have sent the reports from before the machine was listed.
                installs::forget_run(db, &listing.mac)?;
                machines::add(db, listing, opens_windows.then_some(now))?
            }
        });
    }
    for mut record in unmatched.into_iter().flatten() {
        if record.listing.position.take().is_some() {
            machines::save(db, &record)?;
            machines::apply(db, record.id, Event::ReinstallOutdated, now)?;
            events::record(db, record.id, EventKind::Listing, "left the cluster file")?;
        }
    }
    Ok(ids)
}

/// Finds the row for each listing. It matches on name and MAC address first, then on the name alone
/// (a new network card), then on the MAC address alone (a rename). A name that left the file and
/// returns with another card is a new machine.
fn pair_up(known: &[Record], listings: &[Listing]) -> Vec<Option<usize>> {
    type MatchKey = fn(&Listing) -> Option<(&str, &str)>;
    let match_keys: [MatchKey; 3] = [
        |listing| Some((&listing.name, &listing.mac)),
        |listing| listing.position.map(|_| (listing.name.as_str(), "")),
        |listing| Some(("", &listing.mac)),
    ];
    let (mut pairs, mut is_taken) = (vec![None; listings.len()], vec![false; known.len()]);
    for match_key in match_keys {
        let free = known
            .iter()
            .enumerate()
            .filter(|(index, _)| !is_taken[*index]);
        let free: HashMap<_, _> = free
            .filter_map(|(index, record)| Some((match_key(&record.listing)?, index)))
            .collect();
        for (listing, pair) in listings.iter().zip(&mut pairs) {
            *pair = pair.or_else(|| free.get(&match_key(listing)?).copied());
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
    let is_renamed_or_moved = (&old.name, &old.mac) != (&new.name, &new.mac);
    if is_renamed_or_moved {
        let text = format!("was {} with the MAC address {}", old.name, old.mac);
        events::record(db, id, EventKind::Listing, &text)?;
        machines::apply(db, id, Event::ReinstallOutdated, now)?;
    }
    let was_ever_admitted =
        (keys::of(db, id)?.iter()).any(|key| key.status != keys::Status::Pending);
    if !was_ever_admitted && (is_renamed_or_moved || old.position.is_none()) {
        let event = Event::Relisted {
            opens_window: opens_windows,
            is_new_card: old.mac != new.mac,
        };
        machines::apply(db, id, event, now)?;
    }
    Ok(id)
}
