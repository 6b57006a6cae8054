//! Which release of Fedora CoreOS to use.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;

use super::version::{NAME, STREAMS, Version};
use crate::os::release::{CURRENT, ReleaseArgs, checked_word};
use crate::os::system::{Release, System};

pub use glowplug_agent::system::os::fedora_coreos::BUILDS_URL as UPSTREAM;

pub fn choose(system: &'static dyn System, args: &ReleaseArgs) -> Result<Release> {
    ensure!(
        args.oem.as_deref().is_none_or(str::is_empty),
        "--oem (-o) names an OEM image of Flatcar's, and {NAME} has none; leave it out"
    );
    let version = checked_word("version", args.os_version.as_deref().unwrap_or(CURRENT))?;
    let (version, stream) = match known_stream(&version) {
        Some(stream) => (CURRENT.to_owned(), stream),
        None => {
            let stream = stream(args.channel.as_deref(), &version)?;
            (version, stream)
        }
    };
    ensure!(
        args.cache_url.is_none() || version != CURRENT,
        "--cache-url needs a specific version; name that with -V, or give the folder as -b"
    );
    let parse_board = |board: &str| {
        Architecture::from_name(board).with_context(|| {
            format!(
                "-B: {NAME} has no board {:?}; use x86_64 or aarch64",
                text::excerpt(board)
            )
        })
    };
    let architecture = args
        .board
        .as_deref()
        .map_or(Ok(Architecture::NATIVE), parse_board)?
        .name();
    Ok(Release {
        system,
        version,
        channel: stream.to_owned(),
        board: architecture.to_owned(),
        architecture: architecture.to_owned(),
        oem: None,
        base: args.mirror()?.map_or_else(|| UPSTREAM.parse(), Ok)?,
        cache: args
            .cache_url
            .as_deref()
            .map(str::parse)
            .transpose()
            .context("--cache-url")?,
    })
}

fn known_stream(name: &str) -> Option<&'static str> {
    STREAMS
        .into_iter()
        .find(|stream| stream.eq_ignore_ascii_case(name.trim()))
}

/// Returns the stream that the user named, or else the stream that the version belongs to.
pub fn stream(named: Option<&str>, version: &str) -> Result<&'static str> {
    let parsed = Version::parse(version);
    ensure!(
        parsed.is_some() || version == CURRENT,
        "{version} is not a version of {NAME}; use one such as 44.20260707.3.1, or {CURRENT}"
    );
    let version_stream = parsed.and_then(|version| version.stream);
    let Some(named) = named else {
        return Ok(version_stream.unwrap_or("stable"));
    };
    let stream = known_stream(named).with_context(|| {
        format!(
            "-C: {NAME} has no stream {:?}; use stable, testing or next",
            text::excerpt(named)
        )
    })?;
    let version_stream = version_stream.unwrap_or(stream);
    ensure!(
        version_stream == stream,
        "{version} belongs to the stream {version_stream}, not {stream}; name that stream"
    );
    Ok(stream)
}
