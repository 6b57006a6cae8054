//! Properties that the parsers must have for any input. `tests/tools/fuzz` checks them with
//! libFuzzer, and the test below checks them on a quick seeded sample.

use std::io::Read;
use std::ops::ControlFlow;

use clap::Parser;
use uuid::Uuid;

use glowplug_base::mac::Mac;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::load;

use crate::boot::{arguments, script};
use crate::disk::gpt::{Partition, Table};
use crate::image::decompress::{Budget, decompress};
use crate::image::piece::Damaged;
use crate::install::options::InstallCommand;
use crate::net::advertisement::Advertisement;
use crate::net::dhcp_message::{self, ClientMessage};
use crate::net::dhcp6_message::{self, option};

struct Target {
    name: &'static str,
    /// Returns whether the input was accepted.
    check: fn(&[u8]) -> bool,
    /// Returns an input that `check` accepts.
    sample: fn() -> Vec<u8>,
}

const TARGETS: [Target; 9] = [
    Target {
        name: "bzip2",
        check: bzip2_agrees,
        sample: || [packed(SCRIPT, 1), packed(&[0; 999], 9)].concat(),
    },
    Target {
        name: "bzip2-round-trip",
        check: bzip2_round_trips,
        sample: || [SCRIPT, &[7; 300]].concat(),
    },
    Target {
        name: "gpt",
        check: gpt_round_trips,
        sample: gpt_sample,
    },
    Target {
        name: "dhcp",
        check: dhcp_is_valid,
        sample: dhcp_sample,
    },
    Target {
        name: "dhcp6",
        check: dhcp6_is_valid,
        sample: dhcp6_sample,
    },
    Target {
        name: "router-advertisement",
        check: advertisement_is_valid,
        sample: || ADVERTISEMENT.into(),
    },
    Target {
        name: "kernel-arguments",
        check: arguments_parse,
        sample: || KERNEL_ARGUMENTS.into(),
    },
    Target {
        name: "installer-script",
        check: script_round_trips,
        sample: || SCRIPT.into(),
    },
    Target {
        name: "butane",
        check: butane_gives_ignition,
        sample: || include_bytes!("../../../tests/data/sample.bu").into(),
    },
];

const SCRIPT: &[u8] = b"#!/bin/bash -ex\ncurl --retry 10 -fsS \"http://m/ignition?os=installed\" \
    -o ignition.json\nflatcar-install \\\n -d /dev/sda -C 'stable' -i ignition.json\nudevadm \
    settle # wait\nsystemctl reboot\n";

const KERNEL_ARGUMENTS: &str = "glowplug.disk=transport=nvme,size>400G glowplug.uefi=yes \
    glowplug.after=halt glowplug.log=h:514 glowplug.ntp=a,b glowplug.kernel-arg=\"a b\" \
    BOOTIF=01-52-54-00-aa-bb-01 nameserver=[fd00::1] \
    flatcar.config.url=http://m/ignition?mac=52-54-00-aa-bb-01 ifname=lan:52:54:00:aa:bb:01 \
    vlan=lan.7:lan ip=10.0.0.2::10.0.0.1:255.255.255.0:host:lan.7:none:9000 ip=eth1:dhcp \
    bond=b:eth2,eth3:mode=4,lacp_rate=fast:9000 ip=b:auto6 rd.route=[fd00:9::]/48:[fe80::1]:b";

const ADVERTISEMENT: &[u8] = b"\x86\0\0\0\x40\xc0\x07\x08\0\0\0\0\0\0\0\0\
    \x19\x03\0\0\0\0\0\x09\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x53\
    \x1f\x02\0\0\0\0\0\x09\x03lab\0\0\0\0";

fn packed(bytes: &[u8], level: u32) -> Vec<u8> {
    let mut packed = Vec::new();
    bzip2::read::BzEncoder::new(bytes, bzip2::Compression::new(level))
        .read_to_end(&mut packed)
        .unwrap();
    packed
}

fn unpacked(mut input: &[u8]) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    let outcome = decompress(&mut input, Budget::ONE_THREAD, &mut |piece| {
        piece.append_to(&mut output);
        Ok(ControlFlow::Continue(()))
    });
    outcome
        .inspect_err(|error| assert!(error.is::<Damaged>(), "{error:#}"))
        .ok()
        .map(|_| output)
}

/// Whatever glowplug decodes, the `bzip2` crate decodes to the same bytes.
fn bzip2_agrees(input: &[u8]) -> bool {
    let [b'B', b'Z', b'h', b'1'..=b'9', ..] = input else {
        return false;
    };
    let Some(decoded) = unpacked(input) else {
        return false;
    };
    let mut reference = Vec::new();
    bzip2::read::MultiBzDecoder::new(input)
        .read_to_end(&mut reference)
        .unwrap();
    assert!(decoded == reference);
    true
}

