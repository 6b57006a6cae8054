//! The keys of Ignition spec 3, with the minor version that added each. These tables decide which
//! keys are unknown and which values have the wrong type. A test checks the model against them.

pub enum ValueKind {
    Text,
    Integer,
    Boolean,
    List(&'static ValueKind),
    Object(&'static [Key]),
}

pub struct Key {
    /// The key's name in JSON. Butane uses the same name in snake case.
    pub name: &'static str,
    pub kind: &'static ValueKind,
    pub since: u8,
    pub is_butane_only: bool,
}

use ValueKind::{Boolean, Integer, List, Object, Text};

pub const fn key(name: &'static str, kind: &'static ValueKind) -> Key {
    Key {
        name,
        kind,
        since: 0,
        is_butane_only: false,
    }
}

impl Key {
    pub const fn since(self, since: u8) -> Self {
        Self { since, ..self }
    }

    const fn butane(self) -> Self {
        Self {
            is_butane_only: true,
            ..self
        }
    }
}

/// Converts a JSON key to Butane's spelling: `sizeMiB` to `size_mib`, and `typeGuid` to
/// `type_guid`.
pub fn snake_case(name: &str) -> String {
    let letters = name.replace("MiB", "Mib");
    letters
        .chars()
        .flat_map(|letter| {
            letter
                .is_ascii_uppercase()
                .then_some('_')
                .into_iter()
                .chain([letter.to_ascii_lowercase()])
        })
        .collect()
}

pub const TEXTS: ValueKind = List(&Text);
pub const OWNER: ValueKind = Object(&[key("id", &Integer), key("name", &Text)]);
pub const HEADERS: ValueKind = List(&Object(&[key("name", &Text), key("value", &Text)]));
pub const VERIFICATION: ValueKind = Object(&[key("hash", &Text)]);
pub const PROXY: ValueKind = Object(&[
    key("httpProxy", &Text),
    key("httpsProxy", &Text),
    key("noProxy", &TEXTS),
]);
pub const TIMEOUTS: ValueKind = Object(&[
    key("httpResponseHeaders", &Integer),
    key("httpTotal", &Integer),
]);

/// The smallest schema that finds a config's spec version.
pub const VERSION: ValueKind = Object(&[key("ignition", &Object(&[key("version", &Text)]))]);

const fn resource(compression_since: u8) -> [Key; 6] {
    [
        key("source", &Text),
        key("compression", &Text).since(compression_since),
        key("httpHeaders", &HEADERS).since(1),
        key("verification", &VERIFICATION),
        key("inline", &Text).butane(),
        key("local", &Text).butane().since(1),
    ]
}

const RESOURCE: ValueKind = Object(&resource(0));
const REFERENCE: ValueKind = Object(&resource(1));

const IGNITION: ValueKind = Object(&[
    key("version", &Text),
    key(
        "config",
        &Object(&[key("merge", &List(&REFERENCE)), key("replace", &REFERENCE)]),
    ),
    key("proxy", &PROXY).since(1),
    key(
        "security",
        &Object(&[key(
            "tls",
            &Object(&[key("certificateAuthorities", &List(&REFERENCE))]),
        )]),
    ),
    key("timeouts", &TIMEOUTS),
]);

const TREE: ValueKind = Object(&[
    key("local", &Text),
    key("path", &Text),
    key("fileMode", &Integer).since(6),
    key("dirMode", &Integer).since(6),
    key("user", &OWNER).since(6),
    key("group", &OWNER).since(6),
]);

const PARTITION: ValueKind = Object(&[
    key("number", &Integer),
    key("label", &Text),
    key("startMiB", &Integer),
    key("sizeMiB", &Integer),
    key("typeGuid", &Text),
    key("guid", &Text),
    key("wipePartitionEntry", &Boolean),
    key("shouldExist", &Boolean),
    key("resize", &Boolean).since(2),
]);

const TANG: ValueKind = List(&Object(&[
    key("url", &Text),
    key("thumbprint", &Text),
    key("advertisement", &Text).since(4),
]));
const CEX: ValueKind = Object(&[key("enabled", &Boolean)]);

const CLEVIS: ValueKind = Object(&[
    key("tang", &TANG),
    key("tpm2", &Boolean),
    key("threshold", &Integer),
    key(
        "custom",
        &Object(&[
            key("pin", &Text),
            key("config", &Text),
            key("needsNetwork", &Boolean),
        ]),
    ),
]);

const LUKS: ValueKind = Object(&[
    key("name", &Text),
    key("device", &Text),
    key("keyFile", &RESOURCE),
    key("label", &Text),
    key("uuid", &Text),
    key("options", &TEXTS),
    key("openOptions", &TEXTS).since(4),
    key("discard", &Boolean).since(4),
    key("wipeVolume", &Boolean),
    key("cex", &CEX).since(5),
    key("clevis", &CLEVIS),
]);

const FILESYSTEM: ValueKind = Object(&[
    key("device", &Text),
    key("format", &Text),
    key("path", &Text),
    key("wipeFilesystem", &Boolean),
    key("label", &Text),
    key("uuid", &Text),
    key("options", &TEXTS),
    key("mountOptions", &TEXTS).since(1),
    key("withMountUnit", &Boolean).butane().since(1),
]);

macro_rules! node {
    ($($more:expr),*) => {
        Object(&[
            key("path", &Text), key("overwrite", &Boolean), key("user", &OWNER),
            key("group", &OWNER), $($more),*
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
    key(
        "raid",
        &List(&Object(&[
            key("name", &Text),
            key("level", &Text),
            key("devices", &TEXTS),
            key("spares", &Integer),
            key("options", &TEXTS),
        ])),
    ),
    key("luks", &List(&LUKS)).since(2),
    key("filesystems", &List(&FILESYSTEM)),
    key(
        "files",
        &List(&node![
            key("contents", &RESOURCE),
            key("append", &List(&RESOURCE)),
            key("mode", &Integer)
        ]),
    ),
    key("directories", &List(&node![key("mode", &Integer)])),
    key(
        "links",
        &List(&node![key("target", &Text), key("hard", &Boolean)]),
    ),
    key("trees", &List(&TREE)).butane().since(1),
]);

const UNIT: ValueKind = Object(&[
    key("name", &Text),
    key("enabled", &Boolean),
    key("mask", &Boolean),
    key("contents", &Text),
    key("contentsLocal", &Text).butane().since(4),
    key(
        "dropins",
        &List(&Object(&[
            key("name", &Text),
            key("contents", &Text),
            key("contentsLocal", &Text).butane().since(4),
        ])),
    ),
]);

const USER: ValueKind = Object(&[
    key("name", &Text),
    key("passwordHash", &Text),
    key("sshAuthorizedKeys", &TEXTS),
    key("sshAuthorizedKeysLocal", &TEXTS).butane().since(4),
    key("uid", &Integer),
    key("gecos", &Text),
    key("homeDir", &Text),
    key("primaryGroup", &Text),
    key("groups", &TEXTS),
    key("shell", &Text),
    key("shouldExist", &Boolean).since(2),
    key("noCreateHome", &Boolean),
    key("noUserGroup", &Boolean),
    key("noLogInit", &Boolean),
    key("system", &Boolean),
]);

const GROUP: ValueKind = Object(&[
    key("name", &Text),
    key("gid", &Integer),
    key("passwordHash", &Text),
    key("system", &Boolean),
    key("shouldExist", &Boolean).since(2),
]);

const BOOT_DEVICE: ValueKind = Object(&[
    key("layout", &Text),
    key(
        "luks",
        &Object(&[
            key("tang", &TANG),
            key("tpm2", &Boolean),
            key("threshold", &Integer),
            key("discard", &Boolean).since(4),
            key("cex", &CEX).since(5),
            key("device", &Text).since(5),
        ]),
    ),
    key("mirror", &Object(&[key("devices", &TEXTS)])),
]);

const GRUB: ValueKind = Object(&[key(
    "users",
    &List(&Object(&[key("name", &Text), key("passwordHash", &Text)])),
)]);

pub const CONFIG: ValueKind = Object(&[
    key("variant", &Text).butane(),
    key("version", &Text).butane(),
    key("ignition", &IGNITION),
    key(
        "kernelArguments",
        &Object(&[key("shouldExist", &TEXTS), key("shouldNotExist", &TEXTS)]),
    )
    .since(3),
    key(
        "passwd",
        &Object(&[key("users", &List(&USER)), key("groups", &List(&GROUP))]),
    ),
    key("storage", &STORAGE),
    key("systemd", &Object(&[key("units", &List(&UNIT))])),
    key("bootDevice", &BOOT_DEVICE).butane().since(2),
    key("grub", &GRUB).butane().since(4),
]);
