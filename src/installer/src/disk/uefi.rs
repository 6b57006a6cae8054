//! Manages the UEFI boot entry for an installed disk. There is only one entry, which is reused and
//! never duplicated.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tracing::info;

use glowplug_base::mac::Mac;
use glowplug_base::sys::efivars;

use super::gpt::Partition;

pub struct Entry<'a> {
    pub label: String,
    /// The label prefix of entries that glowplug, or the operating system's own installer, created.
    pub family: &'a str,
    pub partition: &'a Partition,
    pub sector_size: u64,
    pub loader: &'a str,
}

/// The entry's place in the boot order.
#[derive(Clone, Copy)]
pub enum Rank {
    First,
    /// Right after the entry that started this boot, so that the network or the virtual CD is still
    /// tried first. If that entry is not in the boot order, the new one goes last. An entry that is
    /// already in the boot order keeps its place.
    AfterCurrent,
}

#[derive(Debug, PartialEq, Eq)]
struct Changes {
    number: u16,
    duplicates: Vec<u16>,
    order: Vec<u16>,
}

fn variable(number: u16) -> String {
    format!("Boot{number:04X}")
}

/// Reads a variable that holds entries' numbers. The list is empty if the variable is not set.
fn read_numbers(name: &str) -> Result<Vec<u16>> {
    let bytes = efivars::read(name)?.unwrap_or_default();
    let pairs = bytes.as_chunks().0.iter();
    Ok(pairs.copied().map(u16::from_le_bytes).collect())
}

pub fn boot_next(number: u16) -> Result<()> {
    efivars::write("BootNext", &number.to_le_bytes())?;
    info!("the UEFI entry {} boots next", variable(number));
    Ok(())
}

/// Returns the first entry in the boot order that boots from the port with this MAC address.
pub fn network_entry(mac: Mac) -> Option<u16> {
    const MAC_ADDRESS_NODE: [u8; 4] = [3, 11, 37, 0];
    let node = [&MAC_ADDRESS_NODE[..], &mac.0].concat();
    let has_port = |option: Vec<u8>| option.windows(node.len()).any(|window| window == node);
    let mut order = read_numbers("BootOrder").ok()?.into_iter();
    order.find(|&number| {
        efivars::read(&variable(number)).is_ok_and(|option| option.is_some_and(has_port))
    })
}

/// Creates or updates the boot entry, and returns its number.
pub fn add(entry: &Entry<'_>, rank: Rank) -> Result<u16> {
    let mut existing = BTreeMap::new();
    for name in efivars::names() {
        if let Some(number) = name
            .strip_prefix("Boot")
            .and_then(|digits| u16::from_str_radix(digits, 16).ok())
            .filter(|&number| variable(number) == name)
        {
            existing.insert(number, efivars::read(&name)?.unwrap_or_default());
        }
    }
    let (order, current) = (
        read_numbers("BootOrder")?,
        read_numbers("BootCurrent")?.pop(),
    );
    let changes = plan(&existing, &order, current, rank, entry.family)
        .context("the firmware has no free boot entry")?;
    efivars::write(&variable(changes.number), &entry.to_bytes())?;
    efivars::write(
        "BootOrder",
        &changes
            .order
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect::<Vec<_>>(),
    )?;
    changes
        .duplicates
        .iter()
        .try_for_each(|&number| efivars::remove(&variable(number)))?;
    info!("the disk's UEFI entry is {}", variable(changes.number));
    Ok(changes.number)
}

