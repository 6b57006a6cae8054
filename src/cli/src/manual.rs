//! Generates shell completions and manual pages for glowplug and glowplug-server.

use std::path::PathBuf;

use anyhow::Context;

use glowplug_base::failure::Failure;

use super::output::print;

#[derive(clap::Subcommand)]
pub enum Manual {
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

impl Manual {
    pub fn write(self, mut program: clap::Command) -> Result<(), Failure> {
        match self {
            Self::Completions { shell } => {
                let (name, mut script) = (program.get_name().to_owned(), Vec::new());
                clap_complete::generate(shell, &mut program, name, &mut script);
                print(String::from_utf8_lossy(&script));
                Ok(())
            }
            Self::Man { folder } => clap_mangen::generate_to(program, folder)
                .context("writing the manual pages")
                .map_err(Failure::Failed),
        }
    }
}
