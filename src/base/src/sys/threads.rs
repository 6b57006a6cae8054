//! Work that mostly waits, done side by side.

use std::thread;

use anyhow::{Context, Result, anyhow};

/// The results in order, or the first item's error, once all have finished. Each item gets a
/// thread.
pub fn each<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let started: Vec<_> = items
            .iter()
            .map(|item| thread::Builder::new().spawn_scoped(scope, || work(item)))
            .collect();
        started
            .into_iter()
            .map(|thread| {
                thread
                    .context("starting a thread")?
                    .join()
                    .map_err(|_| anyhow!("a thread stopped"))?
            })
            .collect()
    })
}

/// Both results, or the first one's error, once both have finished.
pub fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let first = thread::Builder::new()
            .spawn_scoped(scope, first)
            .context("starting a thread")?;
        let second = second();
        Ok((
            first.join().map_err(|_| anyhow!("a thread stopped"))??,
            second?,
        ))
    })
}

/// For a call that has no deadline of its own. One that is late is left to end by itself.
pub fn within<T: Send + 'static>(
    limit: std::time::Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let send = move || drop(sender.send(work()));
    std::thread::Builder::new().spawn(send).ok()?;
    receiver.recv_timeout(limit).ok()
}
