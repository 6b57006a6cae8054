//! Formats log lines. They have no timestamp or other metadata, because consoles and the journal
//! add their own.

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
    // Libraries' logs are filtered out, because they would include whole URLs and headers.
    let filter =
        Targets::new().with_target("glowplug", if verbose { Level::DEBUG } else { Level::INFO });
    let format = PlainFormat {
        program,
        erases_progress_bar: terminal::screen_width().is_some(),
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

struct PlainFormat {
    program: &'static str,
    erases_progress_bar: bool,
}

impl<S, N> FormatEvent<S, N> for PlainFormat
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
            if self.erases_progress_bar {
                "\x1b[K"
            } else {
                ""
            },
            self.program
        )?;
        // Remove credentials, because a message may quote the user's input, such as a proxy URL
        // given in the wrong place.
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let message = without_logins(&message);
        if event.metadata().target() != progress::LOG_TARGET {
            report::note(&format!("{level}{message}"));
        }
        writeln!(out, "{message}")
    }
}
