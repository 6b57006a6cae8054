//! `glowplug-server init`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use glowplug_agent::stored_secrets::{self as secrets, login};
use glowplug_base::sys::files;
use glowplug_server::first_file::{self, BMC_SECRET, MAX_BYTES};
use glowplug_server::store::{Folder, stored_secrets};

use super::secret;

#[derive(clap::Args)]
pub struct InitArgs {
    /// A CSV file with the columns name, role, mac, domain, ip, gateway and bmc
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// A file that holds the BMCs' USER:PASSWORD, or - for standard input. A row with no MAC address
    /// needs it [default: the stored secret bmc]
    #[arg(long, value_name = "FILE")]
    bmc_login: Option<PathBuf>,
}

pub fn run(args: &InitArgs, folder: &Folder) -> Result<String> {
    let sheet = files::read(&args.from, MAX_BYTES)?;
    let contents = match &args.bmc_login {
        Some(path) if path.as_os_str() == "-" => Some(secret::read_input()?),
        Some(path) => Some(files::read(path, secrets::MAX_BYTES)?),
        None => (folder
            .open()
            .and_then(|db| stored_secrets::get(&db, BMC_SECRET))
            .ok()
            .flatten())
        .map(|(_, contents)| contents),
    };
    let login = contents
        .as_deref()
        .map(|contents| login("in --bmc-login", contents));
    first_file::from_csv(&sheet, login.transpose()?)
        .with_context(|| args.from.display().to_string())
}
