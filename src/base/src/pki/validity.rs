//! A certificate's validity period.

use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::fetch::pem;
use crate::text;

/// A certificate is renewed by 70% of its lifetime, so one that is still in use after this fraction
/// shows that renewal is failing.
pub const OVERDUE_SHARE: f64 = 0.8;

/// How far apart two clocks may be without harm. A hardware clock that keeps local time is up to 14
/// hours off.
pub const MAX_CLOCK_ERROR_SECONDS: i64 = 15 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: i64,
    pub not_after: i64,
}

impl Validity {
    pub fn of(certificate: &X509Certificate<'_>) -> Self {
        let validity = certificate.validity();
        Self {
            not_before: validity.not_before.timestamp(),
            not_after: validity.not_after.timestamp(),
        }
    }

    pub fn in_der(der: &CertificateDer<'_>) -> Option<Self> {
        Some(Self::of(&X509Certificate::from_der(der).ok()?.1))
    }

    /// Returns the validity period of each certificate in a PEM file.
    pub fn in_pem(bundle: &[u8]) -> Vec<Self> {
        pem::certificates(bundle)
            .unwrap_or_default()
            .iter()
            .filter_map(Self::in_der)
            .collect()
    }

    pub fn includes(&self, now: i64) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }

    /// Explains why the certificate is invalid at `now`, which must be outside the period. The
    /// caller supplies the subject of the sentence.
    pub fn explain_invalid(&self, now: i64) -> String {
        let [from, to, clock] = [self.not_before, self.not_after, now].map(text::date);
        if now < self.not_before {
            format!(
                "is not yet valid (from {from}); this machine's clock says {clock}, so check both clocks"
            )
        } else {
            format!("expired on {to}; this machine's clock says {clock}")
        }
    }

    /// Returns the time at which this fraction of the lifetime has passed.
    pub fn time_at(&self, fraction: f64) -> i64 {
        self.not_before + ((self.not_after - self.not_before) as f64 * fraction) as i64
    }

    /// Returns a time between 50% and 70% of the lifetime. The node's name picks the point, so that
    /// a fleet does not renew all at once.
    pub fn renewal_time(&self, node_name: &str) -> i64 {
        let digest = Sha256::digest(node_name);
        let fraction = 0.5 + 0.2 * f64::from(u16::from_be_bytes([digest[0], digest[1]])) / 65536.0;
        self.time_at(fraction)
    }
}
