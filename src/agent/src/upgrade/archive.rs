//! Unpacks the programs in a downloaded `.tar.gz` archive.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use tar::EntryType;

use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::text;

const TIMEOUT: Duration = Duration::from_secs(300);
const PROGRAM_MODE: u32 = 0o700;

/// Unpacks the regular files that lie exactly `depth` folders deep, and returns their new paths.
///
/// Every file goes directly into `folder` under its last name, and no symbolic link is created, so
/// no archive can write outside `folder`.
pub fn unpack(archive: &Path, depth: usize, folder: &Path) -> Result<Vec<PathBuf>> {
    let deadline = Instant::now() + TIMEOUT;
    unpack_before(deadline, archive, depth, folder).context("unpacking the archive")?;
    Ok(files::entries(folder))
}

fn unpack_before(deadline: Instant, archive: &Path, depth: usize, folder: &Path) -> Result<()> {
    files::make_folders(folder)?;
    let input = MultiGzDecoder::new(File::open(archive)?);
    for entry in tar::Archive::new(DeadlineReader { input, deadline }).entries()? {
        let mut entry = entry?;
        let Some(path) = destination(&entry.path()?, depth, folder)? else {
            continue;
        };
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = TemporaryFile::new(&path, PROGRAM_MODE)?;
                let is_whole = file.append(&mut entry)? == entry.size();
                ensure!(is_whole, "the archive is truncated");
                file.publish_unsynced()?;
            }
            EntryType::Link => {
                let original = entry.link_name()?.unwrap_or_default();
                let original = destination(&original, depth, folder)?
                    .context("a hard link points outside the folder of programs")?;
                files::copy(&original, &path, PROGRAM_MODE, None)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Returns where an entry goes, or `None` if the entry is at another depth. Folders are counted as
/// `tar --strip-components` counts them at the first boot: a leading `.` is one, and `/` is not.
fn destination(entry: &Path, depth: usize, folder: &Path) -> Result<Option<PathBuf>> {
    ensure!(
        entry.components().all(|part| part != Component::ParentDir),
        "the path {} contains ..",
        text::excerpt(&entry.to_string_lossy())
    );
    let mut names = (entry.components())
        .filter(|part| *part != Component::RootDir)
        .skip(depth)
        .filter(|part| *part != Component::CurDir);
    Ok(match (names.next(), names.next()) {
        (Some(Component::Normal(name)), None) => Some(folder.join(name)),
        _ => None,
    })
}

/// A reader that fails once its deadline has passed.
struct DeadlineReader<R> {
    input: R,
    deadline: Instant,
}

impl<R: Read> Read for DeadlineReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() >= self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.input.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use EntryType::{Directory, Link, Regular, Symlink};

    use super::*;

    /// Builds an uncompressed archive. Each entry has a path, and its contents or its link's target.
    fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(entry_type, path, text) in entries {
            let mut header = tar::Header::new_gnu();
            // `set_path` would refuse the invalid paths that these tests need.
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_entry_type(entry_type);
            let contents = if entry_type == Regular { text } else { "" };
            if matches!(entry_type, Link | Symlink) {
                header.set_link_name_literal(text).unwrap();
            }
            header.set_size(contents.len() as u64);
            header.set_cksum();
            builder.append(&header, contents.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn compress_into(folder: &Path, tar: &[u8]) -> PathBuf {
        let path = folder.join("archive");
        let file = File::create(&path).unwrap();
        let mut encoder = flate2::write::GzEncoder::new(file, flate2::Compression::fast());
        encoder.write_all(tar).unwrap();
        encoder.finish().unwrap();
        path
    }

    /// Returns the unpacked files as `NAME=CONTENTS`, and checks that nothing else was written.
    fn unpacked(tar: &[u8], depth: usize) -> Result<String> {
        let scratch = tempfile::tempdir().unwrap();
        let (archive, folder) = (
            compress_into(scratch.path(), tar),
            scratch.path().join("out"),
        );
        let paths = unpack(&archive, depth, &folder);
        assert_eq!(files::entries(scratch.path()), [archive, folder]);
        let describe = |path: &PathBuf| {
            let contents = std::fs::read_to_string(path).unwrap();
            format!("{}={contents}", files::name_of(path))
        };
        Ok(Vec::from_iter(paths?.iter().map(describe)).join(" "))
    }

    #[test]
    fn only_the_files_at_the_given_depth_are_unpacked() {
        let tar = tar_of(&[
            (Directory, "./", ""),
            (Regular, "./bridge", "1"),
            (Link, "./vlan", "./bridge"),
            (Regular, "top/etcd", "2"),
            (Regular, "top/docs/README", "3"),
        ]);
        assert_eq!(unpacked(&tar, 0).unwrap(), "bridge=1 vlan=1");
        assert_eq!(unpacked(&tar, 1).unwrap(), "bridge=1 etcd=2 vlan=1");
    }

    #[test]
    fn no_entry_reaches_outside_the_folder() {
        let tar = tar_of(&[
            (Symlink, "up", ".."),
            (Regular, "up/escaped", "1"),
            (Symlink, "bridge", "../escaped"),
            (Regular, "bridge", "2"),
            (Regular, "/absolute", "3"),
        ]);
        assert_eq!(unpacked(&tar, 0).unwrap(), "absolute=3 bridge=2");
        for entry in [(Regular, "../escaped", "1"), (Link, "link", "../archive")] {
            let error = unpacked(&tar_of(&[entry]), 0).unwrap_err();
            assert!(format!("{error:#}").contains("contains .."), "{error:#}");
        }
    }

    #[test]
    fn a_truncated_invalid_or_slow_archive_is_an_error() {
        let tar = tar_of(&[(Regular, "bridge", "contents")]);
        assert!(unpacked(&tar[..515], 0).is_err() && unpacked(&[1; 1024], 0).is_err());
        let scratch = tempfile::tempdir().unwrap();
        let archive = compress_into(scratch.path(), &tar);
        assert!(unpack_before(Instant::now(), &archive, 0, scratch.path()).is_err());
    }
}
