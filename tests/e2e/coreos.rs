//! `--os fedora-coreos`.

use serde_json::{Value, json};

use crate::support::configs::{CLUSTER, meaning};
use crate::support::disk::Loop;
use crate::support::gpg::Gpg;
use crate::support::http::{Response, Server};
use crate::support::release::COREOS_VERSION as VERSION;
use crate::support::{CONFIG, Sandbox, binary, sandboxed};

const INSTALL: &str = "glowplug install --os fedora-coreos -k key.asc -b mirror";
const IMAGE: &str = "build/fedora-coreos-44.20260707.3.1-metal.x86_64.raw.xz";
const STREAM: &str = "mirror/streams/stable.json";
const FCOS: &str = "variant: fcos\nversion: 1.5.0\n";

fn placed_config(sandbox: &Sandbox) -> String {
    sandbox.inside("disk", "boot", "cp ignition/config.ign ~/placed.ign");
    sandbox.sh("ignition-validate placed.ign");
    sandbox.read("placed.ign")
}

#[test]
fn the_streams_release_is_resumed_and_gets_its_config_arguments_console_and_record() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        let folder = sandbox.path("mirror");
        let server = Server::mirror(&sandbox.path("mirror"), move |request| {
            (request.is_for_image() && request.repeat == 1)
                .then(|| Response::file(&folder, request).cut_at(1 << 20))
        });
        let install = format!(
            "{INSTALL} -b {} -d disk -i config.ign --install-id one --if-installed keep",
            server.url
        );
        let flags =
            "--kernel-arg 'nosmt console=ttyS1,115200n8' --first-boot-arg 'a=$b' --read-back";
        let plan = sandbox.sh(&format!("{install} {flags} -y"));
        assert!(
            plan.contains("/ignition/config.ign on boot") && sandbox.has_no_table("disk"),
            "{plan}"
        );
        let done = sandbox.sh(&format!("{install} {flags}"));
        assert_eq!(
            done,
            format!("Success! Installed Fedora CoreOS stable {VERSION} on disk")
        );
        assert!(
            server
                .image_requests()
                .iter()
                .any(|request| request.header("range").is_some())
        );
        sandbox.assert_installed("disk", &["boot"]);
        assert_eq!(
            sandbox.inside("disk", "boot", "cat ignition/config.ign"),
            CONFIG.trim()
        );
        let files = "stat -c %a ignition{,/config.ign}; cat ignition.firstboot grub2/console.cfg; grep -o id=metal.* loader/entries/*";
        assert_eq!(
            sandbox.inside("disk", "boot", files),
            "700\n600\nset ignition_network_kcmdline=\"a=\\$b\"\n# CONSOLE-SETTINGS-START\n\
            serial --unit=1 --speed=115200 --word=8 --parity=no\nterminal_input serial\nterminal_output serial\n\
            # CONSOLE-SETTINGS-END\nid=metal nosmt console=ttyS1,115200n8"
        );

        assert!(sandbox.sh(&install).starts_with("Kept"));
        let flatcar = "glowplug install -d disk --if-installed keep -b nowhere";
        assert!(sandbox.sh(flatcar).starts_with("Kept"));
        sandbox.sh(&format!("{install} --install-id two --platform qemu"));
        let entry = sandbox.inside(
            "disk",
            "boot",
            "cat loader/entries/* grub2/console.cfg glowplug/install.json",
        );
        for part in [
            "id=qemu console=tty0 console=ttyS0",
            "serial --speed=115200",
            "\"two\"",
            "\"sha256-",
        ] {
            assert!(entry.contains(part), "{part} in {entry}");
        }
    });
}

