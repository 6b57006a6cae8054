//! The implementation of `Host` for the real machine.

use std::io::{BufRead, BufReader};
use std::net::ToSocketAddrs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use rustls::pki_types::CertificateDer;

use glowplug_base::failure::Failure;
use glowplug_base::fetch::tls;
use glowplug_base::sys::wait::{Clock, SystemClock};
use glowplug_base::sys::{files, process};
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::kube::names;
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::{Poll, PollResponse};

use super::api::{Api, Client, User};
use super::desired::Desired;
use super::etcd::local::LocalMember;
use super::etcd::{membership, snapshot};
use super::host::{ChildEnd, Host, RunningNode, UpgradeRequest};
use super::root::Root;
use super::settings::NodeSettings;
use super::upgrade::events::{self, UpgradeEvent};
use super::{machine_key, serving};
use crate::systemd::systemctl::{Services, Systemctl};

const VERSION_TIMEOUT: Duration = Duration::from_secs(300);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const EVENT_WAIT: Duration = Duration::from_secs(1);
/// One failed request does not show that a member is down.
const ETCD_HEALTH_TRIES: usize = 3;

pub struct ThisHost {
    pub root: Root,
}

impl Clock for ThisHost {
    fn instant(&self) -> Instant {
        SystemClock.instant()
    }

    fn time(&self) -> SystemTime {
        SystemClock.time()
    }

    fn sleep(&self, duration: Duration) {
        SystemClock.sleep(duration);
    }
}

impl ThisHost {
    /// Builds the child's command line. The program may be from another release, so these flags
    /// must never change, and a newer flag may be passed only when it is needed.
    fn upgrade_command(&self, program: &Path, request: &UpgradeRequest) -> Result<Command> {
        let sources = request.path.with_file_name("sources.json");
        files::replace(&sources, &serde_json::to_vec(&request.cached)?, 0o600)?;
        let limits = request.limits;
        let mut command = Command::new(program.canonicalize().unwrap_or(program.to_owned()));
        command.arg("upgrade").arg(&request.path);
        command.env(events::VARIABLE, events::FORMAT);
        command.arg("--sources").arg(sources);
        command.arg(format!("--timeout={}", limits.health_seconds));
        command.arg(format!("--drain-timeout={}", limits.drain_seconds));
        command.args(limits.skips_drain.then_some("--no-drain"));
        command.args(request.reboots.then_some("--reboot"));
        for (flag, path) in [("--config", &request.config), ("--root", &self.root.0)] {
            if let Some(path) = path {
                command.arg(flag).arg(path);
            }
        }
        Ok(command)
    }
}

impl Host for ThisHost {
    fn running_program(&self) -> PathBuf {
        "/proc/self/exe".into()
    }

    fn program_version(&self, program: &Path) -> Result<Version> {
        let mut command = Command::new(program);
        let printed =
            process::run_for_stdout(command.env_clear().arg("--version"), VERSION_TIMEOUT)?;
        Version::find(&printed)
            .with_context(|| format!("{} --version printed no version", program.display()))
    }

    /// Each poll opens a new connection, because the server cannot keep one open for every machine
    /// of a large fleet.
    fn poll_server(
        &self,
        settings: &NodeSettings,
        name: &str,
        poll: &Poll,
    ) -> Result<Option<PollResponse>> {
        let server = machine_key::server(settings, &self.root, name)?;
        server.map(|server| server.poll(poll)).transpose()
    }

    /// The child has no overall deadline, because each of its own waits has one.
    fn run_upgrade(
        &self,
        program: &Path,
        request: &UpgradeRequest,
        on_event: &mut dyn FnMut(Option<UpgradeEvent>),
    ) -> Result<ChildEnd> {
        let (output, writer) = std::io::pipe()?;
        let (sender, lines) = mpsc::channel();
        // A thread reads the pipe, so that a slow `on_event` never blocks the child.
        std::thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        })?;
        let mut child = self
            .upgrade_command(program, request)?
            .stdin(Stdio::null())
            .stdout(writer)
            .spawn()
            .context("starting glowplug upgrade")?;
        loop {
            match lines.recv_timeout(EVENT_WAIT) {
                Ok(line) => on_event(serde_json::from_slice(&line).ok()),
                Err(RecvTimeoutError::Timeout) => on_event(None),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        Ok(match child.wait()? {
            status if status.success() => ChildEnd::Succeeded,
            status if status.signal().is_some() => ChildEnd::Killed,
            _ => ChildEnd::Failed,
        })
    }

    fn running_node(&self) -> Option<&dyn RunningNode> {
        self.root.is_live().then_some(self)
    }
}

