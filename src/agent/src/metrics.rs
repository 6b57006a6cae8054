//! Writes metrics for the textfile collector of Prometheus's node exporter. The role and the
//! eviction threshold keep the file names that the cfssl scripts used, because a series must not
//! appear in two files.

use anyhow::Result;
use serde_json::Value;

use glowplug_base::pki::pins::Trust;
use glowplug_base::sys::{files, memory};
use glowplug_base::text;
use glowplug_cluster::kube::quantity;

use super::desired::Desired;
use super::file::File;
use super::objects::{self, KubeletConfig};
use super::root::Root;
use super::settings::NodeSettings;
use super::status;

const FOLDER: &str = "/etc/prom-text-collectors";

/// Writes the metrics after a successful run, if the collector's folder exists.
pub fn write(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    trusts: &[Trust],
    root: &Root,
) -> Result<()> {
    let folder = root.path(FOLDER)?;
    if !folder.is_dir() {
        return Ok(());
    }
    files::remove_abandoned_temporary_files(&folder);
    let expiries = expiries(status::certificates(settings, desired, trusts, root));
    // As in the cfssl scripts, this series has no labels, so that alerts can compare it with the
    // node exporter's series.
    let threshold = eviction_threshold(&desired.kubelet_config).map(|bytes| (String::new(), bytes));
    let glowplug_gauges = [
        gauge(
            "glowplug_certificate_expiry_timestamp_seconds",
            "When a certificate expires.",
            expiries,
        ),
        gauge(
            "glowplug_last_success_timestamp_seconds",
            "When glowplug node last succeeded.",
            [(String::new(), text::unix_now())],
        ),
    ];
    let files = [
        ("glowplug", glowplug_gauges.concat()),
        (
            "machine_role",
            gauge(
                "machine_role",
                "The node's role.",
                [(format!("{{role=\"{}\"}}", settings.role()), 1)],
            ),
        ),
        (
            "node_eviction_threshold",
            gauge(
                "node_eviction_threshold",
                "Free bytes below which pods are evicted.",
                threshold,
            ),
        ),
    ];
    let mut files =
        Vec::from(files.map(|(name, text)| File::public(&format!("{FOLDER}/{name}.prom"), text)));
    files.retain(|file| !root.has(file));
    root.put(&files, root.draft(&files)?)
}

fn expiries(certificates: Vec<status::Certificate>) -> impl Iterator<Item = (String, i64)> {
    certificates.into_iter().filter_map(|certificate| {
        // The key label tells two CAs in one file apart.
        let key = certificate
            .key_sha256
            .map(|digest| format!(",key=\"{}\"", &digest[..16]))
            .unwrap_or_default();
        Some((
            format!("{{path=\"{}\"{key}}}", certificate.path),
            certificate.expiry?,
        ))
    })
}

/// Returns the higher of the hard and soft memory eviction thresholds, in bytes.
fn eviction_threshold(kubelet_config: &Value) -> Option<i64> {
    let config: KubeletConfig = objects::read_or_default(kubelet_config);
    [config.eviction_hard, config.eviction_soft]
        .into_iter()
        .filter_map(|thresholds| {
            let amount = thresholds.memory_available.as_deref()?;
            quantity::threshold(amount, memory::total().unwrap_or(0) as f64)
                .ok()
                .map(|bytes| bytes as i64)
        })
        .max()
}

fn gauge(name: &str, help: &str, series: impl IntoIterator<Item = (String, i64)>) -> String {
    let lines: String = series
        .into_iter()
        .map(|(labels, value)| format!("{name}{labels} {value}\n"))
        .collect();
    format!("# HELP {name} {help}\n# TYPE {name} gauge\n{lines}")
}
