//! An arm64 machine, which the cluster file does not know for one.

use crate::machine::DISK_AFTER_MEDIUM;
use crate::site::ROUTER;
use crate::support::sandboxed;

#[test]
fn the_server_learns_the_architecture_and_installs_under_uefi() {
    sandboxed(|sandbox| {
        let card = sandbox.plug_in(&[ROUTER]);
        let _dnsmasq = sandbox.start_dnsmasq("-F 192.0.2.50,192.0.2.50");
        let more = "kernel_args: [console=ttyAMA0, quiet, cryptomgr.notests, glowplug.uefi]";
        let upstream = sandbox.list_worker("ARM64_STAND_IN", more);
        // There is no release for amd64.
        sandbox.sh("mkdir mirror-arm64; mv mirror/{9999.0.0,current} mirror-arm64; cp /usr/share/AAVMF/AAVMF_VARS.fd arm.fd");
        let _server = sandbox.serve_worker(&upstream, "ARM64_PXE", "");
        sandbox.sh("curl -fso medium 127.0.0.1:8080/assets/glowplug/aarch64/glowplug.iso");
        let firmware = "-machine virt -cpu cortex-a57 -drive if=pflash,format=raw,readonly=on,file=/usr/share/AAVMF/AAVMF_CODE.fd -drive if=pflash,format=raw,file=arm.fd";
        let cd = "-drive file=medium,format=raw,if=none,id=cd,media=cdrom -device virtio-scsi-pci -device scsi-cd,drive=cd,bootindex=0";
        let hardware = format!("{firmware} -m 768 {DISK_AFTER_MEDIUM} {card} {cd}");
        let mut machine = sandbox.emulate("aarch64 -accel tcg", "console", &hardware);
        machine.expect("Success! Installed");
        assert!(machine.expect("BdsDxe: starting Boot").contains("Flatcar"));
        assert_eq!(
            machine.expect("REPORT "),
            format!(
                "aarch64 {} 192.0.2.50 glowplug-server",
                sandbox.sh("glowplug --version")
            )
        );
    });
}
