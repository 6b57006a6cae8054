//! The signer, and the certificates.

use std::time::Duration;

use glowplug_base::pki::leaf::Profile;
use glowplug_base::text;

use super::finding::{Broken, Checked, CheckedNode, Finding, broken};
use crate::desired::Desired;
use crate::identity::Identity;
use crate::settings::Credentials;
use crate::{machine_key, status};

/// Enough for one try, and no second.
const PATIENCE: Duration = Duration::ZERO;
const RUN_NODE: &str = "run glowplug node, and read what it says";

fn desired<'a>(patient: &CheckedNode<'a>) -> Result<Desired<'a>, Broken> {
    let CheckedNode { settings, options } = patient;
    Identity::find(settings, options)
        .and_then(|identity| Desired::new(settings, identity, &options.root, Duration::ZERO))
        .or_else(|error| broken(error, "correct the settings, then run glowplug node"))
}

pub fn signer(patient: &CheckedNode<'_>) -> Checked {
    if let Credentials::Bootstrap { .. } = patient.settings.credentials {
        return Ok(Finding::Skipped("the cluster signs for this kubelet"));
    }
    let (root, mut names) = (&patient.options.root, Vec::new());
    for group in &desired(patient)?.groups {
        let is_server = group.signer.is_server();
        // Connecting would make one.
        if is_server && !machine_key::is_made(root) {
            return broken("this machine has never asked glowplug-server", RUN_NODE);
        }
        let issuer = group
            .connect(root, PATIENCE)
            .and_then(|issuer| issuer.await_credentials(Profile::Client).map(|()| issuer));
        let issuer = issuer.or_else(|error| {
            broken(
                error,
                "deliver that file, or correct its path in the settings",
            )
        })?;
        let name = issuer.describe(Profile::Client);
        let remedy = match is_server {
            true => {
                "see that glowplug-server runs at server.url, and what glowplug-server machines says of this one"
            }
            false => "see that cfssl runs and can be reached, or correct cfssl in the settings",
        };
        let offered = issuer.authorities();
        let offered =
            offered.or_else(|error| broken(format!("{name}: {}", error.root_cause()), remedy))?;
        let accepted = (group.stored_trust(root))
            .and_then(|mut trust| trust.accept(&offered, text::unix_now()));
        if let Err(error) = accepted {
            let remedy =
                "if the CA has changed on purpose, name the new one in ca_file or ca_sha256";
            return broken(error.context(name), remedy);
        }
        names.push(name);
    }
    names.dedup();
    Ok(Finding::Good(names.join(", ")))
}

pub fn certificates(patient: &CheckedNode<'_>) -> Checked {
    let status = status::inspect(patient.settings, patient.options);
    let status = status.or_else(|error| broken(error, RUN_NODE))?;
    let has_bootstrapped = matches!(patient.settings.credentials, Credentials::Bootstrap { .. });
    if let Some(found) = status.certificates.iter().find(|own| !own.is_good()) {
        let end = found.not_after.as_deref().unwrap_or_default();
        let problem = (found.problem.clone())
            .unwrap_or_else(|| format!("it is {}, and ends on {end}", found.state));
        let remedy = match found.state {
            _ if has_bootstrapped => {
                "see journalctl -u kubelet, and kubectl get csr for a request that waits; once it has ended, restart the kubelet to bootstrap again"
            }
            "expiring" => {
                "glowplug cannot renew this one; have it reissued, then run glowplug node"
            }
            _ => "run glowplug node, and see why systemctl status glowplug-renew.timer did not",
        };
        return broken(format!("{}: {problem}", found.path), remedy);
    }
    let mut urgent = status.changes.iter();
    if let Some(change) = urgent.find(|own| matches!(own.action, "get" | "secure")) {
        let reason = change.reason.as_deref().unwrap_or_default();
        return broken(format!("{}: {reason}", change.path), RUN_NODE);
    }
    let first = status
        .certificates
        .iter()
        .filter_map(|own| own.expiry)
        .min();
    Ok(match first {
        Some(end) => Finding::Good(format!("the first ends on {}", text::date(end))),
        None => Finding::Skipped("the kubelet has none yet"),
    })
}
