//! Detects Typhoon's kubelet unit. glowplug leaves that unit in place and writes the files that it
//! reads.

use glowplug_base::text;

use super::root::Root;

const UNIT_PATH: &str = "/etc/systemd/system/kubelet.service";
pub const CONFIG_PATH: &str = "/etc/kubernetes/kubelet.yaml";

pub struct KubeletUnit {
    /// The unit's `--hostname-override`, which the node's certificate must match.
    pub node_name: Option<String>,
}

pub fn kubelet_unit(root: &Root) -> Option<KubeletUnit> {
    let bytes = root.read(UNIT_PATH)?;
    let words = text::decode(&bytes).ok()?.split_whitespace();
    let flag = |name: &str| words.clone().find_map(|word| word.strip_prefix(name));
    (flag("--config=")? == CONFIG_PATH).then(|| KubeletUnit {
        node_name: flag("--hostname-override=")
            .and_then(|name| glowplug_cluster::kube::names::dns_name(name).ok()),
    })
}
