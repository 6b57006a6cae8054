//! Serves the status page, which is built into the program.

use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::response::{Answer, Problem};

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";
/// Each file's name, type and contents.
const FILES: [(&str, &str, &str); 8] = [
    ("style.css", CSS, include_str!("style.css")),
    ("api.js", JAVASCRIPT, include_str!("api.js")),
    ("details.js", JAVASCRIPT, include_str!("details.js")),
    ("dom.js", JAVASCRIPT, include_str!("dom.js")),
    ("filter.js", JAVASCRIPT, include_str!("filter.js")),
    ("header.js", JAVASCRIPT, include_str!("header.js")),
    ("list.js", JAVASCRIPT, include_str!("list.js")),
    ("script.js", JAVASCRIPT, include_str!("script.js")),
];
/// The page shows text that anyone can send, so it may run no inline script and reach no other host.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; style-src 'self'; \
    script-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

fn respond(content_type: &'static str, contents: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, contents).into_response()
}

pub async fn index() -> Response {
    respond(HTML, include_str!("index.html"))
}

pub async fn file(Path(wanted): Path<String>) -> Answer {
    let file = FILES.into_iter().find(|(name, ..)| *name == wanted);
    file.map(|(_, content_type, contents)| respond(content_type, contents))
        .ok_or_else(|| Problem::not_found("the page has no such file"))
}
