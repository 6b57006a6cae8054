//! Connects to a machine's BMC, and makes sure that it is that machine's.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use glowplug_agent::stored_secrets::login;
use glowplug_base::fetch::{Url, tls};
use glowplug_base::hash::sha256_digits;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;
use glowplug_provision::cluster_file::bmc::Bmc;

use super::connection::{self, Connection};
use super::system::{Power, System};
use crate::iso;
use crate::store::bmcs::{self, BmcRecord};
use crate::store::{
    Db, Folder, cluster_facts, machines, media, missing, node_status, stored_secrets,
};

/// The machines that share a BMC log in one at a time, so that it sees a wrong password only once.
static LOGINS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());

/// Asks the operator whether the described system is the machine.
pub type Ask<'a> = &'a dyn Fn(&str) -> bool;

/// A machine's system on its BMC.
pub struct Access<'a> {
    db: &'a Db,
    folder: &'a Folder,
    record: BmcRecord,
    connection: Connection,
    system: System,
}

/// An `Access` whose system is known to be the machine.
pub struct Control<'a>(Access<'a>);

/// An error that leaves the machine as it was, and that the operator must correct.
#[derive(Debug)]
pub struct Refused(String);

impl fmt::Display for Refused {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

pub fn refused(error: anyhow::Error) -> anyhow::Error {
    Refused(format!("{error:#}")).into()
}

pub fn system_path(address: &Url) -> Option<&str> {
    Some(address.path()).filter(|path| *path != "/")
}

fn origin_of(address: &Url) -> String {
    address.origin().ascii_serialization()
}

/// Opens a connection that trusts only the pinned certificate. The first certificate is pinned before
/// any login is sent.
fn connect(db: &Db, bmc: &Bmc, address: &Url, deadline: Instant) -> Result<Connection> {
    let (origin, certificate) = (
        origin_of(address),
        connection::certificate_of(address, deadline)?,
    );
    let presented = sha256_digits(&certificate);
    let pin = bmc
        .sha256
        .clone()
        .or(bmcs::host(db, &origin)?.map(|(pin, _)| pin));
    ensure!(
        pin.is_none_or(|pin| tls::has_digest(&certificate, &pin)),
        "its certificate is not the pinned one, so it was sent no login; if the certificate was replaced, set bmc's sha256 to {presented}"
    );
    let connection = Connection::open(address, &presented, deadline)?;
    bmcs::pin(db, &origin, &presented)?;
    Ok(connection)
}

/// Fails if the system has the MAC address of another machine in the cluster file.
fn check_no_other_owner(db: &Db, system: &System, machine: i64) -> Result<()> {
    for port in &system.ports {
        let mut owners = machines::with_mac(db, &port.mac.to_string())?.into_iter();
        if let Some(owner) = owners.find(|owner| owner.id != machine && owner.is_listed()) {
            bail!(
                "it is not this machine's, but {}'s, since it reports {}; correct bmc's address",
                owner.listing.name,
                port.mac
            );
        }
    }
    Ok(())
}

fn choose(db: &Db, mut systems: Vec<System>, machine: i64, macs: &[String]) -> Result<System> {
    let reported =
        |system: &System| Vec::from_iter(system.ports.iter().map(|port| port.mac.to_string()));
    let is_ours = |system: &System| reported(system).iter().any(|mac| macs.contains(mac));
    if let Some(index) = systems.iter().position(is_ours) {
        let system = systems.swap_remove(index);
        return check_no_other_owner(db, &system, machine).map(|()| system);
    } else if let [system] = &systems[..] {
        check_no_other_owner(db, system, machine)?;
    }
    let others = Vec::from_iter(systems.iter().flat_map(reported));
    ensure!(
        others.is_empty(),
        "it is not this machine's, since it reports {} and not {}; correct bmc's address. If the BMC cannot see that card, set bmc's mac to one that it reports",
        text::first_few(&others),
        text::first_few(macs)
    );
    match systems.pop() {
        Some(system) if systems.is_empty() => Ok(system),
        Some(system) => bail!(
            "it has several systems, and reports no MAC address; end bmc's address in this machine's system, such as {}",
            text::excerpt(&system.resource.path)
        ),
        None => bail!("it manages no system"),
    }
}

/// Returns the error as one that names the BMC, and stores it for `show` and the page.
fn noted(db: &Db, record: &BmcRecord, error: &anyhow::Error) -> anyhow::Error {
    let address = record
        .settings
        .address
        .trim_start_matches("https://")
        .trim_end_matches('/');
    let problem = text::shorten(&format!("its BMC at {address}: {error:#}"), 900);
    let _ = bmcs::set_status(db, record.machine, None, Some(&problem), text::unix_now());
    match error.is::<Refused>() {
        true => Refused(problem).into(),
        false => anyhow!(problem),
    }
}

fn wrong_login(folder: &Folder, bmc: &Bmc) -> anyhow::Error {
    anyhow!(
        "it has refused the login in the secret {}, which is not tried again until you run {}",
        bmc.secret,
        folder.command(&format!("secret set {}", bmc.secret))
    )
}

impl<'a> Access<'a> {
    /// Finds the machine's system. The BMC gets no request once `timeout` has passed.
    pub fn open(db: &'a Db, folder: &'a Folder, machine: i64, timeout: Duration) -> Result<Self> {
        let record =
            bmcs::get(db, machine)?.context("it has no bmc with an address in the cluster file")?;
        let found = Self::find(db, folder, &record, Instant::now() + timeout);
        let (connection, system) = found.map_err(|error| noted(db, &record, &error))?;
        Ok(Self {
            db,
            folder,
            record,
            connection,
            system,
        })
    }

