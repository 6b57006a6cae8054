//! The form of log lines: plain, since consoles and the journal add what else is wanted.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use glowplug_base::fetch::without_logins;
use glowplug_base::sys::terminal;
use glowplug_installer::install::{progress, report};

pub fn start(verbose: bool) {
    start_as("glowplug", verbose);
}

pub fn start_as(program: &'static str, verbose: bool) {
    // Libraries stay silent: they would log URLs and headers whole.
    let filter =
        Targets::new().with_target("glowplug", if verbose { Level::DEBUG } else { Level::INFO });
    let format = Plain {
        program,
        erases_bar: terminal::screen_width().is_some(),
    };
    let lines = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(format)
        .with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
}

struct Plain {
    program: &'static str,
    erases_bar: bool,
}

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        write!(
            out,
            "{}{}: {level}",
            if self.erases_bar { "\x1b[K" } else { "" },
            self.program
        )?;
        // A message may quote what the user wrote, such as a proxy's URL in the wrong place.
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let message = without_logins(&message);
        if event.metadata().target() != progress::LOG_TARGET {
            report::note(&format!("{level}{message}"));
        }
        writeln!(out, "{message}")
    }
}
