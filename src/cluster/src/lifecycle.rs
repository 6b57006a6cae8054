//! A machine's state, which only `State::apply` changes.
//!
//! The two events that take a machine away, a reinstall and a retirement, need the guard's approval.

use serde::{Deserialize, Serialize};

use super::guard::approval::{Approved, Erasure, Retirement};

/// How long a reinstall stays in force, and how long a machine's address admits a key.
pub const WINDOW_SECONDS: i64 = 86_400;
/// A clock that goes back further than this closes a window, instead of making it longer.
pub const CLOCK_SLACK_SECONDS: i64 = 300;

/// It is stored as JSON. Times are Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum State {
    /// It has not been installed. A network boot installs it if its disk is blank.
    Listed {
        /// When the enrolment window opened, while that is open.
        window: Option<i64>,
        /// When its installer started, unless that has failed since.
        booted_at: Option<i64>,
    },
    /// Its first install found data on the disk. It boots from that disk until a reinstall.
    Occupied,
    /// It still runs the system that it had when its cluster was imported.
    Imported,
    /// It has a system, and no admitted key.
    Installed {
        window: Option<i64>,
    },
    Enrolled,
    /// Its next network boot erases it.
    Reinstalling(Reinstall),
    /// Its reinstall ended without an install. It may still run, but its key stays forgotten.
    Lapsed {
        forgotten_key: String,
    },
    Retired {
        at: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Reinstall {
    /// The installer erases a finished install only if that has another id.
    pub install_id: String,
    pub ordered_at: i64,
    pub booted_at: Option<i64>,
    /// The operator has given up the running control plane, so the other machines need not suit it.
    pub replaces_cluster: bool,
    /// What `reinstall --cancel` goes back to.
    pub before: Box<State>,
    pub forgotten_key: Option<String>,
}

pub enum Event {
    /// The cluster file lists it again, or with another name or network card.
    Relisted {
        opens_window: bool,
        is_new_card: bool,
    },
    /// The cluster file has dropped it, or given it another name or network port.
    OrderOutdated,
    /// The cluster file gives it another `install_disk`, which may be blank.
    OtherDiskNamed,
    Imported,
    InstallerStarted,
    InstallFinished,
    InstallFailed,
    DiskOccupied,
    KeyAdmitted,
    /// A restore has learnt that the machine has been installed since the backup.
    InstalledSinceBackup,
    ReinstallOrdered {
        approval: Approved<Erasure>,
        install_id: String,
        forgotten_key: Option<String>,
    },
    /// The operator has given up the control plane by the reinstall of another controller.
    ClusterReplaced,
    ReinstallCancelled,
    Retired(Approved<Retirement>),
    /// The window has closed, or a restore has closed it.
    DeadlinePassed,
}

/// What a network boot gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootOffer<'a> {
    Disk,
    /// An install that goes ahead only on a blank disk.
    FirstInstall,
    /// With the install id.
    Reinstall(&'a str),
}

impl State {
    pub fn listed(window: Option<i64>) -> Self {
        Self::Listed {
            window,
            booted_at: None,
        }
    }

    /// An event that means nothing in this state leaves it as it is.
    pub fn apply(self, event: Event, now: i64) -> Self {
        match (self, event) {
            (Self::Retired { at }, Event::Retired(_)) => Self::Retired { at },
            (_, Event::Retired(approval)) => Self::Retired {
                at: approval.since.unwrap_or(now),
            },
            (
                state,
                Event::ReinstallOrdered {
                    approval,
                    install_id,
                    forgotten_key,
                },
            ) => {
                let (before, forgotten_key) = match state {
                    Self::Reinstalling(earlier) => (*earlier.before, earlier.forgotten_key),
                    Self::Lapsed { forgotten_key } => (Self::Enrolled, Some(forgotten_key)),
                    state => (state.with_window_closed(), forgotten_key),
                };
                Self::Reinstalling(Reinstall {
                    install_id,
                    ordered_at: now,
                    booted_at: None,
                    replaces_cluster: approval.replaces_cluster,
                    before: before.into(),
                    forgotten_key,
                })
            }
            (_, Event::InstalledSinceBackup) => Self::Installed { window: None },
            (state @ Self::Retired { .. }, _) => state,
            (_, Event::KeyAdmitted) => Self::Enrolled,
            (Self::Listed { .. }, Event::Imported) => Self::Imported,
            (Self::Reinstalling(order), event) => order.apply(event, now),
            (Self::Lapsed { .. }, Event::ReinstallCancelled) => Self::Enrolled,
            (Self::Listed { window, .. }, Event::InstallerStarted) => Self::Listed {
                window,
                booted_at: Some(now),
            },
            (Self::Listed { window, .. }, Event::InstallFinished) => Self::Installed { window },
            (Self::Listed { window, .. }, Event::InstallFailed) => Self::listed(window),
            (Self::Listed { .. }, Event::DiskOccupied) => Self::Occupied,
            (Self::Occupied, Event::OtherDiskNamed) => Self::listed(None),
            (
                state @ (Self::Listed { .. } | Self::Installed { .. } | Self::Occupied),
                Event::Relisted {
                    opens_window,
                    is_new_card,
                },
            ) => match (state, opens_window.then_some(now)) {
                (Self::Occupied, _) if !is_new_card => Self::Occupied,
                (Self::Installed { .. }, window) if !is_new_card => Self::Installed { window },
                (_, window) => Self::listed(window),
            },
            (state, Event::DeadlinePassed) => state.with_window_closed(),
            (state, _) => state,
        }
    }

    fn with_window_closed(self) -> Self {
        match self {
            Self::Listed { booted_at, .. } => Self::Listed {
                window: None,
                booted_at,
            },
            Self::Installed { .. } => Self::Installed { window: None },
            state => state,
        }
    }

    /// When its enrolment window or its reinstall began, if either is open.
    pub fn window(&self) -> Option<i64> {
        match self {
            Self::Listed { window, .. } | Self::Installed { window } => *window,
            Self::Reinstalling(order) => Some(order.ordered_at),
            _ => None,
        }
    }

    pub fn is_overdue(&self, now: i64) -> bool {
        let is_open = |since| (-CLOCK_SLACK_SECONDS..WINDOW_SECONDS).contains(&(now - since));
        self.window().is_some_and(|since| !is_open(since))
    }

    /// With a deadline applied that has passed but is not yet stored.
    pub fn at(self, now: i64) -> Self {
        match self.is_overdue(now) {
            true => self.apply(Event::DeadlinePassed, now),
            false => self,
        }
    }

    /// An installer that `always_erases` cannot check for a blank disk, so it needs a reinstall.
    pub fn offer(&self, always_erases: bool) -> BootOffer<'_> {
        match self {
            Self::Reinstalling(order) => BootOffer::Reinstall(&order.install_id),
            Self::Listed { .. } if !always_erases => BootOffer::FirstInstall,
            _ => BootOffer::Disk,
        }
    }

    /// When the installer started, while an install is under way.
    pub fn booted_at(&self) -> Option<i64> {
        match self {
            Self::Listed { booted_at, .. } => *booted_at,
            Self::Reinstalling(order) => order.booted_at,
            _ => None,
        }
    }

    /// Whether its disk has, or is being given, a system of this cluster.
    pub fn has_system(&self) -> bool {
        match self {
            Self::Listed { booted_at, .. } => booted_at.is_some(),
            Self::Occupied => false,
            Self::Reinstalling(order) => order.booted_at.is_some() || order.before.has_system(),
            _ => true,
        }
    }

    /// Whether it may still run the system that it was imported with.
    pub fn is_imported(&self) -> bool {
        match self {
            Self::Reinstalling(order) => order.before.is_imported(),
            state => *state == Self::Imported,
        }
    }
}

