//! `glowplug upgrade --ignition` under `--root`, held against the real Ignition.

use serde_json::{Value, json};

use crate::support::tracer::Fault;
use crate::support::{Sandbox, sandboxed};

const IGNITION: &str = "/usr/lib/dracut/modules.d/30ignition/ignition";
const UPGRADE: &str = "glowplug upgrade --root root --config node.yaml";
const PAIR_COUNT: u64 = 60;

/// Makes an image with an account, some files in /etc, their vendor's copies, and a unit.
const IMAGE: &str = r#"
mkdir -p image/{etc/{selinux,systemd/system},home/core,oem,var/lib,usr/{share/flatcar,lib/systemd/system{,-preset}}} stubs
cd image
printf 'root:x:0:0::/root:/bin/sh\ncore:x:500:500::/home/core:/bin/sh\n' > etc/passwd
printf 'root:x:0:\ncore:x:500:\n' > etc/group
printf 'root:*:1::::::\ncore:*:1::::::\n' > etc/shadow
printf 'SELINUX=disabled\nSELINUXTYPE=none\n' > etc/selinux/config
echo vendor > etc/vendor; chmod 640 etc/vendor; echo start > etc/appended; mkdir -m 750 etc/vendor.d
cp -a etc usr/share/flatcar; chown 500:500 home/core
printf '[Service]\nExecStart=/a\n[Install]\nWantedBy=multi-user.target\n' > usr/lib/systemd/system/vendor.service
echo 'disable *' > usr/lib/systemd/system-preset/99.preset
ln -s /bin/true ../stubs/setfiles"#;

/// Gives `root` what a first boot with this config would, as Flatcar keeps it.
fn first_boot(sandbox: &Sandbox, root: &str, config: &Value) {
    sandbox.write("first.ign", config.to_string());
    // Ignition enables an instance only beside a running systemd, so `systemctl` does that here.
    let (mut config, mut instances) = (config.clone(), String::new());
    let units = config
        .pointer_mut("/systemd/units")
        .and_then(Value::as_array_mut);
    for unit in units.into_iter().flatten() {
        let name = unit["name"].as_str().unwrap().to_owned();
        if name.contains('@') && unit.as_object_mut().unwrap().remove("enabled").is_some() {
            instances += &format!("\nsystemctl --root {root} enable {name}");
        }
    }
    sandbox.write("/run/ignition.json", config.to_string());
    sandbox.sh(&format!(
        "rm -rf {root} /run/ignition; cp -a image {root}; cp first.ign {root}/oem/config.ign
        PATH=$PWD/stubs:$PATH {IGNITION} -platform metal -stage files -root $PWD/{root} -log-to-stdout >&2
        systemctl --root {root} --preset-mode enable-only preset-all{instances}"
    ));
}

/// Lists all that a config decides. Ignition makes other folders as it needs them.
fn listing(sandbox: &Sandbox, root: &str) -> String {
    sandbox.sh(&format!(
        r"cd {root}; find etc home var -path etc/glowplug -prune -o -name '*-' -o -name '.*.lock' -o -name '.glowplug-draft-*' -o -name .ignition-result.json -o -name 20-ignition.preset \
        -o -path etc/kubernetes -prune -o -path var/lib/glowplug -prune -o -path var/lib/kubelet -prune -o -path '*glowplug-*' -o -path 'etc/prom*' \
        -o \( -type d \( -name 'folder*' -o -name vendor.d \) -o -type l \) -printf '%p %y %m %U:%G %l\n' \
        -o -type f -printf '%p %m %U:%G %n ' -exec base64 -w 0 {{}} \; -printf '\n' | sort"
    ))
}

