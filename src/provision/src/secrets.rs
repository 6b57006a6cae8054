//! The secrets in the output folder, which are generated once and never replaced.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_agent::cluster_secrets::{self, MAX_SECRET_BYTES, Secrets};
use glowplug_base::sys::files;
use glowplug_cluster::kube::control_plane::{
    ENCRYPTION_KEY, FRONT_PROXY_CA_NAME, FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY,
};

/// The front proxy's three files must match. They are first stored together in this journal file,
/// from which an interrupted run can resume.
const JOURNAL_NAME: &str = ".front-proxy.json";

pub struct Stored {
    pub present: Secrets,
    /// The front proxy's files that an interrupted run generated but did not finish storing.
    unfinished: Option<[String; 3]>,
}

impl Stored {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut present = Secrets::new();
        for name in [SERVICE_ACCOUNT_KEY, ENCRYPTION_KEY]
            .into_iter()
            .chain(FRONT_PROXY_FILES)
        {
            present.extend(
                files::read_if_present(&folder.join(name), MAX_SECRET_BYTES)?
                    .map(|bytes| (name, bytes)),
            );
        }
        if let Some(key) = present.get(ENCRYPTION_KEY) {
            cluster_secrets::encryption_keys(key).with_context(|| folder.display().to_string())?;
        }
        let agrees = |pems: &[String; 3]| {
            FRONT_PROXY_FILES.iter().zip(pems).all(|(name, pem)| {
                present
                    .get(name)
                    .is_none_or(|stored| stored == pem.as_bytes())
            })
        };
        let journal = files::read_if_present(&folder.join(JOURNAL_NAME), MAX_SECRET_BYTES)?;
        let unfinished = journal
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .filter(agrees);
        let missing: Vec<_> = FRONT_PROXY_FILES
            .into_iter()
            .filter(|name| !present.contains_key(name))
            .collect();
        ensure!(
            matches!(missing.len(), 0 | 3) || unfinished.is_some(),
            "{} lacks {}; restore it, or remove the front proxy's other files to have all three generated again",
            folder.display(),
            missing.join(" and ")
        );
        Ok(Self {
            present,
            unfinished,
        })
    }

    /// Returns the names of the files that `complete` would write.
    pub fn missing(&self, encrypts: bool) -> Vec<&'static str> {
        let needed = [SERVICE_ACCOUNT_KEY]
            .into_iter()
            .chain(encrypts.then_some(ENCRYPTION_KEY))
            .chain(FRONT_PROXY_FILES);
        needed
            .filter(|name| !self.present.contains_key(name))
            .collect()
    }

    /// Generates the missing secrets.
    pub fn complete(self, folder: &Path, encrypts: bool) -> Result<()> {
        let missing = self.missing(encrypts);
        if !folder.exists() {
            let created = fs::DirBuilder::new()
                .mode(0o700)
                .create(folder)
                .and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o700)));
            created.with_context(|| format!("making {}", folder.display()))?;
        }
        let (mut new, journal) = (Vec::new(), folder.join(JOURNAL_NAME));
        if missing.contains(&SERVICE_ACCOUNT_KEY) {
            new.push((SERVICE_ACCOUNT_KEY, cluster_secrets::new_signing_key()?));
        }
        if missing.contains(&ENCRYPTION_KEY) {
            new.push((ENCRYPTION_KEY, cluster_secrets::new_encryption_key()?));
        }
        if FRONT_PROXY_FILES.iter().any(|name| missing.contains(name)) {
            let pems = self
                .unfinished
                .map_or_else(|| cluster_secrets::new_front_proxy(FRONT_PROXY_CA_NAME), Ok)?;
            files::refresh(&journal, &serde_json::to_vec(&pems)?, 0o600)?;
            new.extend(
                FRONT_PROXY_FILES
                    .into_iter()
                    .zip(pems)
                    .filter(|(name, _)| missing.contains(name)),
            );
        }
        new.iter().try_for_each(|(name, pem)| {
            files::replace(&folder.join(name), pem.as_bytes(), 0o600)
        })?;
        if journal.exists() {
            fs::remove_file(&journal).with_context(|| format!("removing {}", journal.display()))?;
        }
        Ok(())
    }
}
