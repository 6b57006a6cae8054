//! `glowplug initrd`.

use std::path::PathBuf;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_installer::media::initrd::{self, Contents};

use super::output::print;

#[derive(clap::Args)]
pub struct InitrdArgs {
    /// Where to write the initramfs
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    contents: Contents,
}

pub fn run(args: &InitrdArgs) -> Result<(), Failure> {
    let bytes = initrd::build(&args.contents).map_err(Refused)?;
    files::replace(&args.output, &bytes, 0o644).map_err(Failed)?;
    print(format_args!(
        "wrote {} ({})\n",
        args.output.display(),
        text::size(bytes.len() as u64)
    ));
    Ok(())
}
