//! Decides which CAs a node trusts. The CA that an issuer reports is unauthenticated, so it is
//! accepted only on first use, if it matches a pin, or if it chains to a CA that is already
//! trusted.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::authority::Authority;
use super::leaf::{self, Pair};
use crate::yaml::Fields;

/// Reads the values of a setting such as `ca_sha256`.
pub fn digests(fields: &mut Fields<'_>, key: &'static str) -> Vec<String> {
    let items = fields.one_or_more(key);
    items.iter().filter_map(|item| item.parse(digest)).collect()
}

/// Parses a SHA-256 digest in the format of sha256sum, openssl or kubeadm.
pub fn digest(input: &str) -> Result<String> {
    let lower = input.to_lowercase();
    let digits = ["sha256:", "sha256-"]
        .iter()
        .find_map(|prefix| lower.strip_prefix(prefix))
        .unwrap_or(&lower)
        .replace(':', "");
    ensure!(
        hex::decode(&digits).is_ok_and(|bytes| bytes.len() == 32),
        "expected a SHA-256 digest of 64 hex digits"
    );
    Ok(digits)
}

pub struct Trust {
    /// One certificate for each trusted CA.
    pub authorities: Vec<Authority>,
    /// The issuer's CAs below the trusted ones. They are bundled with each certificate, and are not
    /// trusted by themselves.
    pub intermediates: Vec<Authority>,
    /// The CAs that were pinned by their certificate's digest. They are remembered between runs,
    /// because a reissued certificate has a different digest.
    pub by_digest: Vec<Authority>,
    /// Set if the node's CA file exists but cannot be read.
    pub damage: Option<DamagedCaFile>,
    digests: Vec<String>,
    is_pinned: bool,
}

pub struct DamagedCaFile {
    pub cause: String,
    /// The node's certificates, whose signatures still show which CA the node trusted.
    pub pairs: Vec<Pair>,
}

impl Trust {
    /// `stored` is the content of the node's CA file. `remembered` is `by_digest` from the last
    /// run.
    pub fn new(
        stored: Result<Vec<Authority>, DamagedCaFile>,
        remembered: &[Authority],
        pinned: Vec<Authority>,
        digests: &[String],
        now: i64,
    ) -> Self {
        let (stored, damage) =
            stored.map_or_else(|damage| (Vec::new(), Some(damage)), |stored| (stored, None));
        let is_pinned = !pinned.is_empty() || !digests.is_empty();
        let mut trust = Self {
            authorities: Vec::new(),
            intermediates: Vec::new(),
            by_digest: Vec::new(),
            damage,
            digests: digests.to_vec(),
            is_pinned,
        };
        let pinned_cas: Vec<_> = remembered
            .iter()
            .chain(&stored)
            .filter(|ca| trust.record_if_pinned(ca))
            .cloned()
            .chain(pinned)
            .collect();
        let is_trusted =
            |ca: &&Authority| !is_pinned || pinned_cas.iter().any(|pin| pin.key == ca.key);
        for ca in stored.iter().filter(is_trusted).chain(&pinned_cas) {
            match trust
                .authorities
                .iter_mut()
                .find(|known| known.is_same_ca(ca))
            {
                Some(known)
                    if ca.validity.includes(now)
                        && (known.is_older_than(ca) || !known.validity.includes(now)) =>
                {
                    *known = ca.clone()
                }
                Some(_) => {}
                None => trust.authorities.push(ca.clone()),
            }
        }
        trust
    }

    pub fn pin(&mut self, ca: &Authority) {
        self.digests.push(ca.key_digest());
    }

    /// The trusted CAs, and the intermediates below them.
    pub fn signers(&self) -> impl Iterator<Item = &Authority> {
        self.authorities.iter().chain(&self.intermediates)
    }

    /// Returns whether `ca_sha256` pins the CA. A CA that is pinned by its certificate's digest is
    /// also added to `by_digest`.
    fn record_if_pinned(&mut self, ca: &Authority) -> bool {
        let matches_pin = self.digests.contains(&ca.digest());
        if matches_pin && !self.by_digest.contains(ca) {
            self.by_digest.push(ca.clone());
        }
        matches_pin || self.digests.contains(&ca.key_digest())
    }

    /// Checks and records the CAs that an issuer reports: its signing CA first, then that CA's
    /// issuers.
    pub fn accept(&mut self, offered: &[Authority], now: i64) -> Result<()> {
        let Some((signer, issuers)) = offered.split_first() else {
            return Ok(());
        };
        for ca in issuers.iter().rev() {
            if self.record_if_pinned(ca) && self.position_of(ca).is_none() {
                self.authorities.push(ca.clone());
            } else if self.has_trusted_issuer(ca) {
                self.intermediates.push(ca.clone());
            }
        }
        let matches_pin = self.record_if_pinned(signer);
        match self.position_of(signer) {
            Some(index) => self.accept_reissue(index, signer, now)?,
            None if matches_pin => self.authorities.push(signer.clone()),
            None if self.has_trusted_issuer(signer) => self.intermediates.push(signer.clone()),
            None if self.is_pinned || !self.authorities.is_empty() => bail!(
                "the signer offers a CA with another key than the {} one, which did not sign it; if that is intended, pin it with ca_file, or with ca_sha256: {}",
                if self.is_pinned { "pinned" } else { "trusted" },
                signer.key_digest()
            ),
            None => self.accept_first(signer)?,
        }
        Ok(())
    }

