//! Writes to standard output. A failed write does not interrupt a command, but makes the command
//! fail once it has finished.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::anyhow;

use glowplug_base::failure::Failure::{self, Failed};

static FIRST_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Prints a result. After a failed write nothing more is printed, so that the output never has a
/// gap in the middle.
pub fn print(text: impl std::fmt::Display) {
    // `Stdout` is not used, because it buffers and it ignores the error from a descriptor that is
    // not open for writing.
    let write = || {
        File::from(io::stdout().as_fd().try_clone_to_owned()?)
            .write_all(text.to_string().as_bytes())
    };
    if FIRST_ERROR.get().is_none()
        && let Err(error) = write()
    {
        FIRST_ERROR.get_or_init(|| error);
    }
}

/// Returns an error if any earlier `print` failed.
pub fn finish() -> Result<(), Failure> {
    FIRST_ERROR.get().map_or(Ok(()), |error| {
        Err(Failed(anyhow!(
            "the command ran, but writing its result to standard output failed: {error}"
        )))
    })
}
