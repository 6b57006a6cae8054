//! `--first-install`, which glowplug-server gives a machine that has only been listed.

use serde_json::Value;

use crate::interruption::kill_at_each;
use crate::snippets::storage;
use crate::support::http::{Response, Server};
use crate::support::{Sandbox, sandboxed};

const FIRST: &str = "glowplug install -d disk -f small --if-installed keep --first-install";
const BLANK: &str = "rm -f disk; truncate -s 80M disk";

#[track_caller]
fn assert_occupied(sandbox: &Sandbox, command: &str, occupant: &str) {
    sandbox.sh("cp disk before");
    sandbox
        .run(command)
        .refused_for(occupant)
        .refused_for("a first install erases nothing");
    sandbox.sh("cmp disk before");
}

#[test]
fn only_a_blank_disk_is_installed_on() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let installed = "glowplug install -d disk -f small";
        let zero = "dd if=/dev/zero of=disk conv=notrunc";
        let root = sandbox
            .partitions("small")
            .into_iter()
            .find(|(label, _)| label == "ROOT");
        let root_sector = root.unwrap().1.start / 512;
        for (fill, occupant) in [
            ("sgdisk -n 1:0:0 -c 1:home disk", "partition 1 home"),
            ("echo ,,83 | sfdisk disk", "partition of type 83"),
            ("mkfs.ext4 -qF -L photos disk", "ext4 labelled photos"),
            ("printf 'LUKS\\xba\\xbe' 1<>disk", "LUKS"),
            (
                "echo raw | dd of=disk bs=1K seek=51300 conv=notrunc",
                "unknown kind, at 50 MiB",
            ),
            (
                "sgdisk -o disk; echo raw | dd of=disk bs=1M seek=9 conv=notrunc",
                "unknown kind",
            ),
            (
                &format!("{installed}; {zero} seek=1 count=1"),
                "an install of Flatcar",
            ),
            (
                &format!("{installed}; {zero} seek={root_sector} count=8"),
                "an install of Flatcar",
            ),
            // A failed first install's mark does not cover what was put there afterwards.
            (
                &format!(
                    "head -c -2000 <(gzip -1 < small) > cut; {FIRST} -f cut || true; mkfs.ext4 -qF -E nodiscard disk 40M"
                ),
                "ext4",
            ),
            (
                &format!("sgdisk -n 1:0:0 disk; {installed} -f cut --verify-first never || true"),
                "an unfinished reinstall",
            ),
        ] {
            sandbox.sh(&format!("{BLANK}; {fill}"));
            assert_occupied(sandbox, FIRST, occupant);
        }
        for fill in ["true", "sgdisk -o disk", "echo label: dos | sfdisk disk"] {
            sandbox.sh(&format!("{BLANK}; {fill}"));
            assert!(sandbox.sh(FIRST).starts_with("Success"), "{fill}");
        }
        assert!(sandbox.sh(FIRST).starts_with("Kept"));
        assert_occupied(
            sandbox,
            &format!("{FIRST} --install-id new"),
            "an install of Flatcar",
        );
    });
}

#[test]
fn a_killed_first_install_is_tried_again() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let restore = || drop(sandbox.sh(BLANK));
        let retry = || drop(sandbox.sh(&format!("{FIRST}; sgdisk -v disk | grep 'No problems'")));
        assert!(kill_at_each(sandbox, "fsync", FIRST, restore, retry) >= 6);
        assert!(sandbox.bytes("disk", (80 << 20) - 400..80 << 20) == [0; 400]);
    });
}

#[test]
fn no_config_wipes_another_used_disk() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let other = sandbox.write("other", "");
        sandbox.sh(&format!(
            "{BLANK}; truncate -s 20M other; mkfs.ext4 -qF -L photos other; cp other saved"
        ));
        for flag in ["--snippet", "-i"] {
            for section in [
                format!(
                    "disks: [{{device: {other}, wipe_table: true, partitions: [{{label: new}}]}}]"
                ),
                format!("filesystems: [{{device: {other}, format: ext4, wipe_filesystem: true}}]"),
            ] {
                let command = format!("{FIRST} {flag} {}", storage(sandbox, &section));
                assert_occupied(sandbox, &command, "holds ext4 labelled photos");
            }
        }
        let reuse = storage(
            sandbox,
            &format!("filesystems: [{{device: {other}, format: ext4}}]"),
        );
        sandbox.sh(&format!("{FIRST} -i {reuse}; cmp other saved"));
    });
}

#[test]
fn the_server_is_told_what_the_disk_holds() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let last_report = sandbox.path("report");
        let server = Server::start(move |request| {
            std::fs::write(&last_report, &request.body).unwrap();
            Response::new(200, "")
        });
        sandbox.sh(&format!("{BLANK}; mkfs.ext4 -qF -L photos disk"));
        sandbox
            .run(&format!("{FIRST} --report {}", server.url))
            .exits(2);
        let report: Value = serde_json::from_str(&sandbox.read("report")).unwrap();
        assert_eq!(report["phase"], "occupied");
        assert_eq!(
            report["detail"],
            "disk (80.0 MiB) holds ext4 labelled photos"
        );
    });
}
