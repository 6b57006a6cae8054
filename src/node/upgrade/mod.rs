//! Brings a running node to new settings and programs, or else back to what it had.
//!
//! The steps are: plan, drain, switch all but etcd, wait for health, switch etcd, wait again, and
//! uncordon. The settings are stored last, so that a boot after a crash starts from the old ones.

mod drain;
mod health;
mod journal;
mod plan;
pub(super) mod programs;
mod switch;
mod undo;
mod workloads;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::warn;

use super::desired::Desired;
use super::identity::Identity;
use super::options::Options;
use super::settings::{self, DEFAULT_PATH, NodeSettings};
use super::{record, services, status};
use crate::failure::Failure::{self, Failed, Refused};
use crate::kube::control_plane::Encryption;
use crate::pki::server::protocol::{Limits, Source};
use crate::sys::files;
use journal::Journal;
use plan::Plan;
use switch::Switch;

const JOURNAL_FOLDER: &str = "/var/lib/glowplug/undo";
const STAGING_FOLDER: &str = "/var/lib/glowplug/staged";

pub struct Request {
    /// The new settings.
    pub path: PathBuf,
    /// Where to get downloads instead, by their paths in a cache.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    pub reboots: bool,
}

/// The new settings, if the node can go from its present ones to them, and whether that takes it
/// from no encryption at all to encrypting.
fn load(
    written: &[u8],
    request: &Request,
    options: &Options,
) -> Result<(NodeSettings, Identity, bool)> {
    let root = &options.root;
    let settings = record::parse_settings(written, root)
        .with_context(|| request.path.display().to_string())?;
    let identity = Identity::find(&settings, options)?;
    let from = match record::read(root)? {
        Some(facts) => facts,
        None => {
            let old = record::load_settings(DEFAULT_PATH.as_ref(), root)?;
            old.facts(
                &Identity::find(&old, options)?.name,
                old.controller.is_some(),
            )
        }
    };
    let to = settings.facts(&identity.name, settings.controller.is_some());
    from.check_move(&to)?;
    Ok((
        settings,
        identity,
        (from.encryption, to.encryption) == (Encryption::Off, Encryption::On),
    ))
}

/// What a run would do, as far as that can be told with no download.
pub fn preview(request: &Request, options: &Options) -> Result<String> {
    let (settings, ..) = load(&record::read_settings(&request.path)?, request, options)?;
    let changes = status::inspect(&settings, options)?.changes;
    let mut lines: Vec<_> = changes
        .iter()
        .map(|own| format!("{own}\n{}", own.diff))
        .collect();
    let wanted = programs::wanted(&settings, &options.root).into_iter();
    lines.extend(wanted.map(|own| format!("would fetch {}\n", crate::fetch::redacted(&own.url))));
    let glowplug = plan::own_replacement(&options.root);
    lines.extend(glowplug.map(|own| format!("would write {}\n", own.target.display())));
    lines.extend(request.reboots.then(|| "would reboot\n".to_owned()));
    Ok(lines.concat())
}

/// Returns what became of the node.
pub fn run(request: &Request, options: &Options) -> Result<&'static str, Failure> {
    let root = &options.root;
    let open = || {
        ensure!(
            services::has_services(root),
            "an upgrade restarts services, and this system runs no systemd"
        );
        Ok((
            root.lock(options.timeout)?,
            Journal::open(JOURNAL_FOLDER.as_ref())?,
        ))
    };
    let (_lock, mut journal) = open().map_err(Refused)?;
    if !journal.entries.is_empty() {
        warn!("an earlier upgrade did not finish, and is undone first");
        undo::run(&mut journal, root).map_err(Failed)?;
    }
    let written = record::read_settings(&request.path).map_err(Refused)?;
    let (settings, identity, starts_encrypting) =
        load(&written, request, options).map_err(Refused)?;
    let is_in_place = request.path == Path::new(DEFAULT_PATH);
    let mut step = |settings: &NodeSettings, written: &[u8], reboots: bool| {
        let desired =
            Desired::new(settings, identity.clone(), root, options.timeout).map_err(Refused)?;
        let outcome = files::remove_folder(STAGING_FOLDER.as_ref())
            .and_then(|()| Plan::make(&desired, &request.cached, STAGING_FOLDER.as_ref(), options))
            .map_err(Refused)
            .and_then(|plan| {
                let switch = Switch {
                    desired: &desired,
                    plan: &plan,
                    options,
                    limits: request.limits,
                    reboots,
                };
                switch.run((!is_in_place).then_some(written), &mut journal)
            });
        let _ = files::remove_folder(STAGING_FOLDER.as_ref());
        outcome.map_err(|failure| match failure {
            Failed(error) if is_in_place => Failed(anyhow!(
                "{error:#}; its next boot will follow {DEFAULT_PATH}"
            )),
            other => other,
        })
    };
    // Going back must never take the key from an API server that has encrypted with it.
    if starts_encrypting {
        let reading = settings::only_reading(&written).map_err(Refused)?;
        let first = record::parse_settings(reading.as_bytes(), root).map_err(Refused)?;
        step(&first, reading.as_bytes(), false)?;
        return step(&settings, &written, request.reboots).map_err(|own| Failed(own.into_error()));
    }
    step(&settings, &written, request.reboots)
}
