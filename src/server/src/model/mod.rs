//! A seeded model test. It drives the server's own code, on a real state folder, through random
//! edits, commands, boots, enrolments, reports, restarts, restores and clock jumps.
//!
//! The machines are simulated, and keep their own record of what is true. The checks compare that
//! record with what the server allows:
//!
//! - no machine is erased without its own `reinstall`;
//! - etcd's quorum is never given up without the override;
//! - no second etcd can start;
//! - versions, fixed settings and encryption stay within what Kubernetes allows;
//! - a running machine can always renew its certificates.
//!
//! `GLOWPLUG_SEEDS=0..1000 cargo test --lib model` runs other seeds than the usual few.

mod file;
mod nodes;
mod operator;
mod world;

use std::collections::BTreeMap;

use world::World;

const USUAL_SEEDS: std::ops::Range<u64> = 0..20;
/// Seeds that have shown a fault. They run beside the usual ones.
const FAULT_SEEDS: [u64; 3] = [608, 624, 741];
const STEPS: usize = 70;

fn seeds() -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("GLOWPLUG_SEEDS") else {
        return USUAL_SEEDS;
    };
    let (first, end) = range
        .split_once("..")
        .expect("GLOWPLUG_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run(seed: u64) -> BTreeMap<&'static str, usize> {
    let mut world = World::new(seed);
    // Most faults need a running cluster, and some need one that is half built.
    if world.random.u8(..4) > 0 {
        world.settle();
    }
    for _ in 0..STEPS {
        let hardware = world.random.usize(..world.rack.len());
        match world.random.u8(..100) {
            0..20 => world.edit(),
            20..24 => world.load_file(),
            24..29 => world.reinstall(),
            29..34 => world.reinstall_and_boot(),
            34..37 => world.cancel_reinstall(),
            37..40 => world.retire(),
            40..44 => world.approve(),
            44..52 => world.roll_out(),
            52..66 => world.boot_from_network(hardware),
            66..78 => world.run_node(hardware),
            78..80 => world.switch_power(hardware),
            80..84 => world.settle(),
            84..88 => world.restart(),
            88..91 => world.back_up(),
            91..95 => world.restore(),
            _ => world.jump_clock(),
        }
        world.check_compatibility();
    }
    (0..world.rack.len()).for_each(|hardware| world.run_node(hardware));
    std::mem::take(&mut world.counts)
}

#[test]
fn no_sequence_of_events_breaks_a_promise() {
    let mut counts = BTreeMap::<_, usize>::new();
    for (event, count) in seeds().chain(FAULT_SEEDS).flat_map(run) {
        *counts.entry(event).or_default() += count;
    }
    println!("{counts:#?}");
    // A guard that refused everything would also pass the checks, so each of these must have
    // happened.
    for event in [
        "erase",
        "reinstall of a member",
        "refusal for quorum",
        "install held",
        "etcd started",
        "renewal while behind",
        "upgrade",
        "restore",
        "start with the last good file",
    ] {
        assert!(
            seeds().count() < 20 || counts.contains_key(event),
            "no {event} happened"
        );
    }
}
