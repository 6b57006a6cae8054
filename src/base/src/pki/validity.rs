//! A certificate's dates.

use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::fetch::pem;
use crate::text;

/// Renewal comes by 70% of a life, so a certificate that is in use beyond this share is a fault.
pub const OVERDUE_SHARE: f64 = 0.8;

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

    /// Of each certificate in a PEM file.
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

    /// What is wrong at a time that it does not include, as the rest of a sentence.
    pub fn lapse(&self, now: i64) -> String {
        let [from, to, clock] = [self.not_before, self.not_after, now].map(text::date);
        if now < self.not_before {
            format!(
                "is not yet valid (from {from}); this machine's clock says {clock}, so check both clocks"
            )
        } else {
            format!("expired on {to}; this machine's clock says {clock}")
        }
    }

    /// The moment at which this share of the life has passed.
    pub fn time_at(&self, share: f64) -> i64 {
        self.not_before + ((self.not_after - self.not_before) as f64 * share) as i64
    }

    /// Between 50% and 70% of the way through, by the node's name, so that a fleet does not renew
    /// at once.
    pub fn renewal_time(&self, node_name: &str) -> i64 {
        let digest = Sha256::digest(node_name);
        let share = 0.5 + 0.2 * f64::from(u16::from_be_bytes([digest[0], digest[1]])) / 65536.0;
        self.time_at(share)
    }
}
