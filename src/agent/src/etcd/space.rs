//! The rules for when a member's database is worth defragmenting. This module does no I/O.

/// The sizes of one member's database, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// The size of the file, which is what counts towards the quota.
    pub size: u64,
    /// The part of the file that holds data. Defragmenting frees the rest.
    pub in_use: u64,
    pub quota: u64,
}

impl Space {
    /// A member answers no requests while it is defragmented, so that must free a twentieth of the
    /// quota. It must also halve the file, unless the file is close to the quota.
    pub fn is_worth_defragmenting(self) -> bool {
        let unused = self.size.saturating_sub(self.in_use);
        let is_close_to_quota = self.size >= self.quota / 4 * 3;
        unused >= self.quota / 20 && (unused >= self.in_use || is_close_to_quota)
    }

    /// Whether a tenth of the quota is free. With less, the NOSPACE alarm would soon be back.
    pub fn has_room(self) -> bool {
        self.size <= self.quota / 10 * 9
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_is_defragmented_only_if_that_frees_enough() {
        for (size, in_use, is_worth_it) in [
            (90, 1, false),
            (200, 100, true),
            (1400, 800, false),
            (1500, 1400, true),
            (1990, 1900, false),
            (10, 20, false),
        ] {
            let space = Space {
                size,
                in_use,
                quota: 2000,
            };
            assert_eq!(space.is_worth_defragmenting(), is_worth_it, "{space:?}");
        }
    }
}
