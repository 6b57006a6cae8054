//! Takes over the secrets that `render` created and the CAs that cfssl holds, so that a running
//! cluster can move to the server unchanged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use glowplug_agent::cluster_secrets;
use glowplug_base::fetch::{MAX_CA_BYTES, pem};
use glowplug_base::pki::leaf::{self, Pair};
use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{ENCRYPTION_KEY, SERVICE_ACCOUNT_KEY};
use glowplug_provision::render;
use glowplug_provision::secrets::Stored;

use super::signing::ca::Ca;
use super::store::events::{self, NO_MACHINE};
use super::store::secrets::{self, CaName};
use super::store::{self, Db, Folder, certificates, cluster_facts, keys, versions};

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct Options {
    /// The secrets folder that `glowplug render` made
    #[arg(long, value_name = "DIR")]
    secrets: Option<PathBuf>,
    /// The certificate of the cluster's CA, so that the server can sign in place of cfssl
    #[arg(long, value_name = "FILE", requires = "ca_key")]
    ca: Option<PathBuf>,
    /// The private key of the cluster's CA
    #[arg(long, value_name = "FILE", requires = "ca")]
    ca_key: Option<PathBuf>,
    /// The certificate of etcd's CA, so that the server can sign in place of cfssl
    #[arg(long, value_name = "FILE", requires = "etcd_ca_key")]
    etcd_ca: Option<PathBuf>,
    /// The private key of etcd's CA
    #[arg(long, value_name = "FILE", requires = "etcd_ca")]
    etcd_ca_key: Option<PathBuf>,
}

/// Returns the names of what was stored.
pub fn run(folder: &Folder, options: &Options) -> Result<Vec<String>> {
    let (mut items, mut authorities) = (Vec::new(), Vec::new());
    for (name, certificate, key) in [
        (CaName::Cluster, &options.ca, &options.ca_key),
        (CaName::Etcd, &options.etcd_ca, &options.etcd_ca_key),
    ] {
        if let Some((certificate, key)) = certificate.as_ref().zip(key.as_ref()) {
            let (ca, key) = read_ca(certificate, key).with_context(|| format!("--{name}"))?;
            items.extend([(name.certificate_file(), ca.bundle), (name.key_file(), key)]);
            authorities.push(ca.authority);
        }
    }
    let mut rendered = None;
    if let Some(path) = &options.secrets {
        let present = Stored::read(path)?.present;
        ensure!(
            present.contains_key(SERVICE_ACCOUNT_KEY),
            "{} has no {SERVICE_ACCOUNT_KEY}",
            path.display()
        );
        cluster_secrets::check(&present, &authorities)?;
        rendered = render::recorded(files::folder_of(&std::path::absolute(path)?))?;
        for (name, contents) in present {
            items.push((
                name.to_owned(),
                cluster_secrets::normalise(name, &contents)?,
            ));
        }
    }
    let _claim = folder.claim()?;
    store::transact(&mut folder.create()?, |db| {
        store::rotations::check_none_runs(db)?;
        let names: Vec<_> = items.iter().map(|(name, _)| name.clone()).collect();
        items
            .iter()
            .try_for_each(|(name, pem)| store_secret(db, name, pem))?;
        // The state now describes the cluster that `render` created, even if it had begun another.
        if options.secrets.is_some() && !keys::any_was_admitted(db)? {
            versions::adopt(db, rendered)?;
            cluster_facts::change(db, |facts| {
                facts.is_newly_adopted = true;
                facts.had_etcd = true;
            })?;
            if !names.iter().any(|name| name == ENCRYPTION_KEY) {
                secrets::remove(db, ENCRYPTION_KEY)?;
            }
        }
        events::command(db, NO_MACHINE, &format!("adopt {}", names.join(", ")))?;
        Ok(names)
    })
}

fn read_ca(certificate: &Path, key: &Path) -> Result<(Ca, String)> {
    let [certificate, key] = [certificate, key].map(|path| files::read(path, MAX_CA_BYTES));
    check_ca(&Pair {
        certificate: certificate?,
        key: key?,
    })
}

/// Checks that the CA can sign now. Returns it, and its key in the form that is stored.
pub fn check_ca(pair: &Pair) -> Result<(Ca, String)> {
    let (ca, now) = (Ca::new(pair)?, text::unix_now());
    ensure!(
        ca.authority.validity.includes(now),
        "it {}",
        ca.authority.validity.explain_invalid(now)
    );
    Ok((ca, pem::normalise(&pair.key)?))
}

/// Stores a secret. One that machines may already hold is never replaced, but a CA's certificate
/// may be reissued with the same key.
fn store_secret(db: &Db, name: &str, pem: &str) -> Result<()> {
    let is_in_use = keys::any_was_admitted(db)? || certificates::count(db)? > 0;
    let digest = |text: &str| {
        leaf::key_digest(text.as_bytes())
            .or(cluster_secrets::encryption_key_digest(text.as_bytes()))
    };
    if let Some(old) = secrets::get(db, name)?.and_then(|old| digest(&old)) {
        ensure!(
            !is_in_use || Some(old) == digest(pem) || is_unsent(db, name)?,
            "the state already has another {name}, which machines may hold; it is never replaced, so adopt into an empty state folder"
        );
    }
    secrets::set(db, name, pem)
}

/// Whether this is a secret for controllers, and no controller has fetched any secret yet.
fn is_unsent(db: &Db, name: &str) -> Result<bool> {
    let is_ca_key = name.ends_with("ca-key.pem");
    Ok(!is_ca_key && !cluster_facts::get(db)?.has_sent_secrets)
}
