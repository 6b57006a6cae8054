//! MAC addresses.

use anyhow::{Context, Result};

use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl std::str::FromStr for Mac {
    type Err = anyhow::Error;

    /// Accepts upper or lower case digits, separated by colons, hyphens, Cisco's dots or nothing.
    fn from_str(input: &str) -> Result<Self> {
        let groups: Vec<_> = input.trim().split([':', '-', '.']).collect();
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
        let groups_fit = groups.iter().all(|group| group.len() <= width);
        let bytes = hex::decode(digits)
            .ok()
            .filter(|_| groups_fit)
            .and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).with_context(|| {
            format!(
                "{:?} is not a MAC address, such as 52:54:00:a1:9c:ae",
                text::excerpt(input)
            )
        })
    }
}

impl std::fmt::Display for Mac {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}
