//! Seeded old disks, configs and flags: an install is refused with nothing changed, or harms nothing protected.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::faults::seeds;
use crate::snippets::BOOT_DISK;
use crate::support::stacks::mirror_superblock;
use crate::support::{Sandbox, sandboxed};

const MIB: usize = 1 << 20;
const DISK_BYTES: usize = 32 * MIB;
const SLOT_BYTES: usize = 6 * MIB;
const DISKS: [&str; 2] = ["disk", "other"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    Blank,
    Ext4,
    Minix,
    Luks,
    Member,
    Noise,
    /// Zeros, but for a byte in the middle.
    Speck,
}

/// An old partition.
#[derive(Debug)]
struct Slot {
    disk: usize,
    number: usize,
    label: String,
    range: Range<usize>,
    content: Content,
    is_kept: bool,
}

/// A config, and what it says of each slot.
#[derive(Default)]
struct Config {
    storage: Value,
    named: Vec<usize>,
    wiped: Vec<usize>,
    /// Made again as it is, with a filesystem that matches.
    reused: Vec<usize>,
}

fn draw_slots(rng: &mut Rng) -> Vec<Slot> {
    use Content::*;
    let mut slots = Vec::new();
    for (disk, index) in [0, 1]
        .into_iter()
        .flat_map(|disk| (0..3).map(move |index| (disk, index)))
    {
        // Now and then the first lies in the image's way.
        let start = if index == 0 && rng.u8(..12) == 0 {
            3
        } else {
            9 + 7 * index
        } * MIB;
        let content = rng
            .choice([
                Blank, Ext4, Ext4, Ext4, Minix, Luks, Luks, Member, Member, Noise, Speck,
            ])
            .unwrap();
        let (number, label) = (10 + index, format!("{}{index}", ["a", "b"][disk]));
        slots.push(Slot {
            disk,
            number,
            label,
            range: start..start + SLOT_BYTES,
            content,
            is_kept: rng.u8(..4) == 0,
        });
    }
    slots
}

fn old_disk(sandbox: &Sandbox, rng: &mut Rng, disk: usize, slots: &[Slot]) -> Vec<u8> {
    // An image that was copied to a larger disk leaves its backup table in the middle.
    let mut device = std::io::Cursor::new(vec![
        0;
        if rng.bool() {
            DISK_BYTES
        } else {
            DISK_BYTES - 2 * MIB
        }
    ]);
    let last_sector = (device.get_ref().len() / 512 - 1) as u32;
    gpt::mbr::ProtectiveMBR::with_lb_size(last_sector)
        .overwrite_lba0(&mut device)
        .unwrap();
    let mut table = gpt::GptConfig::new()
        .writable(true)
        .create_from_device(device, None)
        .unwrap();
    // The crate closes gaps in the numbering.
    let fillers =
        (1..10).map(|number| (number, "", MIB + number * 4096..MIB + number * 4096 + 512));
    let slots_on_disk = || slots.iter().filter(|slot| slot.disk == disk);
    for (number, label, range) in
        fillers.chain(slots_on_disk().map(|slot| (slot.number, &*slot.label, slot.range.clone())))
    {
        let (first, sectors) = (range.start as u64 / 512, range.len() as u64 / 512);
        table
            .add_partition_at(
                label,
                number as u32,
                first,
                sectors,
                gpt::partition_types::LINUX_FS,
                0,
            )
            .unwrap();
    }
    let mut bytes = table.write().unwrap().into_inner();
    bytes.resize(DISK_BYTES, 0);
    if rng.u8(..4) == 0 {
        bytes[rng.choice([512..1024, 1024..1536, 0..1024]).unwrap()].fill(0);
    }
    let mut members = 0;
    for slot in slots_on_disk() {
        let part = &mut bytes[slot.range.clone()];
        let mut put = |at: usize, name: &str| {
            let blob = std::fs::read(sandbox.path(name)).unwrap();
            part[at..][..blob.len()].copy_from_slice(&blob);
        };
        match slot.content {
            Content::Blank => {}
            Content::Ext4 => put(0, "ext4"),
            Content::Minix => put(0, "minix"),
            Content::Luks | Content::Member => {
                put(MIB, rng.choice(["ext4", "ext4", "minix"]).unwrap());
                let mark = mirror_superblock("pair", members, SLOT_BYTES as u64);
                let mark = if slot.content == Content::Luks {
                    &b"LUKS\xba\xbe\0\x02"[..]
                } else {
                    &mark
                };
                part[..mark.len()].copy_from_slice(mark);
                members += u8::from(slot.content == Content::Member);
            }
            Content::Noise => part.fill(rng.u8(0x60..)),
            Content::Speck => part[rng.usize(MIB..5 * MIB)] = 1,
        }
    }
    bytes
}

