//! The only PEM parser in glowplug. People build bundles with `cat` and text editors, so the parser
//! accepts joined lines, indentation, byte-order marks, and comments in any encoding. It never
//! skips a certificate silently.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::asn1_rs::{Any, FromDer};

pub const MAX_CA_BYTES: u64 = 4 << 20;

const CERTIFICATE: &str = "CERTIFICATE";
const BEGIN: &str = "-----BEGIN ";

struct Block {
    label: String,
    der: Vec<u8>,
}

/// Returns the certificates in a PEM file. Fails if there are none.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = blocks(pem)?
        .into_iter()
        .filter(|block| block.label == CERTIFICATE);
    let certificates: Vec<_> = certificates.map(|block| block.der.into()).collect();
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(certificates)
}

/// Returns the first private key. Other blocks are skipped, because `openssl ecparam` writes the
/// curve's parameters before the key.
pub fn private_key(pem: &[u8]) -> Option<PrivateKeyDer<'static>> {
    blocks(pem)
        .ok()?
        .into_iter()
        .find_map(|Block { label, der }| match label.as_str() {
            "PRIVATE KEY" => Some(PrivateKeyDer::Pkcs8(der.into())),
            "RSA PRIVATE KEY" => Some(PrivateKeyDer::Pkcs1(der.into())),
            "EC PRIVATE KEY" => Some(PrivateKeyDer::Sec1(der.into())),
            _ => None,
        })
}

/// Rewrites the blocks as standard PEM, for programs that skip blocks in any other layout.
pub fn normalise(pem: &[u8]) -> Result<String> {
    Ok(blocks(pem)?
        .iter()
        .map(|block| encode_block(&block.label, &block.der))
        .collect())
}

pub fn encode<'a>(certificates: impl IntoIterator<Item = &'a CertificateDer<'a>>) -> String {
    certificates
        .into_iter()
        .map(|der| encode_block(CERTIFICATE, der))
        .collect()
}

fn encode_block(label: &str, der: &[u8]) -> String {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), style)
}

fn blocks(pem: &[u8]) -> Result<Vec<Block>> {
    ensure!(
        !pem.windows(6)
            .any(|bytes| matches!(bytes, [0x30, 0x82, _, _, 0x30, 0x81 | 0x82])),
        "it holds a certificate in DER form, not PEM; convert it with openssl x509 -inform der"
    );
    // Dropping the zero bytes turns UTF-16 into ASCII.
    let ascii: String = pem
        .iter()
        .filter(|byte| matches!(byte, 1..128))
        .map(|&byte| char::from(byte))
        .collect();
    let lines = ascii
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.starts_with('#'));
    let text = lines.collect::<Vec<_>>().join("\n");
    let mut parts = text.split(BEGIN);
    check_text_between_blocks(parts.next().unwrap_or_default(), 0)?;
    let mut decoded = Vec::new();
    for (part, number) in parts.zip(1..) {
        let block = part.split_once("-----").and_then(|(label, rest)| {
            rest.split_once(&format!("-----END {label}-----"))
                .map(|(body, after)| (label, body, after))
        });
        let (label, body, after) = block.with_context(|| {
            format!("it is not valid PEM: block {number} is cut short, or has no END line")
        })?;
        decoded.extend(
            decode(label, body).with_context(|| format!("it is not valid PEM: block {number}"))?,
        );
        check_text_between_blocks(after, number)?;
    }
    Ok(decoded)
}

fn check_text_between_blocks(text: &str, blocks_before: usize) -> Result<()> {
    let uppercase = text.to_ascii_uppercase();
    ensure!(
        !uppercase.contains("END CERTIFICATE-")
            && !text.contains("BEGIN CERTIFICATE")
            && !text.contains("END CERTIFICATE"),
        "it is not valid PEM: the BEGIN line of block {} is damaged or commented out",
        blocks_before + 1
    );
    Ok(())
}

