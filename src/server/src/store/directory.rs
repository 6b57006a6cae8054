//! Finds machines by the words that an operator types: a name, a domain or a MAC address.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::text;

use super::Db;
use super::machines::{self, Record};

pub struct Directory {
    records: Vec<Record>,
    places: HashMap<String, usize>,
}

impl Directory {
    pub fn load(db: &Db) -> Result<Self> {
        let (records, mut places) = (machines::every(db)?, HashMap::new());
        // A later entry wins: a listed machine over one that has left, and a name over a domain.
        for is_listed in [false, true] {
            let chosen = || (records.iter().zip(0..)).filter(|(it, _)| it.is_listed() == is_listed);
            places.extend(chosen().map(|(record, place)| (record.listing.mac.clone(), place)));
            places.extend(chosen().map(|(record, place)| (record.listing.domain.clone(), place)));
            places.extend(chosen().map(|(record, place)| (record.listing.name.clone(), place)));
        }
        Ok(Self { records, places })
    }

    /// It may have left the cluster file.
    pub fn known(&self, written: &str) -> Result<&Record> {
        let word = written.trim().to_lowercase();
        let mac = word.parse::<Mac>().map(|mac| mac.to_string()).ok();
        let place = (self.places.get(&word)).or_else(|| self.places.get(&mac?));
        (place.map(|&place| &self.records[place])).ok_or_else(|| self.not_found(written))
    }

    pub fn listed(&self, written: &str) -> Result<&Record> {
        let record = self.known(written)?;
        ensure!(
            record.is_listed(),
            "the cluster file no longer has {}; list it again, or retire it",
            record.listing.name
        );
        Ok(record)
    }

    /// The machines that `find` gives for these words, each once.
    pub fn each<'a>(
        &'a self,
        words: &[String],
        find: fn(&'a Self, &str) -> Result<&'a Record>,
    ) -> Result<Vec<&'a Record>> {
        let found = words.iter().map(|word| find(self, word));
        let (mut found, mut seen) = (found.collect::<Result<Vec<_>>>()?, HashSet::new());
        found.retain(|record| seen.insert(record.id));
        Ok(found)
    }

    fn not_found(&self, written: &str) -> anyhow::Error {
        let listed = self.records.iter().filter(|record| record.is_listed());
        let hint = match text::closest(written, listed.map(|it| it.listing.name.as_str())) {
            Some(name) => format!("did you mean {name}?"),
            None => "glowplug-server machines lists them".to_owned(),
        };
        anyhow!(
            "the cluster file has no machine {:?}; {hint}",
            text::excerpt(written)
        )
    }
}
