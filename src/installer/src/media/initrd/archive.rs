//! Builds a gzipped cpio archive that records no owner and no timestamps.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Default)]
pub struct Archive {
    /// Each path's mode and contents. Sorting by path puts each folder before its contents.
    entries: BTreeMap<PathBuf, (u32, Vec<u8>)>,
    optional: BTreeSet<PathBuf>,
}

impl Archive {
    pub fn file(&mut self, path: impl AsRef<Path>, contents: Vec<u8>, mode: u32) {
        self.add(path.as_ref(), libc::S_IFREG | mode, contents);
    }

    /// Adds a file that most machines do not need. A kernel that runs short of memory stops
    /// unpacking partway and boots with what it has, so optional files come last, with the largest
    /// at the very end.
    pub fn optional_file(&mut self, path: impl AsRef<Path>, contents: Vec<u8>) {
        self.optional.insert(path.as_ref().to_owned());
        self.file(path, contents, 0o644);
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.add(
            path.as_ref(),
            libc::S_IFLNK | 0o777,
            target.as_ref().as_os_str().as_encoded_bytes().to_vec(),
        );
    }

    pub fn has(&self, path: &Path) -> bool {
        self.entries.contains_key(path)
    }

    fn add(&mut self, path: &Path, mode: u32, contents: Vec<u8>) {
        for folder in path
            .ancestors()
            .skip(1)
            .filter(|folder| folder.parent().is_some())
        {
            self.entries
                .entry(folder.to_owned())
                .or_insert((libc::S_IFDIR | 0o755, Vec::new()));
        }
        self.entries.insert(path.to_owned(), (mode, contents));
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let output = GzEncoder::new(Vec::new(), Compression::best());
        Ok(self.write_to(output)?.finish()?)
    }

    /// Writes the archive without compressing it.
    pub fn write_to<W: Write>(mut self, mut output: W) -> Result<W> {
        // The kernel opens the console before /dev is mounted.
        self.add(Path::new("/dev/console"), libc::S_IFCHR | 0o600, Vec::new());
        self.add(Path::new("/tmp"), libc::S_IFDIR | 0o1777, Vec::new());
        let mut entries = Vec::from_iter(&self.entries);
        entries.sort_by_key(|(path, (_, contents))| {
            self.optional.contains(*path).then_some(contents.len())
        });
        for (inode, (path, (mode, contents))) in (1..).zip(entries) {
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
        Ok(output)
    }
}
