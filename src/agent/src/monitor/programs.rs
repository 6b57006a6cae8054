//! Runs the doctor as a child process, which can be killed if it hangs.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use glowplug_base::sys::process;
use glowplug_cluster::protocol::DoctorFailure;

use crate::root::Root;

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Doctor {
    pub config: PathBuf,
    pub root: Root,
}

impl Doctor {
    fn command(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.args(["doctor", "--config"]).arg(&self.config);
        if let Some(root) = &self.root.0 {
            command.arg("--root").arg(root);
        }
        command
    }

    pub fn first_failure(&self) -> Option<DoctorFailure> {
        let run = || -> Result<_> {
            let printed = process::run_for_stdout(self.command().arg("--routine"), DOCTOR_TIMEOUT)?;
            Ok(serde_json::from_str(&printed)?)
        };
        run().unwrap_or_else(|error| {
            Some(DoctorFailure {
                check: "doctor".to_owned(),
                cause: format!("{error:#}"),
                remedy: "run glowplug doctor, and see at which check it stops".to_owned(),
            })
        })
    }
}
