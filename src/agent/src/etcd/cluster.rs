//! Asks etcd's members about themselves and about each other.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Serialize, Serializer};

use glowplug_base::fetch::{Fetcher, Location, Request, Route};
use glowplug_base::sys::threads;
use glowplug_cluster::etcd_copy::EtcdAlarm;
use glowplug_cluster::kube::control_plane::ETCD;

use super::alarm::AlarmReport;
use super::gateway::Gateway;
use super::local::{self, LocalMember};
use super::membership::{Member, PeerProbe};
use crate::controller::{ETCD_CLIENT_PAIR, ETCD_PEER_PAIR};
use crate::pair_store::PairPaths;

/// The fetcher's timeout. Each request gets a third of it.
const FETCH_TIMEOUT: Duration = Duration::from_secs(15);

/// A cluster that has a quorum, and the member through which it was reached.
pub struct Quorum {
    pub peer_url: String,
    pub client_url: String,
    pub members: Vec<Member>,
}

/// One row of `glowplug etcd members`.
#[derive(Serialize)]
pub struct MemberRow {
    pub name: String,
    pub id: String,
    pub peer_url: String,
    pub learner: bool,
    pub healthy: bool,
    /// The cluster's most serious alarm, as far as this member knows.
    #[serde(serialize_with = "kind_of_alarm")]
    pub alarm: Option<AlarmReport>,
    pub leader: bool,
    pub version: Option<String>,
    pub database_bytes: Option<u64>,
}

fn kind_of_alarm<S: Serializer>(alarm: &Option<AlarmReport>, out: S) -> Result<S::Ok, S::Error> {
    let kind: Option<EtcdAlarm> = alarm.as_ref().map(|alarm| alarm.kind);
    kind.serialize(out)
}

impl LocalMember {
    /// Returns a fetcher that trusts etcd's CA and presents the given certificate.
    fn fetcher(&self, identity: PairPaths) -> Result<Fetcher> {
        let ca = Location::Path(self.root.path(ETCD.file("ca.pem"))?);
        Fetcher::new(FETCH_TIMEOUT, Route::Direct, &[ca])?.with_identity(
            &self.root.path(identity.certificate())?,
            &self.root.path(identity.key())?,
        )
    }

    pub fn gateway(&self, client_url: &str) -> Result<Gateway> {
        let url = client_url.parse().context("invalid client URL of etcd")?;
        Ok(Gateway::new(self.fetcher(ETCD_CLIENT_PAIR)?, url))
    }

    /// Gets the member list from a peer port. Unlike the client port, the peer port always answers
    /// without a quorum.
    pub fn members_at(&self, peer_url: &str) -> Result<Vec<Member>> {
        let request = Request::get(&format!("{peer_url}/members").parse()?);
        let reply = self.fetcher(ETCD_PEER_PAIR)?.exchange(&request, 1 << 20)?;
        Ok(serde_json::from_slice(&reply.success()?)?)
    }

    /// Probes the other controllers. The results are in the order of `other_peer_urls`.
    pub fn probe_peers(&self) -> Result<Vec<PeerProbe>> {
        threads::each(&self.other_peer_urls, |url| {
            let probe = || match local::is_listening(url)? {
                true => self
                    .members_at(url)
                    .map(PeerProbe::Members)
                    .context(url.clone()),
                false => Ok(PeerProbe::NoEtcd),
            };
            Ok(probe().unwrap_or_else(|error| PeerProbe::Unknown(format!("{error:#}"))))
        })
    }

    /// Whether the member at `client_url` can serve a read through a quorum. An alarm does not
    /// change that, so the rules that protect the quorum ignore alarms.
    pub fn is_healthy(&self, client_url: &str) -> bool {
        local::is_listening(client_url).unwrap_or(false)
            && (self.gateway(client_url)).is_ok_and(|gateway| gateway.is_healthy())
    }

    /// Explains the cluster's most serious alarm. Returns `None` if there is none, or if this
    /// controller's member does not answer.
    pub fn alarm(&self) -> Option<AlarmReport> {
        let alarms = self.gateway(&self.client_url).ok()?.alarms().ok()?;
        if alarms.is_empty() {
            return None;
        }
        let members = self.members_at(&self.peer_url).unwrap_or_default();
        AlarmReport::of(&alarms, &members)
    }

