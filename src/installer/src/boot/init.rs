//! PID 1. The kernel panics if PID 1 exits, so PID 1 does almost nothing itself. A child process
//! does the install, and PID 1 relays its output and survives whatever happens to it.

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
use glowplug_base::sys::{kexec, process};

use super::arguments;
use super::console::Outputs;
use super::installer::{self, Ending};
use super::script::After;
use super::server_arguments;
use crate::install;
use crate::install::hardware::Hardware;
use crate::install::report::{self, Phase};

/// The exit statuses by which the child tells PID 1 how to end the boot.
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

/// Runs as PID 1. The child calls `start_log`, whose argument says whether to log verbosely.
pub fn run(start_log: fn(bool)) -> ! {
    let mounted = mount_basics();
    let line = String::from_utf8_lossy(&fs::read("/proc/cmdline").unwrap_or_default()).into_owned();
    let words = split(&line);
    if arguments::report_url(&words).is_some() || arguments::last_value(&words, "server").is_some()
    {
        report::listen(arguments::last_value(&words, "install-id"));
    }
    // The fork must happen before any thread is started.
    let child = mounted.and_then(|()| process::fork_with_output(|| run_child(&line, start_log)));
    let outputs = Outputs::open(arguments::last_value(&words, "log"));
    let (phase, cause) = child
        .and_then(|(child, output)| supervise(child, output, &outputs))
        .unwrap_or_else(|error| (Phase::Failed, format!("{ERROR}{error:#}")));
    let hardware = Hardware::survey().lines().into_iter();
    hardware.for_each(|line| outputs.print(&format!("glowplug: {line}")));
    cause.lines().for_each(|line| outputs.print(line));
    // PID 1 reports the failure again, because the child may have been killed or found the server
    // down.
    let server_arguments =
        split(&fs::read_to_string(server_arguments::SERVER_ARGUMENTS_PATH).unwrap_or_default());
    let words = [words, server_arguments].concat();
    if let Some(url) = arguments::report_url(&words) {
        report::identify(arguments::last_value(&words, "install-id"));
        report::finish(phase, cause.trim_start_matches(ERROR));
        report::start(url);
    }
    idle(&outputs)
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
    // The initramfs has no helper to answer a request for missing firmware, so the wait is cut
    // short.
    let _ = fs::write("/sys/class/firmware/timeout", "1");
    Ok(())
}

fn run_child(line: &str, start_log: fn(bool)) -> i32 {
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
                // PID 1 sends the error to the server again, so the advice is logged separately and
                // the error holds only what the server should show.
                Some(occupied) => {
                    tracing::warn!("{}", occupied.advice);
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

/// Relays the child's output and acts on its exit status. Returns only after a failure, with either
/// the child's error message or an error that the child could not report.
fn supervise(
    child: Pid,
    output: std::io::PipeReader,
    outputs: &Outputs,
) -> Result<(Phase, String)> {
    // An error is held back until after the hardware report, because people read the end of the
    // screen.
    let mut cause: Vec<String> = Vec::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        if line.starts_with(ERROR) || (!cause.is_empty() && !line.starts_with("glowplug: ")) {
            cause.push(line);
        } else {
            outputs.print(&line);
        }
    }
    match waitpid(child, None).context("waiting for the installer")? {
        WaitStatus::Exited(_, status) => match ENDINGS.iter().find(|(known, _)| *known == status) {
            Some((_, Ending::Leave(after))) => match leave(*after, outputs)? {},
            Some((_, Ending::Stay)) => idle(outputs),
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

fn leave(after: After, outputs: &Outputs) -> Result<Infallible> {
    let uses_kexec = after == After::Reboot && kexec::is_loaded();
    // With kexec, `mode` is the fallback for when the new kernel cannot be started.
    let (action, mode) = match after {
        After::Reboot if uses_kexec => {
            ("starting the new system by kexec", RebootMode::RB_AUTOBOOT)
        }
        After::Reboot => ("rebooting", RebootMode::RB_AUTOBOOT),
        After::Poweroff => ("powering off", RebootMode::RB_POWER_OFF),
        After::Halt => ("halting", RebootMode::RB_HALT_SYSTEM),
    };
    let seconds = super::clock::uptime().as_secs_f64();
    outputs.print(&format!(
        "glowplug: done, {seconds:.1} s after the kernel started"
    ));
    outputs.print(&format!("glowplug: {action}"));
    let (synced, wait) = crossbeam_channel::bounded::<()>(0);
    let _ = std::thread::Builder::new().spawn(move || {
        nix::unistd::sync();
        drop(synced);
    });
    let _ = wait.recv_timeout(SYNC_DEADLINE);
    outputs.drain();
    if uses_kexec {
        let Err(error) = reboot(RebootMode::RB_KEXEC);
        outputs.print(&format!("glowplug: kexec failed, so rebooting: {error}"));
    }
    reboot(mode).with_context(|| action)
}

fn idle(outputs: &Outputs) -> ! {
    // Kernel messages are silenced, or they would scroll this message away.
    let _ = fs::write("/proc/sys/kernel/printk", "1");
    outputs.print("glowplug: stopped; press Ctrl-Alt-Del or reset the machine to start again");
    loop {
        std::thread::park();
    }
}
