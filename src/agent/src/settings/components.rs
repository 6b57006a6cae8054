//! Checks that Kubernetes's components can work with the user's overrides: their feature gates, and
//! the kubelet's fields and flags.

use std::collections::HashSet;

use serde_json::Value;

use glowplug_base::text;
use glowplug_base::yaml::Field;
use glowplug_cluster::kube::flags::{self, COMPONENTS, ExtraArgs};
use glowplug_cluster::kube::kubelet::{self, Kubelet};
use glowplug_cluster::kube::kubelet_conflicts::{self, NodeContext, Override};
use glowplug_cluster::kube::{feature_gates, version::Version};

/// The number of gates is limited because each "did you mean" hint needs a slow search.
const MAX_CHECKED_GATES: usize = 500;

/// The kubelet's files on a node, which are empty if the node is new.
///
/// An override that cannot work is only a warning while the kubelet already has it, because the
/// node must still be able to boot and to renew its certificates.
#[derive(Default)]
pub struct InstalledKubelet {
    pub config: Value,
    pub environment: String,
    /// The recorded version of Kubernetes.
    pub version: Option<String>,
}

impl InstalledKubelet {
    fn has_flag(&self, name: &str, values: &[String]) -> bool {
        let (prefix, (_, words)) = (
            format!("--{name}="),
            kubelet::split_environment(&self.environment),
        );
        let installed = words.iter().filter_map(|word| word.strip_prefix(&prefix));
        !self.environment.is_empty() && installed.eq(values)
    }
}

pub struct ComponentCheck<'a> {
    /// The whole map of settings.
    pub settings: &'a Field<'a>,
    pub kubelet: &'a Kubelet,
    pub extra_args: &'a ExtraArgs,
    pub node: NodeContext<'a>,
    pub kubernetes_version: &'a str,
    pub installed: &'a InstalledKubelet,
}

impl<'a> ComponentCheck<'a> {
    pub fn run(&self) {
        self.check_kubelet_conflicts();
        if let Ok(version) = self.kubernetes_version.parse() {
            self.check_kubelet_gates(version);
            self.check_gate_flags(version);
        }
    }

    /// Returns the field at `path`, or as much of that path as exists.
    fn nearest(&self, path: &[&str]) -> Field<'a> {
        let step = |field: Field<'a>, key: &&str| field.get(key).ok_or(field);
        let (Ok(field) | Err(field)) = path.iter().try_fold(self.settings.clone(), step);
        field
    }

    /// Whether the kubelet keeps its version, so that what it runs with now still works.
    fn keeps_version(&self) -> bool {
        self.installed.version.as_deref() == Some(self.kubernetes_version)
    }

    fn has_installed_flag(&self, name: &str) -> bool {
        let values = self.kubelet.extra_args.get(name);
        values.is_some_and(|values| self.installed.has_flag(name, values))
    }

    fn check_kubelet_conflicts(&self) {
        let (config, installed) = (
            self.kubelet.config(self.node.enrolment, None),
            &self.installed.config,
        );
        let is_new_version = self.installed.version.is_some() && !self.keeps_version();
        for conflict in kubelet_conflicts::find(self.kubelet, &self.node) {
            let (field, is_installed) = match conflict.source {
                Override::Field(pointer) => (
                    self.nearest(&["kubelet_config"]),
                    installed.is_object() && installed.pointer(pointer) == config.pointer(pointer),
                ),
                Override::Flag(name) => (
                    self.nearest(&["extra_args", "kubelet"]),
                    self.has_installed_flag(name),
                ),
            };
            let is_refused = conflict.is_certain && (is_new_version || !is_installed);
            report(&field, &conflict.message, is_refused);
        }
    }

    fn check_kubelet_gates(&self, version: Version) {
        let overrides = self.settings.get("kubelet_config");
        let maps = [
            overrides.and_then(|overrides| overrides.get("featureGates")),
            self.settings.get("feature_gates"),
        ];
        let maps = maps.into_iter().flatten().filter(Field::is_map);
        let mut seen = HashSet::new();
        for (name, field) in maps
            .flat_map(|map| map.entries())
            .filter(|(name, _)| seen.insert(*name))
            .take(MAX_CHECKED_GATES)
        {
            let Some(is_on) = field.node.to_json_texts().as_str().and_then(text::boolean) else {
                continue;
            };
            let is_installed =
                self.keeps_version() && self.installed.config["featureGates"][name] == is_on;
            let may_refuse = self.node.version.is_some() && !is_installed;
            check_gate(&field, version, (name, is_on), may_refuse);
        }
    }

    /// Checks `--feature-gates` in `extra_args`. etcd has gates of its own.
    fn check_gate_flags(&self, version: Version) {
        const FLAG: &str = "feature-gates";
        for component in COMPONENTS {
            let may_refuse = match component {
                "kubelet" => {
                    let is_installed = self.keeps_version() && self.has_installed_flag(FLAG);
                    self.node.version.is_some() && !is_installed
                }
                _ if component == "etcd" || !self.node.is_controller => continue,
                // The user's own image may be of any version.
                _ => (self.settings.get("container_images"))
                    .is_none_or(|images| images.get(component).is_none()),
            };
            let field = self.nearest(&["extra_args", component]);
            let lists = self
                .extra_args
                .of(component)
                .get(FLAG)
                .into_iter()
                .flatten();
            let items = lists.flat_map(|list| list.split(','));
            for item in items
                .filter(|item| !item.is_empty())
                .take(MAX_CHECKED_GATES)
            {
                match gate_in_flag(item) {
                    Some(gate) => check_gate(&field, version, gate, may_refuse),
                    None => field.reject(format_args!(
                        "{FLAG} has {:?}; write NAME=true or NAME=false",
                        text::excerpt(item)
                    )),
                }
            }
        }
    }
}

/// Parses one item of `--feature-gates`. The control plane also accepts the prefix `kube:`.
fn gate_in_flag(item: &str) -> Option<(&str, bool)> {
    let (name, value) = item.split_once('=')?;
    let name = name.trim().trim_start_matches("kube:");
    Some((name, flags::boolean(value.trim())?))
}

fn check_gate(field: &Field<'_>, version: Version, (name, is_on): (&str, bool), may_refuse: bool) {
    if let Some(problem) = feature_gates::check(version, name, is_on) {
        report(field, &problem.message, problem.is_certain && may_refuse);
    }
}

fn report(field: &Field<'_>, message: &str, is_refused: bool) {
    match is_refused {
        true => field.reject(message),
        false => (field.warnings()).add(format_args!("line {}: {message}", field.node.line)),
    }
}
