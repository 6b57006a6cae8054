//! Asks the operator a question on standard input.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use crossbeam_channel::Receiver;

/// How long a person gets to answer.
pub const PATIENCE: Duration = Duration::from_secs(600);
/// The same for an answer that comes from a pipe.
const PIPE_PATIENCE: Duration = Duration::from_secs(5);

/// A thread reads them, since a read from standard input has no deadline.
static LINES: LazyLock<Receiver<String>> = LazyLock::new(|| {
    let (sender, receiver) = crossbeam_channel::bounded(0);
    let read = move || {
        let mut lines = std::io::stdin().lines().map_while(Result::ok);
        lines.try_for_each(|line| sender.send(line))
    };
    let _ = std::thread::Builder::new().spawn(read);
    receiver
});

/// Anything but a yes in time is a no.
pub fn confirms(question: &str, patience: Duration) -> bool {
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let is_person = std::io::stdin().is_terminal();
    let answer = LINES.recv_timeout(if is_person { patience } else { PIPE_PATIENCE });
    if !is_person || answer.is_err() {
        let _ = writeln!(std::io::stderr());
    }
    answer.is_ok_and(|line| ["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
}
