//! What an install does to data, as values. Each is judged before a disk takes any write.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::footprint::Footprint;
use super::target::Target;

/// Bytes of one disk.
#[derive(Clone)]
pub struct Extent {
    pub disk: Arc<Target>,
    pub range: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// The disk is taken from whatever uses it.
    Claim,
    /// Files are written, or a volume is opened for writing.
    Edit,
    /// A partition's entry is replaced by another over the same data.
    Relist,
    /// Something new is made in a partition or a volume, which itself stays.
    Format,
    Erase,
}

/// What asks for an act. The text is the setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Image,
    /// Taking the old system away.
    Clearing,
    OtherInstall,
    Snippet(&'static str),
    /// Ignition does these, by the installed system's config.
    FirstBoot(&'static str),
}

#[derive(Clone)]
pub struct Act {
    pub harm: Harm,
    pub cause: Cause,
    /// Its object, as the user would name it.
    pub what: String,
    /// All that lies beneath the object, through arrays and encryption.
    pub extents: Vec<Extent>,
}

impl Harm {
    pub fn destroys(self) -> bool {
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

impl Act {
    pub fn new(harm: Harm, cause: Cause, what: impl Into<String>, extents: Vec<Extent>) -> Self {
        Self {
            harm,
            cause,
            what: what.into(),
            extents,
        }
    }

    pub fn claim(disk: &Arc<Target>, cause: Cause) -> Self {
        Self::new(
            Harm::Claim,
            cause,
            disk.path.display().to_string(),
            vec![Extent::whole(disk)],
        )
    }

    pub fn reaches(&self, footprint: &Footprint) -> bool {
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

/// A line of the plan.
impl fmt::Display for Act {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.harm {
            Harm::Claim => "Claim:",
            Harm::Edit => "Edit:",
            Harm::Relist => "Relist:",
            Harm::Format | Harm::Erase => "Erase:",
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
