//! Install snippets on loop devices, judged by sgdisk and blkid.

use serde_json::json;

use crate::install::mirror;
use crate::refusal::assert_refused;
use crate::support::http::{Response, Server};
use crate::support::{Sandbox, sandboxed};

pub const BOOT_DISK: &str = "/dev/disk/by-id/coreos-boot-disk";

/// Writes a Butane file with this storage section, and returns its name.
pub fn storage(sandbox: &Sandbox, section: &str) -> String {
    sandbox.write(
        "snippet.bu",
        format!("variant: flatcar\nversion: 1.0.0\nstorage: {{{section}}}\n"),
    )
}

/// Each partition's label, start and size, in MiB.
pub fn layout(sandbox: &Sandbox, disk: &str) -> Vec<String> {
    assert!(
        sandbox
            .sh(&format!("sgdisk -v {disk}"))
            .contains("No problems found")
    );
    let partitions = sandbox.partitions(disk);
    partitions
        .iter()
        .map(|(label, range)| {
            format!(
                "{label} {} {}",
                range.start >> 20,
                (range.end - range.start) >> 20
            )
        })
        .collect()
}

fn blkid(sandbox: &Sandbox, disk: &str, label: &str, tag: &str) -> String {
    sandbox
        .partition(disk, label)
        .sh(&format!("blkid -p -o value -s {tag}"))
}

#[test]
fn partitions_filesystems_and_files_on_the_install_disk_survive_the_image() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("disk");
        let disk = sandbox.attach("disk");
        let snippet = storage(sandbox, &format!(
            "disks: [{{device: {}, wipe_table: true, partitions: [{{number: 9, label: ROOT, size_mib: 40, resize: true}}, {{label: here, size_mib: 32}}]}}],
             filesystems: [{{device: /dev/disk/by-partlabel/here, format: ext4, label: HERE, path: /srv}}],
             directories: [{{path: /srv/a, mode: 0750, user: {{name: core}}}}],
             files: [{{path: /srv/a/b/note, mode: 0600, contents: {{inline: one}}, append: [{{inline: two}}]}}],
             links: [{{path: /srv/soft, target: a/b/note}}, {{path: /srv/hard, target: /srv/a/b/note, hard: true}}]",
            disk.path
        ));
        let install = format!(
            "glowplug install -d {} {release} -i config.ign --snippet {snippet}",
            disk.path
        );
        let (before, plan) = (disk.writes(), sandbox.sh(&format!("{install} -y")));
        assert!(
            plan.contains("its partition 1 OLD") && plan.contains("can grow to 40.0 MiB"),
            "{plan}"
        );
        assert_eq!(disk.writes(), before);

        sandbox.sh(&format!("{install} --read-back"));
        assert_eq!(
            layout(sandbox, &disk.path)[4..],
            [
                "here 234 32",
                "OEM 120 72",
                "OEM-CONFIG 192 2",
                "ROOT 194 40"
            ]
        );
        assert_eq!(blkid(sandbox, &disk.path, "here", "LABEL"), "HERE");
        assert_eq!(
            sandbox.inside(&disk.path, "here", "stat -c %a:%u:%h a hard; cat soft"),
            "750:500:3\n600:0:2\nonetwo"
        );
        assert!(
            sandbox
                .inside(&disk.path, "OEM", "cat base/base.ign")
                .contains("glowplug-grow-root.service")
        );
    });
}

#[test]
fn another_disk_gets_sgdisks_table_and_its_data_is_reused_by_ignitions_rules() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        sandbox.sh("truncate -s 900M data peer; sgdisk -n 3:10M:+320M -c 3:px -t 3:8e00 -n 0:0:+128M -c 1:pb -n 0:0:+40M -c 2:pv -n 0:0:0 -c 4:ps peer");
        let (disk, data) = (sandbox.attach("disk"), sandbox.attach("data"));
        let flags = |first: &str, xfs: &str, more: &str| {
            let section = format!(
                "disks: [{{device: {}, partitions: [{{number: 3, label: px, start_mib: 10, {first}, type_guid: E6D6D379-F507-44C2-A23C-238F2A3DF928}},
                   {{number: 1, label: pb, size_mib: 128}}, {{number: 2, label: pv, size_mib: 40}}, {{number: 4, label: ps}}]}}],
                 filesystems: [{{device: /dev/disk/by-partlabel/px, path: /x, {xfs}}}, {{device: {0}p1, format: btrfs}},
                   {{device: {0}p2, format: vfat, uuid: 12ab-34cd}}, {{device: {0}p4, format: swap}}], {more}",
                data.path
            );
            format!("{release} --snippet {}", storage(sandbox, &section))
        };
        let install =
            |flags: String| sandbox.sh(&format!("glowplug install -d {} {flags}", disk.path));
        let (size, xfs, file) = (
            "size_mib: 320",
            "format: xfs",
            "files: [{path: /x/f, contents: {inline: mine}}]",
        );
        install(flags(size, xfs, file));
        let table = |disk: &str| sandbox.sh(&format!("sgdisk -p {disk} | sed -n '/^Number/,$p'"));
        assert_eq!(table(&data.path), table("peer"));
        assert_eq!(
            ["px", "pb", "pv", "ps"].map(|label| blkid(sandbox, &data.path, label, "TYPE")),
            ["xfs", "btrfs", "vfat", "swap"]
        );
        assert_eq!(blkid(sandbox, &data.path, "pv", "UUID"), "12AB-34CD");

        let before = data.writes();
        assert_refused(
            sandbox,
            &disk,
            &flags("size_mib: 310", xfs, ""),
            "size does not match",
        );
        assert_refused(
            sandbox,
            &disk,
            &flags(size, "format: ext4", ""),
            "set wipe_filesystem",
        );
        assert_refused(sandbox, &disk, &flags(size, xfs, file), "already exists");
        assert_eq!(data.writes(), before);
        install(flags(size, xfs, ""));
        assert_eq!(sandbox.inside(&data.path, "px", "cat f"), "mine");
        let wiping = flags(size, "format: ext4, wipe_filesystem: true", "");
        assert!(
            install(format!("{wiping} -y"))
                .contains("Erase:      /dev/disk/by-partlabel/px, which holds xfs")
        );
        install(wiping);
        assert_eq!(sandbox.inside(&data.path, "px", "ls"), "lost+found");
    });
}