impl RunningNode for ThisHost {
    fn services(&self) -> &dyn Services {
        &Systemctl
    }

    fn run(&self, command: &mut Command, timeout: Duration) -> Result<String> {
        process::run_for_stdout(command, timeout)
    }

    fn api(&self, user: User) -> Result<Box<dyn Api + '_>> {
        Ok(Box::new(Client::open(&self.root, user)?))
    }

    fn served_certificate(&self, url: &str) -> Result<CertificateDer<'static>> {
        let (host, port) = names::host_and_port(url).context("it is not a valid URL")?;
        let addresses = (host.as_str(), port).to_socket_addrs();
        addresses
            .with_context(|| format!("looking up {host}"))?
            .find_map(|address| tls::served_certificate(address, &host, HANDSHAKE_TIMEOUT))
            .context("no TLS server answers at that address")
    }

    fn kubelet_is_stale(&self, desired: &Desired<'_>) -> bool {
        serving::is_stale(desired, &self.root)
    }

    fn etcd_is_healthy(&self) -> bool {
        LocalMember::open(&self.root).is_ok_and(|etcd| etcd.is_healthy(&etcd.client_url))
    }

    fn check_no_etcd_alarm(&self) -> Result<()> {
        let etcd = LocalMember::open(&self.root).ok();
        let alarm = etcd.and_then(|etcd| etcd.alarm());
        alarm.map_or(Ok(()), |alarm| Err(alarm.into()))
    }

    fn etcd_health(&self) -> EtcdHealth {
        let etcd = LocalMember::open(&self.root).ok();
        let serving = etcd.filter(|etcd| etcd.is_healthy(&etcd.client_url));
        if let Some(alarm) = serving.as_ref().and_then(LocalMember::alarm) {
            return EtcdHealth::Alarm(alarm.kind);
        }
        match serving.and_then(|etcd| etcd.members_at(&etcd.peer_url).ok()) {
            Some(members) => {
                let voters = members.iter().filter(|member| !member.is_learner).count();
                EtcdHealth::Serving {
                    voters: voters.try_into().unwrap_or(u8::MAX),
                }
            }
            None => EtcdHealth::NotServing,
        }
    }

    fn etcd_awaits_first_start(&self) -> bool {
        LocalMember::open(&self.root)
            .is_ok_and(|etcd| !etcd.has_been_member() && etcd.check_no_quorum_elsewhere().is_ok())
    }

    fn etcd_version(&self) -> Result<Version> {
        let etcd = LocalMember::open(&self.root)?;
        etcd.gateway(&etcd.client_url)?.status()?.version.parse()
    }

    /// Always allows a member that is already down, or whose cluster has at most two voting
    /// members. Waiting would not protect the quorum in either case.
    fn check_etcd_member_may_stop(&self) -> Result<()> {
        let etcd = LocalMember::open(&self.root)?;
        if !(0..ETCD_HEALTH_TRIES).any(|_| etcd.is_healthy(&etcd.client_url)) {
            return Ok(());
        }
        let members = etcd.with_health(&etcd.members()?)?;
        let listed = || members.iter().map(|(member, _)| member);
        let voter_count = listed().filter(|member| !member.is_learner).count();
        match listed().find(|member| member.is_at(&etcd.peer_url)) {
            Some(member) if voter_count > 2 => {
                membership::check_quorum_without(&members, member.id)
            }
            _ => Ok(()),
        }
    }

    fn snapshot_etcd(&self, path: &Path) -> Result<()> {
        snapshot::take(&LocalMember::open(&self.root)?, path).map_err(Failure::into_error)
    }
}
