//! Kubernetes's rules for names and values, and the files that it reads. `kubelet::Kubelet` and
//! `control_plane::ControlPlane` go in; configs and manifests come out.
//! Nothing here touches the machine or the network, or knows how settings are written.

pub mod api_server;
pub mod control_plane;
pub mod defaults;
pub mod duration;
pub mod etcd;
pub mod feature_gates;
pub mod flags;
pub mod kubeconfig;
pub mod kubelet;
pub mod kubelet_fields;
pub mod labels;
pub mod manifests;
pub mod names;
pub mod quantity;
pub mod static_pods;
pub mod upgrade;
pub mod version;
