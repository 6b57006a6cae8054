//! A gzipped cpio archive with no trace of who made it, or when.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use flate2::Compression;
use flate2::write::GzEncoder;

/// Each path's mode and contents. The order of paths puts folders before what is in them.
#[derive(Default)]
pub struct Archive(BTreeMap<PathBuf, (u32, Vec<u8>)>);

impl Archive {
    pub fn file(&mut self, path: impl AsRef<Path>, contents: Vec<u8>, mode: u32) {
        self.add(path.as_ref(), libc::S_IFREG | mode, contents);
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.add(
            path.as_ref(),
            libc::S_IFLNK | 0o777,
            target.as_ref().as_os_str().as_encoded_bytes().to_vec(),
        );
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    fn add(&mut self, path: &Path, mode: u32, contents: Vec<u8>) {
        for folder in path
            .ancestors()
            .skip(1)
            .filter(|folder| folder.parent().is_some())
        {
            self.0
                .entry(folder.to_owned())
                .or_insert((libc::S_IFDIR | 0o755, Vec::new()));
        }
        self.0.insert(path.to_owned(), (mode, contents));
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        // The kernel opens the console before /dev is mounted.
        self.add(Path::new("/dev/console"), libc::S_IFCHR | 0o600, Vec::new());
        self.add(Path::new("/tmp"), libc::S_IFDIR | 0o1777, Vec::new());
        let mut output = GzEncoder::new(Vec::new(), Compression::best());
        for (inode, (path, (mode, contents))) in (1..).zip(&self.0) {
            let name = path
                .to_str()
                .with_context(|| format!("the name {} is not UTF-8", path.display()))?
                .trim_start_matches('/');
            let (major, minor) = if mode & libc::S_IFMT == libc::S_IFCHR {
                (5, 1)
            } else {
                (0, 0)
            };
            let header = NewcBuilder::new(name)
                .ino(inode)
                .mode(*mode)
                .nlink(1)
                .rdev_major(major)
                .rdev_minor(minor);
            let mut entry = header.write(
                &mut output,
                contents
                    .len()
                    .try_into()
                    .with_context(|| format!("{name} is too large"))?,
            );
            entry.write_all(contents)?;
            entry.finish()?;
        }
        cpio::newc::trailer(&mut output)?;
        Ok(output.finish()?)
    }
}
