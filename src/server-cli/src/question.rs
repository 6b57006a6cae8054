//! Asks the operator a question on standard input.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use crossbeam_channel::Receiver;

/// How long to wait for an answer from a terminal.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long to wait for an answer from a pipe.
const PIPE_TIMEOUT: Duration = Duration::from_secs(5);

/// The lines of standard input. A separate thread reads them, because a read from standard input
/// cannot time out.
static LINES: LazyLock<Receiver<String>> = LazyLock::new(|| {
    let (sender, receiver) = crossbeam_channel::bounded(0);
    let read = move || {
        let mut lines = std::io::stdin().lines().map_while(Result::ok);
        lines.try_for_each(|line| sender.send(line))
    };
    let _ = std::thread::Builder::new().spawn(read);
    receiver
});

/// Asks a yes-or-no question. Any other answer than yes counts as no, and so does a timeout.
pub fn confirms(question: &str, timeout: Duration) -> bool {
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let is_terminal = std::io::stdin().is_terminal();
    let answer = LINES.recv_timeout(if is_terminal { timeout } else { PIPE_TIMEOUT });
    if !is_terminal || answer.is_err() {
        let _ = writeln!(std::io::stderr());
    }
    answer.is_ok_and(|line| ["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
}