#[test]
fn what_cannot_be_done_is_refused_before_any_write() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("disk");
        let disk = sandbox.attach("disk");
        let partition =
            |entry: &str| format!("disks: [{{device: {BOOT_DISK}, partitions: [{{{entry}}}]}}]");
        let with = |more: &str| format!("{}, {more}", partition("number: 10, start_mib: 250"));
        sandbox.sh("mount --bind /dev/null /usr/sbin/mkfs.xfs");
        for (section, cause) in [
            (partition("label: data"), "would pin ROOT"),
            (
                partition("label: data, start_mib: 100"),
                "clashes with the image",
            ),
            (
                partition("number: 6, should_exist: false, wipe_partition_entry: true"),
                "only ROOT can be changed",
            ),
            (
                partition("number: 9, size_mib: 8, resize: true"),
                "only by growing",
            ),
            (
                partition("label: data, start_mib: 250, size_mib: 500"),
                "does not fit",
            ),
            ("files: [{path: /etc/motd}]".to_owned(), "only in RAM"),
            (
                "disks: [{device: /dev/disk/by-id/nothing, wipe_table: true}]".to_owned(),
                "cannot be found",
            ),
            (
                with(&format!(
                    "filesystems: [{{device: {BOOT_DISK}-part10, format: xfs}}]"
                )),
                "mkfs.xfs is missing",
            ),
            (
                with(&format!("luks: [{{name: a, device: {BOOT_DISK}-part10}}]")),
                "needs a key file",
            ),
            (
                "}\nsystemd: {units: [{name: a.service, enabled: true}]".to_owned(),
                "systemd.units a.service",
            ),
        ] {
            assert_refused(
                sandbox,
                &disk,
                &format!("{release} --snippet {}", storage(sandbox, &section)),
                cause,
            );
        }
    });
}

#[test]
fn merge_and_replace_are_followed_with_their_hashes_and_within_limits() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        let disk = sandbox.attach("disk");
        let refer = |how: &str, reference| {
            json!({"ignition": {"version": "3.4.0", "config": {how: reference}}}).to_string()
        };
        let child = json!({"ignition": {"version": "3.0.0"}, "storage": {"disks": [{"device": BOOT_DISK, "partitions": [{"label": "far", "startMiB": 250}]}]}});
        let hash = sandbox.sh(&format!(
            "sha256sum {} | cut -c-64",
            sandbox.write("child", child.to_string())
        ));
        let _configs = Server::start_on(80, move |request| match request.path.as_str() {
            "/child" => Response::new(200, child.to_string()),
            _ => Response::new(
                200,
                refer("replace", json!({"source": "http://127.0.0.1/loop"})),
            ),
        });
        let flags = |path: &str, hash: &str| {
            let reference = json!([{"source": format!("http://127.0.0.1/{path}"), "verification": {"hash": format!("sha256-{hash}")}}]);
            format!(
                "{release} --snippet {}",
                sandbox.write("parent.ign", refer("merge", reference))
            )
        };
        assert_refused(
            sandbox,
            &disk,
            &flags("child", &"0".repeat(64)),
            "its hash is",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --snippet http://127.0.0.1/loop"),
            "is there a loop",
        );
        let butane = storage(sandbox, "files: [{path: /etc/motd}]");
        sandbox.sh(&format!(
            "glowplug install -d {} {} -i {butane}",
            disk.path,
            flags("child", &hash)
        ));
        assert!(layout(sandbox, &disk.path).contains(&"far 250 49".to_owned()));
        assert_eq!(
            sandbox.inside(&disk.path, "OEM", "cat config.ign"),
            sandbox.sh(&format!("glowplug translate {butane}"))
        );
    });
}
