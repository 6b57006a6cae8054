//! A connection's socket. It gives up on a client that stops reading, and sends files by
//! sendfile(2), which hyper cannot: a file's body is made of placeholders, and where hyper writes
//! one of those, the kernel is asked for the file's next bytes instead.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes};
use http_body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Sleep;

const STALL_DEADLINE: Duration = Duration::from_secs(60);

/// Known by its address. It is never read, so it takes no memory.
static PLACEHOLDER: LazyLock<Bytes> = LazyLock::new(|| vec![0; 2 << 20].into());

fn is_placeholder(bytes: &[u8]) -> bool {
    !bytes.is_empty() && PLACEHOLDER.as_ptr_range().contains(&bytes.as_ptr())
}

type Piece = (Arc<File>, Range<u64>);

/// What each placeholder that hyper holds stands for, in order.
#[derive(Clone, Default)]
pub struct Outbox(Arc<Mutex<VecDeque<Piece>>>);

impl Outbox {
    fn pieces(&self) -> MutexGuard<'_, VecDeque<Piece>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a connection without TLS only.
    pub fn body(&self, file: File, range: Range<u64>) -> Body {
        Body::new(FileBody(self.clone(), (file.into(), range)))
    }
}

struct FileBody(Outbox, Piece);

impl http_body::Body for FileBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self(outbox, (file, left)) = &mut *self;
        if left.is_empty() {
            return Poll::Ready(None);
        }
        let (start, count) = (
            left.start,
            (left.end - left.start).min(PLACEHOLDER.len() as u64),
        );
        left.start += count;
        outbox.pieces().push_back((file.clone(), start..left.start));
        Poll::Ready(Some(Ok(Frame::data(PLACEHOLDER.slice(..count as usize)))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.1.1.end - self.1.1.start)
    }
}

pub struct Wire {
    stream: TcpStream,
    pub outbox: Outbox,
    /// Runs while a write waits.
    stall: Option<Pin<Box<Sleep>>>,
}

impl Wire {
    pub fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self {
            stream,
            outbox: Outbox::default(),
            stall: None,
        }
    }

    fn poll_send_file(&self, context: &mut Context<'_>, most: usize) -> Poll<io::Result<usize>> {
        let mut pieces = self.outbox.pieces();
        let (file, left) = pieces.front_mut().ok_or(io::ErrorKind::InvalidInput)?;
        let count = most.min((left.end - left.start) as usize);
        let sent = loop {
            ready!(self.stream.poll_write_ready(context))?;
            let send = || {
                let mut offset = left.start as i64;
                Ok(nix::sys::sendfile::sendfile(
                    &self.stream,
                    &**file,
                    Some(&mut offset),
                    count,
                )?)
            };
            match self.stream.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => break sent?,
            }
        };
        left.start += sent as u64;
        if left.is_empty() {
            pieces.pop_front();
        }
        // A file that has shrunk gives 0, on which hyper ends the connection.
        Poll::Ready(Ok(sent))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let first = parts.iter().position(|part| is_placeholder(part));
        let plain = &parts[..first.unwrap_or(parts.len())];
        let written = match first {
            Some(index) if plain.iter().all(|part| part.is_empty()) => {
                self.poll_send_file(context, parts[index].len())
            }
            _ => Pin::new(&mut self.stream).poll_write_vectored(context, plain),
        };
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        let stall = self
            .stall
            .get_or_insert_with(|| Box::pin(tokio::time::sleep(STALL_DEADLINE)));
        stall
            .as_mut()
            .poll(context)
            .map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
