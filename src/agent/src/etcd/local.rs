//! This controller's etcd member: its environment file, its data, and etcd's programs.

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

/// Records that this machine has been a member, even after its data is gone. The file holds the
/// member's id while that is known.
const MARK_PATH: &str = "/var/lib/glowplug/etcd-member";

pub struct LocalMember {
    pub root: Root,
    pub name: String,
    pub peer_url: String,
    /// The peer URLs of the other controllers.
    pub other_peer_urls: Vec<String>,
    /// The member's client URL on the loopback address.
    pub client_url: String,
    /// Whether the settings say that the cluster exists.
    pub joins_existing: bool,
    /// Whether the members serve only gRPC on their client port, so that their health is unknown.
    pub serves_only_grpc: bool,
    pub data: PathBuf,
    /// The folder of the write-ahead log, if that is outside the data folder.
    pub wal: Option<PathBuf>,
}

pub fn host_of(url: &str) -> String {
    names::host_and_port(url).map_or(url.to_owned(), |(host, _)| host)
}

/// Whether the port in `url` accepts connections. Fails if the host itself does not answer.
pub fn is_listening(url: &str) -> Result<bool> {
    let (host, port) =
        names::host_and_port(url).with_context(|| format!("{url} is not a valid URL"))?;
    host::is_listening(&host, port).with_context(|| format!("{host} cannot be reached"))
}

impl LocalMember {
    pub fn open(root: &Root) -> Result<Self> {
        let bytes = root.read_if_present(ENVIRONMENT_PATH)?.with_context(|| {
            format!("{ENVIRONMENT_PATH} is missing; run this on a controller, after glowplug node")
        })?;
        let environment = text::decode(&bytes).context(ENVIRONMENT_PATH)?;
        let optional = |name: &str| text::assignment(environment, &format!("ETCD_{name}"));
        let required = |name: &str| {
            optional(name).with_context(|| format!("{ENVIRONMENT_PATH} lacks ETCD_{name}"))
        };
        let peer_url = required("INITIAL_ADVERTISE_PEER_URLS")?;
        let peer_urls = required("INITIAL_CLUSTER")?.split(',');
        let peer_urls = peer_urls.filter_map(|member| Some(member.split_once('=')?.1));
        let port = optional("ADVERTISE_CLIENT_URLS").and_then(names::host_and_port);
        Ok(Self {
            root: root.clone(),
            name: required("NAME")?.to_owned(),
            peer_url: peer_url.to_owned(),
            other_peer_urls: peer_urls
                .filter(|&url| url != peer_url)
                .map(str::to_owned)
                .collect(),
            client_url: names::https_url("127.0.0.1", port.map_or(CLIENT_PORT, |(_, port)| port)),
            joins_existing: optional("INITIAL_CLUSTER_STATE") == Some("existing"),
            serves_only_grpc: optional("LISTEN_CLIENT_HTTP_URLS").is_some(),
            data: root.path(required("DATA_DIR")?)?,
            wal: optional("WAL_DIR")
                .map(|folder| root.path(folder))
                .transpose()?,
        })
    }

    pub fn other_hosts(&self) -> impl Iterator<Item = String> + use<> {
        let urls = self.other_peer_urls.clone();
        urls.into_iter().map(|url| host_of(&url))
    }

    /// Whether a write-ahead log exists. etcd makes the same check, and if there is a log it
    /// ignores its initial cluster settings.
    pub fn has_data(&self) -> bool {
        let folder = self.wal.clone().unwrap_or(self.data.join("member/wal"));
        let mut logs = files::entries(&folder).into_iter();
        logs.any(|path| path.extension().is_some_and(|extension| extension == "wal"))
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

    /// Moves the member's data aside, and returns its new path. That path is inside the data
    /// folder, because the folder may be a separate disk.
    pub fn set_data_aside(&self) -> Result<Option<PathBuf>> {
        if self.root.read(MARK_PATH).is_some() || self.has_data() {
            self.mark(None)?;
        }
        let name = format!("replaced-{}-{}", text::unix_now(), std::process::id());
        let logs = self
            .wal
            .iter()
            .map(|folder| (folder.clone(), folder.with_added_extension(&name)));
        let member = (self.data.join("member"), self.data.join(&name));
        let kept = member.0.exists().then(|| member.1.clone());
        for (from, to) in logs.chain([member]).filter(|(from, _)| from.exists()) {
            fs::rename(&from, &to)
                .and_then(|()| files::sync_folder_of(&to))
                .with_context(|| format!("moving {} aside", from.display()))?;
        }
        Ok(kept)
    }

    /// Whether glowplug can stop and start etcd through systemd.
    pub fn is_systemd_service(&self) -> bool {
        services::has_services(&self.root)
    }

    pub fn check_can_stop(&self) -> Result<()> {
        ensure!(
            self.is_systemd_service() || !is_listening(&self.client_url)?,
            "etcd is running, but not as a systemd service of this machine; stop it first"
        );
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        match self.is_systemd_service() {
            true => Systemctl.control(Action::Stop, units::ETCD.name),
            false => Ok(()),
        }
    }

    pub fn start(&self) -> Result<()> {
        let restarts = Restarts::on_this_machine(&self.root);
        restarts.schedule([units::ETCD.name])?;
        restarts.carry_out()
    }

    /// Returns a command for one of etcd's programs. The environment is cleared, because etcdctl
    /// rejects `ETCDCTL_*` variables that repeat its flags.
    pub fn program(&self, name: &str) -> Result<Command> {
        let installed = self.root.path(Path::new("/opt/bin").join(name))?;
        let path = installed
            .is_file()
            .then_some(installed)
            .or_else(|| process::find(name));
        let mut command = Command::new(path.with_context(|| {
            format!("{name} is not in /opt/bin or on PATH; take it from etcd's archive, as glowplug upgrade does")
        })?);
        command.env_clear().env("ETCDCTL_API", "3");
        Ok(command)
    }

    /// Returns an etcdctl command that connects to this member.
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
