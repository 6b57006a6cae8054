//! Reads and writes a virtual address's lease, through this controller's own member of etcd.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::election::Record;
use crate::etcd::gateway::Gateway;
use crate::etcd::local::LocalMember;

/// A write that was sent to a lost leader is never answered, so it is soon tried again.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Lease<'a> {
    member: &'a LocalMember,
    key: String,
    gateway: Option<Gateway>,
}

impl<'a> Lease<'a> {
    pub fn new(member: &'a LocalMember, address: IpAddr) -> Self {
        Self {
            member,
            key: format!("/glowplug/api-vip/{address}"),
            gateway: None,
        }
    }

    /// Reads the member's own copy, which works while etcd elects a leader.
    pub fn read(&mut self) -> Result<Record> {
        self.call(|gateway, key| gateway.local_value(key))
            .context("reading the lease")
    }

    /// Returns false if the lease no longer has the value `old`.
    pub fn replace(&mut self, old: &Record, new: &str) -> Result<bool> {
        self.call(|gateway, key| gateway.compare_and_put(key, old.as_deref(), new))
            .context("writing the lease")
    }

    /// After a failure, the next call reads the certificates again and makes a new connection.
    fn call<T>(&mut self, request: impl FnOnce(&Gateway, &str) -> Result<T>) -> Result<T> {
        let open = || {
            let gateway = self.member.gateway(&self.member.client_url)?;
            anyhow::Ok(gateway.with_stall_limit(REQUEST_TIMEOUT))
        };
        let gateway = self.gateway.take().map_or_else(open, Ok)?;
        let answer = request(&gateway, &self.key)?;
        self.gateway = Some(gateway);
        Ok(answer)
    }
}
