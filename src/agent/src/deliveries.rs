//! The files whose paths come from the settings: secrets, and the files for registries. The paths
//! are recorded, so that a file is removed once the settings no longer have it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use glowplug_base::fetch::PROXY_LOGIN_PATH;

use super::file::File;
use super::registries;
use super::root::Root;
use super::settings::NodeSettings;
use super::settings::secret_uses::ProxyLogin;
use super::stored_secrets::StoredSecrets;
use super::systemd::units::CONTAINERD;

const PATH: &str = "/etc/glowplug/deliveries.json";

#[derive(Default, Deserialize, Serialize)]
pub struct Deliveries {
    paths: BTreeSet<String>,
    pub secret_versions: BTreeMap<String, String>,
}

impl Deliveries {
    pub fn read(root: &Root) -> Result<Self> {
        let parse = |json: Vec<u8>| serde_json::from_slice(&json);
        let record = root.read_if_present(PATH)?.map(parse).transpose();
        let record = record.with_context(|| format!("{PATH} is damaged; remove it"))?;
        Ok(record.unwrap_or_default())
    }
}

/// Returns the paths that are delivered now, and those of the secrets in these settings.
pub fn paths(settings: &NodeSettings, root: &Root) -> Result<BTreeSet<String>> {
    let mut paths = Deliveries::read(root)?.paths;
    paths.extend(settings.secret_files.keys().cloned());
    Ok(paths)
}

/// A file whose secret the node lacks is left as it is.
pub fn files(settings: &NodeSettings, secrets: &StoredSecrets, root: &Root) -> Result<Vec<File>> {
    let (mut files, earlier) = (Vec::new(), Deliveries::read(root)?.paths);
    for (path, wanted) in &settings.secret_files {
        files.extend(secrets.get(&wanted.secret).map(|contents| File {
            mode: wanted.mode,
            ..File::secret(path, contents).hidden()
        }));
    }
    files.append(&mut registries::host_files(&settings.registries, secrets)?);
    for file in files.iter().filter(|file| !earlier.contains(&file.path)) {
        let present = root.read_if_present(&file.path)?;
        ensure!(
            present.is_none() || present == file.contents,
            "secret_files or registries would overwrite {}, which glowplug did not write; remove that file, or choose another path",
            file.path
        );
    }
    files.extend(secrets.copies());
    let paths = files.iter().map(|file| &file.path);
    let record = Deliveries {
        paths: paths.chain(settings.secret_files.keys()).cloned().collect(),
        secret_versions: secrets.versions.clone(),
    };
    let removed = |path: &String| File::optional(path, None::<String>).hidden();
    files.extend(earlier.difference(&record.paths).map(removed));
    let json = (!record.paths.is_empty()).then(|| serde_json::to_string(&record));
    files.push(File::optional(PATH, json.transpose()?).hidden());
    files.extend(registries::containerd_files(&settings.registries, secrets)?);
    files.push(proxy_file(settings.proxy_login.as_ref(), secrets)?);
    Ok(files)
}

fn proxy_file(wanted: Option<&ProxyLogin>, secrets: &StoredSecrets) -> Result<File> {
    let mut text = None;
    if let Some(ProxyLogin { secret, proxies }) = wanted
        && let Some((user, password)) = secrets.login(secret)?
    {
        let mut proxies = proxies.clone();
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        for url in proxies.http.iter_mut().chain(&mut proxies.https) {
            (url.set_username(&encoded(user)).ok())
                .and_then(|()| url.set_password(Some(&encoded(password))).ok())
                .context("the proxy's URL cannot have a login")?;
        }
        text = Some(proxies.to_file());
    }
    let file = File {
        mode: 0o600,
        ..File::optional(PROXY_LOGIN_PATH, text)
    };
    Ok(file.read_at_start_by(CONTAINERD))
}
