//! Generated configs, judged by glowplug and by the real `ignition-validate`, which must agree.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::sandboxed;

/// Our reasons for refusing what Ignition 2.14 validates. Each fails later in the boot, or in a newer Ignition.
const FAILS_LATER: [&str; 14] = [
    "a hash needs a source",
    "name: this is required",
    "target: this is required",
    "].source: this is required",
    "custom.pin: this is required",
    "custom.config: this is required",
    "has no host",
    "an http or https URL is required",
    "port is not a number",
    "that no host has",
    "is not gzip",
    "nothing that comes from S3",
    "its hash is",
    "beneath a file",
];

struct Generator(Rng);

impl Generator {
    /// The first choice is a sound one, and is taken most often.
    fn pick(&mut self, choices: Value) -> Value {
        let choices = choices.as_array().unwrap();
        choices[if self.0.u8(..10) < 6 {
            0
        } else {
            self.0.usize(..choices.len())
        }]
        .clone()
    }

    fn object(&mut self, fields: Value) -> Value {
        let fields = fields
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, choices)| (key.clone(), self.pick(choices.clone())));
        fields.filter(|(_, value)| !value.is_null()).collect()
    }

    fn list(&mut self, entry: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.0.usize(1..3)).map(|_| entry(self)).collect()
    }

    fn text(&mut self, most: usize, pieces: &[&str]) -> String {
        (0..self.0.usize(..=most))
            .map(|_| pieces[self.0.usize(..pieces.len())])
            .collect()
    }

    fn url(&mut self) -> String {
        let starts = [
            "http://h",
            "HTTPS://u:p@",
            "http://[::1]",
            "tftp://h/",
            "s3://b/k",
            "gs://b/",
            "ftp://h",
            "/",
            "",
        ];
        let pieces = [
            "a",
            "/",
            "/",
            "?",
            "#",
            "%",
            "%41",
            "%c3",
            "%zz",
            ":",
            "80",
            "@",
            " ",
            "{",
            "é",
            "\n",
            "_",
            "?versionId=",
            "&",
            "|",
        ];
        format!(
            "{}{}",
            starts[self.0.usize(..starts.len())],
            self.text(3, &pieces)
        )
    }

    fn data_url(&mut self) -> String {
        let header = [
            "text/plain",
            "font/x",
            "x-a/",
            "text",
            ";charset=utf-8",
            ";a=\"b,c\"",
            ";a=",
            ";a=%",
            ";",
            ";base64",
        ];
        let payload = [
            "YQ==", "YR==", "YWJj", "YQ", "%3D", "%", "%2", " ", "\n", "#", "?", "+", "-", "é",
            "[", ",",
        ];
        let scheme = self.pick(json!(["data:", "data:", "data:", "DATA:"]));
        let end = self.pick(json!([",", ";base64,", ";base64,", ""]));
        format!(
            "{}{}{}{}",
            scheme.as_str().unwrap(),
            self.text(1, &header),
            end.as_str().unwrap(),
            self.text(2, &payload)
        )
    }

    fn unit_text(&mut self) -> String {
        let (long, filler) = (
            "x".repeat(self.0.usize(2030..2060)),
            "A=b\n".repeat(self.0.usize(..1200)),
        );
        let pieces = [
            "\n",
            "\n",
            "\r\n",
            "A=b\n",
            "A=b",
            "A=b \\\n",
            "\\",
            " ",
            "word",
            "# note",
            ";",
            "[Install]\n",
            "[Unit]",
            "[",
            "é",
            &long,
            &long,
            &filler,
        ];
        format!(
            "{}{}",
            self.pick(json!(["[Service]\n", ""])).as_str().unwrap(),
            self.text(6, &pieces)
        )
    }

    fn resource(&mut self) -> Value {
        let [sha256, sha512] =
            [("sha256", 64), ("sha512", 128)].map(|(name, n)| format!("{name}-{}", "0".repeat(n)));
        let header = |name: &str, value: Value| json!({"name": name, "value": value});
        self.object(json!({
            "source": ["https://h/a", "https://h/b", "s3://b/k", "gs://b/k", "nfs://h", null],
            "compression": [null, "", "gzip", "xz"],
            "verification": [null, {}, {"hash": sha512}, {"hash": sha256}, {"hash": "sha512-00"}, {"hash": ""}],
            "httpHeaders": [null, [], [header("A", json!("b"))], [header("A", json!(""))], [header("A", json!(null))],
                [header("", json!("b"))], [header("A", json!("b")), header("A", json!("c"))]],
        }))
    }

    fn node(&mut self, more: Value) -> Value {
        let unique = format!("/n{}", self.0.u8(..));
        let mut node = self.object(json!({
            "path": [unique, "/a", "/a", "/a/b", "/a/b", "/a.b", "/a/", "a", "/a//b", "/a/../b", null],
            "user": [null, {"id": 0}, {"name": "a"}, {"id": 0, "name": ""}, {"id": 0, "name": "a"}],
        }));
        node.as_object_mut()
            .unwrap()
            .append(self.object(more).as_object_mut().unwrap());
        node
    }

    fn partition(&mut self) -> Value {
        let number = self.0.u8(1..9);
        self.object(json!({
            "number": [number, 0, null, 1],
            "label": [null, "a", "a", "", "a:b", "x".repeat(36), "é".repeat(19)],
            "startMiB": [null, 0, 10, 19, 20],
            "sizeMiB": [null, 0, 10, 10],
            "guid": [null, "", "0FC63DAF-8483-4772-8E79-3D69D8477DE4", "0FC63DAF848347728E793D69D8477DE4"],
            "shouldExist": [null, true, false],
        }))
    }

    fn section(&mut self) -> Value {
        let file =
            |contents: Value| json!({"storage": {"files": [{"path": "/a", "contents": contents}]}});
        let modes = json!([420, 0, 4095, 4096, -1, "420", 420.5, null]);
        let words = json!([
            null,
            [],
            ["a"],
            ["a", "b"],
            ["a", "a"],
            ["", null],
            "a",
            [1]
        ]);
        match self.0.u8(..20) {
            0 | 1 => file(json!({"source": self.url()})),
            2 | 3 => file(json!({"source": self.data_url()})),
            4 => file(self.resource()),
            5 => json!({"ignition": {"config": {"merge": self.list(Self::resource)}}}),
            6 => {
                json!({"ignition": {"security": {"tls": {"certificateAuthorities": self.list(Self::resource)}}}})
            }
            7 => {
                let url = self.url();
                json!({"ignition": {"proxy": self.object(json!({"httpProxy": [null, url, "", "httpx://h"], "noProxy": words}))}})
            }
            8..=10 => {
                json!({"systemd": {"units": [{"name": "a.service", "contents": self.unit_text()}]}})
            }
            11 => json!({"systemd": {"units": self.list(|this| this.object(json!({
                "NAME": ["a.service", "b.timer", "c@d.mount", ".path", "a", "a.network", null],
                "enabled": [true, "true", 1],
                "dropins": [null, [{"name": "a.conf"}], [{"name": "a"}], [{"name": "a.conf"}, {"name": "a.conf"}], [null]],
            })))}}),
            12 | 13 => json!({"storage": {
                "files": [self.node(json!({"mode": modes, "overwrite": [null, false, true]}))],
                "directories": [self.node(json!({}))],
                "links": [self.node(json!({"target": ["/a", "../a", "/a/", "", null], "hard": [null, true, true]}))],
            }}),
            14 | 15 => {
                json!({"storage": {"disks": [{"device": "/dev/a", "partitions": self.list(Self::partition)}]}})
            }
            16 => json!({"storage": {"filesystems": [self.object(json!({
                "device": ["/dev/a", "a", null],
                "format": ["xfs", "ext4", "vfat", "swap", "none", "ntfs", "", null],
                "label": [null, "x".repeat(12), "x".repeat(16), "x".repeat(17)],
                "path": [null, "/a", "", "/a/"],
                "wipeFilesystem": [null, false, true],
                "mountOptions": [null, ["a", "a"]],
            }))]}}),
            17 => json!({"storage": {"raid": [self.object(json!({
                "name": ["a"],
                "level": ["raid1", "0", "stripe", "raid10", "raid7", null, 1],
                "devices": [["/dev/a", "/dev/b"], ["/dev/a", "/dev/a"], ["a"], [], null],
                "spares": [null, 0, 1],
            }))]}}),
            18 => {
                let clevis = self.object(json!({
                    "tpm2": [null, true, false],
                    "tang": [null, [{"url": "http://h", "thumbprint": "a"}], [{"url": "http://h"}], [{"url": "h", "thumbprint": "a"}]],
                    "custom": [null, {}, {"needsNetwork": false}, {"pin": "sss", "config": "{}"}, {"pin": "x", "config": "{}"}, {"pin": "sss"}],
                }));
                json!({"storage": {"luks": [self.object(json!({
                    "name": ["a", "a/b"], "device": ["/dev/a", "a", null], "label": [null, "x".repeat(48)], "clevis": [clevis],
                }))]}})
            }
            _ => json!({
                "passwd": {"users": self.list(|this| this.object(json!({"name": ["a", "b", "c"], "groups": words})))},
                "kernelArguments": self.object(json!({"shouldExist": words, "shouldNotExist": [null, ["a"]]})),
            }),
        }
    }
}

