//! Whether a machine with the file's settings can work beside the running controllers. An install,
//! a reinstall and a rollout all ask this.

use anyhow::{Result, bail, ensure};

use crate::kube::control_plane::Encryption;
use crate::kube::upgrade::{MAX_KUBELET_LAG, VERSION_KEY, suits_kubelet};
use crate::running::{ClusterState, Configuration};
use crate::settings::{self, Scope};

/// A controller's name, and what it runs.
pub type Peer<'a> = (&'a str, &'a Configuration);

/// Refuses a file that changes what running pods depend on.
pub fn check_fixed_settings(cluster: &ClusterState, peers: &[Peer<'_>]) -> Result<()> {
    for (name, runs) in peers {
        let Some(wanted) = cluster.wanted_control_plane() else {
            break;
        };
        let mut changes = runs.facts.changes_to_fixed(&wanted.facts).into_iter();
        if let Some((_, reason)) = changes.find(|(key, _)| !is_machines_own(key)) {
            bail!("{name}: {reason} by reinstalling all the machines in one command");
        }
    }
    Ok(())
}

fn is_machines_own(key: &str) -> bool {
    settings::find(key).is_some_and(|setting| !setting.must_agree())
}

/// Its kubelet must suit every API server, and reach the API by a name that each one serves.
pub fn check_kubelet(
    cluster: &ClusterState,
    wanted: &Configuration,
    peers: &[Peer<'_>],
) -> Result<()> {
    let version = wanted.facts.version()?;
    let serves = |side: &Configuration, host: &String| {
        side.control_plane().map(|plane| plane.api.contains(host))
    };
    // A name that the file gives no controller is some other proxy's.
    let api_host = (wanted.names.as_ref().and_then(|names| names.api_host()))
        .filter(|_| !wanted.identity.is_controller && !peers.is_empty())
        .filter(|host| {
            cluster
                .wanted_control_plane()
                .and_then(|it| serves(it, host))
                == Some(true)
        });
    for (name, runs) in peers {
        let api_version = runs.facts.version()?;
        ensure!(
            version.series() <= api_version.series(),
            "its kubelet, {version}, would be newer than the API server on {name}, {api_version}; roll out to the controllers first"
        );
        ensure!(
            suits_kubelet(api_version, version),
            "its kubelet, {version}, would be over {MAX_KUBELET_LAG} minor versions behind the API server on {name}, {api_version}; raise kubernetes_version"
        );
        if let Some(host) = api_host
            .as_ref()
            .filter(|host| serves(runs, host) == Some(false))
        {
            bail!(
                "it would reach the API at {host}, which the certificate of {name} lacks; roll out to the controllers first"
            );
        }
    }
    Ok(())
}

/// A new controller cannot take a change in steps, as a running one does in a rollout.
pub fn check_joining(wanted: &Configuration, peers: &[Peer<'_>]) -> Result<()> {
    const WAY_OUT: &str = "roll the file out to the running controllers first. If one of them is down, \
        retire it for that time; reinstall brings it back";
    let version = wanted.facts.version()?;
    let must_match = settings::names(|setting| setting.scope == Scope::AllNodesBeforeJoining);
    for (name, runs) in peers {
        // A rollout would refuse these too.
        let mut obstacles = runs.facts.obstacles(&wanted.facts).into_iter();
        if let Some((_, reason)) =
            obstacles.find(|(key, _)| key == VERSION_KEY || !is_machines_own(key))
        {
            bail!("{name}: {reason}");
        }
        let running_version = runs.facts.version()?;
        ensure!(
            version.series() == running_version.series(),
            "kubernetes_version is {version}, and {name} runs {running_version}; {WAY_OUT}"
        );
        ensure!(
            (wanted.facts.encryption, runs.facts.encryption) != (Encryption::On, Encryption::Off),
            "it would encrypt Secrets, which {name} could not read; {WAY_OUT}"
        );
        let differs = |key: &&&str| runs.settings.get(**key) != wanted.settings.get(**key);
        if let Some(key) = must_match
            .iter()
            .find(differs)
            .filter(|_| !runs.settings.is_empty())
        {
            bail!("{key} differs from what {name} has; {WAY_OUT}");
        }
    }
    Ok(())
}
