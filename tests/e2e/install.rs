//! Installs that succeed, and each of flatcar-install's flags.

use crate::support::http::{Response, Server};
use crate::support::release::IMAGE_NAME;
use crate::support::{CONFIG, Sandbox, binary, sandboxed};

/// Lays out the release and serves it. Returns the flags that name it.
pub fn mirror(sandbox: &Sandbox) -> (Server, String) {
    sandbox.lay_out_release();
    let server = Server::mirror(&sandbox.path("mirror"), |_| None);
    let flags = format!("-b {}/ -k key.asc", server.url);
    (server, flags)
}

#[test]
fn a_used_device_gets_the_image_byte_for_byte_from_one_download() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        for (round, order) in ["auto", "never"].into_iter().enumerate() {
            sandbox.used_file("disk");
            let disk = sandbox.attach("--direct-io=on disk");
            let ran = sandbox
                .run(&format!(
                    "ln -sf {} by-id; glowplug install -d by-id {release} -i config.ign --verify-first {order}",
                    disk.path
                ))
                .succeeds();
            assert_eq!(
                ran.stdout(),
                "Success! Installed Flatcar Container Linux stable 9999.0.0 on by-id\n"
            );
            assert_eq!(ran.stderr().contains("verifying 100%"), order == "auto");
            assert!(!ran.stderr().contains(['\r', '\x1b']));
            sandbox.assert_installed_with_config(&disk.path);
            assert_eq!(server.image_requests().len(), round + 1);
        }
    });
}

#[test]
fn as_flatcar_install_it_takes_the_scripts_habits_and_starts_no_program() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        sandbox.sh(&format!("ln -s {} flatcar-install; cd mirror/current; for end in '' .sig; do mv {IMAGE_NAME}$end flatcar_production_ami_image.bin.bz2$end; done", binary().display()));
        sandbox.blank_file("disk");
        sandbox.sh(&format!("strace -f -o trace -e trace=execve ./flatcar-install -d wrong -ddisk -vt /tmp -V 9999.0.0 -C beta -B arm64-usr -oami {release} -i config.ign stray"));
        sandbox.assert_installed_with_config("disk");
        assert_eq!(sandbox.read("trace").matches("execve(").count(), 1);
        assert!(server.requests().iter().all(|request| {
            request
                .path
                .starts_with("/9999.0.0/flatcar_production_ami_image")
        }));
        assert!(sandbox.sh("./flatcar-install -h").contains("--ignition"));
        sandbox
            .run("./flatcar-install -i config.ign")
            .refused_for("no target disk");
        // The script's dry run needs no network.
        assert!(
            sandbox
                .sh("./flatcar-install -y -d disk -V beta -b http://127.0.0.1:1")
                .contains("CHANNEL:    beta")
        );
    });
}

#[test]
fn the_binary_runs_in_an_empty_root() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        sandbox.sh(&format!(
            "mkdir empty; cp {} key.asc empty; mv disk empty; chroot empty /glowplug install -d disk {release}",
            binary().display()
        ));
        sandbox.assert_installed("empty/disk", &[]);
        sandbox
            .run(&format!("cp config.ign empty; chroot empty /glowplug install -d disk {release} -i config.ign"))
            .refused_for("/dev/loop-control");
    });
}

#[test]
fn every_compression_is_told_by_content() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.sh("head -c 5000001 image.bin > first; tail -c +5000002 image.bin > rest");
        for pack in [
            "cat",
            "gzip -1",
            "xz -0",
            "zstd -1",
            "pzstd -1 -c",
            "bzip2 -1",
        ] {
            sandbox.blank_file("disk");
            sandbox.sh(&format!(
                "({pack} < first; {pack} < rest) > misnamed.bz2; glowplug install -d disk -f misnamed.bz2"
            ));
            sandbox.assert_installed("disk", &["OEM"]);
            sandbox
                .run("truncate -s -3 misnamed.bz2; glowplug install -d disk -f misnamed.bz2")
                .refused_for("damaged");
        }
    });
}

#[test]
fn cloud_config_and_network_units_go_to_root() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        sandbox.write(
            "mirror/user-data",
            "\u{feff}#cloud-config\r\nhostname: a\r\n",
        );
        sandbox.write("mirror/config", format!("\u{feff}{CONFIG}"));
        let install = format!(
            "glowplug install -d disk {release} -n -c {0}/user-data -i {0}/config",
            server.url
        );
        sandbox.run(&install).refused_for("no network units");
        sandbox.sh("mkdir -p /run/systemd/network/a.network.d; cd /run/systemd/network; echo one > a.network.d/x.conf; echo two > ../real
                    ln -s ../real a.network; chown 12:34 ../real; chmod 640 ../real; touch -d @1000 ../real; ln -s /dev/null masked.link");
        sandbox.sh(&format!("umask 077; {install}"));
        sandbox.assert_installed("disk", &["OEM", "ROOT"]);
        let on_root = |script| sandbox.inside("disk", "ROOT", script);
        assert_eq!(
            on_root("cd var/lib/flatcar-install; stat -c %a ../.. . user_data; cat user_data"),
            "755\n700\n600\n#cloud-config\r\nhostname: a"
        );
        assert_eq!(
            on_root(
                "cd etc/systemd/network; stat -c %a:%u:%g:%Y a.network; cat a.network */x.conf masked.link"
            ),
            "640:12:34:1000\ntwo\none"
        );
        assert_eq!(
            sandbox.inside("disk", "OEM", "cat config.ign"),
            CONFIG.trim()
        );
    });
}

