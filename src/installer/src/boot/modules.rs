//! Loads kernel modules by alias as devices appear, which udev and modprobe do on a full system.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use tracing::{debug, warn};

use glowplug_base::sys::{files, memory};

use super::free_memory;
use crate::media::depmod::{Index, Module, name_of};
use crate::net;

const RESCAN_INTERVAL: Duration = Duration::from_millis(250);
/// If less memory than this is free, a module that is needed only later is not loaded until the
/// unused modules have been deleted.
const ROOM_TO_LOAD_EARLY: u64 = 64 << 20;

/// Loads a module when the kernel runs `modprobe` for it.
pub fn probe(wanted: &str) -> Result<()> {
    running_index().map(|index| load(&index, wanted))
}

fn running_index() -> Result<Index> {
    let folder = Path::new("/lib/modules").join(nix::sys::utsname::uname()?.release());
    let versions: Vec<_> = files::entries(Path::new("/lib/modules"))
        .iter()
        .map(|path| files::name_of(path))
        .collect();
    if versions.is_empty() {
        return Ok(Index {
            folder,
            modules: BTreeMap::new(),
            aliases: Vec::new(),
        });
    }
    ensure!(
        folder.is_dir(),
        "the kernel is {}, but the initramfs has modules for {}; boot the kernel that it was built for",
        files::name_of(&folder),
        versions.join(", ")
    );
    Index::read(&folder)
}

/// Loads the modules that match a name or an alias. A built-in or absent module is not an error.
fn load(index: &Index, wanted: &str) {
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    index
        .find(wanted)
        .into_iter()
        .for_each(|name| index.add_with_dependencies(name, &mut seen, &mut order));
    for name in order.into_iter().filter(|name| !is_live(name)) {
        debug!("loading {name}");
        match index
            .contents(&index.modules[name])
            .map(|elf| nix::kmod::init_module(&elf, &parameters(name)))
        {
            // Another thread was quicker, or the module is for hardware that this machine lacks.
            Ok(Ok(()) | Err(Errno::EEXIST | Errno::EBUSY | Errno::ENODEV)) => {}
            Ok(Err(error)) => warn!("the module {name} did not load: {error}"),
            Err(error) => warn!("{error:#}"),
        }
    }
}

fn is_live(name: &str) -> bool {
    fs::read_to_string(format!("/sys/module/{name}/initstate"))
        .is_ok_and(|state| state.trim() == "live")
}

/// Returns a module's parameters from the kernel command line. The kernel leaves
/// `module.parameter=value` for the program that loads the module to apply.
fn parameters(name: &str) -> std::ffi::CString {
    let line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    let parameters = line
        .split_whitespace()
        .filter_map(|word| word.split_once('.'))
        .filter(|(module, _)| module.replace('-', "_") == name);
    std::ffi::CString::new(
        parameters
            .map(|(_, parameter)| parameter)
            .collect::<Vec<_>>()
            .join(" "),
    )
    .unwrap_or_default()
}

/// Loads drivers in the background for as long as the process lives.
pub struct Drivers {
    index: Arc<Index>,
    /// For each thread, whether it has loaded all the drivers that it currently knows to be needed.
    settled: [Arc<AtomicBool>; 3],
}

impl Drivers {
    /// Starts the threads. Network cards have their own thread, so that a slow disk controller does
    /// not delay DHCP. Each thread works in bus order, which keeps names such as sda the same at
    /// every boot.
    pub fn start() -> Result<Self> {
        let drivers = Self {
            index: Arc::new(running_index()?),
            settled: Default::default(),
        };
        let jobs: [fn(&Index, &AtomicBool); 3] = [
            |index, settled| watch(index, true, settled),
            |index, settled| watch(index, false, settled),
            load_for_install,
        ];
        for (job, settled) in jobs.into_iter().zip(drivers.settled.clone()) {
            let index = drivers.index.clone();
            std::thread::Builder::new()
                .spawn(move || job(&index, &settled))
                .context("starting a thread")?;
        }
        Ok(drivers)
    }

    /// Deletes unused modules if memory is short. Call this once the disks have appeared, because a
    /// device that appears later may get no driver.
    pub fn free_unused(&self) {
        free_memory::delete(&self.index, is_live);
    }
}

fn load_for_install(index: &Index, settled: &AtomicBool) {
    // These modules' control devices exist only once they are loaded, so nothing else would trigger
    // them.
    for module in ["loop", "dm_mod", "md_mod"] {
        load(index, module);
    }
    settled.store(true, Relaxed);
    // The kernel would ask for btrfs later anyway. Loading it early saves time: it is the slowest
    // module to load, because it benchmarks its RAID code first.
    if memory::available() >= ROOM_TO_LOAD_EARLY {
        load(index, "btrfs");
    }
}

impl net::Drivers for Drivers {
    fn load(&self, module: &str) {
        load(&self.index, module);
    }

    fn are_settled(&self) -> bool {
        self.settled.iter().all(|settled| settled.load(Relaxed))
    }
}

fn watch(index: &Index, for_network: bool, settled: &AtomicBool) {
    let blocked = blocklist();
    let (mut devices, mut tried) = (HashSet::new(), HashSet::new());
    let mut quiet_rounds = 0;
    loop {
        let present = files::entries(Path::new("/sys/bus"))
            .into_iter()
            .flat_map(|bus| files::entries(&bus.join("devices")));
        let new: Vec<_> = present
            .filter(|device| devices.insert(device.clone()))
            .collect();
        let aliases: Vec<_> = new.iter().filter_map(|device| alias_of(device)).collect();
        quiet_rounds = if new.is_empty() { quiet_rounds + 1 } else { 0 };
        settled.store(quiet_rounds >= 2, Relaxed);
        for name in aliases.iter().flat_map(|alias| index.find(alias.trim())) {
            let is_network = index.modules.get(name).is_some_and(Module::is_for_network);
            if is_network == for_network && !blocked.contains(name) && tried.insert(name) {
                load(index, name);
            }
        }
        if new.is_empty() {
            std::thread::sleep(RESCAN_INTERVAL * quiet_rounds.min(8));
        }
    }
}

/// Devices on some buses, MMC's among them, give their alias only in `uevent`.
fn alias_of(device: &Path) -> Option<String> {
    let in_event = || {
        let event = fs::read_to_string(device.join("uevent")).ok()?;
        event
            .lines()
            .find_map(|line| line.strip_prefix("MODALIAS="))
            .map(str::to_owned)
    };
    fs::read_to_string(device.join("modalias"))
        .ok()
        .or_else(in_event)
}

/// The modules that `modprobe.blacklist=` names.
fn blocklist() -> HashSet<String> {
    let line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    line.split_whitespace()
        .filter_map(|word| word.strip_prefix("modprobe.blacklist="))
        .flat_map(|list| list.split(','))
        .map(name_of)
        .collect()
}
