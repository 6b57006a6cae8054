//! Power loss, which a kill does not show. dm-log-writes records all that a guest sends to its disk.
//! The disk is then rebuilt as it stood at each flush, and with only some of the writes after it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::machine::{DISK, HOST, NIC};
use crate::support::cfssl::AUTH_KEY;
use crate::support::{Sandbox, sandboxed};

const MAGIC: u64 = 0x006a_7366_7773_6872;
const FLUSH_OR_FUA: u64 = 1 | 2;
const DISCARD: u64 = 4;

struct Write {
    offset: u64,
    bytes: Vec<u8>,
}

/// Runs a script with `disk` behind /dev/mapper/logged, and keeps the disk's earlier self as `replayed`.
fn record(sandbox: &Sandbox, script: &str) {
    sandbox.sh("cp disk replayed; rm -f log; truncate -s 1G log");
    let script = format!(
        "/sbin/modprobe dm-log-writes
        dmsetup create logged --table \"0 $(blockdev --getsz /dev/vda) log-writes /dev/vda /dev/vdb\"
        {script}
        dmsetup remove --retry logged"
    );
    sandbox.run_in_guest(
        &format!("{DISK} -drive file=log,format=raw,if=virtio {NIC}"),
        &script,
    );
}

/// The writes, in groups that each end with a flush.
fn epochs(sandbox: &Sandbox) -> Vec<Vec<Write>> {
    let numbers = |offset: u64| -> [u64; 4] {
        let bytes = sandbox.bytes("log", offset..offset + 32);
        std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
    };
    let [magic, _, entries, sector_size] = numbers(0);
    assert_eq!((magic, sector_size as u32), (MAGIC, 512));
    let (mut epochs, mut offset) = (vec![Vec::new()], 512);
    for _ in 0..entries {
        let [sector, sectors, flags, _] = numbers(offset);
        offset += 512;
        let mut bytes = vec![0; sectors as usize * 512];
        if flags & DISCARD == 0 {
            bytes = sandbox.bytes("log", offset..offset + sectors * 512);
            offset += sectors * 512;
        }
        epochs
            .last_mut()
            .unwrap()
            .extend((sectors > 0).then_some(Write {
                offset: sector * 512,
                bytes,
            }));
        epochs.extend((flags & FLUSH_OR_FUA != 0).then(Vec::new));
    }
    epochs.retain(|epoch| !epoch.is_empty());
    epochs
}

/// Puts each state that a power cut could leave in `disk`, and returns what `judge` made of them.
fn replay<T>(sandbox: &Sandbox, judge: impl Fn() -> T) -> Vec<T> {
    let apply = |name: &str, writes: &mut dyn Iterator<Item = &Write>| {
        let file = File::options()
            .write(true)
            .open(sandbox.path(name))
            .unwrap();
        writes.for_each(|write| file.write_all_at(&write.bytes, write.offset).unwrap());
    };
    sandbox.sh("mv disk recorded");
    let (mut rng, mut verdicts) = (fastrand::Rng::with_seed(1), Vec::new());
    let epochs = epochs(sandbox);
    for epoch in &epochs {
        for share in [0.3, 0.7, 1.0]
            .into_iter()
            .skip(if epoch.len() == 1 { 2 } else { 0 })
        {
            sandbox.sh("cp --sparse=always replayed disk");
            apply("disk", &mut epoch.iter().filter(|_| rng.f64() < share));
            verdicts.push(judge());
        }
        apply("replayed", &mut epoch.iter());
    }
    sandbox.sh("cmp replayed recorded");
    println!("{} flushes, {} states", epochs.len(), verdicts.len());
    verdicts
}

#[test]
fn power_loss_in_an_install_leaves_the_old_system_none_or_the_new() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.sh("mkdir extra; zstd -q < image.bin > extra/image; cp config.ign extra");
        for flags in ["", "--keep-partition 'data-*'"] {
            sandbox.disk_with_data();
            record(
                sandbox,
                &format!(
                    "glowplug install -d /dev/mapper/logged -f /image -i /config.ign --verify-first never {flags}"
                ),
            );
            let outcomes = replay(sandbox, || {
                if !flags.is_empty() {
                    sandbox.assert_data_kept();
                }
                sandbox.outcome()
            });
            assert!(
                outcomes.is_sorted() && BTreeSet::from_iter(&outcomes).len() == 3,
                "{outcomes:?}"
            );
        }
    });
}

#[test]
fn power_loss_in_a_renewal_leaves_matching_pairs() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        sandbox.write(
            "extra/node.yaml",
            format!("master_address: k8s\nnode_name: node1\nnode_ip: 10.0.2.15\ncfssl: {{servers: [{HOST}], auth_key: {AUTH_KEY}}}"),
        );
        // The first renewal starts from plain files, as the cfssl scripts leave them.
        sandbox.sh("cp -rL root plain; rm -r plain/etc/kubernetes/ssl/.[nk]*; mkfs.ext4 -q -d plain disk 32M");
        record(
            sandbox,
            "ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0; mount -t ext4 /dev/mapper/logged /mnt
            for round in 1 2; do glowplug node --config /node.yaml --root /mnt --force; done; umount /mnt",
        );
        let keys = replay(sandbox, || {
            let device = sandbox.attach("disk");
            sandbox.sh(&format!("mkdir -p mnt; mount {} mnt", device.path));
            sandbox.matching_pairs("mnt")
        });
        assert_eq!(BTreeSet::from_iter(keys.concat()).len(), 6);
    });
}
