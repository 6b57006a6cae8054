//! Each protection against each way of reaching what it protects.

use std::os::unix::fs::FileExt;

use crate::refusal::assert_refused;
use crate::snippets::{BOOT_DISK, layout, storage};
use crate::support::stacks::mirror_superblock;
use crate::support::{Sandbox, sandboxed};

const DATA: std::ops::Range<u64> = 20 << 20..40 << 20;
const REMAKE: &str = "partitions: [{number: 10, label: data, start_mib: 20, size_mib: 20}]";

/// Makes `small`, and `disk` with an ext4 partition called data, which it returns.
fn disk_with_ext4(sandbox: &Sandbox) -> Vec<u8> {
    sandbox.small_image();
    sandbox.sh("truncate -s 80M disk; sgdisk -n 10:20M:+20M -c 10:data -n 11:40M:+20M -c 11:more disk
        mkdir -p tree/folder; echo mine > tree/folder/file; mkfs.ext4 -qF -d tree -E offset=20971520 disk 20M; cp disk old");
    sandbox.bytes("disk", DATA)
}

fn on_data(more: &str) -> String {
    format!("filesystems: [{{device: /dev/disk/by-partlabel/data, {more}}}]")
}

#[test]
fn what_a_config_would_reuse_is_spared_or_the_install_is_refused() {
    sandboxed(|sandbox| {
        let data = disk_with_ext4(sandbox);
        for (flag, device) in [
            ("-i", BOOT_DISK),
            ("-i", "/dev/sda"),
            ("--snippet", BOOT_DISK),
        ] {
            let config = storage(
                sandbox,
                &format!(
                    "disks: [{{device: {device}, {REMAKE}}}], {}",
                    on_data("format: ext4")
                ),
            );
            sandbox.sh(&format!(
                "cp old disk; glowplug install -d disk -f small {flag} {config}"
            ));
            assert!(sandbox.bytes("disk", DATA) == data, "{flag} {device}");
        }

        sandbox.sh("cp old disk");
        let disk = sandbox.attach("disk");
        let refused = |flags: &str, section: String, cause: &str| {
            assert_refused(
                sandbox,
                &disk,
                &format!("-f small {flags} {}", storage(sandbox, &section)),
                cause,
            );
        };
        refused(
            "-i",
            on_data("format: ext4"),
            "keep it with --keep-partition",
        );
        let smaller = REMAKE.replace("size_mib: 20", "size_mib: 10");
        refused(
            "-i",
            format!(
                "disks: [{{device: {BOOT_DISK}, {smaller}}}], {}",
                on_data("format: ext4")
            ),
            "too small for it",
        );
        refused(
            "--keep-partition data -i",
            on_data("format: xfs"),
            "would stop the first boot",
        );
        refused(
            "--keep-partition data -i",
            format!("disks: [{{device: {}, {smaller}}}]", disk.path),
            "size does not match",
        );
        refused(
            "-i",
            format!("disks: [{{device: {BOOT_DISK}, wipe_table: true}}]"),
            "from under the running system",
        );
        for flag in ["-i", "--snippet"] {
            let section = format!(
                "{}, directories: [{{path: /d/folder, overwrite: true}}]",
                on_data("format: ext4, path: /d")
            );
            refused(
                &format!("--keep-partition data {flag}"),
                section,
                "would wipe the kept partition data",
            );
        }

        // Where the old filesystem does not match, Ignition must not find it.
        let config = storage(
            sandbox,
            &format!(
                "disks: [{{device: {}, {REMAKE}}}], {}",
                disk.path,
                on_data("format: xfs")
            ),
        );
        sandbox.sh(&format!(
            "glowplug install -d {} -f small -i {config}",
            disk.path
        ));
        sandbox
            .run("blkid -p --offset 20M --size 20M disk")
            .exits(2);
    });
}

#[test]
fn the_boot_disks_name_is_replaced_by_names_that_flatcar_has() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let filesystem = format!(
            "{{device: {BOOT_DISK}-part10, format: xfs, path: /srv, with_mount_unit: true}}"
        );
        let config = storage(
            sandbox,
            &format!("disks: [{{device: {BOOT_DISK}, {REMAKE}}}], filesystems: [{filesystem}]"),
        );
        sandbox.sh(&format!(
            "truncate -s 80M disk; glowplug install -d disk -f small -i {config}"
        ));
        assert_eq!(layout(sandbox, "disk")[3], "data 20 20");
        let guid = sandbox.sh("sgdisk -i 10 disk | awk '/unique/ { print tolower($4) }'");
        let placed = sandbox.inside("disk", "OEM", "cat config.ign");
        assert!(
            placed.contains(&format!("What=/dev/disk/by-partuuid/{guid}"))
                && !placed.contains("boot"),
            "{placed}"
        );
        sandbox.sh(&format!(
            "ignition-validate {}",
            sandbox.write("placed.ign", placed)
        ));
    });
}

