//! Describes what an install will do to the data on disks. Every operation is checked before
//! anything is written to a disk.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::footprint::Footprint;
use super::target::Target;

/// A byte range on one disk.
#[derive(Clone)]
pub struct Extent {
    pub disk: Arc<Target>,
    pub range: Range<u64>,
}

/// How an operation affects the data that it touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impact {
    /// The disk is taken away from whatever is using it.
    Claim,
    /// Files are written, or a volume is opened for writing.
    Edit,
    /// A partition's table entry is replaced by a new entry that covers the same data.
    Relist,
    /// A partition or volume is kept, but something new is created inside it.
    Format,
    Erase,
}

/// The reason for an operation. A variant's string names the config setting that asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Image,
    /// The install removes the old system.
    Clearing,
    OtherInstall,
    Snippet(&'static str),
    /// Ignition performs the operation at the first boot, as the installed system's config asks.
    FirstBoot(&'static str),
}

/// One planned operation on disk data.
#[derive(Clone)]
pub struct Operation {
    pub impact: Impact,
    pub cause: Cause,
    /// What the operation applies to, as the user would name it.
    pub what: String,
    /// Every disk range that stores the affected data, followed through arrays and encryption.
    pub extents: Vec<Extent>,
}

impl Impact {
    pub fn destroys_data(self) -> bool {
        matches!(self, Self::Relist | Self::Format | Self::Erase)
    }
}

impl Extent {
    pub fn new(disk: &Arc<Target>, range: Range<u64>) -> Self {
        Self {
            disk: disk.clone(),
            range,
        }
    }

    pub fn whole(disk: &Arc<Target>) -> Self {
        Self::new(disk, 0..disk.size)
    }

    pub fn all(disk: &Arc<Target>, ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Self> {
        ranges
            .into_iter()
            .map(|range| Self::new(disk, range))
            .collect()
    }

    pub fn footprint(&self) -> Footprint {
        self.disk.footprint.part(&self.range)
    }
}

impl Operation {
    pub fn new(harm: Impact, cause: Cause, what: impl Into<String>, extents: Vec<Extent>) -> Self {
        Self {
            impact: harm,
            cause,
            what: what.into(),
            extents,
        }
    }

    pub fn claim(disk: &Arc<Target>, cause: Cause) -> Self {
        Self::new(
            Impact::Claim,
            cause,
            disk.path.display().to_string(),
            vec![Extent::whole(disk)],
        )
    }

    pub fn overlaps(&self, footprint: &Footprint) -> bool {
        self.extents
            .iter()
            .any(|extent| extent.footprint().overlaps(footprint))
    }

    pub fn is_at_first_boot(&self) -> bool {
        matches!(self.cause, Cause::FirstBoot(_))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image => write!(out, "the image"),
            Self::Clearing => write!(out, "the install"),
            Self::OtherInstall => write!(out, "--clear-other-installs"),
            Self::Snippet(setting) => write!(out, "a snippet's {setting}"),
            Self::FirstBoot(setting) => {
                write!(out, "the Ignition config's {setting}, at the first boot,")
            }
        }
    }
}

/// Formats the operation as one line of the install plan.
impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.impact {
            Impact::Claim => "Claim:",
            Impact::Edit => "Edit:",
            Impact::Relist => "Relist:",
            Impact::Format | Impact::Erase => "Erase:",
        };
        let bytes = |Extent { disk, range }: &Extent| {
            format!("{}..{} of {}", range.start, range.end, disk.path.display())
        };
        let bytes: Vec<_> = self.extents.iter().map(bytes).collect();
        let cause = self.cause.to_string();
        write!(
            out,
            "{verb:<12}{} [bytes {}; for {}]",
            self.what,
            bytes.join(", "),
            cause.trim_end_matches(',')
        )
    }
}
