//! An inventory boot, which reports the machine's ports, disks and TPM and writes nothing.

use std::time::Duration;

use tracing::info;

use glowplug_base::pki::tpm::{self, Tpm};
use glowplug_base::sys::wait;

use super::modules::Drivers;
use crate::install::hardware::Hardware;
use crate::install::report::{self, Phase};
use crate::net::Drivers as _;

const DRIVERS_DEADLINE: Duration = Duration::from_secs(60);
/// How long disks get to appear once their drivers have loaded.
const SPIN_UP: Duration = Duration::from_secs(3);

/// Reports the hardware, and returns whether a server received the report.
pub fn run(drivers: &Drivers) -> bool {
    wait::until(DRIVERS_DEADLINE, || drivers.are_settled());
    std::thread::sleep(SPIN_UP);
    let digest = Tpm::open(tpm::DEVICE.as_ref()).and_then(|mut tpm| tpm.endorsement_digest());
    match &digest {
        Ok(digest) => info!("tpm_ek_sha256: {digest}"),
        Err(error) => info!("no TPM: {error:#}"),
    }
    let hardware = Hardware {
        tpm_ek_sha256: digest.ok(),
        ..Hardware::survey()
    };
    hardware.lines().iter().for_each(|line| info!("{line}"));
    report::describe(hardware);
    report::finish(Phase::Untouched, "its inventory is taken")
}