/// Whatever the `bzip2` crate encodes, glowplug decodes. A fuzzer's inputs are too short to fill a
/// block, so the first byte may ask for the input to be repeated, with a counter mixed in.
fn bzip2_round_trips(input: &[u8]) -> bool {
    let copies = input
        .first()
        .map_or(1, |first| 1 + first.saturating_sub(200));
    let data: Vec<u8> = (0..copies)
        .flat_map(|copy| input.iter().map(move |byte| byte ^ (copy & byte)))
        .collect();
    assert!(unpacked(&packed(&data, 1)) == Some(data));
    true
}

fn gpt_sample() -> Vec<u8> {
    let partition = |number: u32| Partition {
        number,
        label: format!("USR-{number}"),
        kind: Uuid::max(),
        guid: Uuid::from_u128(number.into()),
        attributes: 1 << 48,
        range: u64::from(number) << 20..u64::from(number + 1) << 20,
    };
    let table = Table::blank(512, 8 << 20)
        .unwrap()
        .unbootable_with(&[partition(1), partition(3)]);
    table.encode().head[512..1536].to_vec()
}

/// Any table that parses can be written for a larger disk, and its primary and backup copies parse
/// to the same partitions.
fn gpt_round_trips(input: &[u8]) -> bool {
    let sector = if input.len().is_multiple_of(2) {
        512
    } else {
        4096
    };
    let _ = Table::parse_backup(input, sector as u64);
    let mut head = [&vec![0; sector], input].concat();
    head.resize(64 << 10, 0);
    // A fuzzer would never guess the checksums, so they are filled in.
    let field =
        |at: usize| u32::from_le_bytes(*head[sector + at..].first_chunk().unwrap()) as usize;
    let entries = head
        .get(field(72) * sector..)
        .and_then(|rest| rest.get(..field(80) * 128))
        .unwrap_or_default();
    let checksum = crate::disk::gpt::crc32(entries);
    let header = &mut head[sector..][..92];
    header[88..].copy_from_slice(&checksum.to_le_bytes());
    header[16..20].fill(0);
    let checksum = crate::disk::gpt::crc32(header);
    header[16..20].copy_from_slice(&checksum.to_le_bytes());

    let Ok(table) = Table::parse(&head) else {
        return false;
    };
    assert!(
        table
            .partitions
            .iter()
            .all(|partition| partition.range.end <= table.body().end)
    );
    let size = table.disk_size() + table.sector_size * (input.len() as u64 % 3);
    let layout = table.for_disk(size).encode();
    assert_eq!(layout.backup_offset + layout.backup.len() as u64, size);
    if let Ok(again) = Table::parse(&layout.head).inspect_err(|_| assert!(size >> 48 > 0)) {
        assert_eq!(again.partitions, table.partitions);
        assert_eq!(
            Table::parse_backup(&layout.backup, table.sector_size)
                .unwrap()
                .partitions,
            table.partitions
        );
    }
    true
}

const QUESTION: ClientMessage = ClientMessage {
    kind: dhcp_message::DISCOVER,
    id: 7,
    mac: Mac([2; 6]),
    seconds: 0,
    held: None,
    offered: None,
    server: None,
};

fn dhcp_sample() -> Vec<u8> {
    let options = [
        53, 1, 5, 1, 4, 255, 255, 254, 0, 15, 3, b'l', b'a', b'n', 121, 6, 8, 10, 1, 2, 3, 4, 52,
        1, 3, 119, 7, 1, b'a', 0, 1, b'b', 0xc0, 0,
    ];
    let mut packet =
        dhcp_message::broadcast_packet(&[&QUESTION.to_bytes()[..240], &options].concat());
    (packet[23], packet[28], packet[44]) = (68, 2, 10);
    packet
}

fn dhcp_is_valid(input: &[u8]) -> bool {
    let Some(answer) =
        dhcp_message::message_in(input).and_then(|message| QUESTION.parse_reply(message))
    else {
        return false;
    };
    let ((renewal, lease), addressing) = (answer.times(), answer.addressing());
    assert!(!renewal.is_zero() && renewal < lease);
    assert_eq!(addressing.address.addr(), answer.address);
    assert_printable(&addressing.search);
    answer.is_usable()
}

/// A search list is written into resolv.conf, so it must hold only printable ASCII.
fn assert_printable(search: &[String]) {
    assert!(search.concat().bytes().all(|byte| byte.is_ascii_graphic()));
}

const SOLICITATION: dhcp6_message::ClientMessage = dhcp6_message::ClientMessage {
    kind: dhcp6_message::SOLICIT,
    id: [7; 3],
    mac: Mac([2; 6]),
    earlier: None,
};

fn dhcp6_sample() -> Vec<u8> {
    let address = option(5, &[0xfd; 24]);
    [
        vec![2, 7, 7, 7],
        option(1, &[0, 3, 0, 1, 2, 2, 2, 2, 2, 2]),
        option(2, b"server"),
        option(3, &[&[2; 12][..], &address, &option(13, &[0, 0])].concat()),
        option(23, &[0xfd; 32]),
        option(24, b"\x03lab\0"),
        option(56, &option(1, &[0xfd; 16])),
    ]
    .concat()
}

