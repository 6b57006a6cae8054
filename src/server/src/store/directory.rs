//! Finds machines by the words that an operator types: a name, a domain or a MAC address.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::text;

use super::Db;
use super::machines::{self, Record};

pub struct Directory {
    records: Vec<Record>,
    indexes: HashMap<String, usize>,
}

impl Directory {
    pub fn load(db: &Db) -> Result<Self> {
        let (records, mut indexes) = (machines::every(db)?, HashMap::new());
        // A later entry wins: a listed machine beats one that has left the file, and a name beats a
        // domain.
        for is_listed in [false, true] {
            let chosen =
                || (records.iter().zip(0..)).filter(|(record, _)| record.is_listed() == is_listed);
            indexes.extend(chosen().map(|(record, index)| (record.listing.mac.clone(), index)));
            indexes.extend(chosen().map(|(record, index)| (record.listing.domain.clone(), index)));
            indexes.extend(chosen().map(|(record, index)| (record.listing.name.clone(), index)));
        }
        Ok(Self { records, indexes })
    }

    /// Finds a machine, including one that has left the cluster file.
    pub fn known(&self, written: &str) -> Result<&Record> {
        let word = written.trim().to_lowercase();
        let mac = word.parse::<Mac>().map(|mac| mac.to_string()).ok();
        let index = (self.indexes.get(&word)).or_else(|| self.indexes.get(&mac?));
        (index.map(|&index| &self.records[index])).ok_or_else(|| self.not_found(written))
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

    /// Looks up each word with `find`, and returns the machines without duplicates.
    pub fn each<'a>(
        &'a self,
        words: &[String],
        find: fn(&'a Self, &str) -> Result<&'a Record>,
    ) -> Result<Vec<&'a Record>> {
        let records = words.iter().map(|word| find(self, word));
        let (mut records, mut seen) = (records.collect::<Result<Vec<_>>>()?, HashSet::new());
        records.retain(|record| seen.insert(record.id));
        Ok(records)
    }

    fn not_found(&self, written: &str) -> anyhow::Error {
        let listed = self.records.iter().filter(|record| record.is_listed());
        let hint = match text::closest(written, listed.map(|record| record.listing.name.as_str())) {
            Some(name) => format!("did you mean {name}?"),
            None => "glowplug-server machines lists them".to_owned(),
        };
        anyhow!(
            "the cluster file has no machine {:?}; {hint}",
            text::excerpt(written)
        )
    }
}
