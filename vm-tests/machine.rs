//! A QEMU machine, watched through its serial console.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::support::http::Server;
use crate::support::{Daemon, Sandbox};

pub const MAC: &str = "52:54:00:aa:bb:01";
/// The sandbox's loopback, as a guest on QEMU's user network sees it.
pub const HOST: &str = "10.0.2.2";
pub const DISK: &str = "-drive file=disk,format=raw,if=virtio,discard=unmap";
/// Where any device has a place in the boot order, OVMF sees no disk that has none.
pub const DISK_AFTER_MEDIUM: &str = "-drive file=disk,format=raw,if=none,id=disk,discard=unmap -device virtio-blk-pci,drive=disk,bootindex=1";
pub const NIC: &str =
    "-netdev user,id=net -device virtio-net-pci,netdev=net,mac=52:54:00:aa:bb:01,romfile=";
pub const UEFI: &str = "-drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.fd -drive if=pflash,format=raw,file=vars.fd";
/// Installs the small release from `Sandbox::serve_release`.
pub const FROM_MIRROR: &str =
    "glowplug.base-url=http://10.0.2.2:8080 glowplug.ignition=http://10.0.2.2:8080/config.ign";
const DEADLINE: Duration = Duration::from_secs(900);

pub fn built(name: &str) -> PathBuf {
    std::env::var_os(format!("GLOWPLUG_{name}"))
        .expect("run these tests with vm-tests/run")
        .into()
}

pub struct Machine<'a> {
    sandbox: &'a Sandbox,
    log: String,
    qemu: Daemon,
    /// How much of the console has been matched, and how much shown.
    matched: usize,
    shown: usize,
}

impl Sandbox {
    pub fn power_on(&self, hardware: &str) -> Machine<'_> {
        self.power_on_as("console", hardware)
    }

    /// One of several, with its console in NAME.log.
    pub fn power_on_as(&self, name: &str, hardware: &str) -> Machine<'_> {
        let accelerator = std::env::var("GLOWPLUG_ACCEL").unwrap_or_else(|_| "tcg".into());
        self.emulate(&format!("x86_64 -accel {accelerator}"), name, hardware)
    }

    pub fn emulate(&self, system: &str, name: &str, hardware: &str) -> Machine<'_> {
        self.sh(&format!(
            "rm -f {name}.log; test -e vars.fd || cp /usr/share/OVMF/OVMF_VARS_4M.fd vars.fd"
        ));
        let qemu = format!(
            "qemu-system-{system} -nodefaults -display none -serial stdio -m 256 -device virtio-rng-pci {hardware}"
        );
        Machine {
            sandbox: self,
            log: format!("{name}.log"),
            qemu: self.start(name, &qemu),
            matched: 0,
            shown: 0,
        }
    }

    /// Boots glowplug's initramfs directly. The machine powers off where it would reboot.
    pub fn boot_installer(&self, hardware: &str, arguments: &str) -> Machine<'_> {
        self.boot_initrd(&built("INITRD").display().to_string(), hardware, arguments)
    }

    pub fn boot_initrd(&self, initrd: &str, hardware: &str, arguments: &str) -> Machine<'_> {
        let kernel = format!(
            "-kernel {}/boot/vmlinuz-* -initrd {initrd}",
            built("KERNEL").display()
        );
        self.power_on(&format!(
            "-no-reboot {kernel} {hardware} -append 'console=ttyS0 quiet cryptomgr.notests {arguments}'"
        ))
    }

    /// Runs a shell script as PID 1, beside glowplug and the storage programs, and returns the console.
    /// The script has the sandbox's `extra/` as its root, and stops at its first failure.
    #[track_caller]
    pub fn run_in_guest(&self, hardware: &str, script: &str) -> String {
        self.write("extra/script", script);
        self.write("extra/start", include_str!("guest-start"));
        self.sh(&format!(
            "chmod +x extra/start; cat {} <(cd extra; ls | cpio --quiet -L -o -H newc | gzip -1) > initrd",
            built("TOOLS").display()
        ));
        let mut machine =
            self.boot_initrd("initrd", &format!("-m 768 {hardware}"), "rdinit=/start");
        let status = machine.expect("script ended with ");
        let console = machine.goes_off();
        assert_eq!(status, "0", "{console}");
        console
    }

    /// The small release and a config on port 8080, and a blank `disk`.
    pub fn serve_release(&self) -> Server {
        self.lay_out_release();
        self.blank_file("disk");
        self.sh("cp config.ign mirror/");
        self.serve_mirror()
    }

    /// Puts `release` in mirror/, its key in key.asc, and the kernel and initramfs in pxe/.
    pub fn lay_out_for_mirroring(&self, release: &str) {
        self.sh(&format!(
            "mkdir mirror pxe; cp -rs {0}/assets/flatcar/9999.0.0 mirror/; ln -s 9999.0.0 mirror/current; ln -s {0}/{{key.asc,secret-key.gpg}} .
            ln -s {1}/boot/vmlinuz-* pxe/glowplug-vmlinuz; ln -s {2} pxe/glowplug-initrd.gz",
            built(release).display(), built("KERNEL").display(), built("INITRD").display()
        ));
    }

    /// A file of mirror/, as a cluster file's `downloads` names it.
    pub fn download(&self, upstream: &Server, name: &str) -> String {
        let hash = self.sh(&format!("sha256sum < mirror/{name} | cut -c-64"));
        format!("{{url: '{}/{name}', hash: {hash}}}", upstream.url)
    }

    pub fn serve_mirror(&self) -> Server {
        let folder = self.path("mirror");
        Server::start_on(8080, move |request| {
            crate::support::http::Response::file(&folder, request)
        })
    }
}

