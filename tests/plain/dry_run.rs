//! `glowplug install --dry-run` onto image files: the plan, and the guards that refuse one.
//! Only root may place a config, even in a dry run, so tests/e2e has the plans that do.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::configs::BUTANE;
use crate::support::{CONFIG, Ran, Sandbox, in_folder};

const MIB: u64 = 1 << 20;

/// A file of `size` MiB with a GPT. Each partition has a label, and a start and a length in MiB.
fn disk(sandbox: &Sandbox, name: &str, size: u64, partitions: &[(&str, u64, u64)]) -> File {
    let path = sandbox.write(name, "");
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    file.set_len(size * MIB).unwrap();
    gpt::mbr::ProtectiveMBR::with_lb_size((size * MIB / 512 - 1) as u32)
        .overwrite_lba0(&mut file)
        .unwrap();
    let config = gpt::GptConfig::new().writable(true);
    let mut table = config.create_from_device(file, None).unwrap();
    for (number, (label, start, length)) in (1..).zip(partitions) {
        let [first, sectors] = [start, length].map(|amount| amount * MIB / 512);
        let kind = gpt::partition_types::LINUX_FS;
        table
            .add_partition_at(label, number, first, sectors, kind, 0)
            .unwrap();
    }
    table.write().unwrap()
}

fn with_image(test: impl FnOnce(&Sandbox)) {
    in_folder(|sandbox| {
        disk(sandbox, "image", 8, &[("OEM", 1, 2), ("ROOT", 3, 4)]);
        sandbox.write("config.ign", CONFIG);
        test(sandbox);
    });
}

/// Whatever the outcome, the disk must be as it was.
fn dry_run(sandbox: &Sandbox, flags: &str) -> Ran {
    let contents = || std::fs::read(sandbox.path("disk")).unwrap();
    let before = contents();
    let ran = sandbox.run(&format!("glowplug install -y -f image -d disk {flags}"));
    assert!(contents() == before, "{flags}");
    ran
}

#[test]
fn the_plan_names_what_is_erased_and_what_is_written() {
    with_image(|sandbox| {
        disk(sandbox, "disk", 32, &[("OLD", 1, 20)]);
        let plan = dry_run(sandbox, "").succeeds().stdout();
        for line in ["which holds GPT", "1 OEM (2.0 MiB)", "2 ROOT (4.0 MiB)"] {
            assert!(plan.contains(line), "{line} in {plan}");
        }
    });
}

#[test]
fn what_cannot_be_installed_is_refused() {
    with_image(|sandbox| {
        disk(sandbox, "disk", 7, &[]);
        dry_run(sandbox, "").refused_for("too small");
        disk(sandbox, "disk", 32, &[]);
        dry_run(sandbox, "-f disk").refused_for("the image itself");
        dry_run(sandbox, "-f config.ign").refused_for("no GPT");
        sandbox.write("page", "404 page not found\n");
        dry_run(sandbox, "-i page").refused_for("404 page");
        disk(sandbox, "image", 8, &[("ROOT", 3, 4)]);
        dry_run(sandbox, "-i config.ign").refused_for("no OEM partition");
    });
}

#[test]
fn a_partition_is_kept_only_where_the_image_leaves_it_alone() {
    with_image(|sandbox| {
        disk(sandbox, "disk", 32, &[("data", 4, 8)]);
        dry_run(sandbox, "--keep-partition data").refused_for("data");
        disk(sandbox, "disk", 32, &[("data", 20, 8)]);
        let plan = dry_run(sandbox, "--keep-partition data")
            .succeeds()
            .stdout();
        assert!(plan.contains("data (8.0 MiB)"), "{plan}");
    });
}

#[test]
fn a_config_may_not_wipe_a_kept_partition() {
    with_image(|sandbox| {
        disk(sandbox, "disk", 32, &[("data", 20, 8)])
            .write_all_at(b"precious", 20 * MIB)
            .unwrap();
        let wipe = "{device: /dev/disk/by-partlabel/data, format: ext4, wipe_filesystem: true}";
        sandbox.write(
            "wipe.bu",
            format!("{BUTANE}storage: {{filesystems: [{wipe}]}}"),
        );
        dry_run(sandbox, "--keep-partition data").succeeds();
        dry_run(sandbox, "--keep-partition data -i wipe.bu")
            .refused_for("would wipe the kept partition data");
    });
}

#[test]
fn a_snippet_may_embed_butane_and_the_installed_config_may_not() {
    with_image(|sandbox| {
        disk(sandbox, "disk", 32, &[]);
        let header = "variant: flatcar\nversion: 1.0.0\n";
        let child = format!(
            "{header}storage: {{disks: [{{device: /dev/disk/by-id/coreos-boot-disk, \
             partitions: [{{label: childs, start_mib: 20}}]}}]}}"
        );
        let parent = format!("{header}ignition: {{config: {{merge: [{{inline: {child:?}}}]}}}}");
        sandbox.write("parent.bu", parent);
        let plan = dry_run(sandbox, "--snippet parent.bu").succeeds().stdout();
        assert!(plan.contains("childs"), "{plan}");
        dry_run(sandbox, "-i parent.bu").refused_for("Butane must be translated");
        let translated = sandbox.run("glowplug translate parent.bu");
        translated.refused_for("Butane must be translated");
    });
}
