//! Sets the battery-backed hardware clock, from which the next boot takes its time.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The Unix time of this build. A clock that shows an earlier time is wrong.
pub const BUILD_TIME: i64 = match i64::from_str_radix(env!("GLOWPLUG_BUILD_TIME"), 10) {
    Ok(seconds) => seconds,
    Err(_) => panic!("the build script gives a number"),
};

/// `struct rtc_time`: the nine leading fields of a `struct tm`.
type RtcTime = [libc::c_int; 9];

nix::ioctl_write_ptr!(set_time, b'p', 0x0a, RtcTime);

pub fn set(unix_seconds: i64) -> io::Result<()> {
    let (clock, time) = (File::open("/dev/rtc0")?, in_utc(unix_seconds)?);
    // SAFETY: `time` has the layout that the request names, and the kernel only reads it.
    unsafe { set_time(clock.as_raw_fd(), &time) }?;
    Ok(())
}

fn in_utc(unix_seconds: i64) -> io::Result<RtcTime> {
    // SAFETY: `tm` is plain data, and both pointers are valid for the duration of the call.
    let time = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        (!libc::gmtime_r(&unix_seconds, &mut time).is_null()).then_some(time)
    };
    let time = time.ok_or_else(io::Error::last_os_error)?;
    Ok([
        time.tm_sec,
        time.tm_min,
        time.tm_hour,
        time.tm_mday,
        time.tm_mon,
        time.tm_year,
        time.tm_wday,
        time.tm_yday,
        0,
    ])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_leap_day_after_2038_is_in_the_kernels_form() {
        // 2040-02-29T12:34:56Z
        assert_eq!(
            super::in_utc(2_214_131_696).unwrap()[..6],
            [56, 34, 12, 29, 1, 140]
        );
    }
}
