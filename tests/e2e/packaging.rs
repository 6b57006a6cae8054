//! The units, the packages and the initramfs builder.

use crate::install::mirror;
use crate::support::configs::first_yaml;
use crate::support::{binary, sandboxed};

#[test]
fn the_units_are_clean_under_systemd_analyze() {
    let checkout = crate::support::checkout();
    sandboxed(|sandbox| {
        sandbox.shield_host();
        sandbox.sh(&format!(
            "install -D {} /opt/bin/glowplug; ln -sf glowplug /opt/bin/kubelet; ln -sf glowplug /opt/bin/etcd",
            binary().display()
        ));
        assert_eq!(
            sandbox.sh(&format!("systemd-analyze verify {checkout}/systemd/* 2>&1")),
            ""
        );
        sandbox.sh(&format!(
            "systemd-analyze security --offline=yes --threshold=40 {checkout}/systemd/glowplug-{{node,renew}}.service"
        ));
    });
}

#[test]
fn the_packages_install_and_run_both_jobs() {
    let checkout = crate::support::checkout();
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        let _cfssl = sandbox.start_cfssl("");
        sandbox.sh(&format!(
            "GLOWPLUG_BINARY={} GLOWPLUG_PACKAGES=$PWD/out {checkout}/packaging/build-packages",
            binary().display()
        ));
        sandbox.sh("cd out; sha256sum -c SHA256SUMS; cd ..; mkdir -p system/var/lib/dpkg tar
                    dpkg --root system --log /dev/null -i out/*.deb; tar -C tar --strip-components 1 -xf out/*.tar.gz; unsquashfs -q -d sysext out/glowplug.raw");
        assert!(
            sandbox
                .read("sysext/usr/lib/extension-release.d/extension-release.glowplug")
                .starts_with("ID=_any")
        );
        for usr in ["system/usr", "tar", "sysext/usr"] {
            sandbox.blank_file("disk");
            sandbox.sh(&format!("{usr}/bin/glowplug install -d disk {release} -i config.ign; {usr}/bin/glowplug node --config node.yaml --root root --force"));
            sandbox.assert_installed_with_config("disk");
            assert!(
                sandbox
                    .read(&format!("{usr}/lib/systemd/system/glowplug-node.service"))
                    .contains("=/usr/bin/glowplug node")
            );
            assert!(
                sandbox
                    .sh(&format!("zcat {usr}/share/man/man1/glowplug-install.1.gz"))
                    .contains("verify\\-first")
            );
            let complete = "COMP_WORDS=(glowplug inst); COMP_CWORD=1; _glowplug glowplug inst glowplug; echo ${COMPREPLY[@]}";
            assert_eq!(
                sandbox.sh(&format!(
                    "set +eu; . {usr}/share/bash-completion/completions/glowplug; {complete}"
                )),
                "install"
            );
        }
        let snippet = sandbox.yaml("out/glowplug.bu");
        assert_eq!(
            snippet["systemd"]["units"][0]["contents"],
            include_str!("../../systemd/glowplug-node.service")
        );
    });
}

#[test]
fn the_servers_packages_serve_all_that_a_machine_boots() {
    let checkout = crate::support::checkout();
    sandboxed(|sandbox| {
        sandbox.sh(&format!(
            "mkdir -p dist/pxe system/var/lib/dpkg tar; cp {0} {0}-server dist; for name in vmlinuz initrd.gz initrd-storage.gz; do echo $name > dist/pxe/glowplug-$name; done
            GLOWPLUG_BINARY=$PWD/dist/glowplug GLOWPLUG_PACKAGES=$PWD/out {checkout}/packaging/build-server-packages; (cd out; sha256sum -c SHA256SUMS)
            dpkg --root system --log /dev/null -i out/*.deb; tar -C tar --strip-components 1 -xf out/*.tar.gz",
            binary().display()
        ));
        sandbox.write("cluster.yaml", first_yaml(sandbox, "guides/first-cluster"));
        for usr in ["system/usr", "tar"] {
            let _server = sandbox.start(
                "server",
                &format!("{usr}/bin/glowplug-server run cluster.yaml --state {usr}/state"),
            );
            sandbox.sh(&format!(
                "get() {{ curl -fs --retry 30 --retry-delay 1 --retry-all-errors 127.0.0.1:8080/assets/glowplug/$1; }}
                get glowplug | cmp - dist/glowplug; get glowplug-initrd-storage.gz | cmp - dist/pxe/glowplug-initrd-storage.gz
                zgrep proxy {usr}/share/man/man1/glowplug-server-run.1.gz; grep reinstall {usr}/share/bash-completion/completions/glowplug-server
                systemd-analyze security --offline=yes --threshold=20 {usr}/lib/systemd/system/glowplug-server.service"
            ));
        }
    });
}

#[test]
fn the_initramfs_is_reproducible_without_root_and_its_programs_run() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let modules = "kernel/drivers/ata/ahci.ko: kernel/lib/needed.ko.zst\nkernel/lib/needed.ko.zst:\nkernel/lib/soft.ko:\nkernel/sound/snd.ko:\n";
        sandbox.write("6.1/modules.dep", modules);
        sandbox.write(
            "6.1/modules.softdep",
            "softdep ahci pre: crypto-x post: snd\n",
        );
        sandbox.write(
            "6.1/modules.alias",
            "alias pci:v1* ahci\nalias crypto-x soft\nalias pci:v2* snd\n",
        );
        sandbox.write(
            "6.1/kernel/drivers/ata/ahci.ko",
            "\x7fELF\0firmware=vendor/a.bin\0firmware=../secret\0",
        );
        sandbox.write("6.1/kernel/lib/soft.ko", "\x7fELF");
        sandbox.sh("printf '\\0firmware=b*.fw\\0' | zstd > 6.1/kernel/lib/needed.ko.zst; mkdir -p firmware/vendor; touch firmware/{vendor/a.bin.xz,b1.fw,c.fw} secret; echo two | zstd > firmware/b2.fw.zst");
        let build =
            "./glowplug initrd --modules 6.1 --firmware firmware --key own.asc --with mkfs.ext4";
        sandbox.sh(&format!("cp {} .; cp key.asc own.asc; chmod -R a+rwX .; {build} -o one; touch 6.1/*; setpriv --reuid 65534 {build} -o two; cmp one two", binary().display()));
        sandbox.sh("mkdir tree; cd tree; zcat ../one | cpio -id; truncate -s 9M fs; chroot . /usr/bin/mkfs.ext4 fs; chroot . /init --version; cmp etc/glowplug/keys/* ../key.asc");
        let files = sandbox.sh(
            "cd tree/lib; find firmware modules/6.1/kernel -type f -printf '%f\\n' | sort | xargs",
        );
        assert_eq!(
            files,
            "a.bin.xz ahci.ko.xz b1.fw b2.fw needed.ko.zst soft.ko.xz"
        );
        assert_eq!(sandbox.read("tree/lib/firmware/b2.fw"), "two\n");
        assert_eq!(
            sandbox.read("tree/lib/modules/6.1/modules.firmware"),
            "ahci /lib/firmware/vendor/a.bin.xz\nneeded /lib/firmware/b1.fw\nneeded /lib/firmware/b2.fw\n"
        );
        // A kernel that runs out of room loses the end.
        let last =
            sandbox.sh("zcat one | cpio --quiet -t | tail -n 4 | xargs -n1 basename | xargs");
        assert_eq!(last, "b1.fw a.bin.xz b2.fw ahci.ko.xz");
        sandbox.sh("xzcat tree/lib/modules/6.1/kernel/drivers/ata/ahci.ko.xz | cmp - 6.1/kernel/drivers/ata/ahci.ko");
        for (flags, cause) in [
            ("--modules firmware", "depmod"),
            ("--with nothing", "not on PATH"),
            ("--with zgrep", "script"),
            ("--key secret", "OpenPGP"),
        ] {
            sandbox
                .run(&format!("{build} -o three {flags}"))
                .refused_for(cause);
        }
    });
}