impl Machine<'_> {
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.sandbox.path(&self.log)).unwrap()).into_owned()
    }

    pub fn is_on(&mut self) -> bool {
        self.qemu.child.try_wait().unwrap().is_none()
    }

    /// Waits for something outside the machine, showing the console if that was asked for.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut attempt: impl FnMut(&str) -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            let (was_on, console) = (self.is_on(), self.console());
            let whole_lines = console.rfind('\n').map_or(0, |end| end + 1);
            if std::env::var_os("GLOWPLUG_SHOW_CONSOLE").is_some() {
                // Firmware would clear the user's screen.
                std::io::stderr()
                    .write_all(
                        console[self.shown..whole_lines]
                            .replace('\x1b', "")
                            .as_bytes(),
                    )
                    .unwrap();
                self.shown = whole_lines;
            }
            if let Some(value) = attempt(&console[self.matched..whole_lines.max(self.matched)]) {
                return value;
            }
            let has_stopped = console[self.matched..].contains("glowplug: stopped;")
                || [
                    "Ignition failed",
                    "Dependency failed for local-fs",
                    "Entering emergency mode",
                    "Kernel panic",
                ]
                .iter()
                .any(|text| console.contains(text));
            assert!(
                was_on && !has_stopped && started.elapsed() < DEADLINE,
                "waiting for {what}:\n{}",
                console.replace('\x1b', "")
            );
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// Waits for text after the last that was expected, and returns the rest of its line.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let (end, rest) = self.until(text, |console| {
            let end = console.find(text)? + text.len();
            Some((end, console[end..].lines().next()?.trim().to_owned()))
        });
        self.matched += end;
        rest
    }

    /// Waits for the install to succeed and the machine to go off. Returns the console.
    #[track_caller]
    pub fn installs(mut self) -> String {
        self.expect("Success! Installed");
        self.goes_off()
    }

    #[track_caller]
    pub fn goes_off(mut self) -> String {
        crate::support::eventually("the machine to go off", || (!self.is_on()).then_some(()));
        self.console()
    }

    /// Waits for the report of a failure, whose cause must come last and stay. Returns the console.
    #[track_caller]
    pub fn stops_with(mut self, cause: &str) -> String {
        self.expect("glowplug: stopped;");
        let console = self.console();
        let after_survey = console.rsplit("ports seen").next().unwrap();
        assert!(
            after_survey.contains("glowplug: error: ") && after_survey.contains(cause),
            "wanted {cause:?} in:\n{console}"
        );
        assert!(self.is_on() && !console.contains("Kernel panic"));
        console
    }
}
