//! The plain port: Matchbox's routes, and installers' reports. No answer here holds a secret.

use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};

use super::answer::{Answer, Peer, Problem, Shared, parse};
use super::files;
use crate::install::report::{MAX_REPORT_BYTES, Phase, Report};
use crate::kube::names::Mac;
use crate::os::provisioner::{Boot, Config};
use crate::provision::cluster_file::Machine;
use crate::provision::machine::{self, ServedBoot, Stages};
use crate::server::fleet::Fleet;
use crate::server::installs::{self, Next};
use crate::server::shared::Server;
use crate::server::store::{self, machines, unknown};
use crate::text;

const CHAIN: &str = "#!ipxe\nchain ipxe?uuid=${uuid}&mac=${mac:hexhyp}\n";
/// Not every BIOS goes on to its disk when iPXE exits. UEFI does, but after a success it may show
/// its menu instead.
const FROM_DISK: &str = "#!ipxe\necho glowplug: booting from the disk\n\
    iseq ${platform} pcbios && sanboot --no-describe --drive 0x80 ||\nexit 1\n";

type Labels = Query<Vec<(String, String)>>;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/", get(async || "glowplug-server\n"))
        .route("/boot.ipxe", get(async || CHAIN))
        .route("/boot.ipxe.0", get(async || CHAIN))
        .route("/ipxe", get(ipxe))
        .route("/ignition", get(ignition))
        .route("/generic", get(generic))
        .route("/assets/{*path}", get(files::asset))
        .route("/loaders/{name}", get(loader))
        .route("/report", post(report))
        .layer(DefaultBodyLimit::max(MAX_REPORT_BYTES))
}

fn label<'a>(Query(labels): &'a Labels, wanted: &str) -> Option<&'a str> {
    let found = labels.iter().find(|(name, _)| name == wanted);
    found.map(|(_, value)| value.as_str())
}

fn mac_in(labels: &Labels) -> Result<Mac, Problem> {
    let mac = label(labels, "mac").unwrap_or_default().parse();
    mac.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, format!("the query's mac: {error}")))
}

fn script(boot: &Boot) -> String {
    let (kernel, arguments) = (&boot.kernel, boot.arguments.join(" "));
    format!(
        "#!ipxe\nkernel {kernel} {arguments}\ninitrd {}\nboot\n",
        boot.initrd
    )
}

fn stages(
    server: &Server,
    fleet: &Fleet,
    machine: &Machine,
    install_id: Option<&str>,
) -> Result<Stages> {
    let boot = ServedBoot {
        endpoint: &fleet.cluster.endpoint,
        mac: machine.mac,
        install_id,
        awaits_cache: !server.assets.is_whole(),
    };
    // Its warnings were given when the file was read.
    tracing::dispatcher::with_default(&tracing::Dispatch::none(), || {
        machine::served(&fleet.cluster, machine, &boot)
    })
}

/// Just after an edit the row may be another MAC's already, and its reinstall is not for this one.
fn next_boot(server: &Server, id: i64, mac: Mac) -> Result<(Next, bool)> {
    let record = server.store.read(|db| machines::get(db, id))?;
    anyhow::ensure!(
        record.listing.mac == mac.to_string(),
        "the cluster file is being taken up"
    );
    Ok((
        installs::next_boot(&record, text::unix_now()),
        record.listing.always_erases,
    ))
}

async fn ipxe(State(server): Shared, Extension(peer): Extension<Peer>, labels: Labels) -> Answer {
    let (mac, fleet) = (mac_in(&labels)?, server.fleet());
    let Some((machine, id)) = fleet.with_mac(mac) else {
        server.hear_unknown(mac, peer.address);
        return Ok(stranger_script(&server, &fleet, mac)?.into_response());
    };
    let (mut next, always_erases) = next_boot(&server, id, mac)?;
    if always_erases && next != Next::Disk {
        next = server.store.write(move |db| installs::boot(db, id)).await?;
    } else if !always_erases && server.reports.allows(mac) {
        server
            .store
            .note(move |db| installs::boot(db, id).map(drop));
    }
    Ok(match next {
        Next::Disk => FROM_DISK.into_response(),
        Next::Installer(id) => {
            script(&stages(&server, &fleet, machine, id.as_deref())?.boot).into_response()
        }
    })
}

fn stranger_script(server: &Server, fleet: &Fleet, mac: Mac) -> Result<String> {
    let last = || {
        server
            .store
            .read(|db| store::installs::get(db, &mac.to_string()))
    };
    let is_done = |phase: Phase| matches!(phase, Phase::Untouched | Phase::Installed);
    Ok(
        if fleet.takes_inventory && !last()?.is_some_and(|own| is_done(own.phase)) {
            script(&machine::inventory_boot(&fleet.cluster, mac))
        } else {
            FROM_DISK.to_owned()
        },
    )
}

fn config(server: &Server, labels: &Labels) -> Result<Config, Problem> {
    let (mac, fleet) = (mac_in(labels)?, server.fleet());
    let listed = fleet.with_mac(mac);
    let (machine, id) = listed.ok_or_else(|| {
        Problem::not_found("the cluster file has no machine with this MAC address")
    })?;
    if label(labels, "os") == Some("installed") {
        return Ok(stages(server, &fleet, machine, None)?.installed_config);
    }
    // A live image has its install id from here.
    let install_id = match next_boot(server, id, mac)?.0 {
        Next::Installer(id) => id,
        Next::Disk => None,
    };
    Ok(stages(server, &fleet, machine, install_id.as_deref())?.install_config)
}

async fn ignition(State(server): Shared, labels: Labels) -> Answer {
    match config(&server, &labels)? {
        Config::Ignition(config) => Ok((
            [(header::CONTENT_TYPE, "application/json")],
            config.to_string(),
        )
            .into_response()),
        Config::Generic(_) => Err(Problem::not_found("this machine's config is at /generic")),
    }
}

async fn generic(State(server): Shared, labels: Labels) -> Answer {
    match config(&server, &labels)? {
        Config::Generic(text) => Ok(text.into_response()),
        Config::Ignition(_) => Err(Problem::not_found("this machine's config is at /ignition")),
    }
}

async fn loader(State(server): Shared, Path(name): Path<String>) -> Answer {
    let bytes = server
        .loaders
        .get(&name)
        .ok_or_else(|| Problem::not_found("there is no such loader"))?;
    Ok(([(header::CONTENT_TYPE, "application/efi")], bytes).into_response())
}

async fn report(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
    body: Bytes,
) -> Answer {
    let mac = mac_in(&labels)?;
    if server.store.is_crowded() || !server.allows(peer.address) || !server.reports.allows(mac) {
        return Err(Problem::too_often());
    }
    let (report, id) = (
        parse::<Report>(&body)?.bounded(),
        server.fleet().with_mac(mac).map(|(_, id)| id),
    );
    let taken = server.store.write(move |db| {
        if id.is_none() {
            unknown::hear(db, &mac.to_string(), &peer.address.to_string())?;
        }
        installs::take_report(db, id, &mac.to_string(), report)
    });
    match taken.await? {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => Err(Problem::new(
            StatusCode::CONFLICT,
            "the server did not ask for this install",
        )),
    }
}
