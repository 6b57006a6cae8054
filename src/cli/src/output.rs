//! Standard output. A write that fails does not stop a command half-way, but fails it at its end.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::anyhow;

use glowplug_base::failure::Failure::{self, Failed};

static FIRST_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Prints a result. After a failure nothing more is printed, so that the output has no hole.
pub fn print(text: impl std::fmt::Display) {
    // `Stdout` buffers, and hides a descriptor that is not open for writing.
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

/// Fails unless all that was printed has been written.
pub fn finish() -> Result<(), Failure> {
    FIRST_ERROR.get().map_or(Ok(()), |error| {
        Err(Failed(anyhow!(
            "the command ran, but writing its result to standard output failed: {error}"
        )))
    })
}
