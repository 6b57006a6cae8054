//! Gets `extra_manifests`, and lays them beside the cluster's own.

use anyhow::{Context, Result};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::hash::check_hash;
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::{self, documents};

use super::file::File;
use super::root::Root;
use super::settings::manifests::Manifest;

/// They may hold Secrets, so only root reads them. With no `fetcher`, one that is yet to be
/// fetched is empty. A copy with the right digest is kept, so that a boot needs no server.
pub fn files(given: &[Manifest], root: &Root, fetcher: Option<&Fetcher>) -> Result<Vec<File>> {
    let path = |name: &str| format!("{}/{name}", manifests::FOLDER);
    let contents = |manifest: &Manifest, name: &str| {
        let bytes = match manifest {
            Manifest::Text(text) => return Ok(text.clone().into_bytes()),
            Manifest::Path(path) => files::read(path, manifests::MAX_BYTES)?,
            Manifest::Url { url, hash } => {
                let kept = root.read(&path(name));
                let kept = kept.filter(|own| check_hash(&own[..], hash).is_ok());
                let (None, Some(fetcher)) = (&kept, fetcher) else {
                    return Ok(kept.unwrap_or_default());
                };
                let bytes = fetcher.read(&Location::Url(url.clone()), manifests::MAX_BYTES)?;
                check_hash(&bytes[..], hash)?;
                bytes
            }
        };
        documents::objects(text::decode(&bytes)?).map(|_| bytes)
    };
    let mut all = Vec::new();
    for (index, manifest) in given.iter().enumerate() {
        let name = manifests::extra_name(index);
        let bytes =
            contents(manifest, &name).with_context(|| format!("extra_manifests[{index}]"))?;
        all.push(File::secret(&path(&name), bytes));
    }
    let stale = (given.len()..).map(|index| path(&manifests::extra_name(index)));
    let stale = stale.take_while(|path| root.path(path).is_ok_and(|path| path.exists()));
    // From the last, so that a run which dies leaves no gap.
    let stale: Vec<_> = stale
        .map(|path| File::optional(&path, None::<Vec<u8>>))
        .collect();
    all.extend(stale.into_iter().rev());
    Ok(all)
}
