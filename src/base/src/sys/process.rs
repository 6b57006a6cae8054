//! Runs the few other programs that glowplug needs.

use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdout, fork};

/// Runs a program with `input` on stdin, and returns its stdout and stderr together. The program is
/// killed after `timeout`.
pub fn run(command: &mut Command, input: &[u8], timeout: Duration) -> Result<String> {
    run_with(command, input, timeout, false)
}

/// Like `run`, for a program that logs to stderr. Returns only stdout. If the program fails, the
/// error shows the last line of stderr.
pub fn run_for_stdout(command: &mut Command, timeout: Duration) -> Result<String> {
    run_with(command, b"", timeout, true)
}

fn run_with(
    command: &mut Command,
    input: &[u8],
    timeout: Duration,
    separate_stderr: bool,
) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    // Unlike pipes, in-memory files need no thread to drain them. They also work without /tmp.
    let in_memory = || memfd_create(c"glowplug", MFdFlags::MFD_CLOEXEC).map(std::fs::File::from);
    let (mut stdin, output) = (in_memory()?, in_memory()?);
    let errors = if separate_stderr {
        in_memory()?
    } else {
        output.try_clone()?
    };
    stdin.write_all(input)?;
    stdin.rewind()?;
    command
        .stdin(stdin)
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?);
    let mut child = command
        .spawn()
        .with_context(|| format!("starting {program}"))?;
    let started = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if started.elapsed() < timeout => std::thread::sleep(Duration::from_millis(10)),
            None => {
                child.kill()?;
                bail!("{program} did not finish in {} s", timeout.as_secs());
            }
        }
    };
    let mut file = if status.success() { output } else { errors };
    let mut printed = Vec::new();
    file.rewind()?;
    file.take(64 << 10).read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed).trim().to_owned();
    if !status.success() {
        let last_line = printed.lines().last().filter(|_| separate_stderr);
        bail!(
            "{program} failed ({status}): {}",
            last_line.unwrap_or(&printed)
        );
    }
    Ok(printed)
}

/// Creates a sparse in-memory file. Also returns a path by which a child process can open the file
/// for as long as it stays open here.
pub fn empty_file(size: u64) -> Result<(std::fs::File, PathBuf)> {
    let file = std::fs::File::from(memfd_create(c"glowplug", MFdFlags::empty())?);
    file.set_len(size)?;
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
    Ok((file, path.into()))
}

/// Finds a program on PATH, or in /usr/sbin or /sbin, which are often missing from the PATH of an
/// initramfs or an ordinary user.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// Runs `work` in a child process, which exits with its result, and returns the child and its
/// output. This process must have no other thread yet.
pub fn fork_with_output(work: impl FnOnce() -> i32) -> Result<(Pid, std::io::PipeReader)> {
    anyhow::ensure!(
        super::files::entries("/proc/self/task".as_ref()).len() == 1,
        "forking with threads running"
    );
    let (reader, writer) = std::io::pipe()?;
    // SAFETY: with one thread, no lock can be held that the child would inherit.
    match unsafe { fork() }.context("forking")? {
        ForkResult::Parent { child } => Ok((child, reader)),
        ForkResult::Child => {
            let _ = (dup2_stdout(&writer), dup2_stderr(&writer));
            std::process::exit(work())
        }
    }
}
