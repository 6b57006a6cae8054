//! The marker that an install keeps in a disk's last sector, from its first write until it commits.
//! It lets a retry recognise a disk that temporarily has no system's partition table.

use std::ops::Range;

use anyhow::Result;

use super::target::Target;

/// The marker is at the end of the last sector, because a backup GPT header may occupy the start of
/// that sector.
const MARK_BYTES: usize = 64;

/// What the disk held before the unfinished install began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    BlankDisk,
    UsedDisk,
}

impl Origin {
    pub(super) fn mark(self) -> Vec<u8> {
        let mut bytes = match self {
            Self::BlankDisk => b"glowplug: installing on a blank disk".to_vec(),
            Self::UsedDisk => b"glowplug: installing on a used disk".to_vec(),
        };
        bytes.resize(MARK_BYTES, 0);
        bytes
    }
}

impl Target {
    pub fn mark_range(&self) -> Range<u64> {
        let end = self.size - self.size % 512;
        end.saturating_sub(MARK_BYTES as u64)..end
    }

    pub fn write_mark(&self, origin: Origin) -> Result<()> {
        self.write_at(self.mark_range().start, &origin.mark())?;
        self.sync()
    }

    pub fn read_mark(&self) -> Result<Option<Origin>> {
        let range = self.mark_range();
        let bytes = self.read_at(range.start, (range.end - range.start) as usize)?;
        let origins = [Origin::BlankDisk, Origin::UsedDisk];
        Ok(origins.into_iter().find(|origin| origin.mark() == bytes))
    }
}