#[test]
fn a_kept_partition_is_protected_through_luks_and_raid_and_whatever_it_holds() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        sandbox.stand_in_for_stacks();
        let install = |flags: &str, section: &str| {
            let config = storage(sandbox, section);
            sandbox.run(&format!(
                "PATH=$PWD/stand-ins:$PATH glowplug install -d disk -f small {flags} {config}"
            ))
        };
        let put = |offset: u64, bytes: &[u8]| {
            std::fs::File::options()
                .write(true)
                .open(sandbox.path("disk"))
                .unwrap()
                .write_all_at(bytes, offset)
                .unwrap()
        };
        sandbox.sh(
            "dd if=/dev/zero of=disk bs=1M seek=20 count=20 conv=notrunc; mkfs.ext4 -qF -E offset=22020096 disk 18M",
        );
        let filesystem = |device: &str, wipe: bool| {
            format!("filesystems: [{{device: {device}, format: ext4, wipe_filesystem: {wipe}}}]")
        };
        for flag in [
            "--keep-partition data -i",
            "--keep-partition data --snippet",
        ] {
            put(DATA.start, &[0; 8]);
            install(flag, &on_data("format: ext4"))
                .refused_for("would wipe the kept partition data");
            put(DATA.start, b"LUKS\xba\xbe\0\x02");
            let luks =
                "luks: [{name: v, device: /dev/disk/by-partlabel/data, key_file: {inline: k}}]";
            install(
                flag,
                &format!("{luks}, {}", filesystem("/dev/mapper/v", true)),
            )
            .refused_for("would wipe the kept");
            install(
                flag,
                &format!("{luks}, {}", filesystem("/dev/mapper/v", false)),
            )
            .succeeds();
        }

        sandbox.sh("sgdisk -n 11:40M:+20M -c 11:more disk");
        put(DATA.start, &mirror_superblock("pair", 0, 20 << 20));
        put(DATA.end, &mirror_superblock("pair", 1, 20 << 20));
        let (before, keep) = (
            sandbox.bytes("disk", DATA),
            "--keep-partition data --keep-partition more",
        );
        let raid = |name: &str, wipe: bool| {
            let members = "/dev/disk/by-partlabel/data, /dev/disk/by-partlabel/more";
            format!(
                "raid: [{{name: {name}, level: raid1, devices: [{members}]}}], {}",
                filesystem(&format!("/dev/md/{name}"), wipe)
            )
        };
        let snippet = format!("{keep} --snippet");
        install(&snippet, &raid("pair", true)).refused_for("would wipe the kept");
        install(&snippet, &raid("other", false)).refused_for("whole or can be rebuilt");
        install(&snippet, &raid("pair", false).replace("ext4", "xfs")).refused_for("it holds ext4");
        install(&format!("{keep} -i"), &filesystem("/dev/md127", true))
            .refused_for("would wipe the kept");
        assert!(
            install(&snippet, &raid("pair", false))
                .succeeds()
                .stderr()
                .contains("Reuse:      the raid1 array")
        );
        assert!(
            sandbox.bytes("disk", DATA) == before
                && !sandbox.read("mapper.log").contains("--create")
        );
    });
}