#[test]
fn a_mounted_copy_of_oem_is_no_obstacle_and_its_id_is_restored() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.sh("cp --sparse=always image.bin twin; mkdir twin-oem");
        let twin = sandbox.partition("twin", "OEM");
        sandbox.blank_file("disk");
        sandbox.sh(&format!(
            "mount {} twin-oem; glowplug install -d disk {release} -i config.ign; test ! -e twin-oem/config.ign",
            twin.path
        ));
        let oem = sandbox.partition("disk", "OEM");
        let identity = |device: &str| {
            sandbox.sh(&format!(
                "btrfs inspect-internal dump-super -a {device} | grep -E 'fsid|metadata_uuid|METADATA_UUID'"
            ))
        };
        assert_eq!(identity(&oem.path), identity(&twin.path));
        sandbox.sh(&format!("umount twin-oem; btrfs check {}", oem.path));
        sandbox.assert_installed_with_config("disk");
    });
}

#[test]
fn download_only_keeps_the_signature_and_a_local_install_checks_it() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.sh(&format!("glowplug install -D -d /nowhere -f /nowhere -i /nowhere {release}; cmp packed {IMAGE_NAME}; cmp packed.sig {IMAGE_NAME}.sig"));
        sandbox.blank_file("disk");
        let install = format!("glowplug install -d disk -f {IMAGE_NAME} -k key.asc");
        assert!(
            sandbox
                .run(&install)
                .succeeds()
                .stderr()
                .contains("the signature is good")
        );
        sandbox.assert_installed("disk", &["OEM"]);
        sandbox
            .run(&format!("bzip2 < /dev/null >> {IMAGE_NAME}; {install}"))
            .refused_for("bad signature");

        sandbox
            .run(&format!(
                "echo >> packed; mkdir out; cd out; glowplug install -D {}",
                release.replace("key.asc", "../key.asc")
            ))
            .refused_for("bad signature");
        assert_eq!(sandbox.sh("ls -A out"), "");
    });
}

#[test]
fn a_dry_run_prints_the_plan_and_writes_nothing() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("disk");
        let disk = sandbox.attach("disk");
        let before = disk.writes();
        let plan = sandbox.sh(&format!(
            "glowplug install -y -d {} {release} -i config.ign",
            disk.path
        ));
        for line in [
            "VERSION:    current",
            "which holds GPT",
            "/9999.0.0/flatcar",
            "verify first",
            "6 OEM (72.0 MiB)",
            "/config.ign on OEM",
        ] {
            assert!(plan.contains(line), "{line} in {plan}");
        }
        assert_eq!(disk.writes(), before);
    });
}

#[test]
fn smallest_beats_a_named_disk_in_a_dry_run_among_loop_devices() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.sh("truncate -s 10000000512 small; truncate -s 11G large");
        let (_large, small) = (sandbox.attach("large"), sandbox.attach("small"));
        assert!(
            sandbox
                .sh(&format!("glowplug install -y -s -I 7 -d large {release}"))
                .contains(&format!("Erase:      {} ", small.path))
        );
        sandbox
            .run(&format!("glowplug install -y -s -I 7 -e 7,8 {release}"))
            .refused_for("left out by -I or -e");
    });
}

#[test]
fn an_image_for_4096_byte_sectors_and_an_exact_fit_work() {
    sandboxed(|sandbox| {
        sandbox.sh("truncate -s 20M source; truncate -s 20M exact; truncate -s 30M large");
        let source = sandbox.attach("--sector-size 4096 source");
        sandbox.sh(&format!("sgdisk -n 3:0:0 -c 3:DATA {}", source.path));
        for file in ["exact", "large"] {
            let disk = sandbox.attach(&format!("--sector-size 4096 {file}"));
            let table = sandbox.sh(&format!(
                "glowplug install -f source -d {0}; sgdisk -p -v {0}",
                disk.path
            ));
            assert!(
                table.contains("No problems found") && table.contains("DATA"),
                "{table}"
            );
        }
        sandbox.sh("cmp source exact");
    });
}

const SHORT_OF_MEMORY: &str =
    "echo 'MemAvailable: 135000 kB' > meminfo; mount --bind meminfo /proc/meminfo";

