//! Checks whether firmware with Secure Boot enabled will start Flatcar.

use anyhow::{Result, ensure};

use glowplug_base::sys::efivars::SecureBoot;

use super::support;

pub fn check(version: &str, firmware: &SecureBoot) -> Result<()> {
    ensure!(
        firmware.trusts("flatcar"),
        "Flatcar's shim is not signed by Microsoft, and the firmware's db has no certificate of Flatcar's"
    );
    if let Some((generation, minimum)) =
        support::grub_generation(version).zip(firmware.minimum_generation("grub"))
    {
        ensure!(
            generation >= minimum,
            "the GRUB of Flatcar {version} has SBAT generation {generation}, but a newer shim has raised this machine's minimum to {minimum}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn booting_needs_flatcars_certificate_and_a_grub_that_is_not_revoked() {
        for (db, floor, version, cause) in [
            (
                "Microsoft UEFI CA",
                0,
                "4700.0.0",
                "not signed by Microsoft",
            ),
            ("Flatcar DB", 5, "4593.2.0", "SBAT generation 4"),
            ("Flatcar DB", 4, "4593.2.0", ""),
            ("Flatcar DB", 5, "9999.0.0", ""),
        ] {
            let firmware = SecureBoot {
                db: format!("0\u{82}{db}").into(),
                sbat_level: format!("sbat,1,2025021800\nshim,4\ngrub,{floor}\ngrub.debian,9\n"),
            };
            let error = check(version, &firmware)
                .err()
                .map(|error| error.to_string());
            assert_eq!(error.is_some(), !cause.is_empty(), "{db} {version}");
            assert!(error.unwrap_or_default().contains(cause));
        }
    }
}
