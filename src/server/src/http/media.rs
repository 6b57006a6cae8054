//! `/media/`: serves a BMC the shared ISO, with its machine's token in it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method};
use futures_util::TryStreamExt;

use super::files;
use super::open_file::OpenFile;
use super::response::{Answer, Problem, Shared, blocking};
use crate::iso;
use crate::store::media;

/// Each machine's last medium, with its ISO and the token's offset there. A BMC reads an ISO in
/// thousands of requests.
#[derive(Default)]
pub struct Isos(Mutex<HashMap<i64, (String, PathBuf, u64)>>);

pub async fn iso(
    State(server): Shared,
    Path(id): Path<String>,
    method: Method,
    headers: HeaderMap,
) -> Answer {
    let missing = || Problem::not_found("there is no such file");
    let medium = (server.store.read(|db| media::with_id(db, &id))?).ok_or_else(missing)?;
    let isos = || server.isos.0.lock().unwrap_or_else(PoisonError::into_inner);
    let known = isos()
        .get(&medium.machine)
        .filter(|known| known.0 == id)
        .cloned();
    let (path, offset) = match known {
        Some((_, path, offset)) => (path, offset),
        None => {
            let fleet = server.fleet();
            let (machine, _) = fleet.with_id(medium.machine).ok_or_else(missing)?;
            let (assets, architecture) = (
                server.assets.folder.clone(),
                machine.provisioning.os.architecture,
            );
            let (path, offset) =
                blocking(move || iso::of_medium(&assets, architecture, &medium.id)).await?;
            isos().insert(medium.machine, (id, path.clone(), offset));
            (path, offset)
        }
    };
    let response = files::serve(OpenFile::at(&path).ok_or_else(missing)?, method, headers).await;
    let mut position = files::body_range(response.headers()).map_or(0, |range| range.start);
    let token = (medium.token.filter(|_| response.status().is_success())).unwrap_or_default();
    let with_token = move |chunk: Bytes| {
        let start = position;
        position += chunk.len() as u64;
        patched(chunk, start, token.as_bytes(), offset)
    };
    Ok(response.map(|body| Body::from_stream(body.into_data_stream().map_ok(with_token))))
}

/// Returns the chunk that begins at `start`, with as much of the token at `offset` as falls into it.
fn patched(chunk: Bytes, start: u64, token: &[u8], offset: u64) -> Bytes {
    let overlap = start.max(offset)..(start + chunk.len() as u64).min(offset + token.len() as u64);
    if overlap.is_empty() {
        return chunk;
    }
    let mut bytes = chunk.to_vec();
    for at in overlap {
        bytes[(at - start) as usize] = token[(at - offset) as usize];
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_arrives_whole_however_the_file_is_cut_up() {
        for size in 1..10 {
            let chunks = b"012345678".chunks(size).zip((0..).step_by(size));
            let patch = |(chunk, start)| patched(Bytes::from_static(chunk), start, b"abc", 4);
            assert_eq!(Vec::from_iter(chunks.flat_map(patch)), b"0123abc78");
        }
    }
}
