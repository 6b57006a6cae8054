//! Runs a program under ptrace, and spoils the system calls by which it changes a disk.
//! Unlike strace, this counts across threads, and can make a write short without faking it.

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::Sandbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    Short,
    Error(i32),
    Kill,
}

const WRITES: [i64; 2] = [libc::SYS_write, libc::SYS_pwrite64];
const ON_FILES: [i64; 4] = [
    libc::SYS_fsync,
    libc::SYS_syncfs,
    libc::SYS_fallocate,
    libc::SYS_fchmod,
];
const ON_PATHS: [i64; 8] = [
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_symlink,
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    libc::SYS_unlink,
    libc::SYS_unlinkat,
];

impl Sandbox {
    /// `fault` is given the number of each such call. Returns the exit status, which is none
    /// after a kill, and how many calls there were. The program's output goes to traced.log.
    pub fn traced(&self, command: &str, fault: impl Fn(usize) -> Fault) -> (Option<i32>, usize) {
        let child = self
            .command(&format!("kill -STOP $$; exec {command} &>traced.log"))
            .spawn();
        let main = Pid::from_raw(child.unwrap().id() as i32);
        waitpid(main, Some(WaitPidFlag::WUNTRACED)).unwrap();
        ptrace::seize(
            main,
            Options::PTRACE_O_TRACECLONE
                | Options::PTRACE_O_TRACESYSGOOD
                | Options::PTRACE_O_EXITKILL,
        )
        .unwrap();
        kill(main, Signal::SIGCONT).unwrap();
        let mut calls = 0;
        loop {
            // Other tests' children belong to other threads.
            let status =
                waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD)).unwrap();
            let mut signal = None;
            match status {
                WaitStatus::Exited(pid, code) if pid == main => return (Some(code), calls),
                WaitStatus::Signaled(pid, cause, _) if pid == main => {
                    assert_eq!(cause, Signal::SIGKILL, "{}", self.read("traced.log"));
                    return (None, calls);
                }
                WaitStatus::Stopped(_, delivered) => signal = Some(delivered),
                WaitStatus::PtraceSyscall(thread) => {
                    if let Some(registers) = ptrace::getregs(thread)
                        .ok()
                        .filter(|registers| starts_change(thread, registers))
                    {
                        spoil(thread, registers, fault(calls));
                        calls += 1;
                    }
                }
                _ => {}
            }
            // The thread may be gone.
            let _ = ptrace::syscall(status.pid().unwrap(), signal);
        }
    }
}

fn starts_change(thread: Pid, registers: &libc::user_regs_struct) -> bool {
    let call = registers.orig_rax as i64;
    let is_on_file = || {
        let target = std::fs::read_link(format!("/proc/{thread}/fd/{}", registers.rdi));
        registers.rdi > 2 && target.is_ok_and(|target| target.is_absolute())
    };
    registers.rax as i64 == -i64::from(libc::ENOSYS)
        && (ON_PATHS.contains(&call)
            || ((WRITES.contains(&call) || ON_FILES.contains(&call)) && is_on_file()))
}

fn spoil(thread: Pid, mut registers: libc::user_regs_struct, fault: Fault) {
    match fault {
        Fault::Short if WRITES.contains(&(registers.orig_rax as i64)) => {
            // Direct writes fall short by whole blocks.
            let unit = if registers.rdx.is_multiple_of(4096) {
                4096
            } else {
                1
            };
            registers.rdx = (registers.rdx / unit).div_ceil(2) * unit;
        }
        // The kernel skips call number -1, and leaves the result as it is.
        Fault::Error(errno) => {
            (registers.orig_rax, registers.rax) = (u64::MAX, -i64::from(errno) as u64)
        }
        Fault::Kill => return kill(thread, Signal::SIGKILL).unwrap(),
        Fault::None | Fault::Short => return,
    }
    let _ = ptrace::setregs(thread, registers);
}
