//! `/assets/`: the cache's files, with ranges.

use std::fs::{File, Metadata};
use std::ops::{Bound, Range};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use headers::{
    AcceptRanges, ContentLength, ContentRange, ContentType, ETag, HeaderMapExt, IfRange,
    LastModified,
};

use glowplug_installer::media::boot_folder::{INITRD, KERNEL, STORAGE_INITRD};

use super::answer::{Answer, Peer, Problem, Shared};
use crate::shared::Server;
use crate::store::{Db, vault};

pub async fn asset(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(path): Path<String>,
    asked: HeaderMap,
) -> Answer {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    let path = parts.join("/");
    // That covers `..`, and files that are not yet verified.
    let is_hidden = parts.iter().any(|part| part.starts_with('.'));
    let open = || {
        let mut options = File::options();
        // Opening a pipe would wait for ever.
        let file = options
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(server.assets.folder.join(&path))
            .ok()?;
        Some((file.metadata().ok().filter(Metadata::is_file)?, file))
    };
    let opened = (!is_hidden).then(open).flatten();
    if let ["glowplug", KERNEL | INITRD | STORAGE_INITRD]
    | ["glowplug", "aarch64", KERNEL | INITRD | STORAGE_INITRD] = parts[..]
    {
        note_boot_file(&server, &parts[1..].join("/"), opened.is_some());
    }
    match opened {
        Some((found, file)) => {
            let (status, headers, range) = head(&found, &asked);
            Ok((status, headers, peer.outbox.body(file, range)).into_response())
        }
        None if !is_hidden && server.assets.awaits(&path) => {
            let problem = Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is still fetching this",
            );
            Ok(([(header::RETRY_AFTER, "2")], problem).into_response())
        }
        None => Err(Problem::not_found("there is no such file")),
    }
}

/// A machine that cannot load its installer has no way to report that.
fn note_boot_file(server: &Server, name: &str, is_there: bool) {
    let problem = (!is_there).then(|| {
        format!(
            "a machine cannot boot, as the server lacks {name}; build it with packaging/build-pxe, and name its folder with --pxe"
        )
    });
    let store = move |db: &Db| vault::set(db, vault::BOOT_PROBLEM, problem.as_deref());
    server.store.note(store);
}

fn head(found: &Metadata, asked: &HeaderMap) -> (StatusCode, HeaderMap, Range<u64>) {
    let (size, mut headers) = (found.len(), HeaderMap::new());
    let tag = format!(
        "\"{:x}-{size:x}-{:x}.{:x}\"",
        found.ino(),
        found.mtime(),
        found.mtime_nsec()
    );
    let tag = tag.parse::<ETag>().ok();
    // The form of dates ends with the year 9999.
    let is_plausible = (0..1 << 37).contains(&found.mtime());
    let modified = found
        .modified()
        .ok()
        .filter(|_| is_plausible)
        .map(LastModified::from);
    let has_changed = asked
        .typed_get::<IfRange>()
        .is_some_and(|own| own.is_modified(tag.as_ref(), modified.as_ref()));
    let wanted = asked.typed_get::<headers::Range>().filter(|_| !has_changed);
    let (status, range) = match wanted.and_then(|own| single_range(&own, size)) {
        None => (StatusCode::OK, 0..size),
        Some(range) => match (!range.is_empty())
            .then(|| ContentRange::bytes(range.clone(), size).ok())
            .flatten()
        {
            Some(header) => {
                headers.typed_insert(header);
                (StatusCode::PARTIAL_CONTENT, range)
            }
            None => {
                headers.typed_insert(ContentRange::unsatisfied_bytes(size));
                (StatusCode::RANGE_NOT_SATISFIABLE, 0..0)
            }
        },
    };
    headers.typed_insert(AcceptRanges::bytes());
    headers.typed_insert(ContentType::octet_stream());
    headers.typed_insert(ContentLength(range.end - range.start));
    tag.into_iter().for_each(|tag| headers.typed_insert(tag));
    modified
        .into_iter()
        .for_each(|date| headers.typed_insert(date));
    (status, headers, range)
}

/// Several ranges get the whole file, as HTTP allows.
fn single_range(wanted: &headers::Range, size: u64) -> Option<Range<u64>> {
    let mut ranges = wanted.satisfiable_ranges(size);
    match (ranges.next()?, ranges.next()) {
        ((Bound::Included(start), Bound::Included(last)), None) => {
            Some(start..last.saturating_add(1).min(size))
        }
        ((Bound::Included(start), _), None) => Some(start..size),
        _ => None,
    }
}
