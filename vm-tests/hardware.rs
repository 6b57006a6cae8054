//! Disks, memory and power.

use crate::machine::{DISK, FROM_MIRROR, NIC, built};
use crate::matchbox::pxe_nic;
use crate::support::http::{Response, Server};
use crate::support::{await_port, release, sandboxed};

#[test]
fn nvme_and_sata_disks_are_found_by_their_drivers() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        for (controller, name) in [
            ("-device nvme,serial=N1,drive=disk", "nvme0n1"),
            (
                "-device ahci,id=sata -device ide-hd,bus=sata.0,drive=disk",
                "sda",
            ),
        ] {
            sandbox.used_file("disk");
            let hardware = format!(
                "-drive file=disk,format=raw,if=none,id=disk {controller} -netdev user,id=net -device e1000,netdev=net,romfile="
            );
            sandbox
                .boot_installer(
                    &hardware,
                    &format!("{FROM_MIRROR} glowplug.disk=/dev/{name}"),
                )
                .installs();
            sandbox.assert_installed_with_config("disk");
        }
    });
}

#[test]
fn the_full_size_release_installs_in_128_mib_from_an_initramfs_of_25() {
    sandboxed(|sandbox| {
        assert!(built("INITRD").metadata().unwrap().len() <= 25 << 20);
        let [release, kernel, initrd] = ["FULL_RELEASE", "KERNEL", "INITRD"].map(built);
        sandbox.write("config.ign", crate::support::CONFIG);
        sandbox.write(
            "boot.ipxe",
            format!("#!ipxe\nkernel vmlinuz console=ttyS0 quiet cryptomgr.notests {FROM_MIRROR} glowplug.smallest\ninitrd initrd\nboot\n"),
        );
        sandbox.sh(&format!(
            "ln -s {0}/image.bin {0}/assets/flatcar/* .; ln -s {1}/boot/vmlinuz-* vmlinuz; ln -s {2} initrd
            truncate -s 11G disk; sgdisk -n 1:0:0 disk",
            release.display(), kernel.display(), initrd.display()
        ));
        let _mirror = sandbox.start("mirror", "busybox httpd -f -p 127.0.0.1:8080");
        await_port(8080);
        let memory = std::env::var("GLOWPLUG_MEMORY").unwrap_or_else(|_| "128".into());
        let hardware = format!("-no-reboot -boot n -m {memory} -smp 2 {DISK} {}", pxe_nic());
        // With a thread for each processor, QEMU can run stale code as the kernel patches itself.
        let machine = sandbox.emulate("x86_64 -accel tcg,thread=single", "console", &hardware);
        let console = machine.installs();
        // The disk is used, so one download is verified and a second is written.
        assert!(
            console.contains("so it is downloaded again") && console.contains(" left\r\n"),
            "{console}"
        );
        sandbox.assert_installed_with_config("disk");
    });
}

#[test]
fn a_mounted_copy_of_oem_is_no_obstacle() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        sandbox.sh("cp --sparse=always image.bin twin; mkdir extra; cp config.ign extra");
        sandbox.run_in_guest(&format!("{DISK} -drive file=twin,format=raw,if=virtio"), "mount -t btrfs /dev/vdb6 /mnt; glowplug install -d /dev/vda -f /dev/vdb -i /config.ign --verify-first never");
        sandbox.assert_installed_with_config("disk");
    });
}

#[test]
fn a_power_cut_during_the_write_leaves_no_table_and_a_second_try_succeeds() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.used_file("disk");
        sandbox.sh("cp config.ign mirror/");
        let folder = sandbox.path("mirror");
        // The first download never ends, so the cut comes in the middle of the write.
        let _mirror = Server::start_on(8080, move |request| {
            match request.is_for_image() && request.repeat == 0 {
                true => Response {
                    linger: std::time::Duration::from_secs(900),
                    ..Response::file(&folder, request).cut_at(release::packed().len() - 500_000)
                },
                false => Response::file(&folder, request),
            }
        });
        let (hardware, arguments) = (
            format!("{DISK} {NIC}"),
            format!(
                "{FROM_MIRROR} glowplug.disk=/dev/vda glowplug.verify-first=never glowplug.if-installed=keep"
            ),
        );
        let mut machine = sandbox.boot_installer(&hardware, &arguments);
        machine.expect("glowplug: writing ");
        drop(machine);
        assert!(sandbox.has_no_table("disk"));
        sandbox.boot_installer(&hardware, &arguments).installs();
        sandbox.assert_installed_with_config("disk");
    });
}
