//! Adds a controller to the etcd cluster, and removes one from it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{RetryError, poll_until_ready};
use glowplug_base::sys::files;
use glowplug_cluster::etcd_copy::EtcdAlarm;
use glowplug_cluster::protocol::Poll;

use super::alarm::Alarm;
use super::cluster::Quorum;
use super::gateway::Promotion;
use super::local::{self, LocalMember};
use super::membership::{self, History, Member, PeerProbe, ServerView, Start};
use crate::identity::Identity;
use crate::options::Options;
use crate::{machine_key, node_status, record, unit_files};

/// Says how etcd starts. etcd-member.service reads this file after the member's environment file.
const START_PATH: &str = "/run/glowplug/etcd.env";
/// Records `etcd join --new` until the unit next starts etcd.
const ALLOW_NEW_PATH: &str = "/run/glowplug/etcd-new";

/// Records that another controller was seen with data. Without this record, a controller whose etcd
/// is stopped for a restore would look just like a blank one.
const SEEN_PATH: &str = "/var/lib/glowplug/etcd-seen";
const LEARNER_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to watch a learner through one member before looking for a quorum again. A member that
/// is cut off keeps returning its old member list.
const LEARNER_WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Decides how etcd starts. This runs before each start of etcd, and etcd must not start unless it
/// succeeds.
pub fn prepare(local: &LocalMember, ask_server: impl FnOnce() -> ServerView) -> Result<String> {
    let (start_path, allow_new_path) = (
        local.root.path(START_PATH)?,
        local.root.path(ALLOW_NEW_PATH)?,
    );
    let _ = std::fs::remove_file(&start_path);
    if local.has_data() {
        let _ = std::fs::remove_file(allow_new_path);
        check_still_member(local)?;
        return Ok("etcd starts from its data".to_owned());
    }
    let probes = local.probe_peers()?;
    let seen_path = local.root.path(SEEN_PATH)?;
    let mut seen_members = probes.iter().filter_map(PeerProbe::members).flatten();
    if seen_members.any(Member::has_started) {
        files::refresh(&seen_path, b"", 0o644)?;
    }
    let start = match local.find_quorum(&probes) {
        Some(quorum) => Start::Existing(add_to_cluster(local, &quorum)?),
        None => {
            let history = History {
                knows_of_cluster: local.joins_existing || local.has_been_member(),
                server: ask_server(),
                has_seen_cluster: seen_path.exists(),
                may_start_empty: allow_new_path.exists(),
            };
            membership::start_without_quorum(&local.peer_url, &probes, history)?
        }
    };
    // A database without its write-ahead log belongs to no member.
    local.set_data_aside()?;
    let (environment, message) = match start {
        Start::New => (
            "ETCD_INITIAL_CLUSTER_STATE=new\n".to_owned(),
            "etcd starts a new cluster",
        ),
        Start::Existing(members) => (
            existing_cluster_environment(local, &members)?,
            "etcd joins the cluster",
        ),
    };
    files::replace(&start_path, environment.as_bytes(), 0o644)?;
    // The operator allowed one empty cluster, not another if the data is lost again later.
    let _ = std::fs::remove_file(allow_new_path);
    Ok(message.to_owned())
}

/// Asks the glowplug-server in the settings file `config` whether the cluster has ever had etcd
/// data.
pub fn ask_server(config: &Path, options: &Options) -> ServerView {
    let root = &options.root;
    let settings = match record::load_settings(config, root) {
        Ok(settings) => settings,
        // Only a node that glowplug-server manages has a machine key.
        Err(_) if !machine_key::exists(root) => return ServerView::Unknown,
        Err(error) => return ServerView::Unreachable(format!("{error:#}")),
    };
    if !settings.credentials.has_server() {
        return ServerView::Unknown;
    }
    let ask = || {
        let name = Identity::find(&settings, options)?.name;
        let server = machine_key::server(&settings, root, &name)?;
        server.context("the settings name no server")?.poll(&Poll {
            standing: node_status::collect(
                &settings,
                &name,
                node_status::glowplug_digest(root),
                root,
            ),
            takes_orders: false,
            prefetched_step: None,
            progress: None,
            health: None,
        })
    };
    match ask().map(|response| response.others_hold_etcd) {
        Ok(Some(true)) => ServerView::HasHadEtcd,
        Ok(Some(false)) => ServerView::NeverHadEtcd,
        Ok(None) => ServerView::Unknown,
        Err(error) => ServerView::Unreachable(format!("{error:#}")),
    }
}

