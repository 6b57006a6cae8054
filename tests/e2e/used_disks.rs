//! Disks with a past: partitions to keep, signatures to clear, and other installs.

use serde_json::Value;

use crate::install::mirror;
use crate::interruption::kill_at_each;
use crate::refusal::assert_refused;
use crate::snippets::{BOOT_DISK, layout, storage};
use crate::support::sandboxed;

#[test]
fn kept_partitions_are_renumbered_and_outlast_a_failed_or_killed_install() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.disk_with_data();
        let install = format!(
            "glowplug install -d disk {release} --keep-partition 'data-*' --verify-first never"
        );
        let restore = || drop(sandbox.sh("cp old disk"));
        assert!(
            kill_at_each(sandbox, "fsync", &install, restore, || sandbox
                .assert_data_kept())
                >= 8
        );
        assert_eq!(
            layout(sandbox, "disk")[6..],
            ["ROOT 194 16", "data-a 230 30", "data-b 260 39"]
        );
        assert_eq!(
            sandbox.sh("sgdisk -i 10 disk"),
            sandbox.sh("sgdisk -i 2 old")
        );

        sandbox
            .run(&format!("truncate -s -1000 packed; {install}"))
            .fails(1, "only its kept partitions");
        assert_eq!(layout(sandbox, "disk").len(), 2);
        sandbox.assert_data_kept();
    });
}

#[test]
fn a_partition_that_would_be_lost_anyway_cannot_be_kept() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.disk_with_data();
        let disk = sandbox.attach("disk");
        sandbox
            .partition(&disk.path, "data-a")
            .sh("mkfs.ext4 -q -L mine");
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --keep-partition OLD"),
            "in the way of the image",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --keep-partition DATA-A"),
            "differs only in case",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --keep-partition data-a,logs"),
            "once for each label",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --keep-partition mine"),
            "its filesystem's label",
        );
        for flag in ["-i", "--snippet"] {
            for section in [
                format!("disks: [{{device: {BOOT_DISK}, wipe_table: true}}]"),
                "filesystems: [{device: /dev/disk/by-label/mine, format: ext4, wipe_filesystem: true}]".to_owned(),
            ] {
                let flags = format!("{release} --keep-partition data-a {flag} {}", storage(sandbox, &section));
                assert_refused(sandbox, &disk, &flags, "wipe the kept partition data-a");
            }
        }
        let wipe = format!(
            r#"{{"ignition":{{"version":"3.4.0"}},"storage":{{"disks":[{{"device":"{BOOT_DISK}","wipeTable":true}}]}}}}"#
        );
        let server = crate::support::http::Server::start_on(81, move |_| {
            crate::support::http::Response::new(200, wipe.clone())
        });
        for (url, cause) in [
            (server.url.as_str(), "wipe the kept partition"),
            ("tftp://h/c", "cannot be checked"),
        ] {
            sandbox.write(
                "stub.ign",
                format!(r#"{{"ignition":{{"version":"3.4.0","config":{{"merge":[{{"source":"{url}"}}]}}}}}}"#),
            );
            assert_refused(
                sandbox,
                &disk,
                &format!("{release} --keep-partition data-a -i stub.ign"),
                cause,
            );
        }
    });
}

#[test]
fn old_signatures_are_cleared_beyond_the_image_and_in_each_old_partition() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox
            .sh("truncate -s 1100G disk; sgdisk -n 1:2G:+40M -c 1:luks -n 2:3G:+12G -c 2:osd disk");
        sandbox
            .partition("disk", "luks")
            .sh("echo key | cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000");
        let labels = [1, 10, 100, 1000, 3, 4, 13].map(|gib: u64| gib << 30);
        for offset in labels {
            sandbox.sh(&format!(
                "echo bluestore block device | dd of=disk bs=1M seek={} conv=notrunc",
                offset >> 20
            ));
        }
        assert!(
            sandbox
                .sh(&format!("glowplug install -d disk {release} -y"))
                .contains("osd (12.0 GiB) at 3072 MiB, which holds Ceph")
        );
        sandbox.sh(&format!("glowplug install -d disk {release}"));
        assert!(
            labels
                .iter()
                .all(|&offset| sandbox.bytes("disk", offset..offset + 64) == [0; 64])
        );
        // blkid would find LUKS's second header too.
        sandbox
            .run(&format!("blkid -p --offset {} --size 40M disk", 2u64 << 30))
            .exits(2);
    });
}

#[test]
fn read_back_finds_a_disk_that_lost_a_write() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("disk");
        // Requests for zeros claim success, and do nothing.
        let lossy = "strace -f -o /dev/null -e trace=fallocate -e inject=fallocate:retval=0";
        sandbox
            .run(&format!(
                "{lossy} glowplug install -d disk {release} --read-back"
            ))
            .fails(1, "does not hold what was written");
        assert!(sandbox.has_no_table("disk"));
    });
}

#[test]
fn disks_explains_its_verdicts_and_another_install_is_named() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.sh("cp --sparse=always image.bin twin; truncate -s 333M disk");
        let (disk, twin) = (sandbox.attach("disk"), sandbox.attach("twin"));
        let verdict = |selector: &str| {
            let all: Vec<Value> = serde_json::from_str(
                &sandbox.sh(&format!("glowplug disks --json --disk '{selector}'")),
            )
            .unwrap();
            all.into_iter()
                .find(|verdict| verdict["path"] == disk.path)
                .unwrap()
        };
        assert_eq!(
            verdict(&format!("path={},size=333MiB", disk.path))["chosen"],
            true
        );
        assert_eq!(
            verdict("size=333MiB")["reason"],
            "loop media are left out unless named"
        );
        assert_eq!(
            verdict("transport=loop,size>1G")["reason"],
            "it does not match size>1G"
        );
        sandbox
            .run("glowplug disks --disk colour=red")
            .refused_for("its key is unknown");
        let log = sandbox
            .run(&format!("glowplug install -d {} {release} -y", disk.path))
            .succeeds()
            .stderr();
        assert!(
            log.contains(&format!(
                "{} (212.0 MiB, loop) has Flatcar's labels too",
                twin.path
            )),
            "{log}"
        );
    });
}

#[test]
fn a_roots_mirror_is_guarded_as_the_install_disk_is() {
    sandboxed(|sandbox| {
        let (_server, release) = crate::install::mirror(sandbox);
        sandbox.sh("truncate -s 300M a b; truncate -s 4M tiny; sgdisk -n 1:0:+9M -c 1:data b");
        let install =
            |flags: &str| sandbox.run(&format!("glowplug install {release} -i config.ign {flags}"));
        install("-d a --root-mirror a").refused_for("is the install disk");
        install("-d a --root-mirror tiny").refused_for("use larger ones");
        install("-d a --root-mirror b --keep-partition data").refused_for("kept partition data");
        install("-d a --root-mirror b").succeeds();
        let base = sandbox.inside("a", "OEM", "cat base/base.ign");
        for (disk, label) in [("a", "ROOT-1"), ("b", "ROOT-2")] {
            let guid = sandbox.sh(&format!(
                "sfdisk -d {disk} | grep {label} | grep -oP 'uuid=\\K[^,]+'"
            ));
            assert!(base.contains(&guid.to_lowercase()), "{base}");
        }
        install("-d b --root-mirror a --if-installed keep")
            .refused_for("make that the install disk");
    });
}
