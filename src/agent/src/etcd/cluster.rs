//! What etcd's members say of themselves and of each other.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use glowplug_base::fetch::{Fetcher, Location, Request, Route};
use glowplug_base::sys::threads;
use glowplug_cluster::kube::control_plane::ETCD;

use super::local::{self, Local};
use super::membership::{Member, PeerProbe};
use crate::controller::ETCD_PEER_PAIR;

/// Of which one try gets a third.
const PATIENCE: Duration = Duration::from_secs(15);

/// A cluster that has a quorum, through one of its members.
pub struct Quorum {
    pub peer_url: String,
    pub endpoint: String,
    pub members: Vec<Member>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub id: String,
    pub peer_url: String,
    pub learner: bool,
    pub healthy: bool,
    pub leader: bool,
    pub version: Option<String>,
    pub database_bytes: Option<u64>,
}

impl Local {
    /// The peer port answers even with no quorum, which the client port may not.
    pub fn members_at(&self, peer_url: &str) -> Result<Vec<Member>> {
        let path = |path: String| self.root.path(path);
        let ca = Location::Path(path(ETCD.file("ca.pem"))?);
        let fetcher = Fetcher::new(PATIENCE, Route::Direct, &[ca])?.with_identity(
            &path(ETCD_PEER_PAIR.certificate())?,
            &path(ETCD_PEER_PAIR.key())?,
        )?;
        let request = Request::get(&format!("{peer_url}/members").parse()?);
        let body = fetcher
            .exchange(&request, 1 << 20)
            .and_then(|own| own.success());
        Ok(serde_json::from_slice(&body.map_err(anyhow::Error::from)?)?)
    }

    /// In the order of `other_peer_urls`.
    pub fn look_around(&self) -> Result<Vec<PeerProbe>> {
        threads::each(&self.other_peer_urls, |url| {
            let look = || match local::is_listening(url)? {
                true => self
                    .members_at(url)
                    .map(PeerProbe::Members)
                    .context(url.clone()),
                false => Ok(PeerProbe::NoEtcd),
            };
            Ok(look().unwrap_or_else(|error| PeerProbe::Unknown(format!("{error:#}"))))
        })
    }

    /// Whether it can read through a quorum.
    pub fn is_healthy(&self, endpoint: &str) -> bool {
        // With --write-out=json, 3.4 succeeds whatever it finds.
        local::is_listening(endpoint).unwrap_or(false)
            && self.call(endpoint, &["get", "health"]).is_ok()
    }

    /// Through another controller.
    pub fn find_quorum(&self, sightings: &[PeerProbe]) -> Option<Quorum> {
        let through = |(url, sighting): (&String, &PeerProbe)| {
            let PeerProbe::Members(members) = sighting else {
                return None;
            };
            let own = members.iter().find(|own| own.is_at(url))?;
            let endpoint = own.client_urls.first().filter(|own| self.is_healthy(own))?;
            Some(Quorum {
                peer_url: url.clone(),
                endpoint: endpoint.clone(),
                // It has caught up now.
                members: self.members_at(url).ok()?,
            })
        };
        self.other_peer_urls.iter().zip(sightings).find_map(through)
    }

    pub fn with_health(&self, members: &[Member]) -> Result<Vec<(Member, bool)>> {
        threads::each(members, |own| {
            let is_healthy = self
                .endpoint_of(own)
                .is_some_and(|url| self.is_healthy(url));
            Ok((own.clone(), is_healthy))
        })
    }

    fn endpoint_of<'a>(&'a self, member: &'a Member) -> Option<&'a str> {
        let given = member.client_urls.first().filter(|_| !member.is_learner)?;
        Some(if member.is_at(&self.peer_url) {
            &self.client_url
        } else {
            given
        })
    }

    pub fn status(&self, endpoint: &str) -> Result<Value> {
        let mut printed: Value =
            serde_json::from_str(&self.call(endpoint, &["endpoint", "status"])?)?;
        let status = printed.pointer_mut("/0/Status").map(Value::take);
        status.context("etcdctl printed no status")
    }

    /// As this controller's member knows them, or else as another's does.
    pub fn members(&self) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        struct List {
            members: Vec<Member>,
        }
        if self.is_healthy(&self.client_url) {
            let printed = self.call(&self.client_url, &["member", "list"])?;
            return Ok(serde_json::from_str::<List>(&printed)?.members);
        }
        let sightings = self.look_around()?;
        if let Some(quorum) = self.find_quorum(&sightings) {
            return Ok(quorum.members);
        }
        let others = sightings.into_iter().find_map(|own| match own {
            PeerProbe::Members(members) => Some(members),
            _ => None,
        });
        self.members_at(&self.peer_url).or_else(|error| {
            others.ok_or(anyhow!(
                "no member of etcd answers; see journalctl -u etcd-member: {error:#}"
            ))
        })
    }

    /// In order of name.
    pub fn rows(&self) -> Result<Vec<Row>> {
        self.program("etcdctl")?;
        let mut rows = threads::each(&self.with_health(&self.members()?)?, |(own, healthy)| {
            let endpoint = self
                .endpoint_of(own)
                .filter(|url| local::is_listening(url).unwrap_or(false));
            let status = endpoint
                .and_then(|url| self.status(url).ok())
                .unwrap_or_default();
            Ok(Row {
                name: own.label(),
                id: format!("{:x}", own.id),
                peer_url: own.peer_urls.join(","),
                learner: own.is_learner,
                healthy: *healthy,
                leader: status["leader"] == own.id,
                version: status["version"].as_str().map(str::to_owned),
                database_bytes: status["dbSize"].as_u64(),
            })
        })?;
        rows.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(rows)
    }

    /// Fails if another controller could go on serving what this one is about to replace.
    pub fn check_no_quorum_elsewhere(&self) -> Result<()> {
        if let Some(quorum) = self.find_quorum(&self.look_around()?) {
            bail!(
                "etcd has a quorum on {}, so this would make a second cluster; stop etcd-member.service on every controller first, or run glowplug etcd rejoin here",
                local::host_of(&quorum.peer_url)
            );
        }
        Ok(())
    }
}
