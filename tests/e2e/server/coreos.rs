//! A cluster with both Flatcar and Fedora CoreOS machines.

use super::*;
use crate::support::release::COREOS_VERSION;
use crate::support::{eventually, sandboxed};

#[test]
fn a_machine_installs_fedora_coreos_from_the_servers_cache_and_is_heard() {
    sandboxed(|sandbox| {
        sandbox.lay_out_coreos();
        sandbox.make_boot_folder("pxe", "x86_64");
        list(sandbox, 2, "cached_install: true");
        sandbox.sh("sed -i 's/name: w1,/& os: fedora-coreos,/' cluster.yaml");
        let _server = sandbox.start_server("--pxe pxe --base-url mirror --key key.asc");
        assert!(boot_script(&mac(1)).contains(" ignition.config.url=http://192.0.2.1:8080/"));
        assert!(boot_script(&mac(2)).contains(" flatcar.config.url="));
        let config = |number, query| {
            plain(
                &format!("/ignition?mac={}{query}", mac(number)),
                &Value::Null,
            )
            .1
        };
        has(&config(1, ""), "--os%20fedora-coreos");
        has(&config(1, "&os=installed"), "zincati");

        // This mirror lacks Flatcar, which must not hold up the other operating system.
        let install = format!(
            "glowplug install --os fedora-coreos -d disk -k key.asc -b 127.0.0.1:8080/assets/fedora-coreos \
            -i 'http://127.0.0.1:8080/ignition?mac={0}&os=installed' --report 'http://127.0.0.1:8080/report?mac={0}'",
            mac(1)
        );
        assert!(sandbox.sh(&install).contains(COREOS_VERSION));
        eventually("the report", || {
            boot_script(&mac(1))
                .contains("booting from the disk")
                .then_some(())
        });
    });
}