#[test]
fn short_of_memory_a_used_disk_is_verified_by_a_download_of_its_own() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        let folder = sandbox.path("mirror");
        let lengthless = Server::start_on(81, move |request| Response {
            without_length: true,
            ..Response::file(&folder, request)
        });
        sandbox.sh(SHORT_OF_MEMORY);
        let installs = [release, format!("-k key.asc -b {}", lengthless.url)]
            .map(|release| format!("glowplug install -d disk {release}"));
        for install in &installs {
            sandbox.used_file("disk");
            let log = sandbox.run(install).succeeds().stderr();
            assert!(log.contains("so it is downloaded again"), "{log}");
            sandbox.assert_installed("disk", &["OEM"]);
        }
        assert_eq!(server.image_requests().len(), 2);

        // Data with no known signature is worth as much.
        sandbox.sh(
            "yes old data | head -c 300M > disk || true; cp disk before; truncate -s -1000 packed",
        );
        for install in &installs {
            sandbox.run(install).exits(2);
        }
        sandbox
            .run("glowplug install -d disk -f /dev/stdin < <(cat image.bin)")
            .refused_for("a pipe cannot be read twice");
        sandbox.sh("cmp disk before");
    });
}

#[test]
fn a_second_download_that_differs_from_the_verified_one_is_never_written() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.sh(SHORT_OF_MEMORY);
        let len = crate::support::release::packed().len();
        for (port, changed_byte, status) in [(81, 100, 2), (82, len - 100, 1)] {
            let (folder, downloads) =
                (sandbox.path("mirror"), std::sync::atomic::AtomicU32::new(0));
            let server = Server::start_on(port, move |request| {
                let is_second = request.path.ends_with(".bz2")
                    && downloads.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 1;
                let mut response = Response::file(&folder, request);
                if is_second {
                    response.body[changed_byte] ^= 1;
                }
                response
            });
            sandbox.used_file("disk");
            sandbox
                .run(&format!(
                    "glowplug install -d disk -k key.asc -b {}",
                    server.url
                ))
                .fails(status, "differs from the one that was verified");
            assert_eq!(sandbox.has_no_table("disk"), status == 1);
        }
    });
}

#[test]
fn a_used_disk_is_verified_first_from_one_download_whatever_memory_holds() {
    sandboxed(|sandbox| {
        let (server, release) = mirror(sandbox);
        let size = sandbox.path("image.bin").metadata().unwrap().len() >> 20;
        // Room for the whole image; for its data beside the download; for the download alone.
        let cases = [(1000 + 2 * size, false), (260, false), (150, true)];
        for (round, (mib, is_unpacked_twice)) in cases.into_iter().enumerate() {
            sandbox.used_file("disk");
            let ran = sandbox.run(&format!(
                "echo 'MemAvailable: {} kB' > meminfo{mib}; mount --bind meminfo{mib} /proc/meminfo
                glowplug install -d disk {release} -i config.ign --read-back",
                mib << 10
            ));
            let log = ran.succeeds().stderr();
            let (before, _) = log.split_once("erasing disk").unwrap();
            assert!(before.contains("verifying 100%"), "{log}");
            assert_eq!(log.contains("unpacked again"), is_unpacked_twice, "{log}");
            sandbox.assert_installed_with_config("disk");
            assert_eq!(server.image_requests().len(), round + 1);
        }
        let folder = sandbox.path("mirror");
        let lengthless = Server::start(move |request| Response {
            without_length: true,
            ..Response::file(&folder, request)
        });
        let ran = sandbox.run(&format!(
            "mount --bind meminfo260 /proc/meminfo; glowplug install -d disk -k key.asc -b {}",
            lengthless.url
        ));
        let log = ran.succeeds().stderr();
        assert!(
            log.contains("verifying 100%") && !log.contains("unpacked again"),
            "{log}"
        );
    });
}

#[test]
fn a_terminal_gets_a_bar_and_a_log_gets_lines() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let stall = |request: &crate::support::http::Request| {
            let packed = crate::support::release::packed();
            let linger = std::time::Duration::from_millis(2500);
            (request.is_for_image() && request.header("range").is_none()).then(|| Response {
                linger,
                ..Response::ranged(request, &packed, "\"1\"").cut_at(packed.len() - 1000)
            })
        };
        let server = Server::mirror(&sandbox.path("mirror"), stall);
        let download = format!("glowplug install -D -b {} -k key.asc", server.url);
        let screen = sandbox.sh(&format!("TERM=xterm script -qec '{download}' /dev/null"));
        assert!(
            screen.contains("#-] downloading 99%") && screen.contains(" left\x1b[K\r"),
            "{screen:?}"
        );
        let log = sandbox.run(&download).succeeds().stderr();
        assert!(
            log.lines()
                .any(|line| line.starts_with("glowplug: downloading 99%")
                    && line.ends_with("iB/s, 0:01 left")),
            "{log}"
        );
    });
}
