//! PID 1 never just exits: a failure shows its cause and the hardware, and stays.

use serde_json::Value;

use crate::machine::{DISK, FROM_MIRROR, MAC, NIC, built};
use crate::matchbox::ENDPOINT;
use crate::support::sandboxed;

#[test]
fn an_unknown_argument_is_shown_with_the_disks_and_ports_on_every_console() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let hardware = format!(
            "-drive file=disk,format=raw,if=none,id=disk -device nvme,serial=S3Z9,drive=disk {NIC} -vga std -monitor unix:monitor,server,nowait"
        );
        let mut machine = sandbox.boot_installer(
            &hardware,
            &format!("{FROM_MIRROR} glowplug.dsik=/dev/nvme0n1"),
        );
        // The text on the screen, whose every other byte is a colour.
        machine.until("the screen", |_| {
            let mut monitor =
                std::os::unix::net::UnixStream::connect(sandbox.path("monitor")).ok()?;
            std::io::Write::write_all(&mut monitor, b"pmemsave 0xb8000 0x8000 screen\n").ok()?;
            std::thread::sleep(std::time::Duration::from_millis(300));
            let screen: Vec<u8> = std::fs::read(sandbox.path("screen"))
                .ok()?
                .into_iter()
                .step_by(2)
                .collect();
            String::from_utf8_lossy(&screen)
                .contains("ports seen")
                .then_some(())
        });
        let console = machine
            .stops_with("unknown kernel argument glowplug.dsik; did you mean glowplug.disk?");
        assert!(
            console.contains("/dev/nvme0n1 (300.0 MiB, nvme, QEMU NVMe Ctrl, serial S3Z9)")
                && console.contains(MAC),
            "{console}"
        );
    });
}

#[test]
fn a_missing_disk_and_a_missing_network_end_at_their_deadline() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let arguments = format!("{FROM_MIRROR} glowplug.timeout=15 glowplug.disk=/dev/sdz");
        sandbox
            .boot_installer(&format!("{DISK} {NIC}"), &arguments)
            .stops_with("/dev/sdz: it cannot be found");
        let unplugged = "-netdev hubport,hubid=0,id=net -device virtio-net-pci,netdev=net,romfile=";
        sandbox
            .boot_installer(&format!("{DISK} {unplugged}"), &arguments)
            .stops_with("no DHCP server answered");
    });
}

#[test]
fn a_profile_is_waited_for_and_a_broken_config_is_caught_before_a_write() {
    sandboxed(|sandbox| {
        sandbox.used_file("disk");
        let before = sandbox.sh("sha256sum disk");
        let _matchbox = sandbox.start_matchbox();
        let mut machine = sandbox.boot_installer(
            &format!("{DISK} {NIC}"),
            &format!("flatcar.config.url={ENDPOINT}/ignition?mac={MAC}"),
        );
        machine.expect("there is no profile for this machine yet");
        sandbox.add_profile("worker", true, Value::Null, "{ broken");
        sandbox.add_typhoon_install(&built("RELEASE"), "/dev/vda", "");
        machine.stops_with("its Ignition version is empty");
        assert_eq!(sandbox.sh("sha256sum disk"), before);
    });
}