    fn find(
        db: &Db,
        folder: &Folder,
        record: &BmcRecord,
        deadline: Instant,
    ) -> Result<(Connection, System)> {
        let (bmc, name) = (&record.settings, &record.settings.secret);
        let address: Url = bmc.address.parse().context("its address")?;
        let advice = || {
            format!(
                "its login is not stored; run {}",
                folder.command(&format!("secret set {name}"))
            )
        };
        let (_, secret) = stored_secrets::get(db, name)?
            .with_context(advice)
            .map_err(refused)?;
        let (user, password) = login(name, &secret).map_err(refused)?;
        let origin = origin_of(&address);
        let lock = LOGINS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(origin.clone())
            .or_default()
            .clone();
        let _alone = lock.lock().unwrap_or_else(PoisonError::into_inner);
        if bmcs::host(db, &origin)?.is_some_and(|(_, refused)| refused.as_ref() == Some(name)) {
            return Err(refused(wrong_login(folder, bmc)));
        }
        let mut connection = connect(db, bmc, &address, deadline)?;
        connection.log_in(user, password);
        let systems = System::all(&connection, system_path(&address));
        if connection.has_wrong_login() {
            bmcs::set_refused(db, &origin, name)?;
            return Err(wrong_login(folder, bmc));
        }
        let status = node_status::get(db, record.machine)?.with_context(|| missing("settings"))?;
        let macs = [status.wanted.identity.macs, Vec::from_iter(bmc.mac.clone())].concat();
        let system = choose(db, systems?, record.machine, &macs).map_err(refused)?;
        Ok((connection, system))
    }

    /// Records what went wrong, if anything did.
    fn checked<T>(&self, outcome: Result<T>) -> Result<T> {
        let bmc = &self.record.settings;
        outcome.map_err(|mut error| {
            if self.connection.has_wrong_login() {
                error = wrong_login(self.folder, bmc);
                let _ = (bmc.address.parse())
                    .map(|address| bmcs::set_refused(self.db, &origin_of(&address), &bmc.secret));
            }
            noted(self.db, &self.record, &error)
        })
    }

