//! The state machine of one machine. Only `State::apply` changes the state.
//!
//! Two events take a machine out of the cluster: a reinstall and a retirement. Both need the
//! guard's approval.

use serde::{Deserialize, Serialize};

use glowplug_base::pki::validity::MAX_CLOCK_ERROR_SECONDS;

use super::guard::approval::{Approved, Erasure, Retirement};

/// How long a reinstall order stays valid. It is also the length of the enrolment window, during
/// which a key can be admitted because it comes from the machine's address.
pub const WINDOW_SECONDS: i64 = 86_400;
/// A window stays open if the clock goes back to this long before the window opened.
pub const CLOCK_SLACK_SECONDS: i64 = MAX_CLOCK_ERROR_SECONDS;
/// The start of 2025. No server ran before then, so an earlier time comes from a wrong clock.
const EARLIEST_REAL_TIME: i64 = 1_735_689_600;

/// A machine's state, which the server stores as JSON. Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum State {
    /// The machine has not been installed. A network boot installs it if its disk is blank.
    Listed {
        /// When the enrolment window opened. `None` if the window is closed.
        window: Option<i64>,
        /// When the installer started. `None` if it has not started, or has failed.
        booted_at: Option<i64>,
    },
    /// The first install found data on the disk. The machine boots from that disk until it is
    /// reinstalled.
    Occupied,
    /// The machine still runs the OS that it had when its cluster was imported.
    Imported,
    /// The machine has been installed, but its key has not been admitted.
    Installed {
        window: Option<i64>,
    },
    Enrolled,
    /// The machine will be erased at its next network boot.
    Reinstalling(Reinstall),
    /// The reinstall order ended before the machine was installed. The machine may still be
    /// running, but the server no longer trusts its key.
    Lapsed {
        forgotten_key: String,
    },
    Retired {
        at: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Reinstall {
    /// The installer erases a finished install only if that install has a different id.
    pub install_id: String,
    pub ordered_at: i64,
    pub booted_at: Option<i64>,
    /// Whether the operator is replacing the whole running control plane. If so, other machines
    /// need not be compatible with the old one.
    pub replaces_cluster: bool,
    /// The state that `reinstall --cancel` restores.
    pub before: Box<State>,
    pub forgotten_key: Option<String>,
}

pub enum Event {
    /// The machine is back in the cluster file, or has a new name or network card there.
    Relisted {
        opens_window: bool,
        is_new_card: bool,
    },
    /// The machine was removed from the cluster file, or has a new name or MAC address there. That
    /// ends any reinstall order.
    ReinstallOutdated,
    /// The cluster file gives the machine a different `install_disk`, which may be blank.
    OtherDiskNamed,
    Imported,
    InstallerStarted,
    InstallFinished,
    InstallFailed,
    DiskOccupied,
    KeyAdmitted,
    /// A restore has found that the machine was installed after the backup was taken.
    InstalledSinceBackup,
    ReinstallOrdered {
        approval: Approved<Erasure>,
        install_id: String,
        forgotten_key: Option<String>,
    },
    /// The operator has chosen to replace the control plane, by reinstalling another controller.
    ClusterReplaced,
    ReinstallCancelled,
    Retired(Approved<Retirement>),
    /// The window has expired, or a restore has closed it.
    DeadlinePassed,
    /// Nothing has happened, but the state at the present time is to be stored.
    TimePassed,
}

/// What the server tells a machine to do when it boots from the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootOffer<'a> {
    Disk,
    /// Install, but only if the disk is blank.
    FirstInstall,
    /// Erase the disk and install. The value is the install id.
    Reinstall(&'a str),
}

impl State {
    pub fn listed(window: Option<i64>) -> Self {
        Self::Listed {
            window,
            booted_at: None,
        }
    }

    /// Returns the state after `event`. An event that does not apply to this state changes nothing.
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

    /// Returns when the open enrolment window or the pending reinstall began, if there is one.
    pub fn window(&self) -> Option<i64> {
        match self {
            Self::Listed { window, .. } | Self::Installed { window } => *window,
            Self::Reinstalling(order) => Some(order.ordered_at),
            _ => None,
        }
    }

    pub fn has_expired(&self, now: i64) -> bool {
        let is_open = |since| (-CLOCK_SLACK_SECONDS..WINDOW_SECONDS).contains(&(now - since));
        self.window().is_some_and(|since| !is_open(since))
    }

    /// Returns the state at the time `now`. This applies a deadline that has passed since the state
    /// was stored. An enrolment window that was opened under a wrong clock starts again, but an
    /// order to erase a disk does not.
    pub fn at(mut self, now: i64) -> Self {
        if let Self::Listed {
            window: Some(since),
            ..
        }
        | Self::Installed {
            window: Some(since),
        } = &mut self
            && now >= EARLIEST_REAL_TIME
            && !(EARLIEST_REAL_TIME..=now + CLOCK_SLACK_SECONDS).contains(since)
        {
            *since = now;
        }
        match self.has_expired(now) {
            true => self.apply(Event::DeadlinePassed, now),
            false => self,
        }
    }

    /// Decides what a network boot does. An installer that `always_erases` cannot check for a blank
    /// disk, so it is offered only for a reinstall.
    pub fn offer(&self, always_erases: bool) -> BootOffer<'_> {
        match self {
            Self::Reinstalling(order) => BootOffer::Reinstall(&order.install_id),
            Self::Listed { .. } if !always_erases => BootOffer::FirstInstall,
            _ => BootOffer::Disk,
        }
    }

    /// Returns when the installer started, if an install is in progress.
    pub fn booted_at(&self) -> Option<i64> {
        match self {
            Self::Listed { booted_at, .. } => *booted_at,
            Self::Reinstalling(order) => order.booted_at,
            _ => None,
        }
    }

    /// Whether the machine has been installed for this cluster, or is being installed now.
    pub fn has_system(&self) -> bool {
        match self {
            Self::Listed { booted_at, .. } => booted_at.is_some(),
            Self::Occupied => false,
            Self::Reinstalling(order) => order.booted_at.is_some() || order.before.has_system(),
            _ => true,
        }
    }

    /// Whether the machine may still run the OS that it had when it was imported.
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
            Event::DeadlinePassed | Event::ReinstallOutdated => match self.forgotten_key {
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
    fn a_window_from_a_wrong_clock_starts_again_but_a_reinstall_lapses() {
        let now = 1_800_000_000;
        for opened_at in [1_000_000, now + 3 * 86_400] {
            assert_eq!(State::listed(Some(opened_at)).at(now).window(), Some(now));
        }
        assert_eq!(State::listed(Some(now - 90_000)).at(now).window(), None);
        assert_eq!(State::listed(None).at(now).window(), None);
        assert_eq!(reinstalling(State::Occupied, None).at(now), State::Occupied);
    }

    #[test]
    fn a_window_closes_after_a_day_or_when_the_clock_goes_back_by_more_than_a_time_zone() {
        let earlier = [(-14 * 3600, true), (-16 * 3600, false)];
        for (seconds, is_open) in [(0, true), (86_399, true), (86_400, false)]
            .into_iter()
            .chain(earlier)
        {
            let now = 1_000_000 + seconds;
            let listed = State::listed(Some(1_000_000)).at(now);
            assert_eq!(listed.window().is_some(), is_open, "{seconds}");
            let due = reinstalling(State::Enrolled, Some("key")).at(now);
            assert_eq!(due.offer(false) != BootOffer::Disk, is_open, "{seconds}");
        }
    }

    #[test]
    fn cancelling_a_reinstall_restores_the_state_but_expiry_does_not_restore_the_key() {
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
    fn an_occupied_disk_is_not_installed_and_closes_the_enrolment_window() {
        let occupied = State::listed(Some(0)).apply(Event::DiskOccupied, 1);
        assert_eq!(
            (occupied.offer(false), occupied.window()),
            (BootOffer::Disk, None)
        );
    }
}
