//! `glowplug-server run`. The ports, the flags and the cluster file are checked before the state
//! folder is touched.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpSocket;
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::Location;
use glowplug_base::hash::sha256_of;
use glowplug_base::pki::validity::MAX_CLOCK_ERROR_SECONDS;
use glowplug_base::sys::rtc::BUILD_TIME;
use glowplug_base::sys::wait;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::SERVICE_ACCOUNT_KEY;
use glowplug_installer::image::keys::MAX_KEY_BYTES;
use glowplug_installer::install::options::{NetworkArgs, location};
use glowplug_provision::cluster_file::Cluster;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::glowplug_files::GlowplugFiles;

use super::assets::{Assets, Source};
use super::http::{self, listener};
use super::loader::Loader;
use super::pxe::{self, loaders::Loaders};
use super::shared::Server;
use super::store::pool::Pool;
use super::store::problems::{self, ProblemKind};
use super::store::secrets::{self, CaName};
use super::store::{self, Folder, steps};
use super::{backup, bmc, deadlines, heartbeat, jobs, reissue, rotation, watch};

/// The threads for DNS lookups and calls to cfssl, which block.
const MAX_BLOCKING_THREADS: usize = 64;
/// This timeout can be short, because the asset cache retries failed downloads itself.
const FETCH_TIMEOUT_SECONDS: u32 = 20;
/// How long a first start waits for a cluster file that is still being written.
const WRITER_DEADLINE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// The cluster file, in YAML or JSON
    cluster: PathBuf,
    /// The address for plain HTTP: iPXE scripts, configs, assets and installers' reports [default:
    /// 0.0.0.0:8080, and the same for IPv6]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// The address for mutual TLS: enrolment, signing and controllers' secrets [default:
    /// 0.0.0.0:8443, and the same for IPv6]
    #[arg(long, value_name = "ADDRESS")]
    tls_listen: Option<SocketAddr>,
    /// The address for the status page, /metrics and /healthz, which have no authentication
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8081")]
    admin_listen: SocketAddr,
    /// Answer PXE firmware on this interface, alongside the site's own DHCP server
    #[arg(long, value_name = "INTERFACE")]
    proxy_dhcp: Option<String>,
    /// The folder with iPXE's files, for --proxy-dhcp
    #[arg(long, value_name = "DIR", default_value = "/usr/lib/ipxe")]
    ipxe: PathBuf,
    /// The folder that packaging/build-pxe made; may be repeated for another architecture
    /// [default: those beside this program]
    #[arg(long, value_name = "DIR")]
    pxe: Vec<PathBuf>,
    /// Download the operating systems from this mirror instead of from their official servers
    #[arg(short = 'b', long, value_name = "URL")]
    base_url: Option<String>,
    /// Trust this OpenPGP key instead of the operating systems' built-in keys
    #[arg(short = 'k', long, value_name = "FILE")]
    key: Option<String>,
    /// Also trust the CAs in this PEM file for HTTPS to mirrors; may be repeated
    #[arg(long, value_name = "FILE")]
    ca_file: Vec<String>,
}

impl Options {
    fn source(&self) -> Result<Source> {
        let network = NetworkArgs {
            timeout: FETCH_TIMEOUT_SECONDS,
            ca_file: self.ca_file.clone(),
            proxy: None,
        };
        let (fetcher, key) = (network.fetcher()?, location("--key", &self.key)?);
        location("--base-url", &self.base_url)?;
        if let Some(key @ Location::Path(_)) = &key {
            fetcher.read(key, MAX_KEY_BYTES).context("--key")?;
        }
        Ok(Source {
            base_url: self.base_url.clone(),
            key,
            fetcher,
        })
    }

    fn glowplug_files(&self) -> Result<GlowplugFiles> {
        let binary = std::env::current_exe()?.with_file_name("glowplug");
        GlowplugFiles::find(&binary, &self.pxe)
    }
}

pub fn run(options: &Options, folder: &Folder) -> Result<Infallible, Failure> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build();
    let runtime = runtime.context("starting threads").map_err(Refused)?;
    let stopped = {
        let _inside = runtime.enter();
        serve(options, folder)
    };
    // Dropping the runtime would wait for DNS and cfssl.
    runtime.shutdown_background();
    stopped
}