/// Each path has a few possible entries, so that two configs often touch the same one.
fn generate(random: &mut fastrand::Rng) -> Value {
    let mut pick =
        |choices: Value| choices[random.usize(..choices.as_array().unwrap().len())].clone();
    let text = |text: &str| json!({ "source": format!("data:,{text}%0A") });
    let mut storage = json!({ "files": [], "directories": [], "links": [] });
    let mut add = |path: &str, mut entry: Value| {
        let list = entry["list"].take();
        if let Some(list) = list.as_str() {
            entry["path"] = path.into();
            entry.as_object_mut().unwrap().remove("list");
            storage[list].as_array_mut().unwrap().push(entry);
        }
    };
    let file =
        |contents: &str| json!({ "list": "files", "overwrite": true, "contents": text(contents) });
    let with = |mut entry: Value, key: &str, value: Value| {
        entry[key] = value;
        entry
    };
    let link = |target: &str| json!({ "list": "links", "overwrite": true, "target": target });
    let folder = |mode: u32| json!({ "list": "directories", "mode": mode });
    let append = |line: &str| json!({ "list": "files", "append": [text(line)] });
    let owned = with(
        with(file("b"), "user", json!({ "name": "core" })),
        "group",
        json!({ "id": 7 }),
    );
    for path in ["/etc/one", "/etc/deep/er/two", "/var/lib/folder3"] {
        let choices = json!([
            {},
            file("a"),
            file("b"),
            with(file("a"), "mode", 0o755.into()),
            owned,
            with(file("a"), "append", json!([text("c")])),
            append("d"),
            link("/etc/passwd"),
            link("../nowhere"),
            if path.contains("folder") {
                folder(0o700)
            } else {
                json!({ "list": "files", "mode": 0o600 })
            },
        ]);
        add(path, pick(choices));
    }
    add(
        "/etc/vendor",
        pick(json!([{}, file("a"), link("/dev/null"), { "list": "files", "mode": 0o600 }])),
    );
    add(
        "/etc/appended",
        pick(json!([{}, append("a"), append("b"), file("c")])),
    );
    add(
        "/etc/vendor.d",
        pick(json!([
            {},
            folder(0o700),
            with(folder(0o711), "user", json!({ "id": 500 }))
        ])),
    );
    if pick(json!([true, false])) == true {
        add("/etc/folder", pick(json!([folder(0o750), folder(0o700)])));
        add("/etc/folder/inner", pick(json!([file("a"), file("b")])));
        add(
            "/etc/hard",
            pick(json!([
                {},
                with(link("/etc/folder/inner"), "hard", true.into())
            ])),
        );
    }

    let unit_text =
        |target: &str| format!("[Service]\nExecStart=/b\n[Install]\nWantedBy={target}.target\n");
    let dropins = json!([[], [{ "name": "a.conf", "contents": "[Unit]\n" }], [{ "name": "b.conf", "contents": "#\n" }]]);
    let own = json!([
        null, { "contents": unit_text("a") }, { "contents": unit_text("a"), "enabled": true },
        { "contents": unit_text("b"), "enabled": true }, { "contents": unit_text("a"), "enabled": false }, { "mask": true },
    ]);
    let instance = json!([null, { "enabled": true }]);
    let mut units = vec![json!({ "name": "many@.service", "contents": unit_text("a") })];
    for (name, choices) in [
        ("own.service", own),
        (
            "vendor.service",
            json!([null, {}, { "enabled": true }, { "enabled": false }, { "mask": true }]),
        ),
        ("many@x.service", instance.clone()),
        ("many@y.service", instance),
    ] {
        let unit = Some(pick(choices)).filter(Value::is_object);
        units.extend(unit.map(|unit| {
            with(
                with(unit, "name", name.into()),
                "dropins",
                pick(dropins.clone()),
            )
        }));
    }
    let keys = pick(json!([
        [],
        ["ssh-rsa AAAA1"],
        ["ssh-rsa AAAA2", "ssh-rsa AAAA1 jo"]
    ]));
    json!({
        "ignition": { "version": "3.3.0" },
        "passwd": { "users": [{ "name": "core", "sshAuthorizedKeys": keys }] },
        "storage": storage,
        "systemd": { "units": units },
    })
}

fn prepare(sandbox: &Sandbox) -> crate::support::Daemon {
    let signer = sandbox.start_cfssl("");
    // Ignition writes SSH keys as their owner, who must be able to enter the sandbox.
    sandbox.sh("chmod 755 .; mkdir memory; mount -t tmpfs none memory");
    sandbox.sh(IMAGE);
    // Every copy of the image then has its certificates already.
    sandbox.sh("glowplug node --root image --config node.yaml");
    signer
}

#[test]
fn a_first_boot_and_then_upgrades_leave_what_the_last_configs_first_boot_would() {
    sandboxed(|sandbox| {
        let _signer = prepare(sandbox);
        let mut random = fastrand::Rng::with_seed(26);
        let mut old = Value::Null;
        for number in 0..PAIR_COUNT {
            // Most upgrades follow another, and so start from the machine's own record.
            if number % 3 == 0 {
                old = generate(&mut random);
                first_boot(sandbox, "root", &old);
            }
            let new = generate(&mut random);
            first_boot(sandbox, "expected", &new);
            sandbox.write("new.ign", new.to_string());
            sandbox.sh(&format!("{UPGRADE} --ignition new.ign"));
            assert_eq!(
                listing(sandbox, "root"),
                listing(sandbox, "expected"),
                "from {old}\nto {new}"
            );
            old = new;
        }
    });
}

