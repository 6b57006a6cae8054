//! systemd's calendar events: `[WEEKDAYS] [[YEAR-]MONTH-DAY] [HOUR:MINUTE[:SECOND]] [ZONE]`.
//! A timer with one that systemd refuses never runs, and so nothing would be renewed.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::text::excerpt;

const SHORTHANDS: &str = "minutely hourly daily weekly monthly quarterly yearly annually anually \
    semiannually semi-annually biannually bi-annually";
const WEEKDAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];
/// The machine that checks an event need not be the one that runs it, so its own zones do not
/// count.
const TIME_ZONES: &str = include_str!("time_zones.txt");
const MAX_ITEMS: usize = 241;
const MICROSECONDS: i64 = 1_000_000;
/// The end of 2199.
const LAST_TIMESTAMP: u64 = 7_258_118_399;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Year,
    Month,
    Day,
    DayFromEnd,
    Hour,
    Minute,
    /// In microseconds.
    Second,
}

impl Part {
    fn rule(self) -> (RangeInclusive<i64>, &'static str) {
        match self {
            Self::Year => (1970..=2199, "years from 1970 to 2199"),
            Self::Month => (1..=12, "months from 1 to 12"),
            Self::Day => (1..=31, "days from 1 to 31"),
            Self::DayFromEnd => (1..=28, "days from 1 to 28 before the month's end"),
            Self::Hour => (0..=23, "hours from 0 to 23"),
            Self::Minute => (0..=59, "minutes from 0 to 59"),
            Self::Second => (0..=60 * MICROSECONDS - 1, "seconds from 0 to 59"),
        }
    }
}

pub fn event(written: &str) -> Result<String> {
    check(written)
        .context("expected a systemd calendar event, such as *-*-* 05:45:00")
        .map(|()| written.to_owned())
}

fn check(written: &str) -> Result<()> {
    let event = written
        .rsplit_once(' ')
        .filter(|(_, zone)| is_time_zone(zone))
        .map_or(written, |(event, _)| event);
    if SHORTHANDS
        .split(' ')
        .any(|word| word.eq_ignore_ascii_case(event))
    {
        return Ok(());
    }
    let mut words = event.split(' ').filter(|word| !word.is_empty()).peekable();
    ensure!(words.peek().is_some(), "it is empty");
    if let Some(word) =
        words.next_if(|word| word.starts_with(|first: char| first.is_ascii_alphabetic()))
    {
        weekdays(word).with_context(|| {
            format!(
                "{:?} is no list of weekdays, such as Mon..Fri,Sun",
                excerpt(word)
            )
        })?;
    }
    if let Some(word) = words.next_if(|word| word.starts_with('@')) {
        let is_sound = word[1..]
            .parse()
            .is_ok_and(|seconds: u64| seconds <= LAST_TIMESTAMP);
        ensure!(
            is_sound && event.ends_with(word) && words.peek().is_none(),
            "@ takes a Unix time and nothing more"
        );
    }
    words
        .next_if(|word| !word.contains(':'))
        .map_or(Ok(()), date)?;
    if let Some(word) = words.next() {
        time(word)?;
        ensure!(!event.ends_with(' '), "only one space may follow the time");
    }
    words.next().map_or(Ok(()), |word| {
        bail!("{:?} is no time zone, such as Europe/Berlin", excerpt(word))
    })
}

fn is_time_zone(name: &str) -> bool {
    let mut areas = TIME_ZONES
        .lines()
        .skip(1)
        .filter_map(|line| line.split_once(": "));
    name.eq_ignore_ascii_case("UTC")
        || areas.any(|(area, places)| {
            places
                .split(' ')
                .any(|place| name.strip_prefix(area) == Some(place))
        })
}

fn weekdays(list: &str) -> Option<()> {
    let day = |name: &str| {
        WEEKDAYS
            .iter()
            .position(|day| name.eq_ignore_ascii_case(day) || name.eq_ignore_ascii_case(&day[..3]))
    };
    list.strip_suffix(',')
        .unwrap_or(list)
        .split(',')
        .try_for_each(|item| {
            let (first, last) = item
                .split_once("..")
                .or(item.split_once('-'))
                .unwrap_or((item, item));
            (day(first)? <= day(last)?).then_some(())
        })
}