/// Decodes one block. Returns `None` for a block that is neither a certificate nor plain base64,
/// such as an encrypted key.
fn decode(label: &str, body: &str) -> Result<Option<Block>> {
    let der = BASE64_STANDARD
        .decode(body.split_ascii_whitespace().collect::<String>())
        .ok();
    let der = match label.to_ascii_uppercase().as_str() {
        CERTIFICATE | "X509 CERTIFICATE" => der.context("its base64 is damaged")?,
        "TRUSTED CERTIFICATE" => der.and_then(without_trust_settings).context(
            "it is damaged, or marked as rejected for some use; if it is to be trusted, convert it with openssl x509",
        )?,
        "PKCS7" | "CMS" => bail!("it is PKCS #7; convert it with openssl pkcs7 -print_certs"),
        _ => return Ok(der.map(|der| Block { label: label.to_owned(), der })),
    };
    Ok(Some(Block {
        label: CERTIFICATE.to_owned(),
        der,
    }))
}

/// Strips the sequence of trust settings that OpenSSL appends to a TRUSTED CERTIFICATE. Returns
/// `None` if the settings have the tag [0], which lists rejected uses.
fn without_trust_settings(der: Vec<u8>) -> Option<Vec<u8>> {
    let (settings, _) = Any::from_der(&der).ok()?;
    let mut items = if settings.is_empty() {
        settings
    } else {
        Any::from_der(settings).ok()?.1.data
    };
    while let [tag, ..] = items {
        items = Any::from_der(items).ok().filter(|_| *tag != 0xa0)?.0;
    }
    Some(der[..der.len() - settings.len()].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_certificates() -> [String; 2] {
        [1, 2].map(|byte| encode_block(CERTIFICATE, &[&[0x30, 100][..], &[byte; 100]].concat()))
    }

    #[test]
    fn every_certificate_counts_however_the_files_were_joined() {
        let [first, second] = two_certificates();
        let utf16 = format!("\u{feff}{second}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>();
        for bundle in [
            format!("{}{second}", first.trim_end()).into_bytes(),
            format!("\u{feff}{first}\u{feff}{second}")
                .replace('\n', "\r\n")
                .into(),
            format!("{first}{second}").replace('\n', "\r").into(),
            format!("{first}{second}").replace('\n', " ").into(),
            format!("{first}\t{}", second.replace('\n', " \n  ")).into(),
            format!(
                "{first}subject=CN = two\n{second}# {}",
                first.replace('\n', "\n# ")
            )
            .into(),
            format!("{first}{}", second.replace(CERTIFICATE, "X509 CERTIFICATE")).into(),
            format!(
                "{first}{}",
                second.replace(CERTIFICATE, "TRUSTED CERTIFICATE")
            )
            .into(),
            [first.as_bytes(), b"Z\xfcrich\n", second.as_bytes()].concat(),
            [first.as_bytes(), &utf16].concat(),
        ] {
            let shown = String::from_utf8_lossy(&bundle);
            assert_eq!(
                encode(&certificates(&bundle).unwrap()),
                format!("{first}{second}"),
                "{shown}"
            );
            assert_eq!(normalise(&bundle).unwrap(), format!("{first}{second}"));
        }
    }

    #[test]
    fn a_damaged_certificate_fails_the_whole_bundle() {
        let [first, second] = two_certificates();
        let rejected = encode_block(
            "TRUSTED CERTIFICATE",
            &[0x30, 1, 0, 0x30, 4, 0x30, 0, 0xa0, 0],
        );
        for (damaged, cause) in [
            (&second.as_bytes()[..80], "block 2 is cut short"),
            (&second.as_bytes()[1..], "BEGIN line of block 2"),
            (format!("# two{second}").as_bytes(), "BEGIN line of block 2"),
            (second.replacen("Ag", "A?", 1).as_bytes(), "base64"),
            (second.replace(CERTIFICATE, "PKCS7").as_bytes(), "PKCS #7"),
            (rejected.as_bytes(), "rejected"),
            (b"\x30\x82\x02\x00\x30\x82\x01\x00", "DER"),
        ] {
            let error = format!(
                "{:#}",
                certificates(&[first.as_bytes(), damaged].concat()).unwrap_err()
            );
            assert!(error.contains(cause), "{error}");
        }
    }
}