#[test]
fn whatever_blkid_recognises_is_not_formatted_unasked() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let snippet = storage(
            sandbox,
            &format!(
                "filesystems: [{{device: {}, format: ext4}}]",
                sandbox.path("other").display()
            ),
        );
        for make in [
            "mkfs.minix -1 other",
            "mkfs.minix -3 other",
            "mkfs.bfs other",
            "mkfs.cramfs empty part; cat part 1<>other",
            "mkswap -p 16384 other",
            "mke2fs -qF -O journal_dev other",
            "veritysetup format small other",
            "echo k | cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 other; head -c 512 /dev/zero 1<>other",
        ] {
            sandbox.sh(&format!(
                "rm -f other; mkdir -p empty; truncate -s 40M other disk; {make}; blkid -p other"
            ));
            sandbox
                .run(&format!(
                    "glowplug install -d disk -f small --snippet {snippet}"
                ))
                .refused_for("does not match");
        }
    });
}

#[test]
fn inputs_and_other_runs_are_known_under_any_name() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        let disk = sandbox.attach("disk");
        let data = sandbox.partition(&disk.path, "data");
        sandbox.sh(&format!(
            "mkdir mnt; mount {} mnt; cp small mnt; echo '{}' > mnt/config",
            data.path,
            crate::support::CONFIG
        ));
        let install = format!("glowplug install -d {} --release-in-use", disk.path);
        sandbox
            .run(&format!("{install} -f mnt/small --keep-partition data"))
            .refused_for("the image itself");
        sandbox
            .run(&format!("{install} -f small -i mnt/config"))
            .refused_for("an input, mnt/config");
        sandbox.sh("umount mnt");
        drop(data);
        sandbox
            .run(&format!("glowplug install -d {} -f disk", disk.path))
            .refused_for("the image itself");

        // The first run waits for its config, with the file locked.
        sandbox.sh("mkfifo slow");
        let _first = sandbox.start("first", "glowplug install -d disk -f small -i slow");
        let _writer = std::fs::File::options()
            .write(true)
            .open(sandbox.path("slow"))
            .unwrap();
        assert_refused(sandbox, &disk, "-f small", "another glowplug");
    });
}

#[test]
fn another_install_is_cleared_under_the_same_guards() {
    sandboxed(|sandbox| {
        let data = disk_with_ext4(sandbox);
        sandbox.sh(
            "glowplug install -d disk -f small --keep-partition data --keep-partition more; truncate -s 80M target",
        );
        let (twin, target) = (sandbox.attach("disk"), sandbox.attach("target"));
        sandbox.show_only(&[&target, &twin]);
        let flags = "--clear-other-installs -f small";
        assert_refused(
            sandbox,
            &target,
            "--clear-other-installs -f disk",
            "the image itself",
        );
        let config = storage(sandbox, &on_data("format: ext4"));
        assert_refused(
            sandbox,
            &target,
            &format!("{flags} -i {config}"),
            "keep it with --keep-partition",
        );
        let wipe = format!("disks: [{{device: {}, wipe_table: true}}]", twin.path);
        for keep in ["--keep-partition data", "--keep-number 10"] {
            let flags = format!("{flags} {keep} -i {}", storage(sandbox, &wipe));
            assert_refused(sandbox, &target, &flags, "kept");
        }
        sandbox.sh(&format!(
            r"printf '\0\0\0\7version\0' | dd of={} bs=1 seek=$(((40 << 20) + 16404)) conv=fsync",
            twin.path
        ));
        assert_refused(sandbox, &target, flags, "holds ZFS data");
        sandbox.sh(&format!(
            "dd if=/dev/zero of={} bs=1M seek=40 count=1 conv=fsync",
            twin.path
        ));
        sandbox.sh(&format!(
            "echo bluestore block device | dd of={} bs=1M seek=40 conv=fsync",
            twin.path
        ));
        assert_refused(sandbox, &target, flags, "holds Ceph data");
        sandbox.sh(&format!(
            "glowplug install -d {} {flags} --erase-data --keep-partition data",
            target.path
        ));
        assert_eq!(layout(sandbox, "disk"), ["data 20 20"]);
        assert!(sandbox.bytes("disk", DATA) == data);
        sandbox.sh("umount /sys/block");
    });
}