/// Fails if the running cluster no longer lists this member. Members that were offline during a
/// restore could otherwise bring the old cluster back beside the restored one.
fn check_still_member(local: &LocalMember) -> Result<()> {
    let Some(id) = local.marked_id() else {
        return Ok(());
    };
    let quorum = local.find_quorum(&local.probe_peers().unwrap_or_default());
    if let Some(quorum) =
        quorum.filter(|quorum| quorum.members.iter().all(|member| member.id != id))
    {
        bail!(
            "the cluster on {} does not list this member, which was removed or predates a restore; run glowplug etcd rejoin",
            local::host_of(&quorum.peer_url)
        );
    }
    Ok(())
}

/// Returns the environment for joining. etcd requires it to list exactly the cluster's members.
fn existing_cluster_environment(local: &LocalMember, members: &[Member]) -> Result<String> {
    let mut entries = Vec::new();
    for member in members {
        let name = match member.is_at(&local.peer_url) {
            true => local.name.clone(),
            false => format!("{:x}", member.id),
        };
        entries.extend(member.peer_urls.iter().map(|url| format!("{name}={url}")));
    }
    let cluster = entries.join(",");
    ensure!(
        !cluster.contains(|letter: char| !letter.is_ascii_graphic() || "\"'\\".contains(letter)),
        "an etcd member has an invalid peer URL"
    );
    Ok(format!(
        "ETCD_INITIAL_CLUSTER_STATE=existing\nETCD_INITIAL_CLUSTER={cluster}\n"
    ))
}

/// Adds this member as a learner, in place of any dead member with its name or URL. Returns the new
/// member list.
fn add_to_cluster(local: &LocalMember, quorum: &Quorum) -> Result<Vec<Member>> {
    for old in &quorum.members {
        let is_here = old.is_at(&local.peer_url);
        // This is one of the initial members and has never started, so its place is still reserved.
        if is_here && !old.has_started() && !old.is_learner {
            return Ok(quorum.members.clone());
        }
        if is_here || old.name == local.name {
            remove_dead(local, &quorum.client_url, &quorum.members, old)?;
        }
    }
    info!("adding {} to etcd as a learner", local.name);
    local
        .gateway(&quorum.client_url)?
        .add_learner(&local.peer_url)
        .context("adding this member")?;
    local.members_at(&quorum.peer_url)
}

fn check_removable(local: &LocalMember, members: &[Member], member: &Member) -> Result<()> {
    let name = member.label();
    for url in &member.peer_urls {
        ensure!(
            !local::is_listening(url).unwrap_or(false),
            "the member {name} is alive at {url}; stop etcd there first"
        );
    }
    membership::check_quorum_without(&local.with_health(members)?, member.id)
        .with_context(|| format!("the member {name} cannot be removed"))
}

fn remove_dead(
    local: &LocalMember,
    client_url: &str,
    members: &[Member],
    member: &Member,
) -> Result<()> {
    check_removable(local, members, member)?;
    info!("removing the dead member {} from etcd", member.label());
    let gateway = local.gateway(client_url)?;
    gateway.remove_member(member.id)?;
    // The corrupt data has left with the member, but etcd would keep the alarm about it.
    let alarm = Alarm {
        kind: EtcdAlarm::Corrupt,
        member_id: member.id,
    };
    gateway
        .disarm(alarm)
        .context("disarming any CORRUPT alarm about the removed member")
}

/// Removes the member of a controller that is permanently gone.
pub fn remove(local: &LocalMember, name: &str) -> Result<(), Failure> {
    let find = || {
        let members = local.members()?;
        let is_named = |member: &&Member| {
            [member.label(), format!("{:x}", member.id)].contains(&name.to_lowercase())
        };
        let member = members.iter().find(is_named).cloned();
        let member = member.context("etcd has no such member; glowplug etcd members lists them")?;
        check_removable(local, &members, &member)?;
        Ok((members, member))
    };
    let (members, member) = find().map_err(Refused)?;
    remove_dead(local, &local.client_url, &members, &member).map_err(Failed)
}

