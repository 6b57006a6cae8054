//! Reads and creates the resources that a config embeds or points to.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use flate2::{Compress, Compression, FlushCompress, Status};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use glowplug_base::hash::check_hash;
use glowplug_base::sys::files::read_limited;

use super::model::{Node, Resource, Section};
use super::url;

pub const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// Fetches a resource whose source is not a data URL.
pub type Remote<'a> = dyn Fn(&Resource) -> Result<Vec<u8>> + 'a;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');

/// Returns a resource's bytes, decompressed and checked against its hash.
pub fn read(resource: &Resource, remote: &Remote<'_>) -> Result<Vec<u8>> {
    let source = resource.url();
    let mut bytes = match source {
        "" => Vec::new(),
        _ if resource.is_embedded() => url::data(source)?,
        _ => remote(resource)?,
    };
    match resource.compression.as_str() {
        "" => {}
        "gzip" => {
            bytes = read_limited(
                flate2::read::MultiGzDecoder::new(&bytes[..]),
                MAX_CONFIG_BYTES,
            )
            .context("unpacking it")?
        }
        _ => bail!("its compression is unknown"),
    }
    if let Some(wanted) = &resource.verification.hash {
        check_hash(&bytes[..], wanted)?;
    }
    Ok(bytes)
}

/// Returns a file's contents, followed by everything that is appended to them.
pub fn file_contents(file: &Node, remote: &Remote<'_>) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    for part in file.resources() {
        contents.extend(read(part, remote)?);
        ensure!(
            contents.len() as u64 <= MAX_CONFIG_BYTES,
            "it is over the limit of 16 MiB"
        );
    }
    Ok(contents)
}

/// Embeds the bytes in a percent-encoded data URL, which a person can still read.
pub fn plain(bytes: &[u8]) -> Resource {
    Resource::at(&plain_url(bytes))
}

/// Embeds the bytes with fast gzip compression. Use this for megabytes of data, where `embed` would
/// take seconds to find the shortest form.
pub fn packed(bytes: &[u8]) -> Result<Resource> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2));
    std::io::Write::write_all(&mut gzip, bytes)?;
    let mut url = "data:;base64,".to_owned();
    BASE64_STANDARD.encode_string(gzip.finish()?, &mut url);
    Ok(Resource::at(&url).with(Resource::compression, "gzip"))
}

fn plain_url(bytes: &[u8]) -> String {
    let mut url = String::with_capacity(2 * bytes.len());
    url.push_str("data:,");
    url.extend(percent_encode(bytes, ESCAPED));
    url
}

/// Embeds the bytes in the shortest data URL, chosen as Butane chooses it.
pub fn embed(bytes: &[u8], may_compress: bool) -> Resource {
    let base64 = |bytes: &[u8]| format!("data:;base64,{}", BASE64_STANDARD.encode(bytes));
    let shortest = [plain_url(bytes), base64(bytes)]
        .into_iter()
        .min_by_key(String::len)
        .unwrap_or_default();
    let compressed = may_compress
        .then(|| gzip_if_shorter(bytes))
        .flatten()
        .map(|compressed| base64(&compressed));
    match compressed.filter(|compressed| compressed.len() + "gzip".len() < shortest.len()) {
        Some(compressed) => Resource::at(&compressed).with(Resource::compression, "gzip"),
        None => Resource::at(&shortest).with(Resource::compression, ""),
    }
}

fn gzip_if_shorter(bytes: &[u8]) -> Option<Vec<u8>> {
    thread_local! {
        // The compressor is reused, because creating one costs far more than compressing a small
        // file.
        static COMPRESSOR: RefCell<Compress> =
            RefCell::new(Compress::new_gzip(Compression::best(), 15));
    }
    COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.reset();
        let mut compressed = Vec::with_capacity(bytes.len());
        (compressor
            .compress_vec(bytes, &mut compressed, FlushCompress::Finish)
            .ok()?
            == Status::StreamEnd)
            .then_some(compressed)
    })
}

/// Returns the text of the file at `path`, if the config has that file and embeds its contents.
pub fn text_at(config: &super::model::Config, path: &str) -> Option<String> {
    let bytes = file_contents(config.file(path)?, &|_| anyhow::bail!("it is not embedded"));
    String::from_utf8(bytes.ok()?).ok()
}
