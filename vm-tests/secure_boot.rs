//! OVMF with Microsoft's keys.

use crate::machine::{DISK, FROM_MIRROR, NIC};
use crate::media::CD;
use crate::site::ROUTER;
use crate::support::{Sandbox, eventually, sandboxed};

const REFUSAL: &str = "Secure Boot is on, and would refuse the installed system: Flatcar's shim";

fn firmware(sandbox: &Sandbox) -> &'static str {
    sandbox.sh("cp /usr/share/OVMF/OVMF_VARS_4M.ms.fd vars.fd");
    "-no-reboot -m 512 -machine q35,smm=on -global driver=cfi.pflash01,property=secure,value=on \
     -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.ms.fd -drive if=pflash,format=raw,file=vars.fd"
}

#[test]
fn the_iso_starts_only_with_a_signed_kernel_and_installs_flatcar_only_when_told_to() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let hardware = format!("{} {DISK} {NIC} {CD}", firmware(sandbox));
        let (arguments, blank) = (
            format!("{FROM_MIRROR} glowplug.disk=/dev/vda"),
            sandbox.sh("stat -c %y disk"),
        );
        sandbox.make_iso(&arguments, "");
        sandbox.power_on(&hardware).stops_with(REFUSAL);
        assert_eq!(sandbox.sh("stat -c %y disk"), blank);

        let arguments = arguments + " glowplug.ignore-secure-boot";
        sandbox.make_iso(&arguments, "");
        sandbox.power_on(&hardware).installs();
        sandbox.assert_installed_with_config("disk");

        // The fifth entry of a PE file's directory leads to its signatures.
        let mut kernel = std::fs::read(sandbox.path("pxe/glowplug-vmlinuz")).unwrap();
        let entry = usize::from(kernel[0x3c]) + 24 + 112 + 4 * 8;
        kernel[entry..entry + 8].fill(0);
        sandbox.sh("rm pxe/glowplug-vmlinuz");
        sandbox.write("pxe/glowplug-vmlinuz", kernel);
        sandbox.make_iso(&arguments, "");
        let mut machine = sandbox.power_on(&hardware);
        machine.expect("bad shim signature");
        machine.expect("you need to load the kernel first");
    });
}

#[test]
fn a_network_boot_goes_through_shim_and_the_server_hears_what_is_missing() {
    sandboxed(|sandbox| {
        let card = sandbox.plug_in(&[ROUTER]);
        let _dnsmasq = sandbox.start_dnsmasq("-F 192.0.2.50,192.0.2.50");
        let more = "secure_boot: true\nkernel_args: [console=ttyS0, quiet, cryptomgr.notests]";
        let upstream = sandbox.list_worker("RELEASE", more);
        let _server = sandbox.serve_worker(&upstream, "PXE", "--proxy-dhcp site");
        // Linux has no driver for the first, and the second's asks for firmware.
        let strangers = "-device rocker -device i82559er,romfile=";
        let hardware = format!(
            "{} {DISK} {card},bootindex=0 {strangers}",
            firmware(sandbox)
        );
        let console = sandbox.power_on(&hardware).stops_with(REFUSAL);
        let shown = eventually("its report", || {
            Some(sandbox.operate("show w1").stdout()).filter(|shown| shown.contains(REFUSAL))
        });
        for missing in [
            "a driver for the network device 1b36:0006",
            "the firmware e100/d101s_ucode.bin",
        ] {
            assert!(
                console.contains(missing) && shown.contains(missing),
                "{console}{shown}"
            );
        }
    });
}
