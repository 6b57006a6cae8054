//! Tests of the systemd units, the packages, the server's image and the initramfs builder.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::install::mirror;
use crate::support::configs::first_yaml;
use crate::support::{Sandbox, binary, eventually, sandboxed};

const NOTICES_NAME: &str = "THIRD-PARTY-NOTICES.txt";

/// The licence notices. They are generated outside the sandbox, because cargo needs the caller's
/// environment and may need the registry.
static NOTICES: LazyLock<String> = LazyLock::new(|| {
    let script = format!("{}/packaging/licence-notices", crate::support::checkout());
    let mut command = Command::new(script);
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
});

/// Runs a test in a sandbox that has the licence notices in the file `notices`.
fn sandboxed_with_notices(test: impl FnOnce(&Sandbox) + Send) {
    let notices = NOTICES.as_str();
    sandboxed(|sandbox| {
        sandbox.write("notices", notices);
        test(sandbox);
    });
}

/// Checks that the .deb in out/ has the program's version without the commit, and that dpkg treats
/// it as an upgrade of release 0.1.0.
fn assert_deb_is_an_upgrade(sandbox: &Sandbox, program: &str) {
    let version = sandbox.sh("dpkg-deb --field out/*.deb Version");
    let printed = sandbox.sh(&format!("{program} --version"));
    assert!(
        printed.starts_with(&format!("{program} {version} (")),
        "{printed}"
    );
    sandbox.sh(&format!("dpkg --compare-versions {version} gt 0.1.0"));
}

/// Builds the server's packages in out/, with stand-ins for the boot files, and writes the manual's
/// first cluster file to cluster.yaml.
fn build_server_packages(sandbox: &Sandbox) {
    sandbox.sh(&format!(
        "mkdir -p dist/pxe; cp {0} {0}-server dist; for name in vmlinuz initrd.gz initrd-storage.gz; do echo $name > dist/pxe/glowplug-$name; done
        GLOWPLUG_BINARY=$PWD/dist/glowplug GLOWPLUG_NOTICES=$PWD/notices GLOWPLUG_IPXE_ROOT=/ GLOWPLUG_PACKAGES=$PWD/out {1}/packaging/build-server-packages
        cd out; sha256sum -c SHA256SUMS",
        binary().display(),
        crate::support::checkout()
    ));
    sandbox.write("cluster.yaml", first_yaml(sandbox, "guides/first-cluster"));
}

/// Checks that the server on port 8080 serves the boot files, and a boot script for the first
/// machine in cluster.yaml.
fn assert_serves_the_cluster(sandbox: &Sandbox) {
    let cluster = sandbox.yaml("cluster.yaml");
    let controller = &cluster["controllers"][0];
    let mac = controller["mac"].as_str().unwrap().replace(':', "-");
    let script = sandbox.sh(&format!(
        "get() {{ curl -fs --retry 30 --retry-delay 1 --retry-all-errors 127.0.0.1:8080/$1; }}
        get assets/glowplug/glowplug | cmp - dist/glowplug
        get assets/glowplug/glowplug-initrd-storage.gz | cmp - dist/pxe/glowplug-initrd-storage.gz
        get ipxe?mac={mac}"
    ));
    let server_address = cluster["server_address"].as_str().unwrap();
    for part in ["#!ipxe", "glowplug-vmlinuz", server_address] {
        assert!(script.contains(part), "{script}");
    }
    let machines = sandbox.sh("curl -fs 127.0.0.1:8081/machines");
    let domain = controller["domain"].as_str().unwrap();
    assert!(machines.contains(domain), "{machines}");
}

