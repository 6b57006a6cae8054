//! Sets the clock accurately enough for TLS, on a machine whose clock battery is flat.

use std::net::{ToSocketAddrs, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime, clock_settime};
use tracing::{info, warn};

use glowplug_base::sys::rtc::{self, BUILD_TIME};
use glowplug_base::text;

const SECONDS_FROM_1900_TO_1970: i64 = 2_208_988_800;
const ANSWER_DEADLINE: Duration = Duration::from_secs(1);
const MAX_SERVERS: usize = 3;

static WAS_SET: AtomicBool = AtomicBool::new(false);

pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map(Duration::from)
        .unwrap_or_default()
}

pub fn raise_to_build_date() {
    if text::unix_now() < BUILD_TIME {
        warn!(
            "the clock says {}, before glowplug was built",
            text::date(text::unix_now())
        );
        set(BUILD_TIME, "the build's date");
    }
}

/// Sets the clock from the first server that answers. If none does, the install may still work, so
/// that is only a warning.
pub fn synchronise(servers: &[String]) {
    let servers = &servers[..servers.len().min(MAX_SERVERS)];
    for server in servers.iter().chain(servers) {
        match ask(server) {
            Ok(now) => return set(now, server),
            Err(error) => warn!("cannot get the time from {server}: {error:#}"),
        }
    }
}

/// Saves the time to the hardware clock if glowplug changed it. Otherwise the installed system
/// would start with the wrong time again.
pub fn save() {
    if WAS_SET.load(Relaxed) {
        match rtc::set(text::unix_now()) {
            Ok(()) => info!("set the hardware clock"),
            Err(error) => warn!(
                "the hardware clock cannot be set, so the first boot's time may be wrong: {error}"
            ),
        }
    }
}

fn set(seconds: i64, source: &str) {
    match clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::new(seconds, 0)) {
        Ok(()) => {
            WAS_SET.store(true, Relaxed);
            info!("set the clock to {}, from {source}", text::date(seconds));
        }
        Err(error) => warn!("the clock cannot be set: {error}"),
    }
}

/// Asks a server for the time with one SNTP request. The result is in whole seconds.
fn ask(server: &str) -> Result<i64> {
    let address = server
        .to_socket_addrs()
        .or_else(|_| (server, 123).to_socket_addrs())?
        .next()
        .context("it has no address")?;
    let socket = UdpSocket::bind(if address.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })?;
    socket.connect(address)?;
    socket.set_read_timeout(Some(ANSWER_DEADLINE))?;
    // 0x23 marks a version 4 client request. The server echoes the transmit time, so a random value
    // ties its answer to this request.
    let mut request = [0; 48];
    request[0] = 0x23;
    request[40..].copy_from_slice(&fastrand::u64(..).to_be_bytes());
    socket.send(&request)?;
    let mut answer = [0; 48];
    socket.recv(&mut answer).context("it did not answer")?;
    time_in(&request, &answer)
}

fn time_in(request: &[u8; 48], answer: &[u8; 48]) -> Result<i64> {
    ensure!(
        answer[0] & 7 == 4 && answer[24..32] == request[40..],
        "its answer does not match the request"
    );
    ensure!(
        answer[0] >> 6 != 3 && (1..16).contains(&answer[1]),
        "it is not synchronised"
    );
    // NTP's count of seconds wraps in 2036, so it is read as the time nearest to the build date.
    let count = u32::from_be_bytes([answer[40], answer[41], answer[42], answer[43]]);
    let since_build = count.wrapping_sub((BUILD_TIME + SECONDS_FROM_1900_TO_1970) as u32) as i32;
    ensure!(
        since_build > -86_400,
        "its time is before glowplug was built"
    );
    Ok(BUILD_TIME + i64::from(since_build))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_read_across_2036_and_checked() {
        let answer = |unix: i64| {
            let mut answer = [7; 48];
            answer[..2].copy_from_slice(&[0x24, 2]);
            answer[40..44]
                .copy_from_slice(&((unix + SECONDS_FROM_1900_TO_1970) as u32).to_be_bytes());
            answer
        };
        let in_2040 = 2_220_000_000;
        assert_eq!(time_in(&[7; 48], &answer(in_2040)).unwrap(), in_2040);
        assert!(time_in(&[8; 48], &answer(in_2040)).is_err());
        assert!(time_in(&[7; 48], &answer(0)).is_err());
    }
}
