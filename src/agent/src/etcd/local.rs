//! This controller's member: its environment, its data, and etcd's programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::{files, host, process};
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::ETCD;
use glowplug_cluster::kube::etcd::{CLIENT_PORT, ENVIRONMENT_PATH};
use glowplug_cluster::kube::names;

use crate::controller::ETCD_CLIENT_PAIR;
use crate::root::Root;
use crate::services::{self, Restarts};
use crate::systemd::systemctl::{Action, Services, Systemctl};
use crate::systemd::units;

/// It outlives the data, and has the member's id while that is known.
const MARK_PATH: &str = "/var/lib/glowplug/etcd-member";

pub struct LocalMember {
    pub root: Root,
    pub name: String,
    pub peer_url: String,
    /// Of the other controllers.
    pub other_peer_urls: Vec<String>,
    /// On loopback.
    pub client_url: String,
    /// Whether the settings say that the cluster exists.
    pub joins_existing: bool,
    pub data: PathBuf,
    /// Where its log is, if not among the data.
    pub wal: Option<PathBuf>,
}

pub fn host_of(url: &str) -> String {
    names::host_and_port(url).map_or(url.to_owned(), |(host, _)| host)
}

/// It is an error if the host itself does not answer.
pub fn is_listening(url: &str) -> Result<bool> {
    let (host, port) = names::host_and_port(url).with_context(|| format!("{url} is no URL"))?;
    host::is_listening(&host, port).with_context(|| format!("{host} cannot be reached"))
}

impl LocalMember {
    pub fn open(root: &Root) -> Result<Self> {
        let bytes = root.read_if_present(ENVIRONMENT_PATH)?.with_context(|| {
            format!("{ENVIRONMENT_PATH} is missing; run this on a controller, after glowplug node")
        })?;
        let environment = text::decode(&bytes).context(ENVIRONMENT_PATH)?;
        let given = |name: &str| text::assignment(environment, &format!("ETCD_{name}"));
        let value = |name: &str| {
            given(name).with_context(|| format!("{ENVIRONMENT_PATH} lacks ETCD_{name}"))
        };
        let peer_url = value("INITIAL_ADVERTISE_PEER_URLS")?;
        let all = value("INITIAL_CLUSTER")?.split(',');
        let all = all.filter_map(|member| Some(member.split_once('=')?.1));
        let port = given("ADVERTISE_CLIENT_URLS").and_then(names::host_and_port);
        Ok(Self {
            root: root.clone(),
            name: value("NAME")?.to_owned(),
            peer_url: peer_url.to_owned(),
            other_peer_urls: all
                .filter(|&own| own != peer_url)
                .map(str::to_owned)
                .collect(),
            client_url: names::https_url("127.0.0.1", port.map_or(CLIENT_PORT, |(_, own)| own)),
            joins_existing: given("INITIAL_CLUSTER_STATE") == Some("existing"),
            data: root.path(value("DATA_DIR")?)?,
            wal: given("WAL_DIR").map(|own| root.path(own)).transpose()?,
        })
    }

    pub fn other_hosts(&self) -> impl Iterator<Item = String> + use<> {
        let urls = self.other_peer_urls.clone();
        urls.into_iter().map(|url| host_of(&url))
    }

    /// By etcd's own test, after which it ignores how it is told to start.
    pub fn has_data(&self) -> bool {
        let folder = self.wal.clone().unwrap_or(self.data.join("member/wal"));
        let mut logs = files::entries(&folder).into_iter();
        logs.any(|path| path.extension().is_some_and(|own| own == "wal"))
    }

    pub fn has_been_member(&self) -> bool {
        self.root.read(MARK_PATH).is_some() || self.has_data()
    }

    pub fn marked_id(&self) -> Option<u64> {
        let mark = self.root.read(MARK_PATH)?;
        u64::from_str_radix(str::from_utf8(&mark).ok()?.trim(), 16).ok()
    }

    pub fn mark(&self, id: Option<u64>) -> Result<()> {
        let text = id.map(|id| format!("{id:x}\n")).unwrap_or_default();
        files::refresh(&self.root.path(MARK_PATH)?, text.as_bytes(), 0o644)
    }

    /// Returns where the data now is. That is inside its folder, which may be a disk of its own.
    pub fn set_data_aside(&self) -> Result<Option<PathBuf>> {
        if self.root.read(MARK_PATH).is_some() || self.has_data() {
            self.mark(None)?;
        }
        let name = format!("replaced-{}-{}", text::unix_now(), std::process::id());
        let logs = self
            .wal
            .iter()
            .map(|own| (own.clone(), own.with_added_extension(&name)));
        let member = (self.data.join("member"), self.data.join(&name));
        let kept = member.0.exists().then(|| member.1.clone());
        for (from, to) in logs.chain([member]).filter(|(from, _)| from.exists()) {
            fs::rename(&from, &to)
                .and_then(|()| files::sync_folder_of(&to))
                .with_context(|| format!("moving {} aside", from.display()))?;
        }
        Ok(kept)
    }

    /// Whether glowplug can stop and start it.
    pub fn has_service(&self) -> bool {
        services::has_services(&self.root)
    }

    pub fn check_can_stop(&self) -> Result<()> {
        ensure!(
            self.has_service() || !is_listening(&self.client_url)?,
            "etcd is running, and not as a service of this system; stop it first"
        );
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        match self.has_service() {
            true => Systemctl.control(Action::Stop, units::ETCD.name),
            false => Ok(()),
        }
    }

    pub fn start(&self) -> Result<()> {
        let restarts = Restarts::on_this_machine(&self.root);
        restarts.note([units::ETCD.name])?;
        restarts.carry_out()
    }

    /// It gets none of the caller's `ETCDCTL_*`, which it would refuse beside flags.
    pub fn program(&self, name: &str) -> Result<Command> {
        let own = self.root.path(Path::new("/opt/bin").join(name))?;
        let path = own.is_file().then_some(own).or_else(|| process::find(name));
        let mut command = Command::new(path.with_context(|| {
            format!("{name} is not in /opt/bin or on PATH; take it from etcd's archive, as glowplug upgrade does")
        })?);
        command.env_clear().env("ETCDCTL_API", "3");
        Ok(command)
    }

    pub fn etcdctl(&self) -> Result<Command> {
        let mut command = self.program("etcdctl")?;
        for (flag, path) in [
            ("--cacert", ETCD.file("ca.pem")),
            ("--cert", ETCD_CLIENT_PAIR.certificate()),
            ("--key", ETCD_CLIENT_PAIR.key()),
        ] {
            command.arg(flag).arg(self.root.path(path)?);
        }
        command.args(["--endpoints", &self.client_url]);
        Ok(command)
    }
}
