//! The one place that decides what may be destroyed. It checks every operation of a plan against
//! every protection.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::disk::footprint::Footprint;
use crate::disk::operations::{Impact, Operation};
use crate::disk::target::Target;

pub struct Protection {
    pub kind: ProtectionKind,
    pub footprint: Footprint,
    /// A description of what is protected.
    pub what: String,
    /// What the user can do about a refusal.
    pub advice: String,
}

#[derive(Clone, Copy, Debug)]
pub enum ProtectionKind {
    /// The disk is in use by a mount, swap, an array or volume that extends to another disk, or
    /// another glowplug.
    InUse,
    /// A file that the install reads. The image is read again after the first write, so its
    /// filesystem must even stay mounted.
    Input { is_image: bool },
    /// A partition that the user asked to keep. To be safe, it may be formatted only if it holds
    /// nothing but zeros.
    Kept { is_blank: bool },
    /// Data that a config expects to reuse. An explicit wipe by the same user overrides this
    /// protection.
    Reused,
    /// Ceph or ZFS data on a disk that may have been named by mistake.
    StorageData,
    /// Any other data on a disk that may have been named by mistake, while the old install is on
    /// another disk.
    ForeignData,
    /// A partition that the user may have meant with a keep option that matches nothing.
    PerhapsKept,
    /// Any data that a first install finds on a disk.
    Occupied,
}

/// The error with which a first install refuses a used disk. glowplug-server shows it separately
/// from a failure.
#[derive(Debug)]
pub struct Occupied {
    /// Says which disk holds what data.
    pub what: String,
    pub advice: String,
}

impl fmt::Display for Occupied {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}; {}", self.what, self.advice)
    }
}

impl std::error::Error for Occupied {}

impl ProtectionKind {
    fn forbids(self, harm: Impact, at_first_boot: bool) -> bool {
        let destroys = harm.destroys_data();
        match self {
            Self::Kept { is_blank } => destroys && !(is_blank && harm == Impact::Format),
            Self::StorageData | Self::ForeignData | Self::PerhapsKept => destroys,
            Self::Occupied => harm != Impact::Claim,
            // The remaining protections apply only until the install ends.
            _ if at_first_boot => false,
            Self::InUse => true,
            Self::Input { is_image } => is_image || destroys,
            Self::Reused => harm == Impact::Erase,
        }
    }
}

/// Proof that no protection forbids these operations.
pub struct AllowedOperations(Vec<Operation>);

pub fn check(operations: Vec<Operation>, protections: &[Protection]) -> Result<AllowedOperations> {
    for Protection {
        kind,
        footprint,
        what,
        advice,
    } in protections
    {
        let mut forbidden = operations
            .iter()
            .filter(|operation| kind.forbids(operation.impact, operation.is_at_first_boot()));
        let Some(operation) = forbidden.find(|operation| operation.overlaps(footprint)) else {
            continue;
        };
        match (kind, operation.impact) {
            (ProtectionKind::Occupied, _) => bail!(Occupied {
                what: what.clone(),
                advice: advice.clone()
            }),
            (ProtectionKind::InUse, _) => {
                bail!("{}: it is in use: {what}; {advice}", operation.what)
            }
            (_, Impact::Claim | Impact::Edit) => bail!(
                "{} needs {}, which holds {what}; {advice}",
                operation.cause,
                operation.what
            ),
            _ => bail!("{} would wipe {what}; {advice}", operation.cause),
        }
    }
    Ok(AllowedOperations(operations))
}

impl AllowedOperations {
    pub fn operations(&self) -> &[Operation] {
        &self.0
    }

    /// Returns the disks that the install claims for itself.
    pub fn claimed(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.0
            .iter()
            .filter(|operation| operation.impact == Impact::Claim)
            .flat_map(|operation| &operation.extents)
            .map(|extent| &extent.disk)
    }

    /// Releases each claimed disk from whatever uses it, and permits writes to exactly the bytes
    /// that these operations cover.
    pub fn take_disks(&self) -> Result<()> {
        for disk in self.claimed() {
            disk.release()?;
            let writes = self.0.iter().filter(|operation| {
                operation.impact != Impact::Claim && !operation.is_at_first_boot()
            });
            let extents = writes
                .flat_map(|operation| &operation.extents)
                .filter(|extent| Arc::ptr_eq(&extent.disk, disk));
            disk.permit(extents.map(|extent| extent.range.clone()).collect());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::inventory::Machine;
    use crate::disk::operations::{Cause, Extent};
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
    fn each_protection_stops_the_operations_that_reach_it() {
        let (_file, disk) = disk();
        let stops = |kind, cause, range: std::ops::Range<u64>| {
            let footprint = disk.footprint.part(&(100..200));
            let protections = [Protection {
                kind,
                footprint,
                what: String::new(),
                advice: String::new(),
            }];
            let operation =
                |harm| Operation::new(harm, cause, "", vec![Extent::new(&disk, range.clone())]);
            [
                Impact::Claim,
                Impact::Edit,
                Impact::Relist,
                Impact::Format,
                Impact::Erase,
            ]
            .map(|harm| {
                if check(vec![operation(harm)], &protections).is_err() {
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
    fn a_disk_accepts_no_write_beyond_the_allowed_operations() {
        let (_file, disk) = disk();
        let operation = |cause, range| {
            Operation::new(Impact::Erase, cause, "", vec![Extent::new(&disk, range)])
        };
        let operations = vec![
            Operation::claim(&disk, Cause::Image),
            operation(Cause::Image, 0..10),
            operation(Cause::FirstBoot(""), 10..20),
        ];
        let allowed = check(operations, &[]).unwrap();
        assert!(disk.write_at(0, b"a").is_err());
        allowed.take_disks().unwrap();
        disk.write_at(9, b"a").unwrap();
        assert!(
            disk.write_at(9, b"bb").is_err()
                && disk.zero(5..11).is_err()
                && disk.attach_loop(&(0..512), true).is_err()
        );
        assert_eq!(disk.read_at(9, 2).unwrap(), b"a\0");
    }
}