/// Any address that a server offers can be put into a request.
fn dhcp6_is_valid(input: &[u8]) -> bool {
    let Some(answer) = SOLICITATION.parse_reply(input) else {
        return false;
    };
    assert_printable(&answer.search);
    let request = dhcp6_message::ClientMessage {
        kind: dhcp6_message::REQUEST,
        earlier: Some(&answer),
        ..SOLICITATION
    };
    let request = request.to_bytes(Default::default());
    answer.lease.is_some_and(|lease| {
        assert!(!lease.renewal.is_zero() && lease.renewal < lease.end);
        assert!(
            request
                .windows(16)
                .any(|window| window == lease.address.octets())
        );
        true
    })
}

fn advertisement_is_valid(input: &[u8]) -> bool {
    Advertisement::parse(input, "fe80::1".parse().unwrap()).is_some_and(|advertisement| {
        assert_printable(&advertisement.search);
        assert!(advertisement.name_servers.len() <= input.len() / 16);
        !advertisement.name_servers.is_empty()
    })
}

fn options_parse(flags: &[String]) -> bool {
    let parsed = InstallCommand::try_parse_from(
        ["install"]
            .into_iter()
            .chain(flags.iter().map(String::as_str)),
    );
    parsed.is_ok_and(|command| {
        command
            .args
            .source(|_| String::new())
            .and_then(|source| command.args.install(source))
            .is_ok()
    })
}

fn arguments_parse(input: &[u8]) -> bool {
    let words = glowplug_base::sys::cmdline::split(&String::from_utf8_lossy(input));
    arguments::network(&words)
        .and(arguments::Arguments::parse(&words))
        .is_ok_and(|arguments| {
            // No value may be split off to become a separate option.
            assert!(
                arguments.install.flags.len() <= words.len()
                    && arguments
                        .install
                        .flags
                        .iter()
                        .all(|flag| flag.starts_with("--"))
            );
            options_parse(&arguments.install.flags)
        })
}

fn script_round_trips(input: &[u8]) -> bool {
    script::parse(&String::from_utf8_lossy(input)).is_ok_and(|script| {
        let quote =
            |flag: &String| format!(" '{}'", flag.replace('\'', "'\\''").replace('\r', "\r''"));
        let quoted: String = script.flags.iter().map(quote).collect();
        assert_eq!(
            script::parse(&format!("flatcar-install{quoted}"))
                .unwrap()
                .flags,
            script.flags
        );
        options_parse(&script.flags)
    })
}

/// The Ignition config that a Butane config translates to must be valid, and must merge with
/// itself.
fn butane_gives_ignition(input: &[u8]) -> bool {
    let read = |bytes: &[u8]| {
        load::load(
            "input",
            bytes,
            load::Options::default(),
            &Warnings::default(),
        )
    };
    read(input).is_ok_and(|loaded| {
        let again = read(loaded.json.as_bytes()).unwrap();
        load::combine(loaded.config, vec![again.config]).is_ok()
    })
}

/// The libFuzzer entry point. `GLOWPLUG_FUZZ` names one of `TARGETS`, or is `block-` followed by a
/// code path of the bzip2 decoder.
#[cfg(fuzzing)]
mod driver {
    use std::sync::LazyLock;

    use glowplug_decoders::bzip2::fuzz as block;

    use super::TARGETS;

    static CHOSEN: LazyLock<String> = LazyLock::new(|| std::env::var("GLOWPLUG_FUZZ").unwrap());

    fn target() -> &'static super::Target {
        let chosen = TARGETS.iter().find(|target| target.name == *CHOSEN);
        chosen.expect("no such target")
    }

    fn start() {
        let seeds = match CHOSEN.as_str() {
            "list" => {
                (block::paths().iter()).for_each(|path| println!("block-{path}"));
                TARGETS
                    .iter()
                    .for_each(|target| println!("{}", target.name));
                std::process::exit(0)
            }
            name if name.starts_with("block-") => {
                [899_900, 80_000, 5000, 200].map(block::seeds).concat()
            }
            _ => vec![(target().sample)()],
        };
        for (number, seed) in seeds.iter().enumerate() {
            std::fs::write(format!("corpus/seed-{number}"), seed).unwrap();
        }
    }

    libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
        match CHOSEN.strip_prefix("block-") {
            Some(path) => block::check_block(path, input),
            None => (target().check)(input),
        };
    });
}

#[test]
fn every_target_accepts_its_sample_and_survives_changes_to_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    for Target {
        name,
        check,
        sample,
    } in TARGETS
    {
        assert!(check(&sample()), "{name}");
        for _ in 0..200 {
            let mut input = sample();
            let (from, to) = (rng.usize(..input.len()), rng.usize(..input.len()));
            input[to] = if rng.bool() { input[from] } else { rng.u8(..) };
            check(&input);
        }
    }
}
