//! Checks whether a machine with the cluster file's settings can work with the running controllers.
//! Installs, reinstalls and rollouts all use these checks.

use anyhow::{Result, bail, ensure};

use crate::kube::control_plane::Encryption;
use crate::kube::upgrade::{MAX_KUBELET_LAG, VERSION_KEY, supports_kubelet};
use crate::running::{ClusterState, Configuration};
use crate::settings::{self, Scope};

/// A controller's name, and what it runs.
pub type Peer<'a> = (&'a str, &'a Configuration);

/// Refuses a cluster file that changes a setting on which running pods depend.
pub fn check_fixed_settings(cluster: &ClusterState, peers: &[Peer<'_>]) -> Result<()> {
    for (name, runs) in peers {
        let Some(wanted) = cluster.wanted_control_plane() else {
            break;
        };
        let mut changes = runs.facts.changes_to_fixed(&wanted.facts).into_iter();
        if let Some((_, reason)) = changes.find(|(key, _)| !is_per_machine(key)) {
            bail!("{name}: {reason} by reinstalling all the machines in one command");
        }
    }
    Ok(())
}

fn is_per_machine(key: &str) -> bool {
    settings::find(key).is_some_and(|setting| !setting.must_agree())
}

/// Checks that every API server supports the version of the machine's kubelet. Every API server's
/// certificate must also have the name at which that kubelet reaches the API.
pub fn check_kubelet(
    cluster: &ClusterState,
    wanted: &Configuration,
    peers: &[Peer<'_>],
) -> Result<()> {
    let version = wanted.facts.version()?;
    let has_api_name = |configuration: &Configuration, host: &String| {
        configuration
            .control_plane()
            .map(|plane| plane.api.contains(host))
    };
    // If the file gives this name to no controller, it belongs to some other proxy, and is not
    // checked.
    let api_host = (wanted.names.as_ref().and_then(|names| names.api_host()))
        .filter(|_| !wanted.identity.is_controller && !peers.is_empty())
        .filter(|host| {
            cluster
                .wanted_control_plane()
                .and_then(|controller| has_api_name(controller, host))
                == Some(true)
        });
    for (name, runs) in peers {
        let api_version = runs.facts.version()?;
        ensure!(
            version.major_minor() <= api_version.major_minor(),
            "its kubelet, {version}, would be newer than the API server on {name}, {api_version}; roll out to the controllers first"
        );
        ensure!(
            supports_kubelet(api_version, version),
            "its kubelet, {version}, would be more than {MAX_KUBELET_LAG} minor versions behind the API server on {name}, {api_version}; raise kubernetes_version"
        );
        if let Some(host) = api_host
            .as_ref()
            .filter(|host| has_api_name(runs, host) == Some(false))
        {
            bail!(
                "it would reach the API at {host}, a name that the certificate of {name} lacks; roll out to the controllers first"
            );
        }
    }
    Ok(())
}

/// Checks that a new controller can join the running ones. Its settings must already match theirs,
/// because only a rollout can apply a change in steps.
pub fn check_joining(wanted: &Configuration, peers: &[Peer<'_>]) -> Result<()> {
    const ADVICE: &str = "roll out the cluster file to the running controllers first. If one of them is \
        down, retire it for now, and reinstall it later";
    let version = wanted.facts.version()?;
    let must_match = settings::names(|setting| setting.scope == Scope::AllNodesBeforeJoining);
    for (name, runs) in peers {
        // A rollout would refuse these changes too, so do not suggest one.
        let mut obstacles = runs.facts.forbidden_changes(&wanted.facts).into_iter();
        if let Some((_, reason)) =
            obstacles.find(|(key, _)| key == VERSION_KEY || !is_per_machine(key))
        {
            bail!("{name}: {reason}");
        }
        let running_version = runs.facts.version()?;
        ensure!(
            version.major_minor() == running_version.major_minor(),
            "kubernetes_version is {version}, but {name} runs {running_version}; {ADVICE}"
        );
        ensure!(
            (wanted.facts.encryption, runs.facts.encryption) != (Encryption::On, Encryption::Off),
            "it would encrypt Secrets, which {name} could not read; {ADVICE}"
        );
        let differs = |key: &&&str| runs.settings.get(**key) != wanted.settings.get(**key);
        if let Some(key) = must_match
            .iter()
            .find(differs)
            .filter(|_| !runs.settings.is_empty())
        {
            bail!("{key} differs from the value on {name}; {ADVICE}");
        }
    }
    Ok(())
}
