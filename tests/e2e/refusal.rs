//! What is refused with its cause named and not one sector written.

use std::os::unix::fs::OpenOptionsExt;

use crate::install::mirror;
use crate::support::disk::Loop;
use crate::support::gpg::Gpg;
use crate::support::{Sandbox, sandboxed};

#[track_caller]
pub fn assert_refused(sandbox: &Sandbox, disk: &Loop<'_>, flags: &str, cause: &str) {
    sandbox.sh(&format!("sync {}", disk.path));
    let before = disk.writes();
    sandbox
        .run(&format!("glowplug install -d {} {flags}", disk.path))
        .refused_for(cause);
    assert_eq!(disk.writes(), before, "{flags}");
}

#[test]
fn configs_that_would_not_boot() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        let disk = sandbox.attach("disk");
        let (deep, huge) = ("[".repeat(100_000), " ".repeat(17 << 20));
        let cases: [(&str, &[u8], &str); 13] = [
            ("-i", b"404 page not found\n", "404 page"),
            ("-i", b"<html><title>404 Not Found</title>", "404 page"),
            ("-i", b"", "empty"),
            ("-i", br#"{"ignition":{"version":""}}"#, "version is empty"),
            (
                "-i",
                br#"{"ignition":{"version":"3.9.0"}}"#,
                "\"3.9.0\" is unknown",
            ),
            ("-i", br#"{"passwd":{}}"#, "no ignition.version"),
            ("-i", br#"{"ignition":{"version":"3.4.0"}"#, "line 1"),
            ("-i", b"\xff\xfe{\0}\0", "UTF-8"),
            ("-i", deep.as_bytes(), "recursion"),
            ("-i", huge.as_bytes(), "over the limit"),
            ("-c", b"404 page not found\n", "404 page"),
            ("-c", b"#cloud-config\na: [\n", "not valid YAML"),
            ("-c", b"#!/bin/sh\r\n", "CRLF"),
        ];
        for (flag, contents, cause) in cases {
            sandbox.write("bad", contents);
            assert_refused(sandbox, &disk, &format!("{release} {flag} bad"), cause);
        }
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} -i {}/absent", server.url),
            "404",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} -i absent"),
            "No such file",
        );
        assert_refused(sandbox, &disk, &format!("{release} -V 1.0.0"), "404");
        assert_refused(sandbox, &disk, &format!("{release} -V ../x"), "not valid");
    });
}

#[test]
fn images_that_are_no_gpt_disk() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        let disk = sandbox.attach("disk");
        let poke = |bytes: &str, offset: u32| {
            format!(
                "cp --sparse=always image.bin bad; printf '{bytes}' | dd of=bad bs=1 seek={offset} conv=notrunc"
            )
        };
        for (make, cause) in [
            (poke("\\x01CD001", 32768), "an ISO"),
            (
                "printf 'QFI\\xfb\\0\\0\\0\\x03' | gzip > bad".into(),
                "qcow2",
            ),
            (": > bad".into(), "no GPT"),
            (poke("x", 560), "header is damaged"),
            (poke("x", 1100), "entries are damaged"),
            (
                "rm bad; truncate -s 9M bad; sgdisk -n 1:0:0 bad".into(),
                "no OEM partition",
            ),
        ] {
            sandbox.sh(&make);
            assert_refused(sandbox, &disk, "-f bad -i config.ign", cause);
        }
        sandbox
            .run("cp image.bin same; glowplug install -f same -d same")
            .refused_for("the image itself");
    });
}

#[test]
fn disks_that_cannot_take_the_image() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.sh("truncate -r image.bin -s -512 small");
        assert_refused(sandbox, &sandbox.attach("small"), &release, "too small");
        sandbox.blank_file("disk");
        assert_refused(
            sandbox,
            &sandbox.attach("--sector-size 4096 disk"),
            &release,
            "sector size of",
        );
        assert_refused(
            sandbox,
            &sandbox.attach("--read-only disk"),
            &release,
            "read-only",
        );
        for (target, cause) in [
            ("absent", "cannot be found"),
            ("/dev/null", "neither a block device"),
            (".", "neither a block device"),
        ] {
            sandbox
                .run(&format!("glowplug install -d {target} {release}"))
                .refused_for(cause);
        }
    });
}

#[test]
fn disks_that_are_in_use() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        let disk = sandbox.attach("--partscan disk");
        let held = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(&disk.path)
            .unwrap();
        assert_refused(sandbox, &disk, &release, "held by another process");
        drop(held);

        let part = format!("{}p1", disk.path);
        sandbox.sh(&format!(
            "addpart {} 1 2048 65536; mkfs.ext4 -q {part}; mkdir 'my data'",
            disk.path
        ));
        sandbox
            .run(&format!("glowplug install -d {part} {release}"))
            .refused_for("it is a partition");
        let over = sandbox.attach(&format!("--offset 1M {}", disk.path));
        for device in [&part, &over.path] {
            sandbox.sh(&format!("mount -o ro {device} 'my data'"));
            let cause = format!(
                "{device} is mounted at {}",
                sandbox.path("my data").display()
            );
            assert_refused(sandbox, &disk, &release, &cause);
            sandbox
                .run(&format!("glowplug install -d disk {release}"))
                .refused_for(&cause);
            sandbox.sh("umount 'my data'");
        }
    });
}

#[test]
fn on_a_used_disk_a_damaged_or_wrongly_signed_image() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        let gpg = Gpg::new(sandbox);
        sandbox.used_file("disk");
        let disk = sandbox.attach("disk");
        sandbox.sh("cp packed good; cp packed.sig good.sig");
        for damage in [
            "printf xyz | dd of=packed bs=1 seek=7000000 conv=notrunc",
            "truncate -s -100000 packed",
            "head -c 99M image.bin | lbzip2 > packed",
        ] {
            sandbox.sh(&format!("cp good packed; cp good.sig packed.sig; {damage}"));
            assert_refused(sandbox, &disk, &release, "bad signature");
            // Damage from before the signing is found too.
            gpg.sign_as_release("packed");
            assert_refused(sandbox, &disk, &release, "the image is damaged");
        }
        sandbox.sh("cp good packed");
        assert_refused(sandbox, &disk, &release, "bad signature");
        sandbox.sh("rm mirror/current/*.sig");
        assert_refused(sandbox, &disk, &release, "bz2.sig is missing");
    });
}

#[test]
fn a_streamed_image_that_fails_its_signature_leaves_no_table() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        sandbox
            .run(&format!(
                "bzip2 < /dev/null >> packed; glowplug install -d disk {release} -i config.ign"
            ))
            .fails(1, "bad signature");
        assert!(sandbox.has_no_table("disk"));
    });
}
