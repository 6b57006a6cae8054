//! The paths of glowplug's own files in the asset cache.

use glowplug_base::sys::architecture::Architecture;

pub fn glowplug_asset_path(architecture: Architecture, name: &str) -> String {
    match architecture {
        Architecture::X86_64 => format!("glowplug/{name}"),
        other => format!("glowplug/{other}/{name}"),
    }
}
