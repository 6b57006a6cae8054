//! Checks the signer and the certificates.

use std::time::Duration;

use glowplug_base::pki::leaf::Profile;
use glowplug_base::text;

use super::finding::{Broken, CheckResult, CheckedNode, Finding, broken};
use crate::desired::Desired;
use crate::identity::Identity;
use crate::settings::Credentials;
use crate::{machine_key, status};

/// A timeout of zero allows one attempt and no retry.
const NO_RETRY: Duration = Duration::ZERO;
const RUN_NODE: &str = "run glowplug node, and read its output";

fn desired<'a>(node: &CheckedNode<'a>) -> Result<Desired<'a>, Broken> {
    let CheckedNode { settings, options } = node;
    Identity::find(settings, options)
        .and_then(|identity| Desired::new(settings, identity, &options.root, Duration::ZERO))
        .or_else(|error| broken(error, "correct the settings, then run glowplug node"))
}

pub fn signer(node: &CheckedNode<'_>) -> CheckResult {
    if let Credentials::Bootstrap { .. } = node.settings.credentials {
        return Ok(Finding::Skipped(
            "this kubelet gets its certificate through TLS bootstrap",
        ));
    }
    let (root, mut names) = (&node.options.root, Vec::new());
    for group in &desired(node)?.groups {
        let is_server = group.signer.is_server();
        // Connecting would create the machine key, and the doctor must write nothing.
        if is_server && !machine_key::exists(root) {
            return broken("this machine has never contacted glowplug-server", RUN_NODE);
        }
        let issuer = group.connect(root, NO_RETRY).and_then(|issuer| {
            issuer
                .wait_for_credentials(Profile::Client)
                .map(|()| issuer)
        });
        let issuer = issuer.or_else(|error| {
            broken(
                error,
                "deliver that file, or correct its path in the settings",
            )
        })?;
        let name = issuer.describe(Profile::Client);
        let remedy = match is_server {
            true => {
                "check that glowplug-server is running at server.url, and what glowplug-server machines shows for this machine"
            }
            false => "check that cfssl is running and reachable, or correct cfssl in the settings",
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

pub fn certificates(node: &CheckedNode<'_>) -> CheckResult {
    let status = status::inspect(node.settings, node.options);
    let status = status.or_else(|error| broken(error, RUN_NODE))?;
    let has_bootstrapped = matches!(node.settings.credentials, Credentials::Bootstrap { .. });
    if let Some(certificate) = status
        .certificates
        .iter()
        .find(|certificate| !certificate.is_good())
    {
        let expiry = certificate.not_after.as_deref().unwrap_or_default();
        let problem = (certificate.problem.clone())
            .unwrap_or_else(|| format!("it is {}, and expires on {expiry}", certificate.state));
        let remedy = match certificate.state {
            _ if has_bootstrapped => {
                "see journalctl -u kubelet, and kubectl get csr for a pending request; if the certificate has expired, restart the kubelet to bootstrap again"
            }
            "expiring" => {
                "glowplug cannot renew this certificate; have it reissued, then run glowplug node"
            }
            _ => {
                "run glowplug node, and see systemctl status glowplug-renew.timer for why it was not renewed"
            }
        };
        return broken(format!("{}: {problem}", certificate.path), remedy);
    }
    let mut urgent = status.changes.iter();
    if let Some(change) = urgent.find(|change| matches!(change.action, "get" | "secure")) {
        let reason = change.reason.as_deref().unwrap_or_default();
        return broken(format!("{}: {reason}", change.path), RUN_NODE);
    }
    let first = status
        .certificates
        .iter()
        .filter_map(|certificate| certificate.expiry)
        .min();
    Ok(match first {
        Some(expiry) => Finding::Good(format!("the first expires on {}", text::date(expiry))),
        None => Finding::Skipped("the kubelet has no certificate yet"),
    })
}