#[test]
fn a_release_is_found_by_its_name_in_a_cache_or_where_the_stream_says() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        let server = Server::mirror(&sandbox.folder, |_| None);
        let image =
            |flags: &str| sandbox.sh(&format!("{INSTALL} -d disk -y {flags} | grep ^Image:"));
        let in_cache = format!(
            "-V {VERSION} --cache-url {}/build -b http://127.0.0.1:1",
            server.url
        );
        assert!(image(&in_cache).ends_with(IMAGE));
        assert!(image(&format!("-V {VERSION} --cache-url empty")).contains("mirror/prod/"));
        assert!(image(&format!("-f {IMAGE}")).ends_with(IMAGE));
        assert!(image(&format!("--image-url {}/{IMAGE}", server.url)).contains("http://"));

        sandbox.sh(&format!(
            "mkdir -p other/streams; sed 's|https://builds[^/]*|{}/mirror|g' {STREAM} > other/streams/testing.json",
            server.url
        ));
        assert!(image("-b other -C Testing").contains(&server.url));
        sandbox.sh(&format!("rm {STREAM}; mkdir saved; cd saved; {INSTALL} -k ../key.asc -b ../mirror -D -V {VERSION}; cmp *.xz ../{IMAGE}"));
        sandbox
            .run(&format!("{INSTALL} -d disk"))
            .refused_for("stable.json is missing");
    });
}

#[test]
fn bad_input_is_named_and_a_used_disk_stays_as_it_was() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.sh("sgdisk -n 1:0:0 -c 1:OLD disk; echo precious | dd of=disk bs=1M seek=5 conv=notrunc; cp -a disk before; cp -a mirror good");
        let refused = |change: &str, flags: &str, cause: &str| {
            sandbox
                .run(&format!("{change}\n{INSTALL} -d disk {flags}"))
                .refused_for(cause);
            sandbox.sh("test ! disk -nt before; rm -r mirror; cp -a good mirror");
        };
        refused(&format!("echo '<html>' > {STREAM}"), "", "it is not JSON");
        refused(
            &format!("sed -i 's/\"x86_64\"/\"s390x\"/' {STREAM}"),
            "",
            "no image for the architecture x86_64 (it lists: s390x)",
        );
        let wrong_digest = format!(
            "sed -i 's/\"sha256\": \"[0-9a-f]*/\"sha256\": \"{}/' {STREAM}",
            "0".repeat(64)
        );
        refused(&wrong_digest, "", "wrong digest");
        refused(&wrong_digest, &format!("-V {VERSION}"), "wrong digest");
        let in_cache = format!("-V {VERSION} --cache-url mirror -b nowhere");
        refused(
            &format!("{wrong_digest}; cp build/* mirror"),
            &in_cache,
            "wrong digest",
        );
        refused(
            &format!("cp build/*4k*.sig {IMAGE}.sig"),
            "",
            "bad signature",
        );
        refused(
            &format!("rm {IMAGE}.sig"),
            &format!("-f {IMAGE}"),
            "nothing unsigned is installed as Fedora CoreOS",
        );
        refused(&format!("truncate -s -1000 {IMAGE}"), "", "bad signature");
        let gpg = Gpg::new(sandbox);
        sandbox.sh(&format!("head -c -1000 {IMAGE} > cut.xz"));
        gpg.sign_as_release("cut.xz");
        refused("", "-f cut.xz", "xz: it is truncated");
        // The digest is taken apart from a signature's own hash.
        gpg.run(&format!("--digest-algo SHA512 --detach-sign {IMAGE}"));
        sandbox.sh(&format!("{INSTALL} -D"));
        refused(&wrong_digest, "", "wrong digest");

        let old = "fedora-coreos-41.20250105.3.0-metal.x86_64.raw.xz";
        sandbox.sh(&format!("ln -s {IMAGE} {old}; cp {IMAGE}.sig {old}.sig; sed s/3.4/3.6/ config.ign > new.ign; sed s/3.4/2.2/ config.ign > old.ign"));
        sandbox.write(
            "usr.bu",
            format!("{FCOS}storage: {{files: [{{path: /usr/bin/a}}]}}"),
        );
        sandbox.write("oem.bu", format!("{FCOS}storage: {{filesystems: [{{device: /dev/disk/by-label/OEM, format: btrfs}}]}}"));
        sandbox.write("user-data", "#cloud-config\nhostname: a\n");
        for (flags, cause) in [
            (
                &*format!("-f {old} -i new.ign"),
                "too new for Fedora CoreOS 41.",
            ),
            ("-i old.ign", "never reads"),
            ("-i usr.bu", "read-only /usr"),
            ("-i oem.bu", "OEM is a partition that only Flatcar has"),
            ("--cache-url build", "name that with -V"),
            ("-o ami", "OEM image of Flatcar's"),
            ("-B amd64-usr", "use x86_64 or aarch64"),
            ("-C beta", "use stable, testing or next"),
            ("-V 4459.2.1", "not a version of Fedora CoreOS"),
            ("-c user-data", "runs no cloud-config"),
            ("--root-mirror before", "boot_device.mirror"),
            ("--kernel-arg 'a=$b'", "GRUB would expand"),
            ("--os rhcos", "use flatcar or fedora-coreos"),
            (&format!("--os flatcar -f {IMAGE}"), "correct --os"),
        ] {
            refused("", flags, cause);
        }

        // No key counts for having come from the mirror.
        let newer = "mirror/fedora-coreos-51.20300101.3.0-metal.x86_64.raw.xz";
        sandbox.sh(&format!(
            "cp {IMAGE} {newer}; cp {IMAGE}.sig {newer}.sig; tee mirror/{{fedora.gpg,RPM-GPG-KEY-fedora-51-primary}} < key.asc"
        ));
        sandbox
            .run("glowplug install --os fedora-coreos -b mirror -V 51.20300101.3.0 -d disk")
            .refused_for("get the key of Fedora 51");
        let unnamed = |flags: &str| sandbox.run(&format!("glowplug install -d disk {flags}"));
        unnamed(&format!("-f {newer}")).refused_for("get the key of Fedora 51");
        unnamed(&format!("-V {VERSION}")).refused_for("add --os fedora-coreos");
        sandbox.sh("cmp disk before");
    });
}