#[test]
fn a_kill_or_a_full_disk_at_any_write_leaves_the_old_config_or_the_new_one() {
    sandboxed(|sandbox| {
        let _signer = prepare(sandbox);
        let mut random = fastrand::Rng::with_seed(5);
        first_boot(sandbox, "memory/old", &generate(&mut random));
        sandbox.write("new.ign", generate(&mut random).to_string());
        let reset = "rm -rf memory/root; cp -a memory/old memory/root; ln -sfn memory/root root";
        let upgrade = format!("{UPGRADE} --ignition new.ign");
        sandbox.sh(reset);
        let old = listing(sandbox, "root");
        sandbox.sh(&upgrade);
        let new = listing(sandbox, "root");
        assert_ne!(old, new);
        let mut rollback_count = 0;
        sandbox.write("invalid.yaml", "not: valid");
        sandbox.sh(reset);
        let (_, call_count) = sandbox.traced(&upgrade, |_| Fault::None);
        for (call, fault) in (0..call_count).zip(
            [Fault::Kill, Fault::Error(libc::ENOSPC)]
                .into_iter()
                .cycle(),
        ) {
            sandbox.sh(reset);
            sandbox.traced(
                &upgrade,
                |number| if number == call { fault } else { Fault::None },
            );
            let context = format!("{fault:?} at call {call}: {}", sandbox.read("traced.log"));
            // Even a run with invalid settings rolls back what the last run left.
            sandbox.run(&format!("{UPGRADE} invalid.yaml"));
            let left = listing(sandbox, "root");
            assert!(left == old || left == new, "{context}\n{left}\n\n{old}");
            rollback_count += usize::from(left == old);
        }
        assert!(rollback_count > 20, "{rollback_count}");
    });
}

#[test]
fn nothing_that_a_config_did_not_make_is_lost() {
    sandboxed(|sandbox| {
        let _signer = prepare(sandbox);
        let config = |storage: Value, keys: &[&str]| {
            let users = [json!({ "name": "core", "sshAuthorizedKeys": keys })];
            json!({ "ignition": { "version": "3.3.0" }, "storage": storage, "passwd": { "users": users } })
        };
        let upgrade = |config: Value, flags: &str| {
            sandbox.write("new.ign", config.to_string());
            sandbox.run(&format!("{UPGRADE} --ignition new.ign {flags}"))
        };
        let file = |path: &str, overwrite: bool| json!({ "files": [{ "path": path, "overwrite": overwrite, "contents": { "source": "data:,new" } }] });
        let keys = ["ssh-rsa AAAA1 jo", "ssh-rsa AAAA2 sam"];
        first_boot(
            sandbox,
            "root",
            &config(json!({ "directories": [{ "path": "/var/data" }] }), &keys),
        );
        sandbox.sh("echo mine | tee root/var/data/a > root/var/mine
            printf 'ssh-rsa AAAA1\nssh-rsa AAAA2\nssh-rsa AAAA3 by hand\n' > root/home/core/.ssh/authorized_keys");

        let before = sandbox.snapshot();
        upgrade(config(file("/var/mine", false), &keys), "").refused_for("overwrite: true");
        upgrade(config(file("/var/data", true), &keys), "").refused_for("did not make");
        let preview = upgrade(config(file("/var/mine", true), &keys), "--dry-run").succeeds();
        assert!(
            preview
                .stdout()
                .contains("would write /var/mine\nwould drain and reboot, for /var/mine")
        );
        assert_eq!(sandbox.snapshot(), before);

        upgrade(config(file("/var/mine", true), &keys[1..]), "").succeeds();
        assert_eq!(
            sandbox.sh("cat root/var/{data/a,mine} root/home/core/.ssh/authorized_keys"),
            "mine\nnewssh-rsa AAAA3 by hand\nssh-rsa AAAA2 sam"
        );
        let mut with_arguments = config(json!({}), &keys[1..]);
        with_arguments["kernelArguments"] = json!({ "shouldExist": ["iommu=pt"] });
        upgrade(with_arguments, "").succeeds();
        assert_eq!(sandbox.read("root/var/mine"), "mine\n");
        assert_eq!(
            sandbox.read("root/oem/grub.cfg"),
            "set linux_append=\"$linux_append iommu=pt\"\n"
        );

        let snippet = json!({ "ignition": { "version": "3.3.0" } });
        upgrade(snippet, "").refused_for("whole config");
        sandbox.sh(
            "mv root/home/core/.ssh root/home/elsewhere; ln -s ../elsewhere root/home/core/.ssh",
        );
        upgrade(config(json!({}), &[]), "").refused_for("is not a folder");
        sandbox.sh("rm root/oem/config.ign root/etc/glowplug/ignition.json");
        upgrade(config(json!({}), &[]), "").refused_for("has no copy");
    });
}
