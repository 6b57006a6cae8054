//! Seeded schedules of faults on the real binary, judged by the model in `support::model`.
//! `GLOWPLUG_SEEDS=0..1000` chooses the schedules; a sample runs by default.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::support::http::{Request, Response, Server};
use crate::support::model::Outcome;
use crate::support::tracer::Fault;
use crate::support::{Sandbox, release, sandboxed};

pub fn seeds() -> Range<u64> {
    let written = std::env::var("GLOWPLUG_SEEDS").unwrap_or_else(|_| "0..40".into());
    let (first, end) = written
        .split_once("..")
        .expect("GLOWPLUG_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// What the mirror does to one request for the image. Places are within what it would have sent.
#[derive(Clone, Copy, Debug)]
enum Mishap {
    Reset(f64),
    Stall(f64),
    Busy,
    IgnoresRange(f64),
    /// The length that it gives is this share of the true one.
    WrongLength(f64),
    /// A bit of the file is flipped, and the tag may say so.
    Changed {
        at: f64,
        tag: &'static str,
    },
}

impl Mishap {
    fn draw(rng: &mut Rng) -> Self {
        match rng.u8(..16) {
            0..6 => Self::Reset(rng.f64()),
            6 => Self::Stall(rng.f64()),
            7..9 => Self::Busy,
            9..12 => Self::IgnoresRange(rng.f64()),
            12..14 => Self::WrongLength(rng.f64() * 2.0),
            _ => Self::Changed {
                at: rng.f64(),
                tag: ["\"1\"", "\"2\""][rng.usize(..2)],
            },
        }
    }

    fn is_harmless(&self) -> bool {
        !matches!(self, Self::WrongLength(_) | Self::Changed { .. })
    }

    fn answer(self, request: &Request, image: &[u8]) -> Response {
        let sound = Response::ranged(request, image, "\"1\"");
        let share = |share: f64| (sound.body.len() as f64 * share) as usize;
        match self {
            Self::Reset(at) => Response {
                cut_at: Some(share(at)),
                ..sound
            },
            Self::Stall(at) => Response {
                cut_at: Some(share(at)),
                linger: Duration::from_secs(60),
                ..sound
            },
            Self::Busy => Response::new(503, ""),
            Self::IgnoresRange(at) => {
                Response::new(200, image).cut_at((image.len() as f64 * at) as usize)
            }
            Self::WrongLength(factor) => {
                let length = format!("Content-Length: {}", share(factor));
                Response {
                    without_length: true,
                    ..sound
                }
                .header(length)
            }
            Self::Changed { at, tag } => {
                let mut other = image.to_vec();
                other[(image.len() as f64 * at) as usize] ^= 4;
                Response::ranged(request, &other, tag)
            }
        }
    }
}

/// What the disk does, by the number of the call that changes it.
#[derive(Debug)]
struct DiskFaults {
    writes_fall_short: bool,
    fault: Fault,
    calls: Range<usize>,
}

impl DiskFaults {
    fn draw(rng: &mut Rng, calls_in_a_run: usize) -> Self {
        let writes_fall_short = rng.u8(..4) == 0;
        let first = rng.usize(..calls_in_a_run * if writes_fall_short { 2 } else { 1 });
        let (fault, count) = match rng.u8(..8) {
            0..2 => (Fault::None, 0),
            2..4 => (Fault::Error(libc::EIO), 1),
            4 => (Fault::Error(libc::ENOSPC), 1 << 30),
            _ => (Fault::Kill, 1),
        };
        Self {
            writes_fall_short,
            fault,
            calls: first..first + count,
        }
    }

    fn at(&self, call: usize) -> Fault {
        match self.calls.contains(&call) {
            true => self.fault,
            false if self.writes_fall_short => Fault::Short,
            false => Fault::None,
        }
    }
}

/// Prints how often each end was reached, and checks that the schedules were not all alike.
fn tally(ends: impl Iterator<Item = String>) {
    let mut counts = BTreeMap::new();
    ends.for_each(|end| *counts.entry(end).or_insert(0) += 1);
    println!("{counts:#?}");
    assert!(counts.len() >= 4.min(seeds().count() / 8));
}

#[test]
fn no_schedule_of_faults_leaves_half_a_system_or_harms_a_kept_partition() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.sh(
            "mkdir /run/disks; ln -s /run/disks/{disk,mended} .; touch /run/disks/{disk,mended}",
        );
        sandbox.disk_with_data();
        let (status, calls) = sandbox.traced(
            "glowplug install -d disk -b mirror -k key.asc -i config.ign",
            |_| Fault::None,
        );
        assert_eq!((status, sandbox.outcome()), (Some(0), Outcome::New));
        tally(seeds().map(|seed| install_with_faults(sandbox, seed, calls + 8)));
    });
}