#[test]
fn a_node_gets_glowplug_and_its_settings_under_the_users_config() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.write(
            "node.yaml",
            "master_address: a:6443\ncfssl: {servers: [a], auth_key: '00'}\n",
        );
        sandbox.write("own.bu", "variant: fcos\nversion: 1.4.0\nstorage: {files: [{path: /etc/containerd/config.toml, contents: {inline: own}}]}");
        let install = format!("{INSTALL} -d disk --node-config node.yaml");
        sandbox.sh(&format!("{install} -i own.bu"));
        let mut config: Value = serde_json::from_str(&placed_config(sandbox)).unwrap();
        let files = config["storage"]["files"].as_array_mut().unwrap();
        let base_file = files
            .iter()
            .position(|file| file["path"] == "/opt/bin/glowplug");
        let base_file = files.remove(base_file.unwrap());
        sandbox.write("packed", base_file["contents"]["source"].as_str().unwrap());
        sandbox.sh(&format!(
            "cut -d, -f2 packed | base64 -d | gunzip | cmp - {}",
            binary().display()
        ));
        let config = meaning(&config).to_string();
        for part in [
            "\"source\":\"own\"",
            "enabled = false",
            "container_file_t",
            "glowplug-node.service",
            "master_address",
        ] {
            assert!(config.contains(part), "{part} in {config}");
        }
        assert!(!config.contains("SystemdCgroup"));

        // Merged in, a replacement would take glowplug away with the rest.
        let replacing = json!({"ignition": {"version": "3.3.0", "config": {"replace": {"source": "http://127.0.0.1:1/a"}}}});
        sandbox.write("replacing.ign", replacing.to_string());
        sandbox.sh(&format!("{install} -i replacing.ign"));
        let config: Value = serde_json::from_str(&placed_config(sandbox)).unwrap();
        assert_eq!(
            meaning(&config["ignition"]["config"]),
            json!({"merge": [{"source": replacing.to_string()}]})
        );
    });
}

