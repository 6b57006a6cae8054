//! Where the asset cache has glowplug's own files.

use glowplug_base::sys::architecture::Architecture;

pub fn own_asset(architecture: Architecture, name: &str) -> String {
    match architecture {
        Architecture::X86_64 => format!("glowplug/{name}"),
        other => format!("glowplug/{other}/{name}"),
    }
}