fn draw_config(sandbox: &Sandbox, rng: &mut Rng, slots: &[Slot]) -> Config {
    let mut config = Config::default();
    let (mut luks, mut raid, mut filesystems, mut entries) =
        (vec![], vec![], vec![], [vec![], vec![]]);
    let mut free: Vec<_> = (0..slots.len()).collect();
    rng.shuffle(&mut free);
    for _ in 0..rng.usize(1..3) {
        let index = free.pop().unwrap();
        let mut used = vec![index];
        let name = |index: usize| format!("/dev/disk/by-partlabel/{}", slots[index].label);
        let (mut device, mut wipes, mut is_plain) = (name(index), false, true);
        let partner = free
            .iter()
            .position(|&other| slots[other].content == slots[index].content);
        if raid.is_empty() && (slots[index].content == Content::Member || rng.u8(..10) == 0) {
            used.push(free.remove(partner.unwrap_or(0)));
            raid.push(
                json!({"name": "pair", "level": "raid1", "devices": [device, name(used[1])]}),
            );
            (device, is_plain) = ("/dev/md/pair".into(), false);
        } else if slots[index].content == Content::Luks || rng.u8(..10) == 0 {
            wipes = rng.u8(..6) == 0;
            luks.push(json!({"name": format!("v{index}"), "device": device, "keyFile": {"source": "data:,k"}, "wipeVolume": wipes}));
            (device, is_plain) = (format!("/dev/mapper/v{index}"), false);
        }
        let wipe = rng.u8(..4) == 0;
        filesystems.push(json!({"device": device, "format": "ext4", "wipeFilesystem": wipe}));
        for &index in &used {
            let slot = &slots[index];
            let (is_listed, is_moved) = (rng.u8(..4) != 0, rng.u8(..10) == 0);
            let (start, size) = (
                slot.range.start / MIB + usize::from(is_moved),
                6 - usize::from(is_moved),
            );
            let entry = json!({"number": slot.number, "label": slot.label, "startMiB": start, "sizeMiB": size, "wipePartitionEntry": is_moved});
            entries[slot.disk].extend(is_listed.then_some(entry));
            config
                .wiped
                .extend((wipe || wipes || (is_listed && is_moved)).then_some(index));
            config.reused.extend(
                (is_plain && is_listed && !is_moved && !wipe && slot.content == Content::Ext4)
                    .then_some(index),
            );
        }
        config.named.extend(used);
    }
    let mut disks = vec![];
    for (disk, partitions) in entries.into_iter().enumerate() {
        let path = sandbox.path(DISKS[disk]).display().to_string();
        let wipes = rng.u8(..12) == 0;
        config
            .wiped
            .extend((0..slots.len()).filter(|&index| wipes && slots[index].disk == disk));
        disks.push(json!({"device": if disk == 0 && rng.bool() { BOOT_DISK } else { &path }, "wipeTable": wipes, "partitions": partitions}));
    }
    Config {
        storage: json!({"disks": disks, "raid": raid, "luks": luks, "filesystems": filesystems}),
        ..config
    }
}

fn install_over_old_disks(sandbox: &Sandbox, seed: u64) -> Option<i32> {
    let mut rng = Rng::with_seed(seed);
    let slots = draw_slots(&mut rng);
    let before = [0, 1].map(|disk| old_disk(sandbox, &mut rng, disk, &slots));
    for (name, bytes) in DISKS.iter().zip(&before) {
        let file = std::fs::File::create(sandbox.path(name)).unwrap();
        file.write_all_at(bytes, 0).unwrap();
    }
    let mut flags: String = slots
        .iter()
        .filter(|slot| slot.is_kept)
        .map(|slot| format!(" --keep-partition {}", slot.label))
        .collect();
    let [snippet, first_boot] = ["--snippet", "-i"].map(|flag| {
        if rng.u8(..5) < 2 {
            return Config::default();
        }
        let config = draw_config(sandbox, &mut rng, &slots);
        let text = json!({"ignition": {"version": "3.3.0"}, "storage": config.storage}).to_string();
        flags += &format!(" {flag} {}", sandbox.write(&format!("config{flag}"), text));
        config
    });
    for flag in [
        " --verify-first never",
        " --erase-data",
        " --release-in-use",
        " --if-installed keep",
        " --read-back",
    ] {
        flags += if rng.u8(..5) == 0 { flag } else { "" };
    }

    let ran = sandbox.run(&format!(
        "PATH=$PWD/stand-ins:$PATH glowplug install -d disk -f small {flags}"
    ));
    let story = format!(
        "seed {seed}: {flags}\n{slots:?}\n{}\n{}\n{}",
        snippet.storage,
        first_boot.storage,
        ran.stderr()
    );
    let after = DISKS.map(|name| std::fs::read(sandbox.path(name)).unwrap());
    let status = ran.output.status.code();
    assert!(
        status == Some(0) || (status == Some(2) && after == before),
        "{status:?} from {story}"
    );
    for (index, slot) in slots.iter().enumerate().filter(|_| status == Some(0)) {
        let is_known = !matches!(
            slot.content,
            Content::Blank | Content::Noise | Content::Speck
        );
        let is_protected = (slot.is_kept && slot.content != Content::Blank)
            || (!snippet.wiped.contains(&index)
                && ((slot.disk == 1 && (is_known || !snippet.named.contains(&index)))
                    || snippet.reused.contains(&index)
                    || (first_boot.reused.contains(&index) && !snippet.named.contains(&index))));
        let is_same = after[slot.disk][slot.range.clone()] == before[slot.disk][slot.range.clone()];
        assert!(
            is_same || !is_protected,
            "{} was changed by {story}",
            slot.label
        );
        assert!(
            !(slot.is_kept && first_boot.wiped.contains(&index)),
            "{} is doomed by {story}",
            slot.label
        );
    }
    status
}

#[test]
fn an_install_is_refused_whole_or_harms_nothing_that_is_protected() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        sandbox.stand_in_for_stacks();
        sandbox.sh("truncate -s 4M ext4 minix; mkfs.ext4 -qF ext4; mkfs.minix -3 minix; touch /run/{disk,other}; ln -s /run/{disk,other} .");
        let statuses: Vec<_> = seeds()
            .map(|seed| install_over_old_disks(sandbox, seed))
            .collect();
        let installed = statuses.iter().filter(|&&status| status == Some(0)).count();
        println!(
            "{installed} of {} were installed, and the rest refused",
            statuses.len()
        );
        assert!((statuses.len() / 8..=statuses.len() * 7 / 8 + 1).contains(&installed));
    });
}