#[test]
fn a_table_with_one_good_copy_is_a_table() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let keep = "glowplug install -d disk -f small --if-installed keep";
        for made_by in ["glowplug install -d disk -f small", "cat small 1<>disk"] {
            for damage in ["seek=1 count=1", "seek=2 count=1", "count=2"] {
                sandbox.sh(&format!(
                    "rm -f disk; truncate -s 80M disk; {made_by}; dd if=/dev/zero of=disk conv=notrunc {damage}"
                ));
                sandbox
                    .run(keep)
                    .refused_for("its partition table is damaged");
                assert!(
                    sandbox
                        .sh("glowplug install -d disk -f small -y")
                        .contains("its partition 9 ROOT")
                );
            }
        }
        // An image's own backup, in the middle of the disk, goes with the rest.
        sandbox.sh("cp small large; truncate -s 40M large; sgdisk -e large; cat large 1<>disk; glowplug install -d disk -f small");
        assert_eq!(sandbox.bytes("disk", (40 << 20) - 512..40 << 20), [0; 512]);

        let restore = || drop(sandbox.sh("rm disk; truncate -s 80M disk"));
        let heal = || {
            assert_eq!(
                sandbox
                    .sh(&format!("{keep} >&2; sgdisk -v disk 2>&1 | grep -ci -e 'no problems' -e caution -e warning")),
                "1"
            )
        };
        assert!(crate::interruption::kill_at_each(sandbox, "fsync", keep, restore, heal) >= 6);
    });
}

#[test]
fn after_a_failure_the_kernel_has_no_old_partitions() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        let disk = sandbox.attach("--partscan disk");
        sandbox.sh(&format!("addpart {} 10 40960 40960 || true", disk.path));
        let failing = "strace -f -o /dev/null -e trace=fallocate,pwrite64 -e inject=fallocate,pwrite64:error=EIO:when=3+";
        sandbox
            .run(&format!(
                "{failing} glowplug install -d {} -f small",
                disk.path
            ))
            .exits(1);
        sandbox
            .run(&format!("ls /sys/block/{0}/{0}p10", &disk.path[5..]))
            .exits(2);
    });
}

#[test]
fn a_limit_on_memory_is_named_before_the_first_write() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        sandbox.sh("xz --lzma2=preset=0,dict=192MiB < small > over.xz; zstd -q --long=28 < small > over.zst
            xz --lzma2=preset=0,dict=64MiB < small > large.xz; bzip2 < small > small.bz2");
        sandbox
            .run("glowplug install -d disk -f over.xz")
            .refused_for("xz dictionary is over the limit of 128.0 MiB");
        sandbox
            .run("glowplug install -d disk -f over.zst")
            .refused_for("zstd window is over the limit of 128.0 MiB");
        sandbox
            .run("ulimit -d 90000; glowplug install -d disk -f large.xz")
            .refused_for("what free memory allows");
        let statuses = [12, 24, 36, 48, 60, 72, 96, 200].map(|mib| {
            let ran = sandbox.run(&format!(
                "cp old disk; ulimit -d {}; glowplug install -d disk -f small.bz2",
                mib << 10
            ));
            if ran.output.status.success() {
                0
            } else {
                ran.refused_for("of memory is free")
                    .output
                    .status
                    .code()
                    .unwrap()
            }
        });
        assert_eq!((statuses[0], statuses[7]), (2, 0));
    });
}

