//! Kills at every step of an install and of a renewal, by strace's fault injection.

use crate::install::mirror;
use crate::support::{Sandbox, sandboxed};

/// Runs `command` to be killed at its first call of `syscall`, then at its second, and so on until
/// it finishes. Returns how many kills there were.
pub fn kill_at_each(
    sandbox: &Sandbox,
    syscall: &str,
    command: &str,
    mut before: impl FnMut(),
    mut after: impl FnMut(),
) -> usize {
    let is_killed = |&nth: &usize| {
        before();
        let ran = sandbox.run(&format!(
            "strace -f -o /dev/null -e trace={syscall} -e inject={syscall}:signal=KILL:when={nth} {command} || exit $?"
        ));
        after();
        !ran.output.status.success() && ran.exits(128 + 9).stdout().is_empty()
    };
    (1..200).take_while(is_killed).count()
}

#[test]
fn a_killed_install_leaves_the_old_system_no_table_or_the_whole_new_one() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("old");

        let install = format!("glowplug install -d disk {release} -i config.ign");
        let mut seen = std::collections::BTreeSet::new();
        for syscall in ["pwrite64", "fsync"] {
            let restore = || drop(sandbox.sh("cp old disk"));
            let judge = || {
                seen.insert(sandbox.outcome());
                sandbox.sh(&install);
                sandbox.assert_installed_with_config("disk");
            };
            assert!(kill_at_each(sandbox, syscall, &install, restore, judge) >= 8);
        }
        assert_eq!(seen.len(), 3);
        assert_eq!(sandbox.sh("losetup -j disk"), "");
    });
}

#[test]
fn a_killed_renewal_leaves_matching_pairs_even_over_the_scripts_plain_files() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        sandbox.sh("cp -a root linked; cp -rL --preserve=mode root plain; rm -r plain/etc/kubernetes/ssl/.[nk]*");
        for start in ["linked", "plain"] {
            let restore = || drop(sandbox.sh(&format!("rm -r root; cp -a {start} root")));
            let judge = || {
                assert_eq!(
                    sandbox.node("--dry-run").succeeds().stdout(),
                    "up to date\n"
                )
            };
            assert!(
                kill_at_each(
                    sandbox,
                    "fsync",
                    "glowplug node --config node.yaml --root root --force",
                    restore,
                    judge
                ) >= 5
            );
            assert_eq!(sandbox.sh("ls -A root/etc/kubernetes/ssl | wc -l"), "9");
        }
    });
}
