//! The commands with which a drive erases all of its own storage, including the spare areas that no
//! write can reach. A drive that lacks a command refuses it, and changes nothing.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::request_code_none;

/// A hard disk overwrites itself at the speed of ordinary writes.
pub const TIMEOUT: Duration = Duration::from_secs(48 * 3600);

#[derive(Clone, Copy, Debug)]
pub enum Method {
    NvmeFormat,
    AtaSanitize,
    ScsiSanitize,
}

/// `struct nvme_admin_cmd`.
#[repr(C)]
#[derive(Default)]
pub struct NvmeCommand {
    opcode: u32,
    namespace: u32,
    unused: [u64; 2],
    data: u64,
    metadata_len: u32,
    data_len: u32,
    words_from_10: [u32; 6],
    timeout_ms: u32,
    result: u32,
}

/// `struct sg_io_hdr`, for a command that transfers no data.
#[repr(C)]
#[derive(Default)]
pub struct ScsiCommand {
    interface: i32,
    direction: i32,
    command_len: u8,
    unused_lengths: [u8; 7],
    data: u64,
    command: u64,
    sense: u64,
    timeout_ms: u32,
    unused: [u32; 5],
    /// The statuses of the device, the host adapter and the driver, and then other results.
    statuses: [u32; 2],
    results: [u32; 3],
}

nix::ioctl_none_bad!(nvme_namespace, request_code_none!(b'N', 0x40));
nix::ioctl_readwrite!(nvme_admin, b'N', 0x41, NvmeCommand);
nix::ioctl_readwrite_bad!(scsi_io, 0x2285, ScsiCommand);

impl Method {
    pub const ALL: [Self; 3] = [Self::NvmeFormat, Self::AtaSanitize, Self::ScsiSanitize];

    pub fn name(self) -> &'static str {
        match self {
            Self::NvmeFormat => "NVMe's secure format",
            Self::AtaSanitize => "ATA's sanitize command",
            Self::ScsiSanitize => "SCSI's sanitize command",
        }
    }

    /// Has the drive erase its flash, or else its encryption key. An ATA drive answers at once, and
    /// then refuses all reads until it is done.
    pub fn start(self, drive: &File) -> io::Result<()> {
        // Each ATA command is confirmed by four letters in place of a sector's number.
        let ata = |feature, [a, b, c, d]: [u8; 4]| {
            scsi(
                drive,
                &[
                    0x85, 7, 0, 0, feature, 0, 0, a, d, 0, c, 0, b, 0x40, 0xb4, 0,
                ],
            )
        };
        let sanitize = |action| scsi(drive, &[0x48, action, 0, 0, 0, 0, 0, 0, 0, 0]);
        match self {
            Self::NvmeFormat => nvme_format(drive),
            Self::AtaSanitize => ata(0x12, *b"BkEr").or_else(|_| ata(0x11, *b"Cryp")),
            Self::ScsiSanitize => sanitize(2).or_else(|_| sanitize(3)),
        }
    }
}

fn scsi(drive: &File, command: &[u8]) -> io::Result<()> {
    let mut request = ScsiCommand {
        interface: b'S'.into(),
        direction: -1,
        command_len: command.len() as u8,
        command: command.as_ptr() as u64,
        timeout_ms: TIMEOUT.as_millis() as u32,
        ..ScsiCommand::default()
    };
    // SAFETY: the request reads `command`, whose length it has, and writes only to itself.
    unsafe { scsi_io(drive.as_raw_fd(), &mut request) }?;
    succeeded(request.statuses == [0; 2])
}

fn succeeded(has_succeeded: bool) -> io::Result<()> {
    (has_succeeded.then_some(())).ok_or_else(|| io::Error::other("the drive refused the command"))
}

fn nvme(drive: &File, opcode: u32, namespace: u32, word_10: u32) -> io::Result<Vec<u8>> {
    const IDENTIFY_BYTES: usize = 4096;
    let mut data = vec![
        0;
        if opcode == IDENTIFY {
            IDENTIFY_BYTES
        } else {
            0
        }
    ];
    let mut command = NvmeCommand {
        opcode,
        namespace,
        data: if data.is_empty() {
            0
        } else {
            data.as_mut_ptr() as u64
        },
        data_len: data.len() as u32,
        words_from_10: [word_10, 0, 0, 0, 0, 0],
        timeout_ms: TIMEOUT.as_millis() as u32,
        ..NvmeCommand::default()
    };
    // SAFETY: the command writes to itself, and at most `data_len` bytes to `data`.
    let status = unsafe { nvme_admin(drive.as_raw_fd(), &mut command) }?;
    succeeded(status == 0).map(|()| data)
}

const IDENTIFY: u32 = 0x06;
const FORMAT: u32 = 0x80;

/// Erases one namespace, and keeps its sector format.
fn nvme_format(drive: &File) -> io::Result<()> {
    const ERASE_USER_DATA: u32 = 1 << 9;
    // SAFETY: the request takes no argument.
    let namespace = unsafe { nvme_namespace(drive.as_raw_fd()) }? as u32;
    let controller = nvme(drive, IDENTIFY, 0, 1)?;
    // A drive that manages namespaces also lists those that are not attached to this controller.
    let list = if controller[256] & 8 != 0 { 0x10 } else { 2 };
    let namespaces = nvme(drive, IDENTIFY, 0, list)?;
    // Some drives erase every namespace at once, and another one may hold data that is to be kept.
    let (erases_all, has_others) = (controller[524] & 3 != 0, namespaces[4..8] != [0; 4]);
    succeeded(!(erases_all && has_others))?;
    let details = nvme(drive, IDENTIFY, namespace, 0)?;
    let [format, protection] = [details[26], details[29]].map(u32::from);
    let same_format = (format & 0x1f) | ((format & 0x60) << 7) | ((protection & 0xf) << 5);
    nvme(drive, FORMAT, namespace, same_format | ERASE_USER_DATA).map(drop)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_structures_have_the_kernels_layout() {
        assert_eq!(
            (
                size_of::<NvmeCommand>(),
                offset_of!(NvmeCommand, words_from_10)
            ),
            (72, 40)
        );
        assert_eq!(
            (size_of::<ScsiCommand>(), offset_of!(ScsiCommand, statuses)),
            (88, 64)
        );
    }
}
