//! `glowplug iso`, as a CD and as a stick.

use crate::machine::{DISK, DISK_AFTER_MEDIUM, FROM_MIRROR, HOST, NIC, UEFI, built};
use crate::site::{get, reporting};
use crate::support::{Sandbox, sandboxed};

impl Sandbox {
    /// Makes `medium`, from the boot folder `pxe`.
    pub fn make_iso(&self, arguments: &str, flags: &str) {
        self.sh(&format!(
            "test -e pxe || cp -rs {} pxe
            glowplug iso -o medium --pxe pxe --kernel-arg 'console=ttyS0 quiet cryptomgr.notests {arguments}' {flags}",
            built("PXE").display()
        ));
    }
}

pub const CD: &str =
    "-drive file=medium,format=raw,if=none,id=cd,media=cdrom -device ide-cd,drive=cd,bootindex=0";
const STICK: &str = "-drive file=medium,format=raw,if=none,id=stick -device qemu-xhci -device usb-storage,drive=stick,bootindex=0";

#[test]
fn a_cd_installs_once_under_bios() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_stand_in(&reporting(&get(&format!("{HOST}:8080/hello"))));
        sandbox.make_iso(&format!("{FROM_MIRROR} glowplug.disk=/dev/vda"), "");
        let hardware = format!("-m 768 {DISK} {NIC}");
        sandbox
            .power_on(&format!("-no-reboot {hardware} {CD}"))
            .installs();
        // The same image boots a BIOS as a stick too.
        let written = sandbox.sh("stat -c %y disk");
        let mut machine = sandbox.power_on(&format!("{hardware} {STICK}"));
        machine.expect("Kept the finished install");
        machine.expect("glowplug: stopped;");
        drop(machine);
        assert_eq!(sandbox.sh("stat -c %y disk"), written);
        assert_eq!(sandbox.power_on(&hardware).expect("]: REPORT "), "hello");
    });
}

#[test]
fn a_stick_installs_what_it_holds_with_no_network_under_uefi_and_spares_itself() {
    sandboxed(|sandbox| {
        let script = format!(
            "{}; echo; ip -br -4 address show up | grep -o 10.0.2.77",
            get(&format!("{HOST}:8080/hello"))
        );
        let _mirror = sandbox.serve_stand_in(&reporting(&script));
        let make = |disk: &str| {
            let image = "flatcar_production_image.bin.bz2";
            sandbox.make_iso(
                &format!("glowplug.image=/embedded/{image} glowplug.ignition=/embedded/config.ign {disk} ip=10.0.2.77::{HOST}:24:::none"),
                &format!("--embed mirror/current/{image} --embed mirror/config.ign"),
            );
            // It is the smallest that -s would take.
            sandbox.sh("truncate -s 11G medium; truncate -s 12G disk; stat -c %y medium")
        };
        let unplugged = NIC.replace("user", "hubport,hubid=0");
        let offline = format!("-no-reboot -m 384 {UEFI} {DISK} {STICK} {unplugged}");
        make("glowplug.disk=/dev/sda glowplug.release-in-use");
        sandbox
            .power_on(&offline)
            .stops_with("this machine booted from it");

        let made = make("glowplug.smallest");
        let console = sandbox.power_on(&offline).installs();
        assert!(
            console.contains("Signed by:  ") && !console.contains("nobody"),
            "{console}"
        );
        let mut machine =
            sandbox.power_on(&format!("-m 768 {UEFI} {DISK_AFTER_MEDIUM} {STICK} {NIC}"));
        machine.expect("Kept the finished install on /dev/vda");
        assert_eq!(machine.expect("]: REPORT "), "hello 10.0.2.77");
        assert_eq!(sandbox.sh("stat -c %y medium"), made);
    });
}
