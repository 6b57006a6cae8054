//! A tower-http backend for one file that is already open.
//!
//! The default backend opens the file again by its path, which may by then be another file. It also
//! reads each chunk on a second thread and then copies it, and it panics on a modification time
//! that an HTTP date cannot express.

use std::fs::File;
use std::future::{Ready, ready};
use std::io::{self, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use axum::body::{Body, Bytes};
use memmap2::MmapOptions;
use tokio::io::{AsyncRead, AsyncSeek, ReadBuf};
use tower_http::services::fs as backend;

/// The Unix times that an HTTP date can express. Its format ends with the year 9999.
const HTTP_DATE_RANGE: Range<i64> = 0..1 << 37;

#[derive(Clone)]
pub struct OpenFile {
    file: Arc<File>,
    size: u64,
    modified: Option<SystemTime>,
    position: u64,
}

impl OpenFile {
    /// Returns None unless `path` is a regular file that can be read.
    pub fn at(path: &Path) -> Option<Self> {
        // Without O_NONBLOCK, opening a named pipe would wait for ever.
        let mut options = File::options();
        let options = options.read(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).ok()?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
        let has_valid_date = HTTP_DATE_RANGE.contains(&metadata.mtime());
        Some(Self {
            file: file.into(),
            size: metadata.len(),
            modified: metadata.modified().ok().filter(|_| has_valid_date),
            position: 0,
        })
    }

    /// Returns a body that maps `range` into memory one window at a time, so that the kernel copies
    /// it straight from the page cache to the socket. Use it only on a port without TLS.
    #[allow(unsafe_code)]
    pub fn mapped_body(self, range: Range<u64>, window_bytes: u64) -> Body {
        let end = range.end;
        let windows = range.step_by(window_bytes as usize).map(move |start| {
            let mut options = MmapOptions::new();
            let length = (end - start).min(window_bytes) as usize;
            options.offset(start).len(length).populate();
            // SAFETY: Reading a mapping is unsound if its file changes, and raises SIGBUS if the file
            // has shrunk. This process never reads the mapping: without TLS, and with `writev(true)`,
            // hyper only passes its address to the kernel, which fails the write with EFAULT.
            unsafe { options.map(&*self.file) }.map(Bytes::from_owner)
        });
        Body::from_stream(futures_util::stream::iter(windows))
    }
}

impl backend::Backend for OpenFile {
    type File = Self;
    type Metadata = Self;
    type OpenFuture = Ready<io::Result<Self>>;
    type MetadataFuture = Ready<io::Result<Self>>;

    fn open(&self, _: PathBuf) -> Self::OpenFuture {
        ready(Ok(self.clone()))
    }

    fn metadata(&self, _: PathBuf) -> Self::MetadataFuture {
        ready(Ok(self.clone()))
    }
}

impl backend::File for OpenFile {
    type Metadata = Self;
    type MetadataFuture<'a> = Ready<io::Result<Self>>;

    fn metadata(&self) -> Self::MetadataFuture<'_> {
        ready(Ok(self.clone()))
    }
}

impl backend::Metadata for OpenFile {
    fn is_dir(&self) -> bool {
        false
    }

    fn modified(&self) -> io::Result<SystemTime> {
        self.modified.ok_or(io::ErrorKind::InvalidData.into())
    }

    fn len(&self) -> u64 {
        self.size
    }
}

impl AsyncRead for OpenFile {
    /// Reads on the calling thread, as nginx does. A rack downloads the same few files, so they are
    /// nearly always in the page cache.
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = (self.file).read_at(buffer.initialize_unfilled(), self.position)?;
        buffer.advance(count);
        self.position += count as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncSeek for OpenFile {
    fn start_seek(mut self: Pin<&mut Self>, target: SeekFrom) -> io::Result<()> {
        let SeekFrom::Start(position) = target else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.position = position;
        Ok(())
    }

    fn poll_complete(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<u64>> {
        Poll::Ready(Ok(self.position))
    }
}
