//! Kubernetes's rules for names and values, and generators for its config files. The inputs are
//! `kubelet::Kubelet` and `control_plane::ControlPlane`, and the outputs are configs and manifests.
//!
//! Nothing here touches the machine or the network, or depends on the format of glowplug's
//! settings.

pub mod api_server;
pub mod balancer;
pub mod containerd;
pub mod control_plane;
pub mod defaults;
pub mod duration;
pub mod etcd;
pub mod feature_gates;
pub mod flags;
pub mod images;
pub mod kubeconfig;
pub mod kubelet;
pub mod kubelet_conflicts;
pub mod kubelet_fields;
pub mod labels;
pub mod manifests;
pub mod names;
pub mod quantity;
pub mod static_pods;
pub mod upgrade;
pub mod version;
