//! Fetches the user's `extra_manifests`, and places them beside the cluster's built-in manifests.

use anyhow::{Context, Result};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::hash::check_hash;
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::{self, documents};

use super::file::File;
use super::root::Root;
use super::settings::manifests::Manifest;
use super::stored_secrets::StoredSecrets;

/// Returns the manifests' files. They may hold Secrets, so only root can read them. Without a
/// `fetcher`, a manifest that has not been downloaded yet is empty. A stored copy with the right
/// digest is reused, so that a boot needs no server.
pub fn files(
    extras: &[Manifest],
    secrets: &StoredSecrets,
    root: &Root,
    fetcher: Option<&Fetcher>,
) -> Result<Vec<File>> {
    let path = |name: &str| format!("{}/{name}", manifests::FOLDER);
    let contents = |manifest: &Manifest, name: &str| {
        let bytes = match manifest {
            Manifest::Text(text) => return Ok(text.clone().into_bytes()),
            Manifest::Secret(secret) => {
                let Some(bytes) = secrets.get(secret) else {
                    return Ok(Vec::new());
                };
                // The parser's own message could quote the secret.
                (text::decode(bytes).and_then(documents::objects).ok()).with_context(|| {
                    format!("the secret {secret} is not a Kubernetes manifest; set it again")
                })?;
                return Ok(bytes.to_vec());
            }
            Manifest::Path(path) => files::read(path, manifests::MAX_BYTES)?,
            Manifest::Url { url, hash } => {
                let stored = root.read(&path(name));
                let stored = stored.filter(|bytes| check_hash(&bytes[..], hash).is_ok());
                let (None, Some(fetcher)) = (&stored, fetcher) else {
                    return Ok(stored.unwrap_or_default());
                };
                let bytes = fetcher.read(&Location::Url(url.clone()), manifests::MAX_BYTES)?;
                check_hash(&bytes[..], hash)?;
                bytes
            }
        };
        documents::objects(text::decode(&bytes)?).map(|_| bytes)
    };
    let mut wanted = Vec::new();
    for (index, manifest) in extras.iter().enumerate() {
        let name = manifests::extra_name(index);
        let bytes =
            contents(manifest, &name).with_context(|| format!("extra_manifests[{index}]"))?;
        wanted.push(File::secret(&path(&name), bytes));
    }
    let stale = (extras.len()..).map(|index| path(&manifests::extra_name(index)));
    let stale = stale.take_while(|path| root.path(path).is_ok_and(|path| path.exists()));
    // Stale files are removed last to first, so that an interrupted run leaves no gap in the
    // numbering.
    let stale: Vec<_> = stale
        .map(|path| File::optional(&path, None::<Vec<u8>>))
        .collect();
    wanted.extend(stale.into_iter().rev());
    Ok(wanted)
}
