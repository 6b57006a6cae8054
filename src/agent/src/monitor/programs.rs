//! Runs the doctor, `journalctl` and the server's tasks as child processes, which can be killed if they hang.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use glowplug_base::fetch::without_logins;
use glowplug_base::sys::{process, threads, wait};
use glowplug_cluster::diagnostics::{
    self, Diagnostic, DiagnosticAnswer, DiagnosticRequest, MAX_LOG_LINES, MAX_OUTPUT_BYTES,
    PROGRAM_TIMEOUT,
};
use glowplug_cluster::node_task::NodeTask;
use glowplug_cluster::protocol::DoctorFailure;

use super::lock;
use crate::root::Root;

/// How long a program may take to exit after it has closed its output.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Programs {
    pub config: PathBuf,
    pub root: Root,
}

impl Programs {
    fn doctor(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("glowplug");
        command.args(["doctor", "--config"]).arg(&self.config);
        self.with_root(command)
    }

    /// Runs `glowplug task`, and returns what it prints.
    pub fn task(&self, task: &NodeTask, stage: &str, timeout: Duration) -> Result<String> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("glowplug");
        command.args(["task", stage, &serde_json::to_string(task)?]);
        command.arg("--config").arg(&self.config);
        process::run_for_stdout(&mut self.with_root(command), timeout)
    }

    fn journalctl(&self, unit: Option<&str>, lines: u32) -> Result<Command> {
        unit.map(diagnostics::check_unit).transpose()?;
        let mut command = Command::new("journalctl");
        command.args(["--no-pager", "--utc", "--output=short-iso"]);
        command.arg(format!("--lines={}", lines.min(MAX_LOG_LINES)));
        command.args(unit.map(|unit| format!("--unit={unit}")));
        Ok(self.with_root(command))
    }

    fn with_root(&self, mut command: Command) -> Command {
        if let Some(root) = &self.root.0 {
            command.arg("--root").arg(root);
        }
        command
    }

    pub fn first_doctor_failure(&self) -> Option<DoctorFailure> {
        let run = || -> Result<_> {
            let printed = process::run_for_stdout(self.doctor().arg("--routine"), PROGRAM_TIMEOUT)?;
            Ok(serde_json::from_str(&printed)?)
        };
        run().unwrap_or_else(|error| {
            Some(DoctorFailure {
                check: "doctor".to_owned(),
                cause: format!("{error:#}"),
                remedy: "run glowplug doctor, and see at which check it stops".to_owned(),
            })
        })
    }

    pub fn answer(&self, request: &DiagnosticRequest) -> DiagnosticAnswer {
        let tail = Arc::new(Tail::default());
        let outcome = match &request.diagnostic {
            Diagnostic::Logs { unit, lines } => (self.journalctl(unit.as_deref(), *lines))
                .and_then(|command| run("journalctl", command, &tail, PROGRAM_TIMEOUT)),
            Diagnostic::Doctor => run("glowplug doctor", self.doctor(), &tail, PROGRAM_TIMEOUT),
            Diagnostic::Task { task } => (self.task(task, "start", task.timeout()))
                .and_then(|printed| Ok((&*tail).write_all(printed.as_bytes())?)),
            Diagnostic::Unknown => Err(anyhow!(
                "its glowplug is too old for this request; a rollout upgrades it"
            )),
        };
        let (output, is_truncated) = tail.text();
        let answer = DiagnosticAnswer {
            id: request.id.clone(),
            output: without_logins(&output),
            is_truncated,
            error: outcome.err().map(|error| format!("{error:#}")),
        };
        answer.sanitised()
    }
}

/// Keeps the end of what is written to it, and whether anything was dropped.
#[derive(Default)]
struct Tail(Mutex<(VecDeque<u8>, bool)>);

impl Tail {
    /// Returns the text without its first line if that is incomplete, and whether it is truncated.
    fn text(&self) -> (String, bool) {
        let (bytes, is_truncated) = &mut *lock(&self.0);
        let text = String::from_utf8_lossy(bytes.make_contiguous());
        let whole_lines = text.split_once('\n').filter(|_| *is_truncated);
        (
            whole_lines.map_or(&*text, |(_, rest)| rest).to_owned(),
            *is_truncated,
        )
    }
}

impl Write for &Tail {
    fn write(&mut self, new_bytes: &[u8]) -> io::Result<usize> {
        let (bytes, is_truncated) = &mut *lock(&self.0);
        bytes.extend(new_bytes);
        let excess = bytes.len().saturating_sub(MAX_OUTPUT_BYTES);
        bytes.drain(..excess);
        *is_truncated |= excess > 0;
        Ok(new_bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs a program, and sends its standard output and standard error to `tail`.
fn run(name: &str, mut command: Command, tail: &Arc<Tail>, timeout: Duration) -> Result<()> {
    let (mut output, writer) = io::pipe()?;
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer);
    let mut child = command
        .spawn()
        .with_context(|| format!("starting {name}"))?;
    // The pipe ends only when this process has closed its copies of the writing end.
    drop(command);
    let tail = tail.clone();
    let has_ended = threads::within(timeout, move || io::copy(&mut output, &mut &*tail)).is_some()
        && wait::until(EXIT_TIMEOUT, || !matches!(child.try_wait(), Ok(None)));
    if !has_ended {
        child.kill()?;
        // A process that waits for a dead disk does not end even now, so nothing waits for it here.
        std::thread::Builder::new().spawn(move || child.wait())?;
        bail!("{name} did not finish in {} s", timeout.as_secs());
    }
    let status = child.wait()?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed_and_its_output_is_kept() {
        let (mut command, tail) = (Command::new("sh"), Arc::default());
        command.args(["-c", "echo $$; exec sleep 600"]);
        let error = run("sleep", command, &tail, Duration::from_secs(2)).unwrap_err();
        assert_eq!(error.to_string(), "sleep did not finish in 2 s");
        let process = PathBuf::from(format!(
            "/proc/{}/stat",
            tail.text().0.trim().parse::<u32>().unwrap()
        ));
        assert!(wait::until(Duration::from_secs(30), || !process.exists()));
    }
}