#[test]
fn partitions_are_kept_by_label_or_number_and_only_snippets_make_new_ones() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.sh(
            "sgdisk -n 1:600M:+10M -n 7:700M:+10M -c 7:data -n 9:800M:+10M -c 9:gone disk
            for at in 600 700; do echo precious | dd of=disk bs=1M seek=$at conv=notrunc; done",
        );
        let on_boot_disk = |partition: &str| {
            format!(
                "{FCOS}storage: {{disks: [{{device: /dev/disk/by-id/coreos-boot-disk, partitions: [{partition}]}}]}}"
            )
        };
        sandbox.write(
            "now.bu",
            on_boot_disk("{label: now, start_mib: 900, size_mib: 10}"),
        );
        sandbox.write(
            "later.bu",
            on_boot_disk("{label: later, start_mib: 950, size_mib: 10}"),
        );
        sandbox.write(
            "clash.bu",
            on_boot_disk("{number: 5, should_exist: false, wipe_partition_entry: true}"),
        );
        let install = format!("{INSTALL} -d disk --keep-number -2 --keep-partition 'da*'");
        sandbox
            .run(&format!("{install} -i clash.bu"))
            .refused_for("would wipe");
        sandbox.sh(&format!("{install} --snippet now.bu -i later.bu"));
        let added = sandbox.partitions("disk").into_iter().skip(4);
        let added = Vec::from_iter(added.map(|(label, range)| (label, range.start >> 20)));
        assert_eq!(
            json!(added),
            json!([["", 600], ["now", 900], ["data", 700]])
        );
        sandbox
            .sh("for at in 600 700; do dd if=disk bs=1M skip=$at count=1 | grep -c precious; done");
        assert!(
            sandbox
                .inside("disk", "boot", "cat ignition/config.ign")
                .contains("coreos-boot-disk")
        );
    });
}

#[test]
fn a_second_boot_label_is_refused_or_cleared_and_4096_byte_sectors_get_their_image() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox
            .sh("truncate -s 1G other twin; sgdisk -n 1:1M:+20M -c 1:a -n 2:0:+20M -c 2:b other");
        sandbox.partition("other", "a").sh("mkfs.ext4 -q -L boot");
        sandbox.partition("other", "b").sh("mkfs.ext4 -q -L data");
        sandbox.sh(&format!("{INSTALL} -d twin"));
        let disks = ["--sector-size 4096 disk", "other", "twin"].map(|name| sandbox.attach(name));
        sandbox.show_only(&disks.each_ref());
        let install = format!("{INSTALL} -d {} -i config.ign", disks[0].path);
        let writes = || disks.each_ref().map(Loop::writes);
        let before = writes();
        sandbox.run(&install).refused_for("labelled boot too");
        sandbox
            .run(&format!(
                "{install} --clear-other-installs --keep-partition a"
            ))
            .refused_for("do not keep it");
        let relabel = |label| {
            sandbox.sh(&format!(
                "e2label '{}?offset={}' {label}",
                disks[1].path,
                21 << 20
            ))
        };
        assert_eq!(writes(), before);
        relabel("root");
        let before = writes();
        sandbox
            .run(&format!("{install} --clear-other-installs"))
            .refused_for("labelled root too");
        assert_eq!(writes(), before);
        relabel("data");
        let before = writes();
        sandbox
            .run(&format!("{install} -f {IMAGE}"))
            .refused_for("sector size");
        assert_eq!(writes(), before);

        sandbox.sh(&format!("{install} --clear-other-installs"));
        assert!(disks[0].sh("sgdisk -v").contains("No problems found"));
        sandbox.sh("cmp -i 58M -n 300M disk metal4k.raw");
        let label = |part: &Loop<'_>| {
            sandbox
                .run(&format!("blkid -p -o value -s LABEL {}", part.path))
                .stdout()
        };
        assert!(sandbox.has_no_table("twin"));
        let (a, b) = (
            sandbox.partition("other", "a"),
            sandbox.partition("other", "b"),
        );
        assert_eq!((label(&a), label(&b)), (String::new(), "data\n".to_owned()));
    });
}

