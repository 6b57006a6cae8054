//! Ignition's rules for the resources that a config embeds or points to, and checks for those that
//! are certain to fail when fetched.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::common::{distinct, distinct_across, require};
use crate::model::{
    Config, Header, Ignition, Luks, Node, References, Resource, Section, Security, Storage, Tls,
    Verification,
};
use crate::problems::At;
use crate::resource;
use crate::url::{self, Url};
use crate::version::Spec;

/// gzip can expand data a thousandfold, so a config's embedded data is checked only up to this
/// total size.
const MAX_UNPACKED_BYTES: u64 = 128 << 20;

pub fn check(top: &At<'_, Config>, spec: Spec) {
    let (ignition, storage) = (top.get(Config::ignition), top.get(Config::storage));
    let references = ignition.get(Ignition::config);
    let mut configs = distinct_across(&references, &[References::merge, References::append]);
    let authorities = distinct(
        &ignition.get(Ignition::security).get(Security::tls),
        Tls::certificate_authorities,
    );
    configs
        .iter()
        .chain(&authorities)
        .for_each(|entry| require(entry, Resource::source));
    let replacement = references.get(References::replace);
    replacement.warn_if(
        replacement.source.as_deref() == Some(""),
        Resource::source,
        "this replaces the config with nothing",
    );
    configs.push(replacement);
    for verification in configs
        .iter()
        .map(|config| config.get(Resource::verification))
    {
        let hash = verification.hash.as_deref().unwrap_or_default();
        let has_capitals = hash.contains(|digit: char| digit.is_ascii_uppercase());
        verification.error_if(
            has_capitals,
            Verification::hash,
            "a config's hash must be in lower case, or it will not match",
        );
    }

    let mut budget = MAX_UNPACKED_BYTES;
    configs
        .iter()
        .for_each(|config| _ = check_resource(config, spec, &mut budget));
    for file in storage.each(Storage::files) {
        file.each(Node::append)
            .iter()
            .chain([&file.get(Node::contents)])
            .for_each(|part| _ = check_resource(part, spec, &mut budget));
    }
    storage
        .each(Storage::luks)
        .iter()
        .for_each(|volume| _ = check_resource(&volume.get(Luks::key_file), spec, &mut budget));
    for authority in authorities {
        if check_resource(&authority, spec, &mut budget) {
            let bundle = resource::read(authority.value, &|_| bail!("it is not embedded"));
            authority.check(
                Resource::source,
                bundle.and_then(|bundle| certificates(&bundle)),
            );
        }
    }
}

/// Parses a URL that must be http or https.
pub fn web_url(written: &str) -> Result<Url<'_>> {
    let url = url::parse(written)?;
    ensure!(
        matches!(&*url.scheme, "http" | "https") && !url.host.is_empty(),
        "an http or https URL is required"
    );
    Ok(url)
}

/// Checks one resource. Returns whether its data is embedded and valid.
fn check_resource(entry: &At<'_, Resource>, spec: Spec, budget: &mut u64) -> bool {
    let (compression, verification) = (
        entry.value.compression.as_str(),
        entry.get(Resource::verification),
    );
    entry.error_if(
        !matches!(compression, "" | "gzip"),
        Resource::compression,
        "the only supported compression is gzip",
    );
    let hash = verification.hash.as_deref();
    verification.error_if(
        hash.is_some() && entry.source.is_none() && spec != Spec::Legacy,
        Verification::hash,
        "a hash needs a source",
    );
    let hash = hash.and_then(|hash| verification.check(Verification::hash, valid_hash(hash, spec)));
    let scheme = if entry.has(Resource::source) {
        entry.check(Resource::source, scheme(entry.url(), spec))
    } else {
        None
    };
    headers(entry);
    match scheme.as_deref() {
        Some("s3" | "arn") => {
            entry.error_if(
                compression == "gzip",
                Resource::compression,
                "Ignition unpacks nothing that comes from S3",
            );
            false
        }
        Some("data") => entry
            .check(Resource::source, url::data(entry.url()))
            .is_some_and(|bytes| embedded(entry, &bytes, hash, budget)),
        _ => false,
    }
}

fn valid_hash(hash: &str, spec: Spec) -> Result<&str> {
    let bytes = hash
        .split_once('-')
        .and_then(|(function, digits)| Some((function, hex::decode(digits).ok()?.len())));
    ensure!(
        bytes == Some(("sha512", 64)) || (bytes == Some(("sha256", 32)) && spec >= Spec::V3(1)),
        "expected sha512- and 128 hex digits, or from spec 3.1 sha256- and 64"
    );
    Ok(hash)
}

