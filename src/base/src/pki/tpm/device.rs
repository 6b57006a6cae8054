//! Sends commands to a TPM, through the kernel's device or a socket such as swtpm's.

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
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: usize = 4096;
const HEADER_BYTES: usize = 10;
/// The response codes that ask for a retry: TPM_RC_YIELDED, TPM_RC_TESTING and TPM_RC_RETRY.
const RETRY_CODES: [u32; 3] = [0x908, 0x90a, 0x922];

/// A connection to a TPM. The file is dropped when an exchange is interrupted, because a late reply
/// would be mistaken for the reply to the next command.
pub struct Device(Option<File>);

impl Device {
    pub fn open(path: &Path) -> Result<Self> {
        let file_type = path.metadata()?.file_type();
        let file = if file_type.is_socket() {
            OwnedFd::from(UnixStream::connect(path)?).into()
        } else {
            ensure!(
                file_type.is_char_device(),
                "it is neither a character device nor a socket"
            );
            // With O_NONBLOCK the kernel runs the command in the background, so the reply can be
            // polled with a timeout.
            let mut options = File::options();
            options
                .read(true)
                .write(true)
                .custom_flags(libc::O_NONBLOCK);
            options.open(path)?
        };
        Ok(Self(Some(file)))
    }

    /// Sends a command, and returns the successful reply without its header.
    pub fn exchange(&mut self, command: &[u8]) -> Result<Vec<u8>> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let Some(mut file) = self.0.take() else {
                bail!("the TPM has stopped answering");
            };
            file.write_all(command)?;
            let mut reply = receive(&mut file, deadline)?;
            self.0 = Some(file);
            match Reader(&reply[6..]).number()? {
                0 => return Ok(reply.split_off(HEADER_BYTES)),
                code if RETRY_CODES.contains(&code) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                0x9a2 | 0x98e => bail!("the TPM's endorsement hierarchy has a password; clear it"),
                code => bail!("the TPM answered with the error {code:#x}"),
            }
        }
    }
}

fn receive(file: &mut File, deadline: Instant) -> Result<Vec<u8>> {
    let (mut reply, mut buffer) = (Vec::new(), [0; MAX_REPLY_BYTES]);
    while reply.len() < HEADER_BYTES || reply.len() < Reader(&reply[2..]).number()? as usize {
        let remaining = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()))?;
        let ready = poll(
            &mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)],
            remaining,
        )?;
        ensure!(ready > 0, "no answer in {} s", TIMEOUT.as_secs());
        let count = file.read(&mut buffer)?;
        reply.extend(&buffer[..count]);
        ensure!(
            count > 0 && reply.len() <= MAX_REPLY_BYTES,
            "the TPM's reply is truncated or too long"
        );
    }
    Ok(reply)
}
