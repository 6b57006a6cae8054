//! Typhoon's own kubelet unit, which glowplug leaves in place and writes the files for.

use glowplug_base::text;

use super::root::Root;

const UNIT_PATH: &str = "/etc/systemd/system/kubelet.service";
pub const CONFIG_PATH: &str = "/etc/kubernetes/kubelet.yaml";

pub struct KubeletUnit {
    /// The name that it gives the kubelet, which the certificate must carry.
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