fn scheme(source: &str, spec: Spec) -> Result<String> {
    let url = url::parse(source)?;
    match url.scheme.as_str() {
        "http" | "https" | "tftp" => {
            ensure!(!url.host.is_empty(), "the URL has no host after its ://")
        }
        // The oem: scheme is a Flatcar extension.
        "data" | "s3" | "oem" => {}
        "gs" if spec >= Spec::V3(2) => {}
        "arn" if spec >= Spec::V3(4) => ensure!(
            is_s3_object(url.path),
            "the ARN is not that of an object in S3"
        ),
        _ => bail!("the URL's scheme is not one that this version of Ignition fetches"),
    }
    let mut parameters = url
        .query
        .split('&')
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let version = parameters.find(|(name, _)| *name == "versionId");
    ensure!(
        !matches!((&*url.scheme, version), ("s3" | "arn", Some((_, "")))),
        "the URL's versionId is empty"
    );
    Ok(url.scheme)
}

fn is_s3_object(arn: &str) -> bool {
    let [_, "s3", _, _, object] = arn.splitn(5, ':').collect::<Vec<_>>()[..] else {
        return false;
    };
    object
        .strip_prefix("accesspoint/")
        .unwrap_or(object)
        .contains('/')
}

/// Checks the HTTP headers. Go refuses to send a request with a malformed header, and Ignition then
/// retries forever.
fn headers(entry: &At<'_, Resource>) {
    let headers = distinct(entry, Resource::http_headers);
    let is_web = || {
        entry
            .url()
            .get(..4)
            .is_some_and(|start| start.eq_ignore_ascii_case("http"))
    };
    entry.error_if(
        !headers.is_empty() && !is_web(),
        Resource::http_headers,
        "headers need an http or https source",
    );
    for header in headers {
        require(&header, Header::name);
        let value = header.value.value.as_deref();
        let is_token =
            |letter: char| letter.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(letter);
        header.error_if(
            !header.name.chars().all(is_token),
            Header::name,
            "a header's name must be one word, with no colon",
        );
        header.error_if(
            value == Some(""),
            Header::value,
            "a header's value cannot be empty",
        );
        header.error_if(
            value
                .unwrap_or_default()
                .contains(|letter: char| letter.is_ascii_control() && letter != '\t'),
            Header::value,
            "a header's value cannot hold a line break; in YAML, write |- instead of |",
        );
    }
}

fn embedded(entry: &At<'_, Resource>, bytes: &[u8], hash: Option<&str>, budget: &mut u64) -> bool {
    let matches_hash = |contents: &mut dyn Read, what: &str| {
        let outcome = hash.map_or(Ok(()), |hash| {
            glowplug_base::hash::check_hash(contents, hash)
        });
        entry
            .get(Resource::verification)
            .check(Verification::hash, outcome.context(what.to_owned()))
            .is_some()
    };
    if entry.compression != "gzip" {
        return matches_hash(&mut &*bytes, "the embedded data");
    }
    let is_gzip = is_valid_gzip(bytes, budget);
    entry.error_if(
        !is_gzip,
        Resource::compression,
        "the embedded data is not gzip, or is damaged; remove this key, or compress the data with gzip",
    );
    is_gzip
        && *budget > 0
        && matches_hash(
            &mut MultiGzDecoder::new(bytes),
            "the embedded data, once unpacked",
        )
}

/// Returns whether the bytes are valid gzip. At most `budget` bytes are decompressed, and the
/// budget is reduced by the amount used.
fn is_valid_gzip(bytes: &[u8], budget: &mut u64) -> bool {
    let mut unpacked = MultiGzDecoder::new(bytes).take(*budget);
    let is_valid = io::copy(&mut unpacked, &mut io::sink()).is_ok();
    *budget = unpacked.limit();
    is_valid
}

fn certificates(bundle: &[u8]) -> Result<()> {
    let blocks = pem::parse_many(bundle).unwrap_or_default();
    let is_certificate =
        |block: &pem::Pem| x509_parser::parse_x509_certificate(block.contents()).is_ok();
    ensure!(
        bundle.is_empty() || (!blocks.is_empty() && blocks.iter().all(is_certificate)),
        "expected PEM certificates"
    );
    ensure!(
        String::from_utf8_lossy(bundle)
            .lines()
            .next_back()
            .is_none_or(|last| last.starts_with("-----END ")),
        "Ignition fails on anything after the last certificate, even an empty line"
    );
    Ok(())
}
