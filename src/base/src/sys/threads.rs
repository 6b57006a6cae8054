//! Runs I/O-bound work concurrently on threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow};

/// Runs `work` on every item, each in its own thread, and waits for all of them. Returns the
/// results in order, or the error of the earliest item that failed.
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

/// Runs `work` on every item, on at most `limit` at a time, and returns the results in order.
pub fn limited<T: Sync, R: Send>(
    items: &[T],
    limit: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let take = || {
        let index = next.fetch_add(1, Relaxed);
        Some((index, work(items.get(index)?)))
    };
    let workers = vec![(); limit.min(items.len())];
    let batches = each(&workers, |()| Ok(Vec::from_iter(std::iter::from_fn(take))))?;
    let mut results = Vec::from_iter(batches.into_iter().flatten());
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Runs two functions concurrently and waits for both. If both fail, returns the error of `first`.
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

/// Adds a timeout to a call that has none. On timeout, returns `None` and leaves the thread
/// running.
pub fn within<T: Send + 'static>(
    limit: std::time::Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let send = move || drop(sender.send(work()));
    std::thread::Builder::new().spawn(send).ok()?;
    receiver.recv_timeout(limit).ok()
}