    /// Finds another controller whose member has a quorum.
    pub fn find_quorum(&self, probes: &[PeerProbe]) -> Option<Quorum> {
        let quorum_at = |(peer_url, probe): (&String, &PeerProbe)| {
            let mut members = probe.members()?.iter();
            let peer = members.find(|member| member.is_at(peer_url))?;
            let client_url = peer
                .client_urls
                .first()
                .filter(|url| self.is_healthy(url))?;
            Some(Quorum {
                peer_url: peer_url.clone(),
                client_url: client_url.clone(),
                // The health check made the peer catch up, so its member list is now current.
                members: self.members_at(peer_url).ok()?,
            })
        };
        self.other_peer_urls.iter().zip(probes).find_map(quorum_at)
    }

    /// Pairs each member with whether it is healthy.
    pub fn with_health(&self, members: &[Member]) -> Result<Vec<(Member, bool)>> {
        threads::each(members, |member| {
            let client_url = self.client_url_of(member);
            let is_healthy = client_url.is_some_and(|url| self.is_healthy(url));
            Ok((member.clone(), is_healthy))
        })
    }

    /// Returns `None` for a learner, and for a member that has not started.
    pub fn client_url_of<'a>(&'a self, member: &'a Member) -> Option<&'a str> {
        let advertised = member.client_urls.first().filter(|_| !member.is_learner)?;
        Some(if member.is_at(&self.peer_url) {
            &self.client_url
        } else {
            advertised
        })
    }

    /// Gets the member list from this controller's member, or else from another controller's.
    pub fn members(&self) -> Result<Vec<Member>> {
        if self.is_healthy(&self.client_url)
            && let Ok(members) = self.gateway(&self.client_url)?.members()
        {
            return Ok(members);
        }
        let probes = self.probe_peers()?;
        if let Some(quorum) = self.find_quorum(&probes) {
            return Ok(quorum.members);
        }
        self.members_at(&self.peer_url).or_else(|error| {
            let from_peer = probes.iter().find_map(PeerProbe::members);
            from_peer.map(<[Member]>::to_vec).ok_or(anyhow!(
                "no etcd member answers; see journalctl -u etcd-member: {error:#}"
            ))
        })
    }

    /// Describes every member, sorted by name.
    pub fn rows(&self) -> Result<Vec<MemberRow>> {
        let members = self.members()?;
        let mut rows = threads::each(&self.with_health(&members)?, |(member, has_quorum)| {
            let gateway = self
                .client_url_of(member)
                .filter(|url| local::is_listening(url).unwrap_or(false))
                .and_then(|url| self.gateway(url).ok());
            let status = gateway.as_ref().and_then(|gateway| gateway.status().ok());
            let alarms = gateway.and_then(|gateway| gateway.alarms().ok());
            Ok(MemberRow {
                name: member.label(),
                id: format!("{:x}", member.id),
                peer_url: member.peer_urls.join(","),
                learner: member.is_learner,
                healthy: *has_quorum && alarms.as_ref().is_some_and(Vec::is_empty),
                alarm: alarms.and_then(|alarms| AlarmReport::of(&alarms, &members)),
                leader: (status.as_ref()).is_some_and(|status| status.leader_id == member.id),
                database_bytes: status.as_ref().map(|status| status.database_bytes),
                version: status.map(|status| status.version),
            })
        })?;
        rows.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(rows)
    }

    /// Fails if other controllers could keep serving the cluster that this one is about to replace.
    pub fn check_no_quorum_elsewhere(&self) -> Result<()> {
        if self.serves_only_grpc {
            bail!(
                "etcd's listen-client-http-urls hides whether another controller has a quorum; remove it from extra_args, and run glowplug node on every controller"
            );
        }
        if let Some(quorum) = self.find_quorum(&self.probe_peers()?) {
            bail!(
                "etcd has a quorum on {}, so this would create a second cluster; stop etcd-member.service on every controller first, or run glowplug etcd rejoin here",
                local::host_of(&quorum.peer_url)
            );
        }
        Ok(())
    }
}
