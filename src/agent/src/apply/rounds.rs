//! Tries every object, and retries the failed ones in rounds. An object may depend on one that
//! comes after it, such as the pod network that its webhook needs.

use std::time::Duration;

use anyhow::{Result, anyhow};

use glowplug_base::fetch::{Backoff, RetryError};

use super::{Manifest, label};

type Failures = Vec<(Manifest, RetryError)>;

/// Calls `apply` for each manifest until it succeeds, and returns those for which it gave true.
/// Fails when `timeout` has passed, or when another round could not end differently.
pub fn run(
    manifests: Vec<Manifest>,
    timeout: Duration,
    mut apply: impl FnMut(&Manifest) -> Result<bool, RetryError>,
) -> Result<Vec<Manifest>> {
    let (total, mut backoff) = (manifests.len(), Backoff::new(timeout));
    let (mut pending, mut applied) = (manifests, Vec::new());
    loop {
        let (mut failures, mut is_worth_retrying) = (Failures::new(), false);
        for manifest in pending {
            match check_config_map(&manifest, &failures).and_then(|()| apply(&manifest)) {
                Ok(is_applied) => {
                    // Of two manifests for one object the later one counts, so a retry of the
                    // earlier one must not undo it.
                    failures.retain(|(earlier, _)| !is_same_object(earlier, &manifest));
                    // This object may be what an earlier one was refused for lack of.
                    is_worth_retrying |= !failures.is_empty();
                    applied.extend(is_applied.then_some(manifest));
                }
                Err(error) => {
                    is_worth_retrying |= matches!(error, RetryError::Transient(..));
                    failures.push((manifest, error));
                }
            }
        }
        if failures.is_empty() {
            return Ok(applied);
        }
        let report = report(&failures, total);
        if !is_worth_retrying {
            return Err(report);
        }
        backoff.wait("the manifests", RetryError::transient(report))?;
        pending = failures.into_iter().map(|(manifest, _)| manifest).collect();
    }
}

/// Holds an add-on's workload back while its ConfigMap is not applied. Otherwise its pods would
/// restart with the old config, and nothing would restart them for the new one.
fn check_config_map(manifest: &Manifest, failures: &Failures) -> Result<(), RetryError> {
    let is_needed = |failed: &Manifest| {
        let name = &failed.summary.metadata.name;
        failed.is("ConfigMap", name) && manifest.summary.mounts_config_map(name)
    };
    match failures.iter().find(|(failed, _)| is_needed(failed)) {
        Some((config_map, _)) if manifest.is_add_on_workload() => Err(RetryError::Final(anyhow!(
            "it waits for the {}",
            label(config_map)
        ))),
        _ => Ok(()),
    }
}

fn is_same_object(first: &Manifest, second: &Manifest) -> bool {
    let (first, second) = (&first.summary, &second.summary);
    (&first.api_version, &first.kind, &first.metadata)
        == (&second.api_version, &second.kind, &second.metadata)
}

fn report(failures: &Failures, total: usize) -> anyhow::Error {
    let line = |(manifest, error): &(Manifest, RetryError)| {
        let (RetryError::Transient(error, _) | RetryError::Final(error)) = error;
        format!("\n  the {}: {error:#}", label(manifest))
    };
    let lines: String = failures.iter().map(line).collect();
    anyhow!(
        "{} of {total} objects could not be applied:{lines}",
        failures.len()
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::objects;

    fn manifest(kind: &str, name: &str, spec: Value) -> Manifest {
        let metadata = json!({ "name": name, "namespace": "kube-system" });
        let body = json!({ "kind": kind, "metadata": metadata, "spec": spec });
        let summary = objects::read_or_default(&body);
        Manifest {
            summary,
            body,
            is_extra: false,
        }
    }

    fn config_maps(names: &[&str]) -> Vec<Manifest> {
        let config_map = |name: &&str| manifest("ConfigMap", name, json!({}));
        names.iter().map(config_map).collect()
    }

    /// Runs the rounds, and returns the names that were sent and the error, if any. `answer` gets
    /// each name and those sent before it.
    fn send(
        manifests: Vec<Manifest>,
        timeout_seconds: u64,
        answer: impl Fn(&str, &[String]) -> Option<RetryError>,
    ) -> (String, String) {
        let mut sent = Vec::new();
        let result = run(
            manifests,
            Duration::from_secs(timeout_seconds),
            |manifest| {
                let name = &manifest.summary.metadata.name;
                let error = answer(name, &sent);
                sent.push(name.clone());
                error.map_or(Ok(true), Err)
            },
        );
        let error = result.err().map(|error| format!("{error:#}"));
        (sent.join(" "), error.unwrap_or_default())
    }

    #[test]
    fn an_object_is_retried_after_a_later_one_that_it_needs() {
        for failure in [RetryError::transient, RetryError::Final] {
            let result = send(config_maps(&["pool", "network"]), 60, |name, sent| {
                (name == "pool" && sent.is_empty()).then(|| failure(anyhow!("no webhook")))
            });
            assert_eq!(result, ("pool network pool".into(), String::new()));
        }
    }

    #[test]
    fn every_failure_is_reported_at_the_deadline_or_when_no_retry_can_help() {
        for (failure, timeout_seconds, expected) in [
            (RetryError::transient as fn(_) -> _, 0, "a b c"),
            (RetryError::Final, 600, "a b c a c"),
        ] {
            let (sent, error) = send(config_maps(&["a", "b", "c"]), timeout_seconds, |name, _| {
                (name != "b").then(|| failure(anyhow!("{name} is wrong")))
            });
            assert_eq!(sent, expected);
            for part in [
                "2 of 3",
                "ConfigMap a: a is wrong",
                "ConfigMap c: c is wrong",
            ] {
                assert!(error.contains(part), "{error}");
            }
        }
    }

    #[test]
    fn pods_are_not_restarted_before_their_config_is_there() {
        let volumes = json!([{ "configMap": { "name": "config" } }]);
        let spec = json!({ "template": { "spec": { "volumes": volumes } } });
        let mut manifests = config_maps(&["config"]);
        manifests.push(manifest("DaemonSet", "flannel", spec));
        let (sent, _) = send(manifests, 60, |_, sent| {
            sent.is_empty()
                .then(|| RetryError::transient(anyhow!("timeout")))
        });
        assert_eq!(sent, "config config flannel");
    }

    #[test]
    fn a_retry_does_not_undo_a_later_manifest_for_the_same_object() {
        let result = send(config_maps(&["coredns", "coredns"]), 60, |_, sent| {
            sent.is_empty()
                .then(|| RetryError::transient(anyhow!("timeout")))
        });
        assert_eq!(result, ("coredns coredns".into(), String::new()));
    }
}
