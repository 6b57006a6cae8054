//! The one place that decides what may be destroyed: every act of a plan against every protection.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::disk::acts::{Act, Harm};
use crate::disk::footprint::Footprint;
use crate::disk::target::Target;

pub struct Protection {
    pub kind: ProtectionKind,
    pub footprint: Footprint,
    /// What it is, and the way out.
    pub what: String,
    pub way_out: String,
}

#[derive(Clone, Copy, Debug)]
pub enum ProtectionKind {
    /// A mount, swap, a stack that reaches another disk, or another glowplug.
    InUse,
    /// The image is read again after the first write, so even its mount must stay.
    Input { is_image: bool },
    /// Doubt protects: only a range of zeros may be formatted.
    Kept { is_blank: bool },
    /// What a config expects to find. The same user's wipe of it counts for more.
    Reused,
    /// Ceph's or ZFS's, on a disk that may have been named by mistake.
    StorageData,
    /// Other data on such a disk, while the old install lies on another.
    ForeignData,
    /// A partition that a keep which matches nothing may have been meant for.
    PerhapsKept,
    /// Whatever a first install finds on a disk.
    Occupied,
}

/// The refusal of a first install, which glowplug-server shows apart from a failure.
#[derive(Debug)]
pub struct Occupied {
    /// Which disk holds what.
    pub what: String,
    pub way_out: String,
}

impl fmt::Display for Occupied {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}; {}", self.what, self.way_out)
    }
}

impl std::error::Error for Occupied {}

impl ProtectionKind {
    fn forbids(self, harm: Harm, at_first_boot: bool) -> bool {
        let destroys = harm.destroys();
        match self {
            Self::Kept { is_blank } => destroys && !(is_blank && harm == Harm::Format),
            Self::StorageData | Self::ForeignData | Self::PerhapsKept => destroys,
            Self::Occupied => harm != Harm::Claim,
            // The others end with the install.
            _ if at_first_boot => false,
            Self::InUse => true,
            Self::Input { is_image } => is_image || destroys,
            Self::Reused => harm == Harm::Erase,
        }
    }
}

/// Acts that no protection forbids.
pub struct Judged(Vec<Act>);

pub fn judge(acts: Vec<Act>, protections: &[Protection]) -> Result<Judged> {
    for Protection {
        kind,
        footprint,
        what,
        way_out,
    } in protections
    {
        let mut forbidden = acts
            .iter()
            .filter(|act| kind.forbids(act.harm, act.is_at_first_boot()));
        let Some(act) = forbidden.find(|act| act.reaches(footprint)) else {
            continue;
        };
        match (kind, act.harm) {
            (ProtectionKind::Occupied, _) => bail!(Occupied {
                what: what.clone(),
                way_out: way_out.clone()
            }),
            (ProtectionKind::InUse, _) => bail!("{}: it is in use: {what}; {way_out}", act.what),
            (_, Harm::Claim | Harm::Edit) => bail!(
                "{} needs {}, which holds {what}; {way_out}",
                act.cause,
                act.what
            ),
            _ => bail!("{} would wipe {what}; {way_out}", act.cause),
        }
    }
    Ok(Judged(acts))
}

impl Judged {
    pub fn acts(&self) -> &[Act] {
        &self.0
    }

    /// The disks that the install takes.
    pub fn claimed(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.0
            .iter()
            .filter(|act| act.harm == Harm::Claim)
            .flat_map(|act| &act.extents)
            .map(|extent| &extent.disk)
    }

    /// Takes each disk from its users, and opens to writing the bytes of these acts and no others.
    pub fn take_disks(&self) -> Result<()> {
        for disk in self.claimed() {
            disk.release()?;
            let writes = self
                .0
                .iter()
                .filter(|act| act.harm != Harm::Claim && !act.is_at_first_boot());
            let extents = writes
                .flat_map(|act| &act.extents)
                .filter(|extent| Arc::ptr_eq(&extent.disk, disk));
            disk.permit(extents.map(|extent| extent.range.clone()).collect());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::acts::{Cause, Extent};
    use crate::disk::inventory::Machine;
    use crate::disk::target::Access;

    fn disk() -> (tempfile::NamedTempFile, Arc<Target>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(4096).unwrap();
        let access = Access {
            writable: true,
            may_release_active: false,
        };
        let target = Target::open(
            &Machine {
                root: "/nonexistent".into(),
            },
            file.path(),
            access,
        )
        .unwrap();
        (file, Arc::new(target))
    }

    #[test]
    fn each_protection_stops_the_acts_that_reach_it() {
        let (_file, disk) = disk();
        let stops = |kind, cause, range: std::ops::Range<u64>| {
            let footprint = disk.footprint.part(&(100..200));
            let protections = [Protection {
                kind,
                footprint,
                what: String::new(),
                way_out: String::new(),
            }];
            let act = |harm| Act::new(harm, cause, "", vec![Extent::new(&disk, range.clone())]);
            [
                Harm::Claim,
                Harm::Edit,
                Harm::Relist,
                Harm::Format,
                Harm::Erase,
            ]
            .map(|harm| {
                if judge(vec![act(harm)], &protections).is_err() {
                    'x'
                } else {
                    '-'
                }
            })
            .iter()
            .collect::<String>()
        };
        for (kind, now, at_first_boot) in [
            (ProtectionKind::InUse, "xxxxx", "-----"),
            (ProtectionKind::Input { is_image: true }, "xxxxx", "-----"),
            (ProtectionKind::Input { is_image: false }, "--xxx", "-----"),
            (ProtectionKind::Kept { is_blank: false }, "--xxx", "--xxx"),
            (ProtectionKind::Kept { is_blank: true }, "--x-x", "--x-x"),
            (ProtectionKind::Reused, "----x", "-----"),
            (ProtectionKind::StorageData, "--xxx", "--xxx"),
            (ProtectionKind::ForeignData, "--xxx", "--xxx"),
            (ProtectionKind::PerhapsKept, "--xxx", "--xxx"),
            (ProtectionKind::Occupied, "-xxxx", "-xxxx"),
        ] {
            assert_eq!(stops(kind, Cause::Clearing, 199..300), now, "{kind:?}");
            assert_eq!(
                stops(kind, Cause::FirstBoot(""), 0..101),
                at_first_boot,
                "{kind:?}"
            );
            assert_eq!(stops(kind, Cause::Clearing, 200..300), "-----", "{kind:?}");
        }
    }

    #[test]
    fn a_disk_takes_no_write_beyond_the_judged_acts() {
        let (_file, disk) = disk();
        let act = |cause, range| Act::new(Harm::Erase, cause, "", vec![Extent::new(&disk, range)]);
        let acts = vec![
            Act::claim(&disk, Cause::Image),
            act(Cause::Image, 0..10),
            act(Cause::FirstBoot(""), 10..20),
        ];
        let judged = judge(acts, &[]).unwrap();
        assert!(disk.write_at(0, b"a").is_err());
        judged.take_disks().unwrap();
        disk.write_at(9, b"a").unwrap();
        assert!(
            disk.write_at(9, b"bb").is_err()
                && disk.zero(5..11).is_err()
                && disk.window(&(0..512), true).is_err()
        );
        assert_eq!(disk.read_at(9, 2).unwrap(), b"a\0");
    }
}
