//! What tests/plain, tests/e2e and vm-tests share.

pub mod browser;
pub mod cfssl;
pub mod client;
pub mod cluster;
pub mod configs;
pub mod contract;
pub mod control_plane;
pub mod disk;
pub mod failover;
pub mod gpg;
pub mod hosts;
pub mod http;
pub mod model;
pub mod redfish;
pub mod release;
pub mod server;
pub mod stacks;
pub mod tracer;
pub mod typhoon;

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};

pub const CONFIG: &str = "{\"ignition\": {\"version\": \"3.4.0\"}}\n";

pub fn binary() -> PathBuf {
    let given = std::env::var_os("GLOWPLUG_BINARY").map(PathBuf::from);
    given
        .or(option_env!("CARGO_BIN_EXE_glowplug").map(PathBuf::from))
        .expect("GLOWPLUG_BINARY names the binary to test; tests/run sets it")
}

/// The top of the checkout, from either of the two packages that build these tests.
pub fn checkout() -> &'static str {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let top = folders.find(|folder| folder.join("Cargo.lock").exists());
    top.and_then(Path::to_str).unwrap()
}

/// A scratch folder to run commands in.
pub struct Sandbox {
    pub folder: PathBuf,
}

/// Runs a test that needs no root. Nothing shields it, so its commands must not use the network.
pub fn in_folder(test: impl FnOnce(&Sandbox)) {
    let folder = tempfile::Builder::new()
        .prefix("glowplug-")
        .tempdir()
        .unwrap();
    test(&Sandbox {
        folder: folder.path().into(),
    });
}

/// Runs a test in namespaces whose only network is their own loopback. Namespaces belong to a
/// thread and what it starts, so it gets its own.
pub fn sandboxed(test: impl FnOnce(&Sandbox) + Send) {
    let folder = tempfile::Builder::new()
        .prefix("glowplug-")
        .tempdir_in("/var/tmp")
        .unwrap();
    let sandbox = Sandbox {
        folder: folder.path().into(),
    };
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS)
            .expect("the tests need root");
        sandbox.sh("mount --make-rprivate / && mount -t tmpfs none /run && ip link set lo up");
        test(&sandbox);
    };
    let thread =
        std::thread::Builder::new().name(std::thread::current().name().unwrap_or("test").into());
    std::thread::scope(|scope| thread.spawn_scoped(scope, enter).unwrap().join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

impl Sandbox {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Writes a file, and returns its whole path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// A shell command in the folder, in which `glowplug` is the binary under test.
    pub fn command(&self, script: &str) -> Command {
        let path = format!(
            "{}:{}",
            binary().parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        // By its path, it is spawned without a copy of this large process.
        let mut command = Command::new("/bin/bash");
        command
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(&self.folder)
            .stdin(Stdio::null());
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", &self.folder);
        command
    }

    pub fn run(&self, script: &str) -> Ran {
        Ran {
            script: script.to_owned(),
            output: self.command(script).output().unwrap(),
        }
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).succeeds().stdout().trim_end().to_owned()
    }

    /// Starts a server, with its output in NAME.log.
    pub fn start(&self, name: &str, script: &str) -> Daemon {
        let log = self.path(&format!("{name}.log"));
        let file = fs::File::options()
            .append(true)
            .create(true)
            .open(&log)
            .unwrap();
        let child = self
            .command(&format!("exec {script}"))
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        Daemon { child, log }
    }
}

pub struct Ran {
    script: String,
    pub output: Output,
}

impl Ran {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.output.stdout).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.output.stderr).into_owned()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.output.status.code(),
            Some(status),
            "{}\n{}{}",
            self.script,
            self.stdout(),
            self.stderr()
        );
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// The last message must be an error that holds `cause`.
    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> Self {
        let stderr = self.stderr().replace("glowplug-server: ", "glowplug: ");
        let last = stderr.rsplit("glowplug: ").next().unwrap();
        assert!(
            last.starts_with("error: ") && last.contains(cause),
            "{}\nwanted {cause:?} in:\n{stderr}",
            self.script
        );
        self.exits(status)
    }

    #[track_caller]
    pub fn refused_for(self, cause: &str) -> Self {
        self.fails(2, cause)
    }
}

/// Killed when dropped; a failing test shows the end of its log.
pub struct Daemon {
    pub child: Child,
    log: PathBuf,
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            let log =
                String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(8)..].join("\n")
            );
        }
    }
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(
            started.elapsed() < Duration::from_secs(180),
            "gave up waiting for {what}"
        );
        std::thread::sleep(Duration::from_millis(20) + started.elapsed() / 20);
    }
}

#[track_caller]
pub fn await_port(port: u16) {
    eventually(&format!("port {port}"), || {
        TcpStream::connect(("127.0.0.1", port)).ok()
    });
}

/// Other people's files, which are kept beside the checkout and may be absent.
pub fn shared_data() -> Option<PathBuf> {
    let folder = Path::new(checkout()).join("../shared/data");
    if !folder.is_dir() {
        // Written directly, since the harness hides what a passing test prints.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"skipped: ../shared/data is absent\n",
        )
        .unwrap();
    }
    folder.canonicalize().ok()
}

/// A generic config as Matchbox serves it. Any action but a quoted `{{` is taken to fail.
pub fn expand_template(template: &str) -> Option<String> {
    let parts: Vec<_> = template.split("{{\"{{\"}}").collect();
    parts
        .iter()
        .all(|part| !part.contains("{{"))
        .then(|| parts.join("{{"))
}
