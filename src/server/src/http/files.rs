//! `/assets/`: serves the files in the asset cache, with support for resuming a download.

use std::ops::Range;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use tower_http::services::ServeDir;
use tower_service::Service;

use glowplug_installer::media::boot_folder::{INITRD, KERNEL, STORAGE_INITRD};

use super::open_file::OpenFile;
use super::response::{Answer, Problem, Shared};
use crate::shared::Server;
use crate::store::Db;
use crate::store::problems::{self, ProblemKind};

/// How much of a large file each download maps into memory at a time. A larger window costs fewer
/// system calls, but blocks its thread for longer when the file is not in the page cache.
const WINDOW_BYTES: u64 = 2 << 20;

pub async fn asset(
    State(server): Shared,
    Path(path): Path<String>,
    method: Method,
    headers: HeaderMap,
) -> Answer {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    let path = parts.join("/");
    // A leading dot covers both `..` and downloads that are not yet verified.
    let is_hidden = parts.iter().any(|part| part.starts_with('.'));
    let open = || OpenFile::at(&server.assets.folder.join(&path));
    let file = (!is_hidden).then(open).flatten();
    if let ["glowplug", KERNEL | INITRD | STORAGE_INITRD]
    | ["glowplug", "aarch64", KERNEL | INITRD | STORAGE_INITRD] = parts[..]
    {
        record_boot_file(&server, &parts[1..].join("/"), file.is_some());
    }
    match file {
        Some(file) => Ok(serve(file, method, headers).await),
        None if !is_hidden && server.assets.awaits(&path) => {
            let problem = Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is still fetching this file",
            );
            Ok(([(header::RETRY_AFTER, "2")], problem).into_response())
        }
        None => Err(Problem::not_found("there is no such file")),
    }
}

/// Records or clears the problem of a missing boot file. A machine that cannot load its installer
/// has no way to report that itself.
fn record_boot_file(server: &Server, name: &str, exists: bool) {
    let problem = (!exists).then(|| {
        format!(
            "a machine cannot boot, because the server lacks {name}; build it with packaging/build-pxe, and name its folder with --pxe"
        )
    });
    let store = move |db: &Db| problems::set(db, ProblemKind::Boot, problem.as_deref());
    server.store.write_best_effort(store);
}

pub async fn serve(file: OpenFile, method: Method, mut headers: HeaderMap) -> Response {
    let mut response = respond(file.clone(), method.clone(), headers.clone()).await;
    if must_ignore_range(&headers, &response) {
        headers.remove(header::RANGE);
        response = respond(file, method, headers).await;
    }
    response
}

async fn respond(file: OpenFile, method: Method, headers: HeaderMap) -> Response {
    let has_body = method == Method::GET;
    let mut request = Request::new(Body::empty());
    // The backend ignores the path. A name with no extension gets application/octet-stream.
    *request.uri_mut() = Uri::from_static("/asset");
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    let mut service = ServeDir::with_backend("", file.clone()).ignore_multi_range_requests(true);
    let Ok(response) = service.call(request).await;
    // tower-http's own body copies each byte twice, which halves the rate of a large download.
    match body_range(response.headers()).filter(|_| has_body) {
        Some(range) if range.end - range.start > WINDOW_BYTES => {
            response.map(|_| file.mapped_body(range, WINDOW_BYTES))
        }
        _ => response.map(Body::new),
    }
}

/// Returns the part of the file that a response's headers announce.
pub fn body_range(headers: &HeaderMap) -> Option<Range<u64>> {
    let length: u64 = headers
        .get(header::CONTENT_LENGTH)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    let start = match headers.get(header::CONTENT_RANGE) {
        Some(range) => {
            let (start, _) = range
                .to_str()
                .ok()?
                .strip_prefix("bytes ")?
                .split_once('-')?;
            start.parse().ok()?
        }
        None => 0,
    };
    Some(start..start + length)
}

