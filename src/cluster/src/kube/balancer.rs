//! The address at which a node's own programs reach the API, through `glowplug balance`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Every API server's certificate has this IP address, so using the balancer needs no new name.
pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7445);
pub const URL: &str = "https://127.0.0.1:7445";
/// The setting that lists the API servers behind the balancer.
pub const BACKENDS_KEY: &str = "api_backends";
/// The label of each Node whose balancer knows the controllers.
pub const NODE_LABEL: &str = "glowplug/balancer";
/// Each backend costs every node a thread and a connection.
pub const MAX_BACKENDS: usize = 16;
