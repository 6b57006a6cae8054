//! `glowplug iso`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_installer::boot::medium;
use glowplug_installer::media::boot_folder::BootFolder;
use glowplug_installer::media::iso::{Contents, Iso};

use super::output::print;

#[derive(clap::Args)]
pub struct IsoArgs {
    /// Where to write the ISO
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The PXE folder built by packaging/build-pxe [default: pxe beside this program]
    #[arg(long, value_name = "DIR")]
    pxe: Option<PathBuf>,
    /// Kernel argument, such as glowplug.disk=/dev/sda; may be repeated
    #[arg(long, value_name = "ARG")]
    kernel_arg: Vec<String>,
    /// Embed a file, which appears as /embedded/NAME at boot; may be repeated
    #[arg(long, value_name = "FILE")]
    embed: Vec<PathBuf>,
}

pub fn run(args: &IsoArgs) -> Result<(), Failure> {
    let (iso, folder) = plan(args).map_err(Refused)?;
    let (path, size) = (args.output.display(), text::size(iso.len));
    iso.write(&args.output).map_err(Failed)?;
    let architecture = folder.architecture;
    print(format_args!("wrote {path} ({size}, for {architecture})\n"));
    Ok(())
}

fn plan(args: &IsoArgs) -> Result<(Iso, BootFolder)> {
    let embedded = medium::with_signatures(&args.embed);
    if let Ok(existing_output) = args.output.canonicalize() {
        let is_input = |path: &PathBuf| {
            path.canonicalize()
                .is_ok_and(|input| input == existing_output)
        };
        ensure!(
            existing_output.is_file() && !embedded.iter().any(is_input),
            "-o {} is an input, or is not a regular file; write to a new file, then copy that to a USB stick with dd",
            args.output.display()
        );
    }
    let arguments = medium::arguments(&args.kernel_arg, &embedded).context("--kernel-arg")?;
    let default_folder = BootFolder::beside(&std::env::current_exe()?).next();
    let folder = BootFolder::open(&args.pxe.clone().or(default_folder).unwrap_or_default());
    let folder = folder.context("--pxe")?;
    let contents = Contents {
        folder: &folder,
        arguments,
        overlay: Vec::new(),
        embedded: &embedded,
    };
    Ok((Iso::plan(contents)?, folder))
}