/// Whether the client must get the whole file although it asked for a range. tower-http does not
/// implement `If-Range`, without which a resumed download could join parts of two different files.
/// It also refuses ranges that HTTP says to ignore, such as one in an unknown unit.
fn must_ignore_range(request: &HeaderMap, response: &Response) -> bool {
    let Some(range) = request.get(header::RANGE) else {
        return false;
    };
    let is_current = |validator: &HeaderValue| {
        let current =
            [header::ETAG, header::LAST_MODIFIED].map(|name| response.headers().get(name));
        current.contains(&Some(validator))
    };
    let start = range.as_bytes().strip_prefix(b"bytes=");
    let has_start = start
        .and_then(<[u8]>::first)
        .is_some_and(u8::is_ascii_digit);
    !request.get(header::IF_RANGE).is_none_or(is_current)
        || (response.status() == StatusCode::RANGE_NOT_SATISFIABLE && !has_start)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    const DIGITS: &str = "0123456789";

    fn fetch(
        path: &std::path::Path,
        method: Method,
        headers: &[(&str, &str)],
    ) -> (u16, HeaderMap, String) {
        let parse = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers = headers.iter().map(parse).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(async {
            let response = serve(OpenFile::at(path).unwrap(), method, headers).await;
            let (head, body) = response.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let body = String::from_utf8(body.into()).unwrap();
            (head.status.as_u16(), head.headers, body)
        })
    }

    fn file_of_digits() -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::with_suffix(".html").unwrap();
        std::fs::write(&file, DIGITS).unwrap();
        file
    }

    #[test]
    fn a_single_range_is_served_and_an_unusable_one_gets_the_whole_file() {
        let file = file_of_digits();
        for (range, expected) in [
            ("bytes=2-4", (206, "234")),
            ("bytes=7-", (206, "789")),
            ("bytes=7-99", (206, "789")),
            ("bytes=-2", (206, "89")),
            ("bytes=10-", (416, "")),
            ("bytes=0-1,4-5", (200, DIGITS)),
            ("bytes=x", (200, DIGITS)),
            ("lines=1-2", (200, DIGITS)),
        ] {
            let (status, _, body) = fetch(file.path(), Method::GET, &[("range", range)]);
            assert_eq!((status, &*body), expected, "{range}");
        }
    }

    #[test]
    fn a_download_resumes_only_while_the_file_is_unchanged() {
        let file = file_of_digits();
        let (_, head, body) = fetch(file.path(), Method::HEAD, &[]);
        assert_eq!(head["content-length"], "10");
        assert_eq!(head["content-type"], "application/octet-stream");
        assert_eq!(body, "");
        let resume = |range: &str, validator: &str| {
            let headers = [
                ("range", range),
                ("if-range", head[validator].to_str().unwrap()),
            ];
            let (status, _, body) = fetch(file.path(), Method::GET, &headers);
            (status, body)
        };
        for validator in ["etag", "last-modified"] {
            assert_eq!(resume("bytes=8-", validator), (206, "89".into()));
        }
        file.as_file().set_modified(UNIX_EPOCH).unwrap();
        for validator in ["etag", "last-modified"] {
            assert_eq!(resume("bytes=8-", validator), (200, DIGITS.into()));
            assert_eq!(resume("bytes=50-", validator), (200, DIGITS.into()));
        }
    }

    #[test]
    fn a_large_file_arrives_intact_from_any_offset() {
        let file = file_of_digits();
        let contents = DIGITS.repeat(WINDOW_BYTES as usize / 4);
        std::fs::write(&file, &contents).unwrap();
        assert!(fetch(file.path(), Method::GET, &[]).2 == contents);
        let (status, _, body) = fetch(file.path(), Method::GET, &[("range", "bytes=4097-5000002")]);
        assert!(status == 206 && body == contents[4097..5_000_003]);
        assert_eq!(fetch(file.path(), Method::HEAD, &[]).2, "");
    }

    #[test]
    fn a_file_dated_before_1970_is_served_without_a_date() {
        let file = file_of_digits();
        let date = UNIX_EPOCH - Duration::from_secs(86_400);
        file.as_file().set_modified(date).unwrap();
        let (status, head, body) = fetch(file.path(), Method::GET, &[]);
        assert_eq!((status, &*body), (200, DIGITS));
        assert!(!head.contains_key("last-modified"));
    }
}
