//! Which of a machine's disks is erased. Loop devices stand in for them, and the host's are hidden.

use crate::support::disk::Loop;
use crate::support::{Sandbox, sandboxed};

const INSTALL: &str = "glowplug install -f small";
const REINSTALL: &str = "glowplug install -f small --if-installed keep --install-id new";

fn blank_disks<const COUNT: usize>(sandbox: &Sandbox) -> [Loop<'_>; COUNT] {
    sandbox.small_image();
    let disks = std::array::from_fn(|index| {
        sandbox.sh(&format!("truncate -s {}M disk{index}", 80 + index));
        sandbox.attach(&format!("disk{index}"))
    });
    sandbox.show_as_hardware(&disks.each_ref());
    disks
}

#[test]
fn auto_takes_the_only_disk() {
    sandboxed(|sandbox| {
        let [only] = blank_disks(sandbox);
        assert!(
            sandbox
                .sh(&format!("{INSTALL} -d auto"))
                .ends_with(&only.path)
        );
    });
}

#[test]
fn among_several_disks_auto_follows_the_install_even_if_it_is_damaged_or_unfinished() {
    sandboxed(|sandbox| {
        let [data, system] = blank_disks(sandbox);
        data.sh("mkfs.ext4 -q");
        let writes = data.writes();
        let auto = format!("{INSTALL} -d auto");
        sandbox
            .run(&auto)
            .refused_for(&format!("path={0}  is {0}", data.path))
            .refused_for(&format!("path={0}  is {0}", system.path));

        sandbox.sh(&format!(
            "{INSTALL} -d path={}; head -c -2000 <(gzip -1 < small) > cut",
            system.path
        ));
        for mishap in [
            "true".to_owned(),
            format!("dd if=/dev/zero of={} count=2 conv=fsync", system.path),
            format!("{auto} -f cut --verify-first never || test $? = 1"),
        ] {
            sandbox.sh(&mishap);
            assert!(sandbox.sh(&auto).ends_with(&system.path), "{mishap}");
        }
        assert_eq!(data.writes(), writes);
    });
}

#[test]
fn auto_leaves_the_roots_mirror_out() {
    sandboxed(|sandbox| {
        let [mirror, system] = blank_disks(sandbox);
        sandbox.write("config.ign", crate::support::CONFIG);
        let done = sandbox.sh(&format!(
            "{INSTALL} -d auto -i config.ign --root-mirror {}",
            mirror.path
        ));
        assert!(done.ends_with(&system.path), "{done}");
    });
}

#[test]
fn a_kernel_name_erases_no_data_while_the_install_is_on_another_disk() {
    sandboxed(|sandbox| {
        let [data, system] = blank_disks(sandbox);
        system.sh(&format!("{INSTALL} --install-id old -d"));
        data.sh("mkfs.ext4 -q -L photos");
        let writes = data.writes();
        for command in [
            INSTALL,
            &format!("{REINSTALL} --clear-other-installs --erase-data"),
        ] {
            for name in [data.path.clone(), format!("path={}", data.path)] {
                sandbox
                    .run(&format!("{command} -d {name}"))
                    .refused_for("holds ext4 labelled photos; the old install is on");
            }
        }
        assert_eq!(data.writes(), writes);
        sandbox.sh(&format!(
            "{REINSTALL} --clear-other-installs -d transport=loop,smallest"
        ));
    });
}

#[test]
fn an_install_boot_makes_no_second_flatcar() {
    sandboxed(|sandbox| {
        let [blank, system] = blank_disks(sandbox);
        system.sh(&format!("{INSTALL} --install-id old -d"));
        let writes = blank.writes();
        let run = |command: &str| sandbox.run(&format!("{command} -d {}", blank.path));
        run(REINSTALL).refused_for("has Flatcar's labels too");
        run(&format!("{INSTALL} --first-install")).refused_for("holds an install; a first install");
        run(&format!("{INSTALL} -y")).succeeds();
        // As in Flatcar's own PXE image.
        sandbox.sh("echo flatcar.config.url=http://m/ignition > cmdline; mount --bind cmdline /proc/cmdline");
        run(INSTALL).refused_for("has Flatcar's labels too");
        assert_eq!(blank.writes(), writes);
        run(&format!("{REINSTALL} --clear-other-installs")).succeeds();
    });
}