fn plan(
    existing: &BTreeMap<u16, Vec<u8>>,
    order: &[u16],
    current: Option<u16>,
    rank: Rank,
    family: &str,
) -> Option<Changes> {
    let label: Vec<_> = family.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let is_ours = |option: &[u8]| option.get(6..).is_some_and(|rest| rest.starts_with(&label));
    let mut ours: Vec<_> = existing
        .iter()
        .filter(|(_, option)| is_ours(option))
        .map(|(&number, _)| number)
        .collect();
    ours.sort_by_key(|number| {
        order
            .iter()
            .position(|listed| listed == number)
            .unwrap_or(usize::MAX)
    });
    let number = ours.first().copied().or_else(|| {
        (0..=u16::MAX).find(|number| !existing.contains_key(number) && !order.contains(number))
    })?;
    let duplicates = ours.split_off(ours.len().min(1));
    // Some firmware will not boot if a number appears twice in BootOrder.
    let mut new_order = Vec::from_iter(matches!(rank, Rank::First).then_some(number));
    for &listed in order {
        if !duplicates.contains(&listed) && !new_order.contains(&listed) {
            new_order.push(listed);
        }
    }
    if !new_order.contains(&number) {
        let current = new_order.iter().position(|&listed| Some(listed) == current);
        new_order.insert(current.map_or(new_order.len(), |index| index + 1), number);
    }
    Some(Changes {
        number,
        duplicates,
        order: new_order,
    })
}

impl Entry<'_> {
    /// Encodes the entry as an EFI_LOAD_OPTION. Its device path is the partition, identified by
    /// GUID, followed by the loader's path.
    fn to_bytes(&self) -> Vec<u8> {
        const ACTIVE: u32 = 1;
        const GPT_WITH_GUID: [u8; 2] = [2, 2];
        let utf16 = |text: &str| {
            text.encode_utf16()
                .chain([0])
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>()
        };
        let node = |kind: [u8; 2], data: &[u8]| {
            [&kind, &(data.len() as u16 + 4).to_le_bytes(), data].concat()
        };
        let Partition {
            number,
            range,
            guid,
            ..
        } = self.partition;
        let [start, sectors] = [range.start, range.end - range.start]
            .map(|bytes| (bytes / self.sector_size).to_le_bytes());
        let drive = [
            &number.to_le_bytes()[..],
            &start,
            &sectors,
            &guid.to_bytes_le(),
            &GPT_WITH_GUID,
        ]
        .concat();
        let path = [
            node([4, 1], &drive),
            node([4, 4], &utf16(self.loader)),
            node([0x7f, 0xff], &[]),
        ]
        .concat();
        [
            &ACTIVE.to_le_bytes()[..],
            &(path.len() as u16).to_le_bytes(),
            &utf16(&self.label),
            &path,
        ]
        .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_entry_is_kept_and_ranked_and_duplicates_are_removed() {
        let plan = |present: &_, order: &[u16], rank| {
            plan(present, order, Some(7), rank, "Flatcar Container Linux")
        };
        let option = |label: &str| {
            [
                vec![0; 6],
                label.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ]
            .concat()
        };
        let mut present = BTreeMap::from([(0, option("PXE")), (2, option("Shell"))]);
        assert_eq!(
            plan(&present, &[0, 1, 2], Rank::First),
            Some(Changes {
                number: 3,
                duplicates: vec![],
                order: vec![3, 0, 1, 2]
            })
        );
        assert_eq!(
            plan(&present, &[0, 2], Rank::AfterCurrent).unwrap().order,
            [0, 2, 1]
        );
        assert_eq!(
            plan(&present, &[0, 7, 2], Rank::AfterCurrent)
                .unwrap()
                .order,
            [0, 7, 1, 2]
        );
        present.extend([
            (4, option("Flatcar Container Linux stable")),
            (5, option("Flatcar Container Linux beta")),
        ]);
        assert_eq!(
            plan(&present, &[0, 5, 0, 4, 2], Rank::First),
            Some(Changes {
                number: 5,
                duplicates: vec![4],
                order: vec![5, 0, 2]
            })
        );
        assert_eq!(
            plan(&present, &[0, 5, 2], Rank::AfterCurrent)
                .unwrap()
                .order,
            [0, 5, 2]
        );
    }
}