fn install_with_faults(sandbox: &Sandbox, seed: u64, calls_in_a_run: usize) -> String {
    let mut rng = Rng::with_seed(seed);
    let mishaps: Vec<_> = (0..rng.usize(..4))
        .map(|_| Mishap::draw(&mut rng))
        .collect();
    let faults = DiskFaults::draw(&mut rng, calls_in_a_run);
    let options = [
        "--keep-partition 'data-*'",
        "--verify-first never",
        "--read-back",
    ];
    let flags = options
        .map(|flag| if rng.bool() { flag } else { "" })
        .join(" ");
    let (on_device, room) = (
        rng.bool(),
        if rng.u8(..10) == 0 {
            rng.u32(12..24)
        } else {
            999
        },
    );
    println!(
        "seed {seed}: {mishaps:?}, {faults:?}, {flags}, on a device: {on_device}, room for {room} MiB"
    );

    let is_harmless =
        mishaps.iter().all(Mishap::is_harmless) && faults.fault == Fault::None && room == 999;
    let server = Server::mirror(&sandbox.path("mirror"), move |request| {
        Some(
            mishaps
                .get(request.repeat)
                .filter(|_| request.is_for_image())?
                .answer(request, &release::packed()),
        )
    });
    sandbox.sh(&format!(
        ": > mended; cp --sparse=always old disk; mount -o remount,size={room}m /run"
    ));
    let device = on_device.then(|| sandbox.attach("disk"));
    let target = device.as_ref().map_or("disk", |device| &device.path);
    let install = format!(
        "glowplug install -d {target} -b {} -k key.asc -i config.ign --timeout 9 {flags}",
        server.url
    );
    let (status, _) = sandbox.traced(&install, |call| faults.at(call));
    drop(device);
    sandbox.sh("mount -o remount,size=999m /run");

    let (outcome, log) = (sandbox.outcome(), sandbox.read("traced.log"));
    match status {
        Some(0) => assert_eq!(outcome, Outcome::New),
        Some(2) => drop(sandbox.sh("cmp old disk")),
        Some(1) | None => {}
        other => panic!("{other:?}: {log}"),
    }
    assert!(status == Some(0) || !is_harmless, "{log}");
    if flags.contains("keep") {
        sandbox.assert_data_kept();
    }
    format!("exit status {status:?}, {outcome:?}")
}

#[test]
fn no_schedule_of_faults_parts_a_key_from_its_certificate() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        sandbox.sh("cp -rL --preserve=mode root plain; rm -r plain/etc/kubernetes/ssl/.[nk]*");
        let renew = "glowplug node --config node.yaml --root root --force";
        let (_, calls) = sandbox.traced(renew, |_| Fault::None);
        // Most runs start from whatever the last one left; some from the cfssl scripts' plain files.
        tally(seeds().map(|seed| {
            let mut rng = Rng::with_seed(seed);
            let from_plain = rng.u8(..4) == 0;
            let faults = DiskFaults::draw(&mut rng, if from_plain { 2 * calls } else { calls });
            println!("seed {seed}: {faults:?}, from plain files: {from_plain}");
            if from_plain {
                sandbox.sh("rm -r root; cp -a plain root");
            }
            let before = sandbox.matching_pairs("root");
            let (status, _) = sandbox.traced(renew, |call| faults.at(call));
            let renewed = sandbox
                .matching_pairs("root")
                .iter()
                .filter(|key| !before.contains(key))
                .count();
            match status {
                Some(0) => assert_eq!(renewed, 2),
                Some(2) => assert_eq!(renewed, 0),
                _ => assert!(
                    faults.fault != Fault::None && matches!(status, Some(1) | None),
                    "{}",
                    sandbox.read("traced.log")
                ),
            }
            format!("exit status {status:?}, {renewed} renewed")
        }));
        sandbox.node("--force").succeeds();
        assert_eq!(sandbox.sh("ls -A root/etc/kubernetes/ssl | wc -l"), "9");
    });
}
