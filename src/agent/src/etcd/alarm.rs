//! etcd's alarms, and the cure for each. This module does no I/O.

use std::fmt;

use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdAlarm;

use super::membership::{self, Member};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alarm {
    pub kind: EtcdAlarm,
    /// The member that the alarm is about, or 0 if that is unknown.
    pub member_id: u64,
}

impl Alarm {
    /// Parses one of the errors in a member's status, such as `memberID:7 alarm:NOSPACE`. Returns
    /// `None` for an error that is not an alarm.
    pub fn parse(error: &str) -> Option<Self> {
        let value = |key| {
            error
                .split_whitespace()
                .find_map(|word| word.strip_prefix(key))
        };
        let mut kinds = [EtcdAlarm::NoSpace, EtcdAlarm::Corrupt].into_iter();
        Some(Self {
            kind: kinds.find(|kind| value("alarm:") == Some(kind.name()))?,
            member_id: value("memberID:").map_or(Some(0), |id| id.parse().ok())?,
        })
    }
}

/// An alarm, explained for the operator.
#[derive(Clone, Debug)]
pub struct AlarmReport {
    pub kind: EtcdAlarm,
    pub cause: String,
    pub remedy: String,
}

impl AlarmReport {
    /// Explains the most serious of `alarms`, if there are any.
    pub fn of(alarms: &[Alarm], members: &[Member]) -> Option<Self> {
        let alarm = alarms.iter().max_by_key(|alarm| alarm.kind)?;
        let name_of = |member: &Member| text::excerpt(&member.label());
        let subject = members.iter().find(|member| member.id == alarm.member_id);
        let name = subject.map_or("a member".to_owned(), name_of);
        let (problem, remedy) = match alarm.kind {
            EtcdAlarm::NoSpace => (
                format!("the database of {name} has reached its quota"),
                format!(
                    "run glowplug etcd defragment on {}",
                    membership::defragmenter(members).map_or("a controller".to_owned(), name_of)
                ),
            ),
            EtcdAlarm::Corrupt => (
                format!("the data of {name} differs from the cluster's"),
                match subject.filter(|_| members.len() > 2) {
                    Some(_) => format!("run glowplug etcd rejoin on {name}"),
                    None => "restore a snapshot with glowplug etcd restore".to_owned(),
                },
            ),
        };
        Some(Self {
            kind: alarm.kind,
            cause: format!(
                "etcd has the alarm {} and refuses writes, because {problem}",
                alarm.kind.name()
            ),
            remedy,
        })
    }
}

impl fmt::Display for AlarmReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}; {}", self.cause, self.remedy)
    }
}

impl std::error::Error for AlarmReport {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_serious_alarm_is_explained_with_its_cure() {
        let members = [(7, "c2"), (8, "c1"), (9, "c3")].map(|(id, name)| Member {
            id,
            name: name.into(),
            ..Member::default()
        });
        let remedy = |errors: &[&str], members: &[Member]| {
            let alarms = Vec::from_iter(errors.iter().copied().filter_map(Alarm::parse));
            AlarmReport::of(&alarms, members).map_or(String::new(), |report| report.remedy)
        };
        let (full, corrupt) = ("memberID:7 alarm:NOSPACE ", "memberID:9  alarm:CORRUPT");
        assert_eq!(remedy(&["etcdserver: no leader"], &members), "");
        assert!(remedy(&[full], &members).ends_with("defragment on c1"));
        assert!(remedy(&[corrupt, full], &members).ends_with("rejoin on c3"));
        assert!(remedy(&[corrupt], &members[1..]).ends_with("restore"));
        assert!(remedy(&["alarm:CORRUPT "], &members).ends_with("restore"));
    }
}
