//! Reads the time that `rollout --until` names.

use anyhow::{Context, Result, ensure};
use jiff::civil::{DateTime, Time};
use jiff::{SignedDuration, Timestamp, Zoned};

const FORMS: &str = "expected a time such as 05:30 or 2027-03-01T05:30, or a duration such as 2h";

/// Returns the Unix time. A time of day means its next occurrence, in this host's time zone.
pub fn parse(written: &str) -> Result<i64> {
    after(written, &Zoned::now())
}

fn after(written: &str, now: &Zoned) -> Result<i64> {
    let (written, zone) = (written.trim(), now.time_zone().clone());
    let deadline = if let Ok(duration) = written.parse::<SignedDuration>() {
        now.timestamp().checked_add(duration)?
    } else if let Ok(timestamp) = written.parse::<Timestamp>() {
        timestamp
    } else if let Ok(local) = written.parse::<DateTime>() {
        local.to_zoned(zone)?.timestamp()
    } else {
        let time = Time::strptime("%H:%M:%S", written).or(Time::strptime("%H:%M", written));
        let time = time.ok().context(FORMS)?;
        let day = match time > now.time() {
            true => now.date(),
            false => now.date().tomorrow()?,
        };
        day.to_datetime(time).to_zoned(zone)?.timestamp()
    };
    ensure!(deadline > now.timestamp(), "that time has passed");
    Ok(deadline.as_second())
}

#[cfg(test)]
mod tests {
    use jiff::tz::{TimeZone, offset};

    use super::*;

    #[test]
    fn a_time_of_day_is_local_and_never_in_the_past() {
        let now: Timestamp = "2027-03-01T22:00:00+01:00".parse().unwrap();
        let now = now.to_zoned(TimeZone::fixed(offset(1)));
        let minutes =
            |written| after(written, &now).map(|at| (at - now.timestamp().as_second()) / 60);
        for (written, expected) in [
            ("23:30", 90),
            ("5:00", 420),
            ("22:00", 1440),
            ("1h30m", 90),
            ("2027-03-02 05:00", 420),
            ("2027-03-01T22:00:00Z", 60),
        ] {
            assert_eq!(minutes(written).unwrap(), expected, "{written}");
        }
        for written in ["2027-03-01T21:00", "-1h", "5", "25:00", "soon", ""] {
            assert!(minutes(written).is_err(), "{written}");
        }
    }
}
