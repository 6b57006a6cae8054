//! Generates every file that a cluster file renders to: Matchbox's data and the control plane's
//! assets.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use glowplug_agent::settings::manifests::Manifest;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml;
use glowplug_cluster::kube::control_plane::ControlPlane;
use glowplug_cluster::kube::{api_server, manifests, static_pods};

use super::cluster_file::Cluster;
use super::machine;
use super::matchbox::{self, Rendered};

/// Returns the control plane, if the cluster file describes one.
fn control_plane(cluster: &Cluster) -> Option<&ControlPlane> {
    cluster
        .node
        .controller
        .as_ref()
        .map(|controller| &controller.plane)
        .filter(|plane| !plane.etcd_servers.is_empty())
}

/// Returns all the files, in the order in which they must be written.
pub fn files(cluster: &Cluster, proxy_name: &str) -> Result<Vec<Rendered>> {
    let machine_files = Warnings::logged(|warnings| {
        machine::all(cluster, warnings, |machine, stages| {
            matchbox::files(cluster, machine, stages)
        })
    })?;
    let mut files: Vec<_> = machine_files.into_iter().flatten().collect();
    if let Some(plane) = control_plane(cluster) {
        for pod in static_pods::all(plane, None, plane.wants_aggregation().then_some(proxy_name)) {
            files.push((
                format!("assets/static-manifests/{}.yaml", pod.name),
                yaml::render(&pod.manifest)?,
            ));
        }
        for (name, contents) in api_server::public_files(plane) {
            let text = contents.as_ref().map(yaml::render).transpose()?;
            files.extend(text.map(|text| (format!("assets/apiserver/{name}"), text)));
        }
        let extras = cluster
            .node
            .controller
            .iter()
            .flat_map(|controller| &controller.extra_manifests);
        for (index, manifest) in extras.enumerate() {
            if let Manifest::Text(text) = manifest {
                files.push((
                    format!("assets/manifests/{}", manifests::extra_name(index)),
                    text.clone(),
                ));
            }
        }
        files.extend(
            manifests::files(plane)?
                .into_iter()
                .filter_map(|(name, text)| Some((format!("assets/manifests/{name}"), text?))),
        );
    }
    let mut paths = HashSet::new();
    for (path, _) in &files {
        ensure!(
            paths.insert(path),
            "cluster_name and the machines' names lead to {path} twice; change one of them"
        );
        ensure!(
            path.len() < 240,
            "cluster_name and a machine's name are too long for the file {path}"
        );
    }
    Ok(files)
}
