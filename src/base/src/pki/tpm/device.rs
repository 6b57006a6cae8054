//! Carries commands to a TPM: the kernel's device, or a socket such as swtpm's.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::public::Reader;

/// Some TPMs take a minute to make an RSA key.
const DEADLINE: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: usize = 4096;
const HEADER_BYTES: usize = 10;
/// Yielded, still testing itself, and "send it again".
const RETRY: [u32; 3] = [0x908, 0x90a, 0x922];

/// Nothing once an exchange has broken off, since a late reply would be taken for the next one's.
pub struct Device(Option<File>);

impl Device {
    pub fn open(path: &Path) -> Result<Self> {
        let kind = path.metadata()?.file_type();
        let file = if kind.is_socket() {
            OwnedFd::from(UnixStream::connect(path)?).into()
        } else {
            ensure!(kind.is_char_device(), "it is no device or socket");
            // The kernel then runs the command in the background, and it can be waited for.
            let mut options = File::options();
            options
                .read(true)
                .write(true)
                .custom_flags(libc::O_NONBLOCK);
            options.open(path)?
        };
        Ok(Self(Some(file)))
    }

    /// What follows the header of a successful reply.
    pub fn exchange(&mut self, command: &[u8]) -> Result<Vec<u8>> {
        let until = Instant::now() + DEADLINE;
        loop {
            let Some(mut file) = self.0.take() else {
                bail!("the TPM has stopped answering");
            };
            file.write_all(command)?;
            let mut reply = receive(&mut file, until)?;
            self.0 = Some(file);
            match Reader(&reply[6..]).number()? {
                0 => return Ok(reply.split_off(HEADER_BYTES)),
                code if RETRY.contains(&code) && Instant::now() < until => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                0x9a2 | 0x98e => bail!("the TPM's endorsement hierarchy has a password; clear it"),
                code => bail!("the TPM answered with the error {code:#x}"),
            }
        }
    }
}

fn receive(file: &mut File, until: Instant) -> Result<Vec<u8>> {
    let (mut reply, mut buffer) = (Vec::new(), [0; MAX_REPLY_BYTES]);
    while reply.len() < HEADER_BYTES || reply.len() < Reader(&reply[2..]).number()? as usize {
        let left = PollTimeout::try_from(until.saturating_duration_since(Instant::now()))?;
        let ready = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], left)?;
        ensure!(ready > 0, "no answer in {} s", DEADLINE.as_secs());
        let count = file.read(&mut buffer)?;
        reply.extend(&buffer[..count]);
        ensure!(
            count > 0 && reply.len() <= MAX_REPLY_BYTES,
            "its answer is cut short, or too long"
        );
    }
    Ok(reply)
}