#[test]
fn glowplug_and_ignition_refuse_the_same_configs() {
    let count = std::env::var("GLOWPLUG_CONFIGS").map_or(1000, |count| count.parse().unwrap());
    sandboxed(|sandbox| {
        for seed in 0..count {
            let mut generator = Generator(Rng::with_seed(seed));
            let mut config = generator.section();
            config["ignition"]["version"] = format!("3.{}.0", generator.0.u8(..5).min(3)).into();
            sandbox.write(&format!("{seed}.ign"), config.to_string());
        }
        let statuses = sandbox.sh(&format!(
            "for n in $(seq 0 {}); do
                ours=0 theirs=0
                glowplug translate $n.ign >/dev/null 2>$n.ours || ours=$?
                ignition-validate $n.ign >$n.theirs 2>&1 || theirs=$?
                echo $ours $theirs
            done",
            count - 1
        ));
        let mut disagreements = Vec::new();
        for (seed, statuses) in statuses.lines().enumerate() {
            let [config, ours, theirs] =
                ["ign", "ours", "theirs"].map(|kind| sandbox.read(&format!("{seed}.{kind}")));
            let is_excused = || {
                let errors = ours
                    .split_once("refused")
                    .unwrap()
                    .1
                    .lines()
                    .filter(|line| line.contains(".ign"));
                errors
                    .into_iter()
                    .all(|error| FAILS_LATER.iter().any(|reason| error.contains(reason)))
            };
            if !(matches!(statuses, "0 0" | "2 1") || (statuses == "2 0" && is_excused())) {
                disagreements.push(format!(
                    "seed {seed}: {statuses}: {config:.400}\n{ours}{theirs}"
                ));
            }
        }
        assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
        for agreement in ["0 0", "2 1"] {
            assert!(
                statuses.lines().filter(|line| *line == agreement).count() as u64 > count / 4,
                "{agreement}"
            );
        }
    });
}
