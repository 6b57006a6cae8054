//! The network that the kernel arguments set up, for the installed system to have as well.

use super::named_ports::NamedPorts;
use super::plan::NetworkPlan;
use super::{keyfiles, networkd};

#[derive(Clone, Default)]
pub struct NetworkConfig {
    pub plan: NetworkPlan,
    pub ports: NamedPorts,
}

impl NetworkConfig {
    /// Paths and their contents.
    pub fn networkd_files(&self) -> Vec<(String, String)> {
        networkd::files(&self.plan, &self.ports)
    }

    /// NetworkManager's, by their file names.
    pub fn keyfiles(&self) -> Vec<(String, String)> {
        keyfiles::files(&self.plan, &self.ports)
    }
}
