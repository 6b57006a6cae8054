//! `glowplug iso`, read back by other programs. vm-tests boots it.

use crate::support::{binary, sandboxed};

#[test]
fn it_is_reproducible_without_root_and_others_read_it() {
    sandboxed(|sandbox| {
        sandbox.make_boot_folder("pxe", "x86_64");
        sandbox.sh("mkdir many; for number in {1..40}; do echo $number > \"many/a long name, with é and a number $number\"; done
            head -c 5000000 /dev/urandom > image.bz2; echo signed > image.bz2.sig; : > empty");
        let build = "./glowplug iso --pxe pxe --embed image.bz2 --embed empty \"${all[@]/#/--embed=}\" \
            --kernel-arg 'glowplug.disk=size>1G glowplug.kernel-arg=\"a=$b c\"' --kernel-arg glowplug.image=/embedded/image.bz2";
        sandbox.sh(&format!(
            "all=(many/*); cp {} .; chmod -R a+rwX .; {build} -o one; touch pxe/*; setpriv --reuid 65534 {build} -o two; cmp one two",
            binary().display()
        ));
        sandbox.sh("xorriso -osirrox on -indev one -extract / tree; cp image.bz2* empty many; diff -r many tree/embedded
            cmp tree/boot/vmlinuz pxe/glowplug-vmlinuz; fsck.vfat -n tree/boot/efi.img
            mtype -i tree/boot/efi.img ::/EFI/BOOT/BOOTX64.EFI | cmp - pxe/shimx64.efi");
        let config = sandbox.read("tree/boot/grub/grub.cfg");
        assert!(
            config.contains("'glowplug.disk=size>1G' 'glowplug.kernel-arg=a=$b c'")
                && config.contains("'glowplug.if-installed=keep'"),
            "{config}"
        );
        let boots = sandbox.sh("xorriso -indev one -report_el_torito plain 2>&1");
        assert!(
            boots.contains("BIOS  y")
                && boots.contains("UEFI  y")
                && boots.contains("grub2-boot-info"),
            "{boots}"
        );
        assert!(sandbox.sh("sgdisk -v one").contains("No problems found"));
        let [(_, esp)] = &sandbox.partitions("one")[..] else {
            panic!()
        };
        assert!(
            sandbox.bytes("one", esp.clone())
                == std::fs::read(sandbox.path("tree/boot/efi.img")).unwrap()
        );
    });
}

#[test]
fn mistakes_are_refused_with_nothing_written() {
    sandboxed(|sandbox| {
        sandbox.make_boot_folder("pxe", "x86_64");
        sandbox.make_boot_folder("arm", "aarch64");
        sandbox.sh("cp -r pxe mixed; cp arm/glowplug-vmlinuz mixed; mkdir other; touch a other/a; truncate -s 4G huge; mkfifo pipe");
        for (flags, cause) in [
            ("--pxe mixed", "for the architecture aarch64 and"),
            ("--pxe other", "packaging/build-pxe makes it"),
            ("--embed a --embed other/a", "rename one"),
            ("--embed huge", "compress it"),
            ("--embed pipe", "not a plain file"),
            ("--embed a -o a", "is an input"),
            (
                "--kernel-arg 'glowplug.disk=/dev/sda glowplug.ignition=a'",
                "write /embedded/a",
            ),
            (
                "--embed a --kernel-arg 'glowplug.smallest glowplug.ignition=/embedded/a'",
                "a: ",
            ),
            ("-o pipe", "is not a regular file"),
            (
                "--kernel-arg glowplug.dsik=/dev/sda",
                "did you mean glowplug.disk?",
            ),
            ("--kernel-arg bond=b:eth0:mode=9", "mode is one of"),
            (
                "--kernel-arg glowplug.ignition=/embedded/b",
                "add it with --embed",
            ),
            ("--kernel-arg \"a='b\"", "GRUB does not pass"),
            ("--kernel-arg a=$(printf %02000d 0)", "shorten it"),
        ] {
            sandbox
                .run(&format!("glowplug iso --pxe pxe -o out {flags}"))
                .refused_for(cause);
        }
        assert!(!sandbox.path("out").exists());
        sandbox
            .run("glowplug mirror -o assets --pxe arm")
            .refused_for("build-pxe x86_64");
        assert!(
            sandbox
                .sh("glowplug iso --pxe arm -o out")
                .ends_with("for aarch64)")
        );
    });
}
