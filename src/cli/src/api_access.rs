//! `glowplug balance` and `glowplug vip`, which keep the API reachable when a controller is lost.

use std::net::IpAddr;
use std::path::PathBuf;

use glowplug_agent::{Root, balancer, virtual_address};
use glowplug_base::failure::Failure;

#[derive(clap::Args)]
pub struct BalanceArgs {
    /// The node's settings, which are used until `glowplug node` has stored the list of API servers
    /// [default: /etc/glowplug/node.yaml, under --root]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read and write the node's files under this folder
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub fn balance(args: BalanceArgs) -> Result<(), Failure> {
    balancer::run(args.config.as_deref(), &Root(args.root))
}

#[derive(clap::Args)]
pub struct VipArgs {
    /// The addresses of the setting api_vip
    #[arg(required = true, num_args = 1..=2, value_name = "ADDRESS")]
    addresses: Vec<IpAddr>,
    /// Read the node's files under this folder; the addresses still go on this machine's interfaces
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub fn vip(args: VipArgs) -> Result<(), Failure> {
    virtual_address::run(&args.addresses, &Root(args.root))
}
