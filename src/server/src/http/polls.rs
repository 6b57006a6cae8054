//! The route that a node polls to learn whether a rollout has work for it.

use std::collections::BTreeMap;

use anyhow::Result;
use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;

use glowplug_base::hash::sha256_of;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_cluster::protocol::{Poll, PollResponse, Source, UpgradeOrder};
use glowplug_installer::media::boot_folder::BINARY;
use glowplug_provision::machine::glowplug_asset_path;

use super::diagnostics;
use super::reporter::reporter;
use super::response::{Answer, Peer, Problem, Shared, as_json, blocking, parse};
use crate::fleet::Fleet;
use crate::rollout::progress;
use crate::store::steps::{self, Task};
use crate::{heartbeat, reports};

/// This many machines at the front of a rollout's queue poll every second.
const NEXT_IN_LINE: u32 = 5;

pub async fn poll(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = reporter(&server, &fleet, &peer)?;
    let (id, poll, now) = (key.machine, parse::<Poll>(&body)?, text::unix_now());
    let asks_about_etcd = !poll.takes_orders;
    let (next, has_news, cached) = server.store.read(|db| {
        let next = steps::open(db, NEXT_IN_LINE)?;
        let current_step = next.first().filter(|step| step.machine == id);
        let cached = current_step
            .map(|step| steps::task(db, step.id))
            .transpose()?;
        let has_news = reports::has_news(db, id, &poll, now)?;
        Ok((next, has_news, cached.map(|task| task.cached)))
    })?;
    let mut response = PollResponse {
        ask_again_seconds: match next.iter().any(|step| step.machine == id) {
            true => 1,
            false => heartbeat::poll_seconds(fleet.cluster.machines.len()) as u64,
        },
        ..PollResponse::default()
    };
    if poll.takes_orders {
        (server.last_polls).record(id, response.ask_again_seconds as i64, now);
    }
    if poll.health.is_some() {
        // A failure here must not keep the node from its order.
        response.diagnostics = (diagnostics::new_requests(&server, id).await).unwrap_or_default();
    }
    let is_ready = |paths: &Vec<String>| !paths.iter().any(|path| server.assets.awaits(path));
    let may_start = poll.takes_orders && cached.as_ref().is_some_and(is_ready);
    if has_news || cached.is_some() || asks_about_etcd {
        let task = server
            .store
            .write(move |db| progress::handle_poll(db, id, poll, may_start, now))
            .await?;
        if let Some(task) = task {
            let (server, fleet) = (server.clone(), fleet.clone());
            let architecture = machine.provisioning.os.architecture;
            response.order = Some(
                blocking(move || order(task, &fleet, architecture, &server.assets.folder)).await?,
            );
        }
    }
    if key.is_controller && asks_about_etcd {
        let answer = server
            .store
            .write(move |db| reports::answer_about_etcd(db, id, now));
        response.others_hold_etcd = answer.await?;
    }
    Ok::<_, Problem>(as_json(&response))
}

/// Builds the upgrade order for a task. The cache is served without TLS, so the order carries each
/// file's digest. The cached files were verified when they were downloaded.
fn order(
    task: Task,
    fleet: &Fleet,
    architecture: Architecture,
    assets: &std::path::Path,
) -> Result<UpgradeOrder> {
    let source = |path: &str| {
        anyhow::Ok(Source {
            url: format!("{}/assets/{path}", fleet.cluster.endpoint),
            hash: sha256_of(&assets.join(path))?,
        })
    };
    let cached = task
        .cached
        .iter()
        .filter_map(|path| Some((path.clone(), source(path).ok()?)));
    Ok(UpgradeOrder {
        glowplug: source(&glowplug_asset_path(architecture, BINARY))?,
        cached: BTreeMap::from_iter(cached),
        id: task.id,
        settings: task.settings,
        limits: task.limits,
        reboot_from: task.boot_id.filter(|_| task.reboots),
    })
}
