//! Sends PID 1's output to every console and to a syslog server.

use std::fs::File;
use std::io::Write;
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};

/// The number of lines kept for an output that is stuck, or for a network that is not up yet.
const BACKLOG: usize = 4096;
const DRAIN_DEADLINE: Duration = Duration::from_secs(3);
/// Turns off a virtual console's screen saver, and wakes it.
const KEEP_SCREEN_ON: &[u8] = b"\x1b[9;0]\x1b[13]";

/// Each output has its own thread, so that a console blocked by flow control does not block the
/// others.
pub struct Outputs(Vec<Sender<String>>);

impl Outputs {
    pub fn open(syslog: Option<String>) -> Self {
        let mut outputs = Self(Vec::new());
        let active = std::fs::read_to_string("/sys/class/tty/console/active").unwrap_or_default();
        let is_screen = |name: &str| {
            name.strip_prefix("tty")
                .is_some_and(|number| number.parse::<u8>().is_ok())
        };
        // The screen gets the output even if the kernel was given only a serial console.
        let mut names: Vec<_> = active
            .split_whitespace()
            .filter(|name| !is_screen(name))
            .chain(["tty0"])
            .collect();
        if active.is_empty() {
            names = vec!["console"];
        }
        for name in names {
            if let Ok(mut console) = File::options()
                .write(true)
                .custom_flags(libc::O_NOCTTY)
                .open(format!("/dev/{name}"))
            {
                if is_screen(name) {
                    let _ = console.write_all(KEEP_SCREEN_ON);
                }
                outputs.add(move |lines| {
                    lines
                        .iter()
                        .for_each(|line| drop(console.write_all(format!("{line}\n").as_bytes())))
                });
            }
        }
        if let Some(server) = syslog {
            outputs.add(move |lines| send_to_syslog(&server, &lines));
        }
        outputs
    }

    fn add(&mut self, serve: impl FnOnce(Receiver<String>) + Send + 'static) {
        let (sender, lines) = bounded(BACKLOG);
        if std::thread::Builder::new()
            .spawn(move || serve(lines))
            .is_ok()
        {
            self.0.push(sender);
        }
    }

    pub fn print(&self, line: &str) {
        for output in &self.0 {
            let _ = output.try_send(line.to_owned());
        }
    }

    /// Waits until the last lines have left the machine, or the deadline has passed.
    pub fn drain(&self) {
        let started = Instant::now();
        while self.0.iter().any(|output| !output.is_empty()) && started.elapsed() < DRAIN_DEADLINE {
            std::thread::sleep(Duration::from_millis(20));
        }
        // A UART may still be sending the last bytes that were written to it.
        std::thread::sleep(Duration::from_millis(300));
    }
}

/// Sends lines as RFC 5424 messages over UDP. They carry no timestamp, because the server's clock
/// is more reliable.
fn send_to_syslog(server: &str, lines: &Receiver<String>) {
    let connect = || {
        let address = server.to_socket_addrs().ok()?.next()?;
        let socket = UdpSocket::bind(if address.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })
        .ok()?;
        socket.connect(address).ok().map(|()| socket)
    };
    // Lines wait in the backlog until the child has brought the network up.
    let socket = loop {
        match connect().filter(|_| std::path::Path::new(crate::net::READY_FLAG).exists()) {
            Some(socket) => break socket,
            None => std::thread::sleep(Duration::from_millis(250)),
        }
    };
    let host = socket
        .local_addr()
        .map_or("-".to_owned(), |local| local.ip().to_string());
    for line in lines {
        let message = line.strip_prefix("glowplug: ").unwrap_or(&line);
        let severity = if message.starts_with("error: ") {
            3
        } else if message.starts_with("warning: ") {
            4
        } else {
            6
        };
        const DAEMON: u8 = 3;
        let _ = socket.send(
            format!(
                "<{}>1 - {host} glowplug - - - {message}",
                DAEMON * 8 + severity
            )
            .as_bytes(),
        );
    }
}
