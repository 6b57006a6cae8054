//! Takes a controller into etcd's cluster, and out of it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{RetryError, poll_until_ready};
use glowplug_base::sys::files;
use glowplug_cluster::protocol::Poll;

use super::cluster::Quorum;
use super::gateway::Promotion;
use super::local::{self, LocalMember};
use super::membership::{self, History, Member, PeerProbe, ServerView, Start};
use crate::identity::Identity;
use crate::options::Options;
use crate::{machine_key, record, standing, unit_files};

/// etcd-member.service reads it after the member's own environment.
const START_PATH: &str = "/run/glowplug/etcd.env";
/// It holds `--new` for the unit's next start of etcd.
const ANEW_PATH: &str = "/run/glowplug/etcd-new";

/// A controller whose etcd is stopped for a restore looks just like a blank one.
const SEEN_PATH: &str = "/var/lib/glowplug/etcd-seen";
const LEARNER_PAUSE: Duration = Duration::from_millis(100);
/// Then a quorum is sought anew, since a member that is cut off goes on giving its old list.
const LEARNER_WATCH: Duration = Duration::from_secs(5);

/// Runs before each start of etcd, which must not start unless this succeeds.
pub fn prepare(local: &LocalMember, ask_server: impl FnOnce() -> ServerView) -> Result<String> {
    let (start_path, anew_path) = (local.root.path(START_PATH)?, local.root.path(ANEW_PATH)?);
    let _ = std::fs::remove_file(&start_path);
    if local.has_data() {
        let _ = std::fs::remove_file(anew_path);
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
        Some(quorum) => Start::Existing(enter(local, &quorum)?),
        None => {
            let history = History {
                knows_of_cluster: local.joins_existing || local.has_been_member(),
                server: ask_server(),
                has_seen_cluster: seen_path.exists(),
                may_start_anew: anew_path.exists(),
            };
            membership::start_without_quorum(&local.peer_url, &probes, history)?
        }
    };
    // A database without its log is of no member.
    local.set_data_aside()?;
    let (environment, said) = match start {
        Start::New => (
            "ETCD_INITIAL_CLUSTER_STATE=new\n".to_owned(),
            "etcd starts a new cluster",
        ),
        Start::Existing(members) => (existing(local, &members)?, "etcd joins the cluster"),
    };
    files::replace(&start_path, environment.as_bytes(), 0o644)?;
    // The operator allowed one empty cluster, and not another after a later loss of the data.
    let _ = std::fs::remove_file(anew_path);
    Ok(said.to_owned())
}

/// Asks the server that the settings in `config` name.
pub fn ask_server(config: &Path, options: &Options) -> ServerView {
    let root = &options.root;
    let settings = match record::load_settings(config, root) {
        Ok(settings) => settings,
        // Only a node of glowplug-server has a machine key.
        Err(_) if !machine_key::is_made(root) => return ServerView::Unknown,
        Err(error) => return ServerView::Unreachable(format!("{error:#}")),
    };
    if !settings.credentials.has_server() {
        return ServerView::Unknown;
    }
    let ask = || {
        let name = Identity::find(&settings, options)?.name;
        let server = machine_key::server(&settings, root, &name)?;
        server.context("the settings name no server")?.poll(&Poll {
            standing: standing::of(&settings, &name, standing::glowplug(root), root),
            takes_orders: false,
            progress: None,
        })
    };
    match ask().map(|turn| turn.others_hold_etcd) {
        Ok(Some(true)) => ServerView::HasHadEtcd,
        Ok(Some(false)) => ServerView::NeverHadEtcd,
        Ok(None) => ServerView::Unknown,
        Err(error) => ServerView::Unreachable(format!("{error:#}")),
    }
}

/// Members that were away during a restore could otherwise bring the old cluster back beside it.
fn check_still_member(local: &LocalMember) -> Result<()> {
    let Some(id) = local.marked_id() else {
        return Ok(());
    };
    let quorum = local.find_quorum(&local.probe_peers().unwrap_or_default());
    if let Some(quorum) = quorum.filter(|own| own.members.iter().all(|own| own.id != id)) {
        bail!(
            "the cluster on {} does not have this member, which was removed or is from before a restore; run glowplug etcd rejoin",
            local::host_of(&quorum.peer_url)
        );
    }
    Ok(())
}

/// etcd insists on being told the very members that the cluster has.
fn existing(local: &LocalMember, members: &[Member]) -> Result<String> {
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
        "a member of etcd has a peer URL that is none"
    );
    Ok(format!(
        "ETCD_INITIAL_CLUSTER_STATE=existing\nETCD_INITIAL_CLUSTER={cluster}\n"
    ))
}

