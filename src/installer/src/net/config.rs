//! The network that the kernel arguments set up, so that the installed system can be given the same
//! configuration.

use super::named_ports::NamedPorts;
use super::plan::NetworkPlan;
use super::{keyfiles, networkd};

#[derive(Clone, Default)]
pub struct NetworkConfig {
    pub plan: NetworkPlan,
    pub ports: NamedPorts,
}

impl NetworkConfig {
    /// Returns the path and contents of each networkd file.
    pub fn networkd_files(&self) -> Vec<(String, String)> {
        networkd::files(&self.plan, &self.ports)
    }

    /// Returns the file name and contents of each NetworkManager keyfile.
    pub fn keyfiles(&self) -> Vec<(String, String)> {
        keyfiles::files(&self.plan, &self.ports)
    }
}