#[test]
fn what_a_config_refers_to_is_reused_on_every_run_even_unseen() {
    sandboxed(|sandbox| {
        let data = disk_with_ext4(sandbox);
        let child = storage(
            sandbox,
            &format!(
                "disks: [{{device: /dev/sda, {REMAKE}}}], {}",
                on_data("format: ext4")
            ),
        );
        sandbox.sh(&format!(
            "mkdir www; glowplug translate {child} > www/child"
        ));
        let server = crate::support::http::Server::mirror(&sandbox.path("www"), |_| None);
        for name in ["child", "child", "absent"] {
            let merge = format!(
                "ignition: {{config: {{merge: [{{source: '{}/{name}'}}]}}}}",
                server.url.trim_end_matches('/')
            );
            sandbox.write(
                "parent.bu",
                format!("variant: flatcar\nversion: 1.0.0\n{merge}"),
            );
            let log = sandbox
                .run("glowplug install -d disk -f small -i parent.bu")
                .succeeds()
                .stderr();
            assert_eq!(log.contains("Leave:      ext4"), name == "child", "{log}");
            assert!(sandbox.bytes("disk", DATA) == data, "{name}");
            sandbox.sh("sgdisk -n 11:22M:+1M disk");
        }
    });
}

#[test]
fn the_first_boot_is_held_to_what_ignition_would_really_do() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        let install = |flags: &str, section: &str| {
            sandbox.run(&format!(
                "glowplug install -y -f small {flags} {}",
                storage(sandbox, section)
            ))
        };
        let (keep, mounted) = (
            "-d disk --keep-partition data -i",
            on_data("format: ext4, path: /var/d"),
        );
        for node in [
            "directories: [{path: /var",
            "links: [{target: a, path: /var/d/folder",
        ] {
            install(keep, &format!("{mounted}, {node}, overwrite: true}}]"))
                .refused_for("would wipe the kept");
        }
        install(
            keep,
            &format!(
                "{mounted}, links: [{{target: a, path: /var/d/folder/file, overwrite: true}}]"
            ),
        )
        .succeeds();

        let change =
            |entry: &str| format!("disks: [{{device: {BOOT_DISK}, partitions: [{{{entry}}}]}}]");
        let smaller_root = change("number: 9, size_mib: 1, resize: true");
        for section in [
            &smaller_root,
            &change("number: 3, should_exist: false, wipe_partition_entry: true"),
        ] {
            install("-d disk -i", section).refused_for("the image's partition");
        }
        let new_root = "filesystems: [{device: /dev/disk/by-partlabel/ROOT, format: xfs, label: ROOT, wipe_filesystem: true}]";
        install("-d disk -i", &format!("{smaller_root}, {new_root}")).succeeds();

        // Here the partitions are on a second disk.
        sandbox.sh("truncate -s 80M first");
        let second = sandbox.path("disk").display().to_string();
        let format_whole = format!("filesystems: [{{device: {second}, format: ext4}}]");
        install("-d first -i", &format_whole).succeeds();
        install("-d first --keep-partition data -i", &format_whole)
            .refused_for("would wipe the kept");
        let wipe_table = format!("disks: [{{device: {second}, wipe_table: true}}]");
        install("-d first --keep-partition Data --snippet", &wipe_table)
            .refused_for("differs only in case");
    });
}

