//! iPXE's own files. They are under the GPL, so they are read at the start and not built in.

use std::path::Path;

use anyhow::{Result, ensure};
use axum::body::Bytes;
use tracing::warn;

use crate::sys::files;

pub const BIOS: &str = "undionly.kpxe";
/// It drives the card through the firmware, so it works wherever that has.
pub const UEFI: &str = "snponly.efi";
const MAX_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Loaders(Vec<(&'static str, Bytes)>);

impl Loaders {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut found = Vec::new();
        for name in [BIOS, UEFI] {
            match files::read_if_present(&folder.join(name), MAX_BYTES)? {
                Some(bytes) => found.push((name, bytes.into())),
                None => warn!(
                    "{} lacks {name}, so firmware that needs it is not answered",
                    folder.display()
                ),
            }
        }
        ensure!(
            !found.is_empty(),
            "--proxy-dhcp needs iPXE; install the package ipxe, or name its folder with --ipxe"
        );
        Ok(Self(found))
    }

    pub fn get(&self, name: &str) -> Option<Bytes> {
        let found = self.0.iter().find(|(own, _)| *own == name);
        found.map(|(_, bytes)| bytes.clone())
    }
}
