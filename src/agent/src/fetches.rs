//! Does the first boot's downloads that Ignition cannot do: those whose digest must be looked up,
//! and all of them on a machine whose bond or VLAN is not up while Ignition runs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use glowplug_base::fetch::{Fetcher, Location, Request, Route, web_url};
use glowplug_base::sys::files;
use glowplug_ignition::model::Resource;

use super::settings::{MAX_SETTINGS_BYTES, downloads};
use super::upgrade::programs;

pub const PATH: &str = "/etc/glowplug/fetches.json";
/// The unit's environment, with any proxy that a snippet gives to Ignition's downloads.
pub const ENVIRONMENT_PATH: &str = "/etc/glowplug/fetches.env";
/// The timeout is long because the node cannot work without these files. After a failure, the next
/// boot tries again.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3600);

/// One file to download.
#[derive(Deserialize, Serialize)]
pub struct Fetch {
    pub url: String,
    pub hash: Option<String>,
    /// The URL of a file that lists the download's SHA-256 digest, if `hash` is not known.
    pub checksums_url: Option<String>,
    pub path: String,
    pub mode: u32,
}

pub fn run() -> Result<()> {
    let list = files::read(PATH.as_ref(), MAX_SETTINGS_BYTES)?;
    for fetch in serde_json::from_slice::<Vec<Fetch>>(&list).context(PATH)? {
        let path = Path::new(&fetch.path);
        let hash = match &fetch.checksums_url {
            Some(checksums) => {
                let fetcher = Fetcher::new(RETRY_TIMEOUT, Route::Environment, &[])?;
                let (url, checksums) = (web_url(&fetch.url)?, web_url(checksums)?);
                Some(downloads::look_up_hash(&fetcher, &url, &checksums)?)
            }
            None => fetch.hash,
        };
        programs::download(&fetch.url, hash.as_deref(), path, fetch.mode, RETRY_TIMEOUT)?;
        files::sync_folder_of(path)?;
    }
    std::fs::remove_file(PATH).with_context(|| format!("removing {PATH}"))
}

/// Returns a function that fetches the resources that a config points to.
pub fn remote(fetcher: &Fetcher, limit: u64) -> impl Fn(&Resource) -> Result<Vec<u8>> {
    move |resource| {
        let Ok(Location::Url(url)) = resource.url().parse() else {
            bail!("only data, http and https URLs can be fetched by glowplug");
        };
        let headers = resource
            .http_headers
            .iter()
            .filter_map(|header| Some((header.name.as_str(), header.value.as_deref()?)));
        let request = headers.fold(Request::get(&url), |request, (name, value)| {
            request.header(name, value)
        });
        fetcher.get(&request, limit)
    }
}