/// Allows the next start of etcd to create an empty cluster, unless a running cluster is visible.
pub fn allow_new(local: &LocalMember) -> Result<(), Failure> {
    let check = || {
        ensure!(
            !local.has_data(),
            "this member already has data, and etcd will start from that data"
        );
        local.check_no_quorum_elsewhere()
    };
    check().map_err(Refused)?;
    let allow = || files::replace(&local.root.path(ALLOW_NEW_PATH)?, b"", 0o644);
    allow().and_then(|()| local.start()).map_err(Failed)
}

/// Waits until this member is a voting member, and promotes it if it is a learner.
pub fn promote(local: &LocalMember, timeout: Duration) -> Result<()> {
    let check_voting = || {
        // The other members are asked first, because a learner refuses nearly every request.
        let probes = local.probe_peers()?;
        let mut member_lists = probes.iter().filter_map(PeerProbe::members);
        if member_lists.any(|members| as_learner(local, members).is_some()) {
            match local.find_quorum(&probes) {
                Some(quorum) => {
                    promote_when_caught_up(local, quorum, timeout.min(LEARNER_WATCH_TIMEOUT))?
                }
                // The list that shows a learner may date from before a restore.
                None => ensure!(lists_itself_as_voter(local), "etcd has no quorum"),
            }
        }
        if local.is_healthy(&local.client_url) {
            let status = local.gateway(&local.client_url)?.status()?;
            return Ok(Some(status.header.member_id).filter(|&id| id != 0));
        }
        local.find_quorum(&probes).context("etcd has no quorum")?;
        Err(anyhow!("this member is not serving requests yet"))
    };
    local.mark(poll_until_ready(timeout, || {
        check_voting().map_err(RetryError::transient)
    })?)
}

fn as_learner<'a>(local: &LocalMember, members: &'a [Member]) -> Option<&'a Member> {
    let member = members.iter().find(|member| member.is_at(&local.peer_url));
    member.filter(|member| member.is_learner)
}

fn lists_itself_as_voter(local: &LocalMember) -> bool {
    let votes = |member: &Member| member.is_at(&local.peer_url) && !member.is_learner;
    let members = local.members_at(&local.peer_url);
    members.is_ok_and(|members| members.iter().any(votes))
}

/// Polls the learner often, to promote it as soon as it has caught up. Until then it refuses the
/// API servers' requests, and not every API server retries with another member.
fn promote_when_caught_up(local: &LocalMember, mut quorum: Quorum, limit: Duration) -> Result<()> {
    let started = Instant::now();
    let gateway = local.gateway(&quorum.client_url)?;
    while let Some(learner) = as_learner(local, &quorum.members) {
        // A learner announces its URLs before it has the whole log, so etcd may still refuse.
        if learner.has_started() && gateway.promote_learner(learner.id)? == Promotion::Promoted {
            info!("promoted {} to a voting member", local.name);
            break;
        }
        ensure!(
            started.elapsed() < limit,
            "this member is a learner that has not caught up; see journalctl -u etcd-member"
        );
        std::thread::sleep(LEARNER_POLL_INTERVAL);
        quorum.members = local.members_at(&quorum.peer_url)?;
    }
    Ok(())
}

/// Sets this member's data aside, so that it gets the cluster's data instead. Returns where the old
/// data is kept.
pub fn rejoin(local: &LocalMember) -> Result<Option<PathBuf>, Failure> {
    let check = || {
        local.check_can_stop()?;
        let quorum = local.find_quorum(&local.probe_peers()?);
        let quorum = quorum.context("no other controller has a quorum, so this member's data may be the only copy; see glowplug etcd restore")?;
        match quorum
            .members
            .iter()
            .find(|member| member.is_at(&local.peer_url))
        {
            Some(member) => {
                membership::check_quorum_without(&local.with_health(&quorum.members)?, member.id)
            }
            None => Ok(()),
        }
    };
    check().map_err(Refused)?;
    let change = || {
        // Without these units, a member with no data would start a second cluster.
        let (root, files) = (&local.root, unit_files::for_joining());
        root.put(&files, root.draft(&files)?)?;
        local.stop()?;
        let kept = local.set_data_aside()?;
        local.mark(None)?;
        local.start().map(|()| kept)
    };
    change().map_err(Failed)
}
