//! PID 1. The kernel panics if it exits, so it does next to nothing itself: a child does the
//! install, and PID 1 relays what that prints and outlives whatever happens to it.

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use glowplug_base::sys::cmdline::split;
use glowplug_base::sys::process;

use super::arguments;
use super::console::Outlets;
use super::installer::{self, Ending};
use super::script::After;
use super::served;
use crate::install;
use crate::install::hardware::Hardware;
use crate::install::report::{self, Phase};

/// How the child tells PID 1 the way to leave.
const ENDINGS: [(i32, Ending); 4] = [
    (10, Ending::Leave(After::Reboot)),
    (11, Ending::Leave(After::Poweroff)),
    (12, Ending::Leave(After::Halt)),
    (13, Ending::Stay),
];
/// The child's status when a first install has found data.
const OCCUPIED: i32 = 14;
const ERROR: &str = "glowplug: error: ";
const SYNC_DEADLINE: Duration = Duration::from_secs(30);

/// `start_log` is called in the child, with whether to be verbose.
pub fn run(start_log: fn(bool)) -> ! {
    let mounted = mount_basics();
    let line = String::from_utf8_lossy(&fs::read("/proc/cmdline").unwrap_or_default()).into_owned();
    let words = split(&line);
    if arguments::report_url(&words).is_some() || arguments::last_value(&words, "server").is_some()
    {
        report::listen(arguments::last_value(&words, "install-id"));
    }
    // The fork comes before any thread.
    let child = mounted.and_then(|()| process::fork_with_output(|| work(&line, start_log)));
    let outlets = Outlets::open(arguments::last_value(&words, "log"));
    let (phase, cause) = child
        .and_then(|(child, output)| supervise(child, output, &outlets))
        .unwrap_or_else(|error| (Phase::Failed, format!("{ERROR}{error:#}")));
    let hardware = Hardware::survey().lines().into_iter();
    hardware.for_each(|line| outlets.say(&format!("glowplug: {line}")));
    cause.lines().for_each(|line| outlets.say(line));
    // The child may have been killed, or found the server down.
    let given = split(&fs::read_to_string(served::GIVEN_PATH).unwrap_or_default());
    let words = [words, given].concat();
    if let Some(url) = arguments::report_url(&words) {
        report::identify(arguments::last_value(&words, "install-id"));
        report::finish(phase, cause.trim_start_matches(ERROR));
        report::start(url);
    }
    idle(&outlets)
}

fn mount_basics() -> Result<()> {
    for (kind, folder) in [
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("tmpfs", "/run"),
    ] {
        fs::create_dir_all(folder)?;
        mount(
            Some(kind),
            folder,
            Some(kind),
            MsFlags::MS_NOSUID,
            None::<&str>,
        )
        .with_context(|| format!("mounting {folder}"))?;
    }
    // No helper here would answer a request for missing firmware.
    let _ = fs::write("/sys/class/firmware/timeout", "1");
    Ok(())
}

fn work(line: &str, start_log: fn(bool)) -> i32 {
    start_log(split(line).iter().any(|(key, value)| {
        key == "glowplug.verbose"
            && value.as_deref().and_then(glowplug_base::text::boolean) != Some(false)
    }));
    match installer::run(line.trim_end_matches('\n')) {
        Ok(ending) => ENDINGS
            .iter()
            .find(|(_, known)| *known == ending)
            .map_or(1, |(status, _)| *status),
        Err(failure) => {
            let status = match install::occupied(&failure) {
                // PID 1 reports the error again, so it holds only what the server is to show.
                Some(occupied) => {
                    tracing::warn!("{}", occupied.way_out);
                    tracing::error!("{}", occupied.what);
                    OCCUPIED
                }
                None => {
                    tracing::error!("{failure}");
                    failure.exit_status().into()
                }
            };
            install::report_end(Err(&failure));
            status
        }
    }
}

/// Returns only after a failure: the child's own words, or an error that it could not report.
fn supervise(
    child: Pid,
    output: std::io::PipeReader,
    outlets: &Outlets,
) -> Result<(Phase, String)> {
    // An error is held back, to come after the hardware report: the end of the screen is what gets
    // read.
    let mut cause: Vec<String> = Vec::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        if line.starts_with(ERROR) || (!cause.is_empty() && !line.starts_with("glowplug: ")) {
            cause.push(line);
        } else {
            outlets.say(&line);
        }
    }
    match waitpid(child, None).context("waiting for the installer")? {
        WaitStatus::Exited(_, status) => match ENDINGS.iter().find(|(known, _)| *known == status) {
            Some((_, Ending::Leave(after))) => match leave(*after, outlets)? {},
            Some((_, Ending::Stay)) => idle(outlets),
            None if status == OCCUPIED => Ok((Phase::Occupied, cause.join("\n"))),
            None => Ok((Phase::Failed, cause.join("\n"))),
        },
        WaitStatus::Signaled(_, signal, _) => {
            anyhow::bail!(
                "the installer was killed by {signal}; SIGKILL means that the machine ran out of memory"
            )
        }
        other => anyhow::bail!("the installer stopped: {other:?}"),
    }
}

fn leave(after: After, outlets: &Outlets) -> Result<Infallible> {
    let (action, mode) = match after {
        After::Reboot => ("rebooting", RebootMode::RB_AUTOBOOT),
        After::Poweroff => ("powering off", RebootMode::RB_POWER_OFF),
        After::Halt => ("halting", RebootMode::RB_HALT_SYSTEM),
    };
    let seconds = super::clock::uptime().as_secs_f64();
    outlets.say(&format!(
        "glowplug: done, {seconds:.1} s after the kernel started"
    ));
    outlets.say(&format!("glowplug: {action}"));
    let (synced, wait) = crossbeam_channel::bounded::<()>(0);
    let _ = std::thread::Builder::new().spawn(move || {
        nix::unistd::sync();
        drop(synced);
    });
    let _ = wait.recv_timeout(SYNC_DEADLINE);
    outlets.drain();
    reboot(mode).with_context(|| action)
}

fn idle(outlets: &Outlets) -> ! {
    // Kernel chatter would scroll the message away.
    let _ = fs::write("/proc/sys/kernel/printk", "1");
    outlets.say("glowplug: stopped; press Ctrl-Alt-Del or reset the machine to start again");
    loop {
        std::thread::park();
    }
}