fn serve(options: &Options, folder: &Folder) -> Result<Infallible, Failure> {
    let prepare = || {
        let bind = |flag, address: Option<SocketAddr>, port| match address {
            Some(address) => listener::bind(flag, address),
            None => listener::bind_all(flag, port),
        };
        let ports = [
            bind("--listen", options.listen, 8080)?,
            bind("--tls-listen", options.tls_listen, 8443)?,
            listener::bind("--admin-listen", options.admin_listen)?,
        ];
        let [plain, secure, admin] = ports.each_ref().map(TcpSocket::local_addr);
        let (plain, secure, admin) = (plain?, secure?, admin?);
        // Sockets that do not listen yet may share an address.
        ensure!(
            plain != secure && ![plain, secure].contains(&admin),
            "--listen, --tls-listen and --admin-listen each need a port of their own"
        );
        let by = ServedBy::Server {
            http_port: plain.port(),
            tls_port: secure.port(),
        };
        let interface = options.proxy_dhcp.as_deref().map(pxe::Interface::find);
        let interface = interface.transpose().context("--proxy-dhcp")?;
        let bind_proxy = |cluster: &Cluster| {
            let server_address = cluster.served.as_ref().map_or("", |served| &served.address);
            let ports = (interface.as_ref()).map(|interface| interface.bind(server_address));
            ports.transpose().context("--proxy-dhcp")
        };
        let (source, files) = (options.source()?, options.glowplug_files()?);
        let loaders = interface
            .as_ref()
            .map(|_| Loaders::read(&options.ipxe, &files.folders))
            .transpose()?;
        let mut loader = loader(options, by, files.clone())?;
        let mut candidate = loader.read(folder);
        if loader.unfinished_file().is_some() && !loader.has_last_good(folder) {
            wait::until(WRITER_DEADLINE, || {
                candidate = loader.read(folder);
                loader.unfinished_file().is_none()
            });
        }
        if !loader.has_last_good(folder) {
            candidate = Ok(candidate?);
        }
        let mut proxy = match &candidate {
            Ok(candidate) => bind_proxy(&candidate.cluster)?,
            Err(_) => None,
        };
        let (claim, mut db, now) = (folder.claim()?, folder.create()?, text::unix_now());
        let is_new =
            !secrets::has(&db, SERVICE_ACCOUNT_KEY)? && secrets::ca(&db, CaName::Server)?.is_none();
        // The time that the server was down must not count towards a rollout step's timeout.
        steps::restart_clock(&db, now)?;
        // On a full disk this fails, and the first heartbeat makes up for it.
        let _ = store::transact(&mut db, |db| heartbeat::resume(db, now));
        deadlines::store_passed(&mut db, now)?;
        reissue::correct_unused_cas(&mut db, now)?;
        if now < BUILD_TIME - MAX_CLOCK_ERROR_SECONDS {
            warn!(
                "the clock says {}, which is before glowplug was built; set it, or nodes will refuse the certificates that are signed",
                text::date(now)
            );
        }
        let (fleet, problem) = loader.load_at_start(&mut db, folder, candidate, now)?;
        if problem.is_some() {
            // The last good file may have another server_address, or need the same ports again.
            drop(proxy);
            proxy = bind_proxy(&fleet.cluster)?;
        }
        folder.mark_served(&fleet.cluster.name)?;
        problems::set(&db, ProblemKind::Boot, None)?;
        if is_new {
            warn!(
                "{} had no keys, so new ones were created; if this cluster has run under this server before, stop it and restore a backup",
                folder.0.display()
            );
        }
        let assets = Assets::new(folder.0.join("assets"), source, files)?;
        assets.want(&fleet);
        let server = Server::new(
            Pool::start(folder.clone())?,
            assets,
            loaders.unwrap_or_default(),
            fleet,
        )?;
        // The ports open last, so that a script that waits for one finds the state ready.
        let [plain, secure, admin] = ports.map(listener::listen);
        let ports = [plain?, secure?, admin?];
        anyhow::Ok((ports, proxy, (loader, problem), claim, db, Arc::new(server)))
    };
    let (ports, proxy, (loader, problem), _claim, db, server) = prepare().map_err(Refused)?;
    start(&server, ports, proxy).map_err(Failed)?;
    Err(Failed(watch::run(&server, loader, db, problem)))
}

fn loader(options: &Options, by: ServedBy, files: GlowplugFiles) -> Result<Loader> {
    let digest = |(&architecture, path): (_, &PathBuf)| Ok((architecture, sha256_of(path)?));
    let digests = files.binaries.iter().map(digest).collect::<Result<_>>()?;
    let check = Box::new(move |cluster: &Cluster| files.check_for(cluster));
    Ok(Loader::new(&options.cluster, by, digests, check))
}

fn start(
    server: &Arc<Server>,
    ports: [tokio::net::TcpListener; 3],
    proxy: Option<pxe::Ports>,
) -> Result<()> {
    let (_, max_open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_open_files, max_open_files)?;
    let [plain, secure, admin] = [0, 1, 2].map(|index| ports[index].local_addr());
    http::start(server, ports, max_open_files);
    if let Some(proxy) = proxy {
        pxe::start(server, proxy);
    }
    let spawn = |name: &str, work: fn(&Arc<Server>)| {
        let server = server.clone();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || work(&server))
    };
    spawn("assets", |server| server.assets.fill(&server.store))?;
    spawn("jobs", jobs::schedule)?;
    spawn("rotation", rotation::runner::run)?;
    spawn("backups", |server| backup::schedule::run(server))?;
    spawn("media", |server| bmc::upkeep::eject_used_media(server))?;
    spawn("power", |server| {
        bmc::upkeep::read_power_states(&server.store.folder)
    })?;
    let fleet = server.fleet();
    info!(
        "serving {} machine(s) of {} on {} and, with TLS, on {}; the page is at http://{}/",
        fleet.cluster.machines.len(),
        fleet.cluster.name,
        plain?,
        secure?,
        admin?
    );
    Ok(())
}