/// Returns the members, with this one among them.
fn enter(local: &LocalMember, quorum: &Quorum) -> Result<Vec<Member>> {
    for old in &quorum.members {
        let is_here = old.is_at(&local.peer_url);
        // One of the first members, which has yet to come.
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

fn check_dead(local: &LocalMember, members: &[Member], member: &Member) -> Result<()> {
    let name = member.label();
    for url in &member.peer_urls {
        ensure!(
            !local::is_listening(url).unwrap_or(false),
            "the member {name} is alive at {url}; stop etcd there first"
        );
    }
    membership::check_spare(&local.with_health(members)?, member.id)
        .with_context(|| format!("the member {name} cannot be removed"))
}

fn remove_dead(
    local: &LocalMember,
    endpoint: &str,
    members: &[Member],
    member: &Member,
) -> Result<()> {
    check_dead(local, members, member)?;
    info!("removing the dead member {} from etcd", member.label());
    local.gateway(endpoint)?.remove_member(member.id)
}

/// For a controller that is gone for good.
pub fn remove(local: &LocalMember, name: &str) -> Result<(), Failure> {
    let find = || {
        let members = local.members()?;
        let is_it =
            |own: &&Member| [own.label(), format!("{:x}", own.id)].contains(&name.to_lowercase());
        let member = members.iter().find(is_it).cloned();
        let member = member.context("etcd has no such member; glowplug etcd members lists them")?;
        check_dead(local, &members, &member)?;
        Ok((members, member))
    };
    let (members, member) = find().map_err(Refused)?;
    remove_dead(local, &local.client_url, &members, &member).map_err(Failed)
}

/// Lets the next start make an empty cluster, where none can be seen.
pub fn allow_new(local: &LocalMember) -> Result<(), Failure> {
    let check = || {
        ensure!(
            !local.has_data(),
            "this member has data, from which etcd starts"
        );
        local.check_no_quorum_elsewhere()
    };
    check().map_err(Refused)?;
    let allow = || files::replace(&local.root.path(ANEW_PATH)?, b"", 0o644);
    allow().and_then(|()| local.start()).map_err(Failed)
}

/// Returns once this member votes.
pub fn promote(local: &LocalMember, timeout: Duration) -> Result<()> {
    let look = || {
        // The other members are asked first, because a learner refuses nearly every request.
        let probes = local.probe_peers()?;
        let mut member_lists = probes.iter().filter_map(PeerProbe::members);
        if member_lists.any(|members| as_learner(local, members).is_some()) {
            match local.find_quorum(&probes) {
                Some(quorum) => promote_when_caught_up(local, quorum, timeout.min(LEARNER_WATCH))?,
                // That list may be from before a restore.
                None => ensure!(knows_that_it_votes(local), "etcd has no quorum"),
            }
        }
        if local.is_healthy(&local.client_url) {
            let status = local.gateway(&local.client_url)?.status()?;
            return Ok(Some(status.header.member_id).filter(|&id| id != 0));
        }
        local.find_quorum(&probes).context("etcd has no quorum")?;
        Err(anyhow!("this member does not serve yet"))
    };
    local.mark(poll_until_ready(timeout, || {
        look().map_err(RetryError::transient)
    })?)
}

fn as_learner<'a>(local: &LocalMember, members: &'a [Member]) -> Option<&'a Member> {
    let own = members.iter().find(|own| own.is_at(&local.peer_url));
    own.filter(|own| own.is_learner)
}

fn knows_that_it_votes(local: &LocalMember) -> bool {
    let votes = |own: &Member| own.is_at(&local.peer_url) && !own.is_learner;
    let members = local.members_at(&local.peer_url);
    members.is_ok_and(|all| all.iter().any(votes))
}

/// A learner that has caught up refuses the API servers' requests, and not every API server then asks
/// another member. So it is watched closely.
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
        std::thread::sleep(LEARNER_PAUSE);
        quorum.members = local.members_at(&quorum.peer_url)?;
    }
    Ok(())
}

/// Gives up this member's data for the cluster's. Returns where the data is kept.
pub fn rejoin(local: &LocalMember) -> Result<Option<PathBuf>, Failure> {
    let check = || {
        local.check_can_stop()?;
        let quorum = local.find_quorum(&local.probe_peers()?);
        let quorum = quorum.context("no other controller has a quorum, so this data may be all there is; see glowplug etcd restore")?;
        match quorum.members.iter().find(|own| own.is_at(&local.peer_url)) {
            Some(own) => membership::check_spare(&local.with_health(&quorum.members)?, own.id),
            None => Ok(()),
        }
    };
    check().map_err(Refused)?;
    let change = || {
        // The first release's unit lacks them.
        let (root, files) = (&local.root, unit_files::for_joining());
        root.put(&files, root.draft(&files)?)?;
        local.stop()?;
        let kept = local.set_data_aside()?;
        local.mark(None)?;
        local.start().map(|()| kept)
    };
    change().map_err(Failed)
}
