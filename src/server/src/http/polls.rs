//! The routes by which a node learns whether a rollout has work for it, and what that is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_cluster::protocol::{Poll, PollResponse, Source, Stage, UpgradeOrder};
use glowplug_cluster::turn::Upcoming;
use glowplug_installer::media::boot_folder::BINARY;
use glowplug_provision::machine::glowplug_asset_path;

use super::diagnostics;
use super::reporter::reporter;
use super::response::{Answer, Peer, Problem, Shared, as_json, blocking, parse};
use crate::rollout::progress;
use crate::shared::Server;
use crate::store::Db;
use crate::store::steps::{self, Task};
use crate::{heartbeat, reports};

/// This many machines at the front of a rollout's queue stay in touch, so that each can start the
/// moment that its step is due. They last for a minute of quick turns, by when the next ones have
/// polled too.
const NEXT_IN_LINE: i64 = 256;
/// How long the answer to such a machine's poll waits for its step to become due.
const HOLD: Duration = Duration::from_secs(3);

/// Where a machine stands in the running rollout.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Due {
        step: i64,
    },
    NextInLine {
        step: i64,
    },
    /// It has no step, or only a distant one.
    Idle,
}

fn place_of(db: &Db, machine: i64) -> Result<Place> {
    Ok(match steps::next_of(db, machine)? {
        Some(step) if step.is_due => Place::Due { step: step.id },
        Some(step) if step.id - steps::last_due(db)? <= NEXT_IN_LINE => {
            Place::NextInLine { step: step.id }
        }
        _ => Place::Idle,
    })
}

/// Waits for up to `HOLD` while the machine is next in line.
async fn await_turn(server: &Server, machine: i64) -> Result<Place> {
    let (mut ended, deadline) = (
        server.ended_steps.subscribe(),
        tokio::time::Instant::now() + HOLD,
    );
    loop {
        let place = server.store.read(|db| place_of(db, machine))?;
        if !matches!(place, Place::NextInLine { .. })
            || (tokio::time::timeout_at(deadline, ended.changed()).await).is_err()
        {
            return Ok(place);
        }
    }
}

pub async fn poll(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = reporter(&server, &fleet, &peer)?;
    let (id, poll) = (key.machine, parse::<Poll>(&body)?);
    let asks_about_etcd = !poll.takes_orders;
    // A glowplug that reports no health also pauses after every answer.
    let is_held = poll.health.is_some() && poll.progress.is_none();
    let place = match is_held {
        true => await_turn(&server, id).await?,
        false => server.store.read(|db| place_of(db, id))?,
    };
    let now = text::unix_now();
    let mut response = PollResponse {
        ask_again_seconds: match place {
            Place::NextInLine { .. } if is_held => 0,
            Place::NextInLine { .. } | Place::Due { .. } => 1,
            Place::Idle => heartbeat::poll_seconds(fleet.cluster.machines.len()) as u64,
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
    let (has_news, due_task) = server.store.read(|db| {
        let due_task = match place {
            Place::Due { step } => Some(steps::task(db, step)?),
            _ => None,
        };
        Ok((reports::has_news(db, id, &poll, now)?, due_task))
    })?;
    let is_cached = |task: &Task| !task.cached.iter().any(|path| server.assets.awaits(path));
    let architecture = machine.provisioning.os.architecture;
    if let Place::NextInLine { step } = place
        && is_held
        && poll.prefetched_step != Some(step)
        && let Some(task) = Some(server.store.read(|db| steps::task(db, step))?).filter(is_cached)
    {
        let images = task.images.clone();
        let order = order(server.clone(), task, architecture).await?;
        response.upcoming = Some(Upcoming {
            step,
            settings: order.settings,
            glowplug: order.glowplug,
            cached: order.cached,
            images,
        });
    }
    let may_start = poll.takes_orders && due_task.as_ref().is_some_and(is_cached);
    if has_news || due_task.is_some() || asks_about_etcd {
        let ends_step =
            (poll.progress.as_ref()).is_some_and(|progress| progress.stage == Stage::Done);
        let task = server
            .store
            .write(move |db| progress::handle_poll(db, id, poll, may_start, now))
            .await?;
        if ends_step {
            server.ended_steps.send_replace(());
        }
        if let Some(task) = task {
            response.order = Some(order(server.clone(), task, architecture).await?);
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

pub async fn turn(State(server): Shared, Extension(peer): Extension<Peer>) -> Answer {
    let (_, key) = reporter(&server, &server.fleet(), &peer)?;
    let turn = (server.store).write(move |db| progress::deliver_turn(db, key.machine));
    let cancelled = || Problem::new(StatusCode::CONFLICT, "this machine's turn is over");
    Ok(as_json(&turn.await?.ok_or_else(cancelled)?))
}

/// Builds the upgrade order for a task. The cache is served without TLS, so the order carries each
/// file's digest. The cached files were verified when they were downloaded.
async fn order(
    server: Arc<Server>,
    task: Task,
    architecture: Architecture,
) -> Result<UpgradeOrder> {
    blocking(move || {
        let source = |path: &str| {
            anyhow::Ok(Source {
                url: format!("{}/assets/{path}", server.fleet().cluster.endpoint),
                hash: server.assets.digest_of(path)?,
            })
        };
        let cached =
            (task.cached.iter()).filter_map(|path| Some((path.clone(), source(path).ok()?)));
        Ok(UpgradeOrder {
            glowplug: source(&glowplug_asset_path(architecture, BINARY))?,
            cached: BTreeMap::from_iter(cached),
            id: task.id,
            settings: task.settings,
            limits: task.limits,
            reboot_from: task.boot_id.filter(|_| task.reboots),
        })
    })
    .await
}
