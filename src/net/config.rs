//! The network that the kernel arguments set up, for the installed system to have as well.

use super::named_ports::NamedPorts;
use super::networkd;
use super::plan::NetworkPlan;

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
}