#[test]
fn half_a_mirror_is_kept_and_an_unlisted_member_is_found() {
    sandboxed(|sandbox| {
        disk_with_ext4(sandbox);
        sandbox.stand_in_for_stacks();
        let put = |name: &str, offset: u64, role: u8| {
            let file = std::fs::File::options()
                .write(true)
                .open(sandbox.path(name))
                .unwrap();
            file.write_all_at(&mirror_superblock("pair", role, 20 << 20), offset)
                .unwrap();
        };
        let members = format!(
            "/dev/disk/by-partlabel/data, {}",
            sandbox.path("other").display()
        );
        let raid = format!("raid: [{{name: pair, level: raid1, devices: [{members}]}}]");
        let snippet = storage(
            sandbox,
            &format!("disks: [{{device: {BOOT_DISK}, {REMAKE}}}], {raid}"),
        );
        let install = format!(
            "PATH=$PWD/stand-ins:$PATH glowplug install -d disk -f small --snippet {snippet}"
        );
        sandbox.sh("truncate -s 20M other");
        put("disk", DATA.start, 0);
        let plan = sandbox.sh(&format!("{install} -y"));
        assert!(
            plan.contains("Reuse:      the raid1 array") && plan.contains("Rebuild:"),
            "{plan}"
        );
        sandbox.sh("mkfs.ext4 -q other");
        sandbox.run(&install).refused_for("whole or can be rebuilt");
        sandbox.sh("rm other; truncate -s 20M other");
        put("other", 0, 1);
        sandbox.sh("sgdisk -d 10 disk");
        assert!(
            sandbox
                .run(&install)
                .succeeds()
                .stderr()
                .contains("Reuse:      the raid1 array")
        );
    });
}

#[test]
fn what_would_fail_or_destroy_only_later_is_refused_now() {
    sandboxed(|sandbox| {
        let data = disk_with_ext4(sandbox);
        let install = |flags: &str, section: &str| {
            sandbox.run(&format!(
                "glowplug install -d disk -f small {flags} {}",
                storage(sandbox, section)
            ))
        };
        let on_more = |settings: &str| {
            let entry = "{number: 11, label: more, start_mib: 40, size_mib: 20}";
            format!(
                "disks: [{{device: {BOOT_DISK}, partitions: [{entry}]}}], filesystems: [{{device: {BOOT_DISK}-part11, {settings}}}]"
            )
        };
        for (settings, cause) in [
            ("format: xfs", "mkfs refuses"),
            ("format: ext4, options: [--bogus]", "mkfs refuses"),
            ("format: btrfs", "needs 109 MiB"),
            (
                "format: vfat, uuid: 7130c94a-213a-4e5a-8e26-6cce9662f132",
                "uuid is not valid",
            ),
            (
                "format: ext4, options: [-J, device=/dev/disk/by-partlabel/data]",
                "would wipe the kept",
            ),
        ] {
            install("--keep-partition data --snippet", &on_more(settings)).refused_for(cause);
        }
        install("-i", &on_more("format: ext4, uuid: nope")).refused_for("uuid is not valid");
        let file = "files: [{path: /d/folder/file, contents: {inline: a}}]";
        install(
            "--keep-partition data -i",
            &format!("{}, {file}", on_data("format: ext4, path: /d")),
        )
        .refused_for("already exists");
        let usr = "filesystems: [{device: /dev/disk/by-partlabel/USR-A, format: ext4, wipe_filesystem: true}]";
        install("-i", usr).refused_for("it wipes the image's partition");
        let spec_1 = r#"{"ignitionVersion":1,"storage":{"filesystems":[{"device":"/dev/sda10","format":"ext4","create":{"force":true}}]}}"#;
        let keep = "glowplug install -d disk -f small --keep-partition data";
        sandbox
            .run(&format!("{keep} -i {}", sandbox.write("1.ign", spec_1)))
            .refused_for("spec 1");
        let large = format!(
            "files: [{{path: /a, contents: {{inline: {}}}}}]",
            "a".repeat(15 << 20)
        );
        sandbox
            .run(&format!(
                "ulimit -d 30000; {keep} -i {}",
                storage(sandbox, &large)
            ))
            .refused_for("out of memory");
        sandbox.sh(
            "cmp old disk; truncate -s 100M disk; dd if=/dev/zero of=disk count=34 conv=notrunc",
        );
        sandbox
            .run(keep)
            .refused_for("only a backup table in mid-disk");

        sandbox.sh("cp old disk");
        install("-i", &format!("disks: [{{device: /dev/sda, {REMAKE}}}]")).succeeds();
        assert!(sandbox.bytes("disk", DATA) == data);
    });
}
