//! Detects whether standard error can show a progress line that is redrawn in place.

use nix::sys::stat::{major, minor};

nix::ioctl_read!(tiocgdev, b'T', 0x32, libc::c_uint);
nix::ioctl_read_bad!(tiocgwinsz, libc::TIOCGWINSZ, libc::winsize);

/// Returns the width of a terminal window or a virtual console. Returns `None` for a serial line,
/// which is also a terminal but is slow and often captured to a log.
pub fn screen_width() -> Option<usize> {
    let mut device = 0;
    // SAFETY: the request writes one unsigned int, to `device`. For /dev/console, the request
    // reports the underlying device.
    unsafe { tiocgdev(libc::STDERR_FILENO, &mut device) }.ok()?;
    let is_screen = matches!(
        (major(device.into()), minor(device.into())),
        (136..=143, _) | (4, 0..64)
    );
    if !is_screen || std::env::var_os("TERM").is_some_and(|kind| kind == "dumb") {
        return None;
    }
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the request writes one `struct winsize`, to `size`.
    unsafe { tiocgwinsz(libc::STDERR_FILENO, &mut size) }.ok()?;
    Some(if size.ws_col == 0 {
        80
    } else {
        size.ws_col.into()
    })
}