#[test]
fn the_guards_see_a_mirrors_other_disk_as_erased() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.sh("truncate -s 2G disk other third; sgdisk -n 1:1M:+100M -c 1:data other");
        let disks = ["disk", "other", "third"].map(|name| sandbox.attach(name));
        sandbox.show_only(&disks.each_ref());
        let [first, second, _] = disks.each_ref().map(|disk| &disk.path);
        let devices = format!(
            "boot_device: {{layout: x86_64, mirror: {{devices: [{first}, {second}]}}, luks: {{tpm2: true}}}}"
        );
        sandbox.write("mirror.bu", format!("{FCOS}{devices}"));
        let install =
            format!("{INSTALL} -d {first} -i mirror.bu --install-id one --if-installed keep");
        let plan = sandbox.sh(&format!("{install} -y"));
        assert!(
            plan.lines()
                .any(|line| line.contains("data") && line.contains(second.as_str())),
            "{plan}"
        );
        sandbox
            .run(&format!("{install} --keep-partition data"))
            .refused_for("would wipe");
        sandbox.sh(&format!(
            "echo bluestore block device | dd of={second} bs=1M seek=1 conv=fsync"
        ));
        sandbox.run(&install).refused_for("Ceph");
        let elsewhere = format!("{INSTALL} -d {} -i mirror.bu --erase-data", disks[2].path);
        sandbox
            .run(&elsewhere)
            .refused_for("must be one of a mirror's devices");
        // The first boot would copy Flatcar's boot loader.
        sandbox.sh(&format!(
            "sgdisk -n 2:0:+1M -c 2:EFI-SYSTEM -n 3:0:+1M -c 3:OEM -n 4:0:+1M -c 4:ROOT {second}"
        ));
        sandbox
            .run(&format!("{install} --erase-data"))
            .refused_for("mislead its first boot");
        sandbox.sh(&format!("sgdisk -d 2 {second}"));
        let before = disks[1].writes();
        sandbox.sh(&format!("{install} --erase-data"));
        assert_eq!(disks[1].writes(), before);

        // The first boot gives the partitions these names.
        sandbox.sh(&format!(
            "sgdisk -c 1:bios-1 -c 2:esp-1 -c 3:boot-1 -c 4:root-1 {first}"
        ));
        assert!(sandbox.sh(&install).starts_with("Kept"));
    });
}

#[test]
fn a_cluster_is_mirrored_and_a_machine_installs_from_that() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.make_boot_folder("pxe", "x86_64");
        let server = Server::mirror(&sandbox.path("mirror"), |_| None);
        let hash = sandbox.sh("echo program | tee mirror/program | sha256sum | cut -c-64");
        let downloads = format!(
            "downloads: {{kubelet: &d {{url: '{}/program', hash: {hash}}}, cni: *d, etcd: *d}}",
            server.url
        );
        sandbox.write(
            "cluster.yaml",
            CLUSTER.replace("os_version: 4459.2.1", "os: fedora-coreos") + &downloads,
        );
        let mirror = format!(
            "glowplug mirror cluster.yaml -o assets -b {} -k key.asc --pxe pxe",
            server.url
        );
        assert_eq!(
            sandbox
                .sh(&mirror)
                .matches("fetched assets/fedora-coreos/")
                .count(),
            2
        );
        assert!(!sandbox.sh(&mirror).contains("fetched"));
        sandbox.sh("glowplug mirror --os fedora-coreos -o second -b assets/fedora-coreos -k key.asc --pxe pxe; diff -r {assets,second}/fedora-coreos");

        sandbox.sh("glowplug install --cluster cluster.yaml --machine c1 -d disk -b second/fedora-coreos -k key.asc");
        let config = placed_config(sandbox);
        assert!(
            config.contains("c1.example.com")
                && config.matches("glowplug-selinux.service").count() == 1
        );
        sandbox.sh(&format!(
            "sed -i 's/\"sha256\": \"[0-9a-f]*/\"sha256\": \"{}/' {STREAM}; rm -r assets",
            "1".repeat(64)
        ));
        sandbox.run(&mirror).fails(1, "wrong digest");
        sandbox.sh("test ! -e assets/fedora-coreos/streams");
    });
}
