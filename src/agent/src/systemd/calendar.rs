//! Validates systemd calendar events: `[WEEKDAYS] [[YEAR-]MONTH-DAY] [HOUR:MINUTE[:SECOND]]
//! [ZONE]`.
//!
//! If systemd rejects the renewal timer's event, the timer never runs and no certificate is
//! renewed.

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
/// The list of time zones is built in, because the machine that validates an event may not be the
/// machine that runs it.
const TIME_ZONES: &str = include_str!("time_zones.txt");
const MAX_ITEMS: usize = 241;
const MICROSECONDS: i64 = 1_000_000;
/// The Unix time of the last second of 2199.
const LAST_TIMESTAMP: u64 = 7_258_118_399;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Year,
    Month,
    Day,
    DayFromEnd,
    Hour,
    Minute,
    /// Seconds are counted in microseconds, because they may have a fraction.
    Second,
}

impl Part {
    fn allowed_range(self) -> (RangeInclusive<i64>, &'static str) {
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

pub fn event(input: &str) -> Result<String> {
    check(input)
        .context("expected a systemd calendar event, such as *-*-* 05:45:00")
        .map(|()| input.to_owned())
}

fn check(input: &str) -> Result<()> {
    let event = input
        .rsplit_once(' ')
        .filter(|(_, zone)| is_time_zone(zone))
        .map_or(input, |(event, _)| event);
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
        check_weekdays(word).with_context(|| {
            format!(
                "{:?} is not a list of weekdays, such as Mon..Fri,Sun",
                excerpt(word)
            )
        })?;
    }
    if let Some(word) = words.next_if(|word| word.starts_with('@')) {
        let is_valid = word[1..]
            .parse()
            .is_ok_and(|seconds: u64| seconds <= LAST_TIMESTAMP);
        ensure!(
            is_valid && event.ends_with(word) && words.peek().is_none(),
            "@ must be followed by a Unix time and nothing else"
        );
    }
    words
        .next_if(|word| !word.contains(':'))
        .map_or(Ok(()), check_date)?;
    if let Some(word) = words.next() {
        check_time(word)?;
        ensure!(!event.ends_with(' '), "only one space may follow the time");
    }
    words.next().map_or(Ok(()), |word| {
        bail!(
            "{:?} is not a time zone, such as Europe/Berlin",
            excerpt(word)
        )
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

fn check_weekdays(list: &str) -> Option<()> {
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

fn check_date(word: &str) -> Result<()> {
    let split = word
        .rfind(['-', '~'])
        .with_context(|| format!("{:?} is neither a date nor a time", excerpt(word)))?;
    let (year, month) = word[..split]
        .split_once('-')
        .unwrap_or(("*", &word[..split]));
    check_values(year, Part::Year)?;
    check_values(month, Part::Month)?;
    check_values(
        &word[split + 1..],
        if word[split..].starts_with('~') {
            Part::DayFromEnd
        } else {
            Part::Day
        },
    )
}

fn check_time(word: &str) -> Result<()> {
    ensure!(
        word.contains(':'),
        "{:?} is neither a time nor a time zone",
        excerpt(word)
    );
    word.splitn(3, ':')
        .zip([Part::Hour, Part::Minute, Part::Second])
        .try_for_each(|(list, part)| check_values(list, part))
}

/// Checks one part of a date or time, which is `*` or a list of `FIRST[..LAST][/STEP]`.
fn check_values(list: &str, part: Part) -> Result<()> {
    let (range, description) = part.allowed_range();
    let is_in_range = |(index, &(first, last, step)): (usize, &(i64, Option<i64>, i64))| {
        // When days are counted from the end of the month, systemd lowers the maximum by three days
        // for each further item.
        let range = *range.start()
            ..=range.end()
                - if part == Part::DayFromEnd {
                    3 * index as i64
                } else {
                    0
                };
        let next_value = if part == Part::DayFromEnd && last.is_none() {
            first - step
        } else {
            first + step
        };
        range.contains(&first)
            && range.contains(&next_value)
            && last.is_none_or(|last| range.contains(&last) && first <= last)
    };
    let items: Option<BTreeSet<_>> = list.split(',').map(|input| item(input, part)).collect();
    ensure!(
        list == "*"
            || (list.split(',').count() <= MAX_ITEMS
                && items.is_some_and(|items| items.iter().enumerate().all(is_in_range))),
        "{:?} is not *, or a list of {description}",
        excerpt(list)
    );
    Ok(())
}

/// Parses `FIRST[..LAST][/STEP]`. Returns the first value, the last value that a range reaches, and
/// the step. The step is 0 for a single value.
fn item(input: &str, part: Part) -> Option<(i64, Option<i64>, i64)> {
    let value = |input: &str| {
        number(input, part).map(|value| match (part, value) {
            (Part::Year, 0..70) => value + 2000,
            (Part::Year, 70..100) => value + 1900,
            _ => value,
        })
    };
    let (range, step) = match input.split_once('/') {
        Some((range, step)) => (range, Some(number(step, part).filter(|&step| step > 0)?)),
        None => (input, None),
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

fn number(input: &str, part: Part) -> Option<i64> {
    let is_digits =
        |digits: &str| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let pieces = if part == Part::Second { 2 } else { 1 };
    let value: f64 = input
        .splitn(pieces, '.')
        .all(is_digits)
        .then(|| input.parse().ok())??;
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
    fn events_must_follow_systemds_grammar() {
        for valid in [
            "monthly",
            "Daily UTC",
            "Mon..Fri,sun 5:45",
            "*-*~1 0/6:00:00.5 America/Argentina/Salta",
            "*:0/15",
        ] {
            assert!(event(valid).is_ok(), "{valid}");
        }
        for invalid in [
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
            assert!(event(invalid).is_err(), "{invalid}");
        }
    }
}
