//! Installs that start the new system with no second pass through the firmware.

use crate::machine::{DISK, NIC};
use crate::site::reporting;
use crate::support::{Sandbox, sandboxed};

/// What the stand-ins' own GRUB configs add, and the real systems do not need.
const STAND_IN_ARGUMENTS: [&str; 7] = [
    "console=ttyS0",
    "loglevel=4",
    "cryptomgr.notests",
    "systemd.journald.forward_to_console=1",
    "systemd.firstboot=0",
    "systemd.mask=systemd-binfmt.service",
    "systemd.default_timeout_start_sec=600",
];
pub const REPORT: &str = "echo runs=$(wc -l < /var/config-runs) $(cat /proc/cmdline); sync";

impl Sandbox {
    /// Installs, and returns the reports of the boot by kexec and of the next one. Ignition must run in
    /// the first only.
    pub fn boots_twice_after_kexec(&self, arguments: &str) -> [String; 2] {
        let hardware = format!("-m 1536 {DISK} {NIC}");
        let more = STAND_IN_ARGUMENTS.map(|argument| format!("glowplug.kernel-arg={argument}"));
        let arguments = format!("glowplug.after=kexec {arguments} {}", more.join(" "));
        // This machine goes off if it reboots.
        let mut machine = self.boot_installer(&hardware, &arguments);
        machine.expect("starting the new system by kexec");
        let first = machine.expect("]: REPORT ");
        drop(machine);
        let second = self.power_on(&hardware).expect("]: REPORT ");
        assert!(
            first.contains("runs=1 ") && second.contains("runs=1 "),
            "{first}\n{second}"
        );
        assert!(
            second.contains("BOOT_IMAGE") && !second.contains("firstboot "),
            "{second}"
        );
        [first, second]
    }
}

pub fn counting_config() -> serde_json::Value {
    let mut config = reporting(REPORT);
    let counter =
        serde_json::json!({"path": "/var/config-runs", "append": [{"source": "data:,run%0A"}]});
    config["storage"]["files"]
        .as_array_mut()
        .unwrap()
        .push(counter);
    config
}

const FLATCAR: &str = "glowplug.disk=/dev/vda glowplug.base-url=http://10.0.2.2:8080 glowplug.ignition=http://10.0.2.2:8080/config.ign";

#[test]
fn flatcar_runs_ignition_once_and_then_boots_through_grub() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_stand_in(&counting_config());
        let [first, second] = sandbox.boots_twice_after_kexec(&format!(
            "{FLATCAR} glowplug.kernel-arg=rw glowplug.first-boot-arg=ignition.firstboot glowplug.first-boot-arg=ignition.platform.id=metal"
        ));
        assert!(
            first.contains("mount.usr=PARTUUID=")
                && first.contains(" flatcar.first_boot=detected "),
            "{first}"
        );
        assert!(!second.contains("first_boot"), "{second}");
    });
}

#[test]
fn a_kernel_that_cannot_be_loaded_leads_to_a_reboot() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        // This release's kernel is only noise.
        let arguments = format!("glowplug.after=kexec {FLATCAR}");
        let console = sandbox
            .boot_installer(&format!("-m 512 {DISK} {NIC}"), &arguments)
            .installs();
        assert!(
            console.contains("kexec is not possible") && console.contains("glowplug: rebooting"),
            "{console}"
        );
    });
}
