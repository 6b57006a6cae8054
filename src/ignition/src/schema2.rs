//! The keys of Ignition spec 2, with the minor version that added each.

use super::schema::ValueKind::{self, Boolean, Integer, List, Object, Text};
use super::schema::{HEADERS, OWNER, PROXY, TEXTS, TIMEOUTS, VERIFICATION, key};

const REFERENCE: ValueKind = Object(&[
    key("source", &Text),
    key("httpHeaders", &HEADERS).since(4),
    key("verification", &VERIFICATION),
]);

const IGNITION: ValueKind = Object(&[
    key("version", &Text),
    key(
        "config",
        &Object(&[key("append", &List(&REFERENCE)), key("replace", &REFERENCE)]),
    ),
    key("timeouts", &TIMEOUTS).since(1),
    key(
        "security",
        &Object(&[key(
            "tls",
            &Object(&[key("certificateAuthorities", &List(&REFERENCE))]),
        )]),
    )
    .since(2),
    key("proxy", &PROXY).since(4),
]);

const PARTITION: ValueKind = Object(&[
    key("number", &Integer),
    key("label", &Text),
    key("start", &Integer),
    key("size", &Integer),
    key("typeGuid", &Text),
    key("guid", &Text).since(1),
    key("startMiB", &Integer).since(3),
    key("sizeMiB", &Integer).since(3),
    key("wipePartitionEntry", &Boolean).since(3),
    key("shouldExist", &Boolean).since(3),
]);

const RAID: ValueKind = Object(&[
    key("name", &Text),
    key("level", &Text),
    key("devices", &TEXTS),
    key("spares", &Integer),
    key("options", &TEXTS).since(2),
]);

const MOUNT: ValueKind = Object(&[
    key("device", &Text),
    key("format", &Text),
    key(
        "create",
        &Object(&[key("force", &Boolean), key("options", &TEXTS)]),
    ),
    key("wipeFilesystem", &Boolean).since(1),
    key("label", &Text).since(1),
    key("uuid", &Text).since(1),
    key("options", &TEXTS).since(1),
]);

const CONTENTS: ValueKind = Object(&[
    key("source", &Text),
    key("compression", &Text),
    key("httpHeaders", &HEADERS).since(4),
    key("verification", &VERIFICATION),
]);

macro_rules! node {
    ($($more:expr),*) => {
        Object(&[
            key("filesystem", &Text), key("path", &Text), key("user", &OWNER), key("group", &OWNER),
            key("overwrite", &Boolean).since(2), $($more),*
        ])
    };
}

const STORAGE: ValueKind = Object(&[
    key(
        "disks",
        &List(&Object(&[
            key("device", &Text),
            key("wipeTable", &Boolean),
            key("partitions", &List(&PARTITION)),
        ])),
    ),
    key("raid", &List(&RAID)),
    key(
        "filesystems",
        &List(&Object(&[
            key("name", &Text),
            key("mount", &MOUNT),
            key("path", &Text),
        ])),
    ),
    key(
        "files",
        &List(&node![
            key("contents", &CONTENTS),
            key("mode", &Integer),
            key("append", &Boolean).since(2)
        ]),
    ),
    key("directories", &List(&node![key("mode", &Integer)])).since(1),
    key(
        "links",
        &List(&node![key("target", &Text), key("hard", &Boolean)]),
    )
    .since(1),
]);

const DROPINS: ValueKind = List(&Object(&[key("name", &Text), key("contents", &Text)]));
const NETWORKD_UNIT: ValueKind = Object(&[
    key("name", &Text),
    key("contents", &Text),
    key("dropins", &DROPINS).since(2),
]);
const UNIT: ValueKind = Object(&[
    key("name", &Text),
    key("enable", &Boolean),
    key("enabled", &Boolean).since(1),
    key("mask", &Boolean),
    key("contents", &Text),
    key("dropins", &DROPINS),
]);

macro_rules! creation {
    ($since:expr; $($more:expr),*) => {
        Object(&[
            key("uid", &Integer).since($since), key("gecos", &Text).since($since),
            key("homeDir", &Text).since($since), key("primaryGroup", &Text).since($since),
            key("groups", &TEXTS).since($since), key("shell", &Text).since($since),
            key("noCreateHome", &Boolean).since($since), key("noUserGroup", &Boolean).since($since),
            key("noLogInit", &Boolean).since($since), key("system", &Boolean).since($since),
            $($more),*
        ])
    };
}

const USER: ValueKind = creation![1;
    key("name", &Text), key("passwordHash", &Text), key("sshAuthorizedKeys", &TEXTS),
    key("create", &creation![0;])
];
const GROUP: ValueKind = Object(&[
    key("name", &Text),
    key("gid", &Integer),
    key("passwordHash", &Text),
    key("system", &Boolean),
]);

pub const CONFIG: ValueKind = Object(&[
    key("ignition", &IGNITION),
    key("storage", &STORAGE),
    key("systemd", &Object(&[key("units", &List(&UNIT))])),
    key("networkd", &Object(&[key("units", &List(&NETWORKD_UNIT))])),
    key(
        "passwd",
        &Object(&[key("users", &List(&USER)), key("groups", &List(&GROUP))]),
    ),
]);
