//! What is to be kept survives a mistaken keep, a failed install, and damage.

use crate::interruption::kill_at_each;
use crate::snippets::storage;
use crate::support::sandboxed;

const INSTALL: &str = "glowplug install -d disk -f small";
const BLANK: &str = "rm -f disk; truncate -s 80M disk";

#[test]
fn a_keep_that_matches_nothing_erases_only_the_systems_partitions() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        // A blank disk, and then one that holds only the system.
        sandbox.sh(&format!(
            "{BLANK}; for _ in 1 2; do {INSTALL} --keep-partition data --keep-number 20; done"
        ));

        sandbox
            .sh("sgdisk -n 10:50M:+4M -c 10:store -n 11:60M:+4M -c 11:logs disk; cp disk before");
        for keep in [
            "--keep-partition data",
            "--keep-number 20",
            "--keep-number 12-",
        ] {
            sandbox
                .run(&format!("{INSTALL} --keep-partition logs {keep}"))
                .refused_for("would wipe partition 10 store")
                .refused_for(&format!("{keep} matches no partition"));
        }
        let other = sandbox.write("other", "");
        sandbox.sh("truncate -s 20M other; sgdisk -n 1:0:0 -c 1:ROOT other");
        let wipe = storage(
            sandbox,
            &format!("disks: [{{device: {other}, wipe_table: true}}]"),
        );
        let all_kept = format!("{INSTALL} --keep-number 10- --keep-partition data");
        sandbox
            .run(&format!("{all_kept} --snippet {wipe}"))
            .refused_for("would wipe partition 1 ROOT");
        sandbox.sh(&format!("cmp disk before; {all_kept}"));
    });
}

#[test]
fn a_retry_keeps_by_the_numbers_that_the_first_try_saw() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        // The image has a partition 9, and none with the number 8.
        sandbox.sh("truncate -s 80M old; sgdisk -n 8:50M:+4M -c 8:store -n 9:60M:+4M -c 9:logs old
            echo precious | dd of=old bs=1M seek=60 conv=notrunc; head -c -2000 <(gzip -1 < small) > cut");
        let install = format!("{INSTALL} --keep-number 8-9 --verify-first never");
        let assert_kept = || {
            assert_eq!(sandbox.bytes("disk", 60 << 20..(60 << 20) + 8), b"precious");
            assert!(
                sandbox
                    .partitions("disk")
                    .iter()
                    .any(|(label, _)| label == "logs")
            );
        };
        sandbox
            .run(&format!("cp old disk; {install} -f cut"))
            .exits(1);
        sandbox.sh(&install);
        assert_kept();

        // Once the new table is written the number is the image's, and the retry is refused.
        let retry = || {
            sandbox.run(&install);
            assert_kept();
        };
        assert!(
            kill_at_each(
                sandbox,
                "fsync",
                &install,
                || drop(sandbox.sh("cp old disk")),
                retry
            ) >= 8
        );
    });
}

#[test]
fn a_damaged_install_is_replaced_only_on_request() {
    sandboxed(|sandbox| {
        sandbox.small_image();
        let keep = format!("{INSTALL} --if-installed keep");
        let sector_of = |wanted: &str| {
            let mut partitions = sandbox.partitions("small").into_iter();
            partitions
                .find(|(label, _)| label == wanted)
                .unwrap()
                .1
                .start
                / 512
        };
        for (damage, has_record) in [
            (format!("seek={} count=8", sector_of("ROOT")), true),
            (format!("seek={} count=256", sector_of("OEM")), false),
            ("seek=1 count=1".to_owned(), true),
        ] {
            sandbox.sh(&format!(
                "{BLANK}; {INSTALL} --install-id one; dd if=/dev/zero of=disk conv=notrunc {damage}; cp disk before"
            ));
            let same_id = if has_record {
                "--install-id one --replace-damaged"
            } else {
                "--install-id one"
            };
            for flags in ["", same_id] {
                sandbox
                    .run(&format!("{keep} {flags}"))
                    .refused_for("may hold a finished install");
            }
            let done = sandbox.sh(&format!(
                "cmp disk before; {keep} --install-id two --replace-damaged"
            ));
            assert!(done.starts_with("Success"), "{damage}: {done}");
        }

        // A plain copy of the image that stopped before ROOT was never an install.
        let done = sandbox.sh(&format!(
            "{BLANK}; dd if=small of=disk conv=notrunc count={}; {keep}",
            sector_of("ROOT")
        ));
        assert!(done.starts_with("Success"), "{done}");
    });
}