    fn position_of(&self, ca: &Authority) -> Option<usize> {
        let known = || self.authorities.iter();
        known()
            .position(|known| known.is_same_ca(ca))
            .or_else(|| known().position(|known| known.key == ca.key))
    }

    fn has_trusted_issuer(&self, ca: &Authority) -> bool {
        self.signers().any(|known| known.is_issuer_of(ca))
    }

    /// Replaces a trusted CA with its reissue. Anyone can put a known public key in a certificate,
    /// so the reissue must have a trusted signature or be pinned.
    fn accept_reissue(&mut self, index: usize, offered: &Authority, now: i64) -> Result<()> {
        let known = &self.authorities[index];
        let is_no_better = offered.is_older_than(known) && known.validity.includes(now);
        if known == offered || is_no_better || !offered.validity.includes(now) {
            return Ok(());
        }
        if offered.has_signed(&offered.der)
            || self.has_trusted_issuer(offered)
            || self.digests.contains(&offered.digest())
        {
            self.authorities[index] = offered.clone();
            return Ok(());
        }
        ensure!(
            !known.is_root(),
            "the signer offers a CA certificate with the trusted key, but that key did not sign it; check the server and the network path to it"
        );
        warn!(
            "the signer offers a reissue of the intermediate CA ({}) that does not chain to a trusted CA, so the old one is kept; pin its root with ca_file",
            known.name
        );
        Ok(())
    }

    fn accept_first(&mut self, offered: &Authority) -> Result<()> {
        if let Some(DamagedCaFile { cause, pairs }) = &self.damage {
            let is_signed_by_offered =
                |pair: &Pair| leaf::is_client_of(pair, std::slice::from_ref(offered));
            ensure!(
                offered.has_signed(&offered.der) && pairs.iter().any(is_signed_by_offered),
                "the trusted CA cannot be read ({cause}), and nothing shows that the signer offers the same one; restore the file, or pin the right CA with ca_file or ca_sha256"
            );
        }
        self.authorities.push(offered.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, date_time_ymd,
    };

    use super::*;

    /// A time in 2027.
    const NOW: i64 = 1_800_000_000;

    fn parameters(name: &str, from: i32, to: i32) -> CertificateParams {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (parameters.not_before, parameters.not_after) =
            (date_time_ymd(from, 1, 1), date_time_ymd(to, 1, 1));
        parameters
    }

    /// Makes a CA certificate signed by `signer`, with "root" as the issuer's name.
    fn ca(name: &str, (from, to): (i32, i32), key: &KeyPair, signer: &KeyPair) -> Authority {
        let issuer = Issuer::new(parameters("root", from, to), signer);
        Authority::new(
            parameters(name, from, to)
                .signed_by(key, &issuer)
                .unwrap()
                .der()
                .clone(),
        )
        .unwrap()
    }

    fn trust_with_stored(stored: &[&Authority]) -> Trust {
        Trust::new(
            Ok(stored.iter().copied().cloned().collect()),
            &[],
            Vec::new(),
            &[],
            NOW,
        )
    }

    #[test]
    fn an_intermediate_or_its_reissue_counts_only_under_a_trusted_signature() {
        let [root_key, key, forger] = [(); 3].map(|()| KeyPair::generate().unwrap());
        let root = ca("root", (2020, 2040), &root_key, &root_key);
        let first = ca("issuing", (2020, 2030), &key, &root_key);
        let [reissued, forged] =
            [&root_key, &forger].map(|signer| ca("issuing", (2026, 2036), &key, signer));
        for (stored, offered, trusted, intermediate) in [
            (&[&root][..], &first, Some(&root), Some(&first)),
            (&[&root], &forged, None, None),
            (&[&first, &root], &reissued, Some(&reissued), None),
            (&[&first, &root], &forged, Some(&first), None),
            (&[&first], &reissued, Some(&first), None),
        ] {
            let mut trust = trust_with_stored(stored);
            let outcome = trust.accept(std::slice::from_ref(offered), NOW);
            assert!(outcome.ok().map(|()| &trust.authorities[0]) == trusted);
            assert!(
                trust.intermediates.first() == intermediate
                    && trust.authorities.len() == stored.len()
            );
        }
    }

    #[test]
    fn a_ca_outside_its_dates_never_displaces_a_valid_one() {
        let key = KeyPair::generate().unwrap();
        let [past, present, future] =
            [(2020, 2025), (2020, 2030), (2029, 2040)].map(|years| ca("root", years, &key, &key));
        let mut trust = trust_with_stored(&[&past, &present, &future]);
        for offered in [&past, &future] {
            trust.accept(std::slice::from_ref(offered), NOW).unwrap();
            assert!(trust.authorities == [present.clone()]);
        }
        assert_eq!(
            trust_with_stored(&[&present, &ca("renamed", (2020, 2030), &key, &key)])
                .authorities
                .len(),
            2
        );
    }
}