fn date(word: &str) -> Result<()> {
    let split = word
        .rfind(['-', '~'])
        .with_context(|| format!("{:?} is neither a date nor a time", excerpt(word)))?;
    let (year, month) = word[..split]
        .split_once('-')
        .unwrap_or(("*", &word[..split]));
    values(year, Part::Year)?;
    values(month, Part::Month)?;
    values(
        &word[split + 1..],
        if word[split..].starts_with('~') {
            Part::DayFromEnd
        } else {
            Part::Day
        },
    )
}

fn time(word: &str) -> Result<()> {
    ensure!(
        word.contains(':'),
        "{:?} is neither a time nor a time zone",
        excerpt(word)
    );
    word.splitn(3, ':')
        .zip([Part::Hour, Part::Minute, Part::Second])
        .try_for_each(|(list, part)| values(list, part))
}

/// `*`, or a list of `FIRST[..LAST][/STEP]`.
fn values(list: &str, part: Part) -> Result<()> {
    let (range, meaning) = part.rule();
    let fits = |(index, &(first, last, step)): (usize, &(i64, Option<i64>, i64))| {
        // Counting from the month's end, systemd allows three days fewer for each further item.
        let range = *range.start()
            ..=range.end()
                - if part == Part::DayFromEnd {
                    3 * index as i64
                } else {
                    0
                };
        let second = if part == Part::DayFromEnd && last.is_none() {
            first - step
        } else {
            first + step
        };
        range.contains(&first)
            && range.contains(&second)
            && last.is_none_or(|last| range.contains(&last) && first <= last)
    };
    let items: Option<BTreeSet<_>> = list.split(',').map(|written| item(written, part)).collect();
    ensure!(
        list == "*"
            || (list.split(',').count() <= MAX_ITEMS
                && items.is_some_and(|items| items.iter().enumerate().all(fits))),
        "{:?} is not *, or a list of {meaning}",
        excerpt(list)
    );
    Ok(())
}

/// The first value, the last that a range reaches, and the step, which is 0 for a single value.
fn item(written: &str, part: Part) -> Option<(i64, Option<i64>, i64)> {
    let value = |written: &str| {
        number(written, part).map(|value| match (part, value) {
            (Part::Year, 0..70) => value + 2000,
            (Part::Year, 70..100) => value + 1900,
            _ => value,
        })
    };
    let (range, step) = match written.split_once('/') {
        Some((range, step)) => (range, Some(number(step, part).filter(|&step| step > 0)?)),
        None => (written, None),
    };
    let Some((first, last)) = range.split_once("..") else {
        return Some((value(range)?, None, step.unwrap_or(0)));
    };
    let (first, last) = (value(first)?, value(last)?);
    let step = match step {
        None if part == Part::Second => (first + MICROSECONDS <= last).then_some(MICROSECONDS)?,
        step => step.unwrap_or(1),
    };
    let last = if last > first {
        last - (last - first) % step
    } else {
        last
    };
    Some(if last == first {
        (first, None, 0)
    } else {
        (first, Some(last), step)
    })
}

fn number(written: &str, part: Part) -> Option<i64> {
    let is_digits =
        |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let pieces = if part == Part::Second { 2 } else { 1 };
    let value: f64 = written
        .splitn(pieces, '.')
        .all(is_digits)
        .then(|| written.parse().ok())??;
    let value = if part == Part::Second {
        (value * MICROSECONDS as f64).round()
    } else {
        value
    };
    (value <= f64::from(i32::MAX)).then_some(value as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_held_to_systemds_grammar() {
        for good in [
            "monthly",
            "Daily UTC",
            "Mon..Fri,sun 5:45",
            "*-*~1 0/6:00:00.5 America/Argentina/Salta",
            "*:0/15",
        ] {
            assert!(event(good).is_ok(), "{good}");
        }
        for bad in [
            "daily at 05:45",
            "Monday 5:45 AM",
            "24:00",
            "*-*-* 05.45.00",
            "*-*-*05:45",
            "*:*/15",
            "5:45 Europe/Berln",
            "5:45\nUnit=x",
            "Fri..Mon",
            "0 5 * * *",
        ] {
            assert!(event(bad).is_err(), "{bad}");
        }
    }
}
