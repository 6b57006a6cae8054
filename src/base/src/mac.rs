//! MAC addresses.

use anyhow::{Context, Result};

use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl std::str::FromStr for Mac {
    type Err = anyhow::Error;

    /// Takes colons, hyphens, Cisco's dots or nothing between the digits, in either case.
    fn from_str(written: &str) -> Result<Self> {
        let groups: Vec<_> = written.trim().split([':', '-', '.']).collect();
        let width = 12 / groups.len();
        // macOS and Solaris drop a byte's leading zero.
        let digits: String = groups
            .iter()
            .map(|group| {
                if width == 2 && group.len() == 1 {
                    format!("0{group}")
                } else {
                    (*group).to_owned()
                }
            })
            .collect();
        let is_even = groups.iter().all(|group| group.len() <= width);
        let bytes = hex::decode(digits)
            .ok()
            .filter(|_| is_even)
            .and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).with_context(|| {
            format!(
                "{:?} is not a MAC address, such as 52:54:00:a1:9c:ae",
                text::excerpt(written)
            )
        })
    }
}

impl std::fmt::Display for Mac {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}