    fn store(&self, power: Power) -> Result<()> {
        bmcs::set_status(
            self.db,
            self.record.machine,
            Some(power),
            None,
            text::unix_now(),
        )
    }

    pub fn power(&self) -> Result<Power> {
        let power = self.checked(self.system.power(&self.connection))?;
        self.store(power).map(|()| power)
    }

    /// Returns a description of the system, unless its MAC addresses or an operator have shown it to be
    /// the machine.
    pub fn unconfirmed(&self) -> Option<String> {
        let address: Url = self.record.settings.address.parse().ok()?;
        let system = format!("{}{}", origin_of(&address), self.system.description());
        (self.system.ports.is_empty() && self.record.confirmed_system.as_ref() != Some(&system))
            .then_some(system)
    }

    pub fn control(self, ask: Ask<'_>) -> Result<Control<'a>> {
        if let Some(system) = self.unconfirmed() {
            ensure!(
                ask(&system),
                "its BMC reports no MAC address, and nobody has confirmed that it is {system}; answer yes, or pass --yes"
            );
            bmcs::confirm(self.db, self.record.machine, &system)?;
        }
        Ok(Control(self))
    }
}

impl Control<'_> {
    pub fn power(&self) -> Result<Power> {
        self.0.power()
    }

    pub fn switch_off(&self, is_graceful: bool) -> Result<()> {
        let Access {
            system, connection, ..
        } = &self.0;
        self.0.checked(system.switch_off(connection, is_graceful))?;
        self.0.store(Power::Off)
    }

    pub fn switch_on(&self) -> Result<()> {
        self.0
            .checked(self.0.system.switch_on(&self.0.connection))?;
        self.0.store(Power::On)
    }

    /// Fails if the machine is to boot from an ISO that the server does not have.
    pub fn check_can_boot_installer(&self) -> Result<()> {
        let Access { folder, record, .. } = &self.0;
        ensure!(
            folder.is_claimed(),
            "no server runs on {}, so it could not be installed; start glowplug-server run",
            folder.0.display()
        );
        let has_iso = |architecture| {
            folder
                .0
                .join("assets")
                .join(iso::path(architecture))
                .exists()
        };
        ensure!(
            !record.settings.boots_from_media || Architecture::ALL.into_iter().any(has_iso),
            iso::MISSING
        );
        Ok(())
    }

    /// Has the next boot start glowplug's installer. With `admits_key`, an ISO carries a token.
    pub fn choose_installer(&self, admits_key: bool) -> Result<&'static str> {
        let Access {
            db,
            record,
            system,
            connection,
            ..
        } = &self.0;
        if !record.settings.boots_from_media {
            return self
                .0
                .checked(system.boot_from_network(connection))
                .map(|()| "the network");
        }
        let endpoint = cluster_facts::get(db)?
            .endpoint
            .with_context(|| missing("address"))?;
        let id = media::add(db, record.machine, admits_key, text::unix_now())?;
        let inserted = (system
            .insert_cd(connection, &format!("{endpoint}/media/{id}/{}", iso::NAME)))
        .context("inserting the installer's ISO")
        .and_then(|()| system.boot_from_cd(connection));
        // The BMC's error may quote the secret URL.
        let inserted = inserted.map_err(|error| anyhow!(format!("{error:#}").replace(&id, "...")));
        if inserted.is_err() {
            media::forget(db, record.machine)?;
            let _ = system.eject_cd(connection, iso::NAME);
        }
        self.0.checked(inserted).map(|()| "virtual media")
    }

    pub fn eject(&self) -> Result<()> {
        let Access {
            system, connection, ..
        } = &self.0;
        let ejected = system
            .eject_cd(connection, iso::NAME)
            .context("ejecting the installer's ISO");
        self.0
            .checked(ejected.and_then(|()| system.stop_booting_from_cd(connection)))
    }
}
