//! The CPU architectures that glowplug runs on, and the names that other projects use for them.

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
    pub const NATIVE: Self = match cfg!(target_arch = "aarch64") {
        true => Self::Aarch64,
        false => Self::X86_64,
    };

    /// The name that Linux and Rust use.
    pub fn name(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    /// The name that Debian, Flatcar and Go use.
    pub fn short_name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    /// The suffix of UEFI boot loaders' file names.
    pub fn uefi_name(self) -> &'static str {
        ["x64", "aa64"][self as usize]
    }

    /// Parses either form of the name. i386 counts as x86_64, because iPXE's BIOS build reports
    /// i386 on any processor.
    pub fn from_name(input: &str) -> Option<Self> {
        let name = input.to_lowercase().replace("i386", "amd64");
        let has_name = |architecture: &Self| {
            [architecture.name(), architecture.short_name()].contains(&&*name)
        };
        Self::ALL.into_iter().find(has_name)
    }

    /// Detects the architecture from the first bytes of an ELF file, or of a UEFI program such as a
    /// kernel.
    pub fn of_program(head: &[u8]) -> Option<Self> {
        let u16_at = |offset: usize| Some(u16::from_le_bytes(*head.get(offset..)?.first_chunk()?));
        let machine = match head {
            [0x7f, b'E', b'L', b'F', ..] => u16_at(18)?,
            [b'M', b'Z', ..] => u16_at(usize::from(u16_at(0x3c)?) + 4)?,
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
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