impl Reinstall {
    fn apply(mut self, event: Event, now: i64) -> State {
        match event {
            Event::InstallerStarted => {
                self.booted_at = Some(now);
                State::Reinstalling(self)
            }
            Event::ClusterReplaced => {
                self.replaces_cluster = true;
                State::Reinstalling(self)
            }
            Event::InstallFinished => State::Installed {
                window: Some(self.ordered_at),
            },
            Event::ReinstallCancelled => *self.before,
            Event::DeadlinePassed | Event::OrderOutdated => match self.forgotten_key {
                Some(forgotten_key) => State::Lapsed { forgotten_key },
                None => *self.before,
            },
            _ => State::Reinstalling(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reinstalling(before: State, forgotten_key: Option<&str>) -> State {
        State::Reinstalling(Reinstall {
            install_id: "id".to_owned(),
            ordered_at: 1_000_000,
            booted_at: None,
            replaces_cluster: false,
            before: before.into(),
            forgotten_key: forgotten_key.map(str::to_owned),
        })
    }

    #[test]
    fn a_window_lasts_a_day_whichever_way_the_clock_goes() {
        for (seconds, is_open) in [(0, true), (86_399, true), (86_400, false), (-3600, false)] {
            let now = 1_000_000 + seconds;
            let listed = State::listed(Some(1_000_000)).at(now);
            assert_eq!(listed.window().is_some(), is_open, "{seconds}");
            let due = reinstalling(State::Enrolled, Some("key")).at(now);
            assert_eq!(due.offer(false) != BootOffer::Disk, is_open, "{seconds}");
        }
    }

    #[test]
    fn a_cancelled_reinstall_goes_back_and_a_lapsed_one_keeps_the_key_forgotten() {
        let due = reinstalling(State::Enrolled, Some("key"));
        let cancel = |state: State| state.apply(Event::ReinstallCancelled, 0);
        assert_eq!(cancel(due.clone()), State::Enrolled);
        let lapsed = due.apply(Event::DeadlinePassed, 0);
        let forgotten_key = "key".to_owned();
        assert_eq!(lapsed, State::Lapsed { forgotten_key });
        assert_eq!(cancel(lapsed), State::Enrolled);
        let retired = State::Retired { at: 5 };
        assert_eq!(cancel(reinstalling(retired.clone(), None)), retired);
    }

    #[test]
    fn an_occupied_disk_is_left_alone_and_its_address_admits_nothing() {
        let occupied = State::listed(Some(0)).apply(Event::DiskOccupied, 1);
        assert_eq!(
            (occupied.offer(false), occupied.window()),
            (BootOffer::Disk, None)
        );
    }
}