#[test]
fn the_notices_cover_the_crates_that_are_linked() {
    let has_crate = |name: &str| NOTICES.contains(&format!("\n{name} v"));
    // The first is in both programs, and the second only in the server.
    assert!(has_crate("rustls") && has_crate("rusqlite"));
    // These run only during the build, or are glowplug's own.
    assert!(!has_crate("serde_derive") && !has_crate("cc") && !has_crate("glowplug-base"));
    for text in [
        ": aws-lc/LICENSE\n",
        "Permission is hereby granted",
        "Rich Felker",
    ] {
        assert!(NOTICES.contains(text), "{text}");
    }
}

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
    sandboxed_with_notices(|sandbox| {
        let (_server, release) = mirror(sandbox);
        let _cfssl = sandbox.start_cfssl("");
        sandbox.sh(&format!(
            "GLOWPLUG_BINARY={} GLOWPLUG_NOTICES=$PWD/notices GLOWPLUG_PACKAGES=$PWD/out {checkout}/packaging/build-packages",
            binary().display()
        ));
        sandbox.sh("cd out; sha256sum -c SHA256SUMS; cd ..; mkdir -p system/var/lib/dpkg tar
                    dpkg --root system --log /dev/null -i out/*.deb; tar -C tar --strip-components 1 -xf out/*.tar.gz; unsquashfs -q -d sysext out/glowplug.raw");
        assert!(
            sandbox
                .read("sysext/usr/lib/extension-release.d/extension-release.glowplug")
                .starts_with("ID=_any")
        );
        assert_deb_is_an_upgrade(sandbox, "glowplug");
        for usr in ["system/usr", "tar", "sysext/usr"] {
            sandbox.sh(&format!(
                "cmp notices {usr}/share/doc/glowplug/{NOTICES_NAME}"
            ));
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
    sandboxed_with_notices(|sandbox| {
        build_server_packages(sandbox);
        assert_deb_is_an_upgrade(sandbox, "glowplug-server");
        sandbox.sh("mkdir -p system/var/lib/dpkg tar; dpkg --root system --log /dev/null -i out/*.deb; tar -C tar --strip-components 1 -xf out/*.tar.gz");
        // Hide the checkout, to show that the installed server needs nothing from it.
        sandbox.sh(&format!(
            "mount -t tmpfs none {}",
            crate::support::checkout()
        ));
        for usr in ["system/usr", "tar"] {
            let _server = sandbox.start(
                "server",
                &format!("{usr}/bin/glowplug-server run cluster.yaml --state {usr}/state"),
            );
            assert_serves_the_cluster(sandbox);
            sandbox.sh(&format!(
                "zgrep proxy {usr}/share/man/man1/glowplug-server-run.1.gz; grep reinstall {usr}/share/bash-completion/completions/glowplug-server
                cmp notices {usr}/share/doc/glowplug-server/{NOTICES_NAME}
                grep GlowplugServerDown {usr}/share/glowplug-server/glowplug-server.rules.yml
                systemd-analyze security --offline=yes --threshold=20 {usr}/lib/systemd/system/glowplug-server.service"
            ));
        }
    });
}

/// Removes a container when dropped. Killing `ctr` or containerd would leave it running.
struct Container<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        self.sandbox.run(&format!(
            "ctr task delete --force {0} || true; ctr container delete {0}",
            self.name
        ));
    }
}

#[test]
fn the_servers_image_serves_a_cluster_file_under_containerd() {
    sandboxed_with_notices(|sandbox| {
        build_server_packages(sandbox);
        sandbox.become_node();
        let _containerd = sandbox.start_containerd();
        let version = sandbox.sh("dpkg-deb --field out/*.deb Version");
        sandbox.sh("ctr image import out/*.oci.tar; mkdir config state; cp cluster.yaml config");

        // The name is unique, because it also names a cgroup, which the sandbox does not isolate.
        let name = sandbox.folder.file_name().unwrap().to_str().unwrap();
        let run = format!(
            "ctr run --cgroup '' --net-host --read-only \
             --mount type=bind,src=$PWD/config,dst=/etc/glowplug-server,options=rbind:ro \
             --mount type=bind,src=$PWD/state,dst=/var/lib/glowplug-server,options=rbind:rw \
             localhost/glowplug-server:{version} {name}"
        );
        let in_container =
            |command: &str| sandbox.sh(&format!("ctr task exec --exec-id test {name} {command}"));

        // With no arguments, the image runs the server on /etc/glowplug-server/cluster.yaml.
        let ctr = sandbox.start("container", &run);
        let container = Container { sandbox, name };
        assert_serves_the_cluster(sandbox);
        let machines = in_container("glowplug-server machines");
        assert!(machines.contains("c1"), "{machines}");
        let pid = sandbox.sh("ctr task list | awk 'NR == 2 { print $2 }'");
        sandbox.sh(&format!(
            "cmp notices /proc/{pid}/root/usr/share/doc/glowplug-server/{NOTICES_NAME}"
        ));
        drop((container, ctr));

        // A second container opens the same state, and serves the image's iPXE by TFTP.
        let _ctr = sandbox.start(
            "container",
            &format!(
                "{run} glowplug-server run /etc/glowplug-server/cluster.yaml --proxy-dhcp eth0"
            ),
        );
        let _container = Container { sandbox, name };
        assert_serves_the_cluster(sandbox);
        for loader in ["undionly.kpxe", "snponly.efi"] {
            let download =
                format!("curl -fsm 10 tftp://192.0.2.10/{loader} | cmp - /usr/lib/ipxe/{loader}");
            eventually(loader, || {
                sandbox.run(&download).output.status.success().then_some(())
            });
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
        let build = "./glowplug initrd --modules 6.1 --firmware firmware --key trusted.asc --with mkfs.ext4";
        sandbox.sh(&format!("cp {} .; cp key.asc trusted.asc; chmod -R a+rwX .; {build} -o one; touch 6.1/*; setpriv --reuid 65534 {build} -o two; cmp one two", binary().display()));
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
        // A kernel that runs out of memory while unpacking loses the last files, so the files
        // that few machines need come last.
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
