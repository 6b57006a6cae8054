//! The processors that glowplug runs on, under each maker's name for them.

use std::fmt;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Deserialize,
    serde::Serialize,
)]
pub enum Architecture {
    #[default]
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];
    pub const OWN: Self = match cfg!(target_arch = "aarch64") {
        true => Self::Aarch64,
        false => Self::X86_64,
    };

    /// As Linux and Rust name it.
    pub fn name(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    /// As Debian, Flatcar and Go do.
    pub fn short_name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    /// As the names of UEFI's loaders end.
    pub fn uefi_name(self) -> &'static str {
        ["x64", "aa64"][self as usize]
    }

    /// iPXE for a BIOS calls itself i386, whatever it runs on.
    pub fn named(written: &str) -> Option<Self> {
        let name = written.to_lowercase().replace("i386", "amd64");
        let has_it = |own: &Self| [own.name(), own.short_name()].contains(&&*name);
        Self::ALL.into_iter().find(has_it)
    }

    /// From the start of an ELF file, or of a UEFI program such as a kernel.
    pub fn of_program(head: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u16::from_le_bytes(*head.get(at..)?.first_chunk()?));
        let machine = match head {
            [0x7f, b'E', b'L', b'F', ..] => word(18)?,
            [b'M', b'Z', ..] => word(usize::from(word(0x3c)?) + 4)?,
            _ => return None,
        };
        match machine {
            62 | 0x8664 => Some(Self::X86_64),
            183 | 0xaa64 => Some(Self::Aarch64),
            _ => None,
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
