//! Asks glowplug-server whether it is this node's turn in a rollout, and has `glowplug upgrade`
//! take it. That runs as another process, since it may have to be a newer glowplug.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::identity::Identity;
use super::options::Options;
use super::root::RUNTIME_FOLDER;
use super::settings::{DEFAULT_PATH, NodeSettings};
use super::upgrade::programs;
use super::{machine_key, record, standing};
use crate::pki::server::protocol::{Order, Poll, Progress, Stage, Turn};
use crate::sys::{files, wait};
use crate::text;

const BUSY_PAUSE: Duration = Duration::from_secs(1);
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// How long a reboot that was asked for may take to begin.
const REBOOT_DEADLINE: Duration = Duration::from_secs(600);
const NEWER_GLOWPLUG: &str = "/var/lib/glowplug/newer/glowplug";

struct Follower<'a> {
    options: &'a Options,
    /// As they were read, so that their warnings are not repeated.
    written: Vec<u8>,
    settings: NodeSettings,
    name: String,
    glowplug: Option<String>,
}

impl<'a> Follower<'a> {
    fn load(options: &'a Options) -> Result<Self> {
        let written = record::read_settings(Path::new(DEFAULT_PATH))?;
        let settings = record::parse_settings(&written, &options.root).context(DEFAULT_PATH)?;
        Ok(Self {
            options,
            name: Identity::find(&settings, options)?.name,
            glowplug: standing::glowplug(&options.root),
            written,
            settings,
        })
    }

    /// On a new connection, since the server cannot hold one for each machine of a large fleet.
    fn poll(&self, progress: Option<Progress>) -> Result<Turn> {
        let root = &self.options.root;
        let standing = standing::of(&self.settings, &self.name, self.glowplug.clone(), root);
        let server = machine_key::server(&self.settings, root, &self.name)?;
        let server = server.context("the settings name no server")?;
        server.poll(&Poll {
            standing,
            takes_orders: true,
            progress,
        })
    }

    /// Returns the last line of its output. The server hears of each line meanwhile.
    fn take_turn(&self, order: &Order) -> (Stage, String) {
        let said = Mutex::new("starting".to_owned());
        let last = || said.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let outcome = std::thread::scope(|scope| {
            let work =
                std::thread::Builder::new().spawn_scoped(scope, || self.upgrade(order, &said))?;
            while !wait::until(BUSY_PAUSE, || work.is_finished()) {
                let _ = self.poll(Some(progress(order, Stage::Working, &last())));
            }
            work.join().ok().context("a thread stopped")?
        });
        let _ = std::fs::remove_file(NEWER_GLOWPLUG);
        match outcome {
            Ok(true) => (Stage::Done, last()),
            Ok(false) => (Stage::Failed, last()),
            Err(error) => (Stage::Failed, format!("{error:#}")),
        }
    }

    fn reboots(&self, order: &Order) -> bool {
        let own = standing::boot_id(&self.options.root);
        own.is_some() && own == order.reboot_from
    }

    /// Returns whether it succeeded. Each of its own waits has a deadline.
    fn upgrade(&self, order: &Order, said: &Mutex<String>) -> Result<bool> {
        let mut program = PathBuf::from("/proc/self/exe");
        if self
            .glowplug
            .as_ref()
            .is_some_and(|own| *own != order.glowplug.hash)
        {
            program = NEWER_GLOWPLUG.into();
            programs::fetch(&order.glowplug, &program, self.options).context("the new glowplug")?;
        }
        let [settings, sources] = ["node.yaml", "sources.json"]
            .map(|name| Path::new(RUNTIME_FOLDER).join("rollout").join(name));
        files::replace(&settings, order.settings.as_bytes(), 0o600)?;
        files::replace(&sources, &serde_json::to_vec(&order.cached)?, 0o600)?;
        let mut command = Command::new(program.canonicalize().unwrap_or(program));
        command
            .arg("upgrade")
            .arg(settings)
            .arg("--sources")
            .arg(sources);
        command.arg(format!("--timeout={}", order.limits.health_seconds));
        command.arg(format!("--drain-timeout={}", order.limits.drain_seconds));
        command.args(order.limits.skips_drain.then_some("--no-drain"));
        command.args(self.reboots(order).then_some("--reboot"));
        let (output, writer) = std::io::pipe()?;
        command
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let mut child = command.spawn().context("starting glowplug upgrade")?;
        drop(command);
        for line in BufReader::new(output).lines().map_while(Result::ok) {
            let mut said = said.lock().unwrap_or_else(PoisonError::into_inner);
            let own = line.trim_start_matches("glowplug: ");
            info!("{own}");
            // The later lines of a list of mistakes are indented.
            if line.starts_with(' ') {
                said.push_str(own);
            } else {
                *said = own.trim_start_matches("error: ").to_owned();
            }
        }
        Ok(child.wait()?.success())
    }
}

fn progress(order: &Order, stage: Stage, said: &str) -> Progress {
    Progress {
        order: order.id.clone(),
        stage,
        text: text::shorten(said, 1000),
    }
}

/// Returns once glowplug has been replaced, for systemd to start the new one.
pub fn run(options: &Options) -> Result<()> {
    let mut own = Follower::load(options)?;
    ensure!(
        machine_key::server(&own.settings, &options.root, &own.name)?.is_some(),
        "{DEFAULT_PATH} names no server, so there is no rollout to follow"
    );
    let (running, mut outcome, mut last_error) = (own.glowplug.clone(), None, String::new());
    while outcome.is_some() || own.glowplug == running {
        let turn = match own.poll(outcome.clone()) {
            Ok(turn) => turn,
            Err(error) => {
                let error = format!("asking the server: {error:#}");
                if std::mem::replace(&mut last_error, error.clone()) != error {
                    warn!("{error}");
                }
                std::thread::sleep(FAILURE_PAUSE.mul_f64(0.5 + fastrand::f64()));
                continue;
            }
        };
        last_error.clear();
        if outcome.take().is_some() {
            continue;
        }
        if let Some(order) = &turn.order {
            let reboots = own.reboots(order);
            let (mut stage, mut said) = own.take_turn(order);
            if reboots && stage == Stage::Done {
                // The order is given again after the boot, and is then seen to its end.
                let _ = own.poll(Some(progress(order, Stage::Working, "rebooting")));
                std::thread::sleep(REBOOT_DEADLINE);
                (stage, said) = (Stage::Failed, "the machine did not reboot".to_owned());
            }
            outcome = Some(progress(order, stage, &said));
        } else {
            std::thread::sleep(Duration::from_secs(turn.ask_again_seconds.clamp(1, 600)));
        }
        if turn.order.is_some()
            || files::read(DEFAULT_PATH.as_ref(), own.written.len() as u64)
                .ok()
                .as_ref()
                != Some(&own.written)
        {
            own = Follower::load(options)?;
        }
    }
    Ok(())
}
