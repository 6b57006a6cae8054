//! Brings the table of machines to the cluster file. No edit carries a reinstall to other
//! hardware, or gives a key more than it was admitted to.

use std::collections::HashMap;

use anyhow::Result;

use super::events::{self, Kind};
use super::machines::{self, Listing, Record};
use super::{Db, installs, keys, unknown};
use crate::text;

/// Returns each one's id.
pub fn sync(db: &Db, listings: Vec<Listing>) -> Result<Vec<i64>> {
    let known = machines::every(db)?;
    let pairs = pair_up(&known, &listings);
    let mut left: Vec<_> = known.into_iter().map(Some).collect();
    let mut ids = Vec::new();
    for (listing, index) in listings.into_iter().zip(pairs) {
        unknown::remove(db, &listing.mac)?;
        ids.push(match index.and_then(|index| left[index].take()) {
            Some(record) if record.listing == listing => record.id,
            Some(record) => edit(db, record, listing)?,
            None => add(db, listing)?,
        });
    }
    for mut record in left.into_iter().flatten() {
        if record.listing.position.take().is_some() {
            record.install_id = None;
            machines::save(db, &record)?;
            events::record(db, record.id, Kind::Listing, "left the cluster file")?;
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

fn add(db: &Db, listing: Listing) -> Result<i64> {
    // Anyone could have sent what was reported before the listing.
    installs::forget_run(db, &listing.mac)?;
    let record = Record {
        id: machines::add(db)?,
        listing,
        opened_at: text::unix_now(),
        ..Record::default()
    };
    machines::save(db, &record).map(|()| record.id)
}

fn edit(db: &Db, mut record: Record, listing: Listing) -> Result<i64> {
    let (old, id) = (std::mem::replace(&mut record.listing, listing), record.id);
    let new = &record.listing;
    let is_other = (&old.name, &old.mac) != (&new.name, &new.mac);
    let mut had = keys::of(db, id)?;
    had.retain(|key| key.status != keys::Status::Pending);
    let has_had_key = !had.is_empty();
    let gains = old.domain != new.domain || (new.is_controller && !old.is_controller);
    if is_other {
        let text = format!("was {} with the MAC address {}", old.name, old.mac);
        events::record(db, id, Kind::Listing, &text)?;
        record.install_id = None;
    }
    if has_had_key && gains {
        let text = "its domain or role changed, so its key must be approved again";
        events::record(db, id, Kind::Listing, text)?;
        keys::forget(db, id)?;
        // The key in use is shown as pending at once, since its node asks only once a day.
        let latest = had
            .iter()
            .filter(|key| key.at.is_some())
            .max_by_key(|key| key.status == keys::Status::Admitted);
        if let Some((key, at)) = latest.zip(record.heard_at) {
            keys::keep_waiting(db, id, &key.fingerprint, &key.address, at, text)?;
        }
        (record.opened_at, record.install_id) = (0, None);
    } else if !has_had_key && !record.is_imported && (is_other || gains || old.position.is_none()) {
        // It is listed anew.
        (record.opened_at, record.install_id) = (text::unix_now(), None);
        record.is_installed &= old.mac == new.mac;
    }
    // Its disk may hold a system that the new installer would not know to keep.
    record.is_installed |= old.always_erases && !record.listing.always_erases;
    machines::save(db, &record).map(|()| id)
}
