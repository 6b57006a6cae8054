//! Creates a kubeconfig for a person, with a new key that the server does not keep.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_agent::issuer::settings::{IssuerSection, IssuerSettings, Purpose};
use glowplug_base::pki::leaf::{Profile, Request};
use glowplug_base::text;
use glowplug_base::yaml::{self, Report};
use glowplug_cluster::kube::kubeconfig;

use super::signing::{Signer, ca::Term, csr::Csr};
use super::store::certificates::{self, Signed};
use super::store::events::{self, NO_MACHINE};
use super::store::{self, Folder, cluster_facts, missing};

const DEFAULT_TTL: Duration = Duration::from_secs(86_400);

#[derive(clap::Args)]
pub struct Options {
    /// The user's name [default: admin]
    #[arg(long, value_name = "NAME", value_parser = name)]
    user: Option<String>,
    /// One of the user's groups; may be repeated [default: system:masters, unless --user is given]
    #[arg(long, value_name = "NAME", value_parser = name)]
    group: Vec<String>,
    /// How long the certificate is valid, such as 8h or 30d [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = text::lifetime)]
    ttl: Option<Duration>,
}

fn name(written: &str) -> Result<String> {
    ensure!(
        (1..=256).contains(&written.trim().len()) && !written.contains(char::is_control),
        "expected one line of 1 to 256 bytes"
    );
    Ok(written.trim().to_owned())
}

pub fn make(folder: &Folder, options: &Options) -> Result<String> {
    let mut db = folder.open()?;
    let groups = match (&options.user, &options.group[..]) {
        (None, []) => vec!["system:masters".to_owned()],
        (_, groups) => groups.to_vec(),
    };
    let request = Request {
        common_name: options.user.clone().unwrap_or_else(|| "admin".to_owned()),
        organisation: groups.first().cloned(),
        hosts: [].into(),
        profile: Profile::Client,
    };
    let (more_groups, ttl) = (
        groups.get(1..).unwrap_or_default(),
        options.ttl.unwrap_or(DEFAULT_TTL),
    );
    let (key, csr) = request.new_key()?;
    let (csr, facts) = (Csr::parse(&csr)?, cluster_facts::get(&db)?);
    let server = facts.api_url.with_context(|| missing("API address"))?;
    let cfssl_settings = facts
        .cfssl_settings
        .with_context(|| missing("signer settings"))?;
    let signer = Signer::open(
        &db,
        folder,
        &issuer_settings(&cfssl_settings)?,
        Purpose::Cluster,
    )?;
    let certificate = match &signer {
        Signer::Own(own) => {
            (own.ca).sign(&request, more_groups, &csr.public_key, Term::once(ttl))?
        }
        Signer::Upstream(_) => {
            ensure!(
                more_groups.is_empty(),
                "with cfssl as the signer, give one --group at most"
            );
            signer.sign(&request, &csr, ttl)?
        }
    };
    let signed = Signed::read(&certificate)?;
    check_end(signed.validity.not_after, options.ttl)?;
    let ca = signer.bundle()?;
    store::transact(&mut db, |db| {
        events::command(
            db,
            NO_MACHINE,
            &format!("kubeconfig --user {}", request.common_name),
        )?;
        certificates::record(db, NO_MACHINE, &signed)
    })?;
    kubeconfig::self_contained(
        &cluster_facts::name(&db)?,
        &server,
        &request.common_name,
        ca.as_bytes(),
        certificate.as_bytes(),
        key.as_bytes(),
    )
}

/// Checks the certificate's expiry against `--ttl`. They can differ because cfssl's profile sets
/// the lifetime, or because the CA expires sooner.
fn check_end(end: i64, ttl: Option<Duration>) -> Result<()> {
    const SLACK_SECONDS: i64 = 600;
    let excess = end - text::unix_now() - ttl.unwrap_or(DEFAULT_TTL).as_secs() as i64;
    ensure!(
        ttl.is_none() || excess < SLACK_SECONDS,
        "cfssl's profile makes the certificate valid until {}, in spite of --ttl; leave out --ttl to accept it",
        text::date(end)
    );
    if excess.abs() >= SLACK_SECONDS {
        warn!(
            "the signer made the certificate valid until {}",
            text::date(end)
        );
    }
    Ok(())
}

fn issuer_settings(cfssl_settings: &str) -> Result<IssuerSettings> {
    let (tree, report) = (yaml::parse(cfssl_settings)?, Report::default());
    let settings = report.top(&tree).fields(|fields| {
        IssuerSection::find(fields, Purpose::Etcd);
        IssuerSection::find(fields, Purpose::Cluster).map(|section| section.read())
    });
    report
        .conclude(Some(settings.unwrap_or_else(IssuerSettings::this_server)))
        .context("the stored settings of cfssl")
}
