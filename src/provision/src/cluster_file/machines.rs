//! Reads a cluster file's controllers and workers.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::ensure;
use serde_json::{Map, Value};

use glowplug_agent::settings::{self, controller, network};
use glowplug_base::mac::Mac;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::etcd::Member;
use glowplug_ignition::load::ReadBy;

use super::bmc::{self, Bmc};
use super::classes::{Classes, Layer};
use super::machine_settings::{MachineSettings, PendingSettings};
use super::provisioning::Provisioning;
use super::reading::Sources;
use super::served::{Admission, Served};
use super::snippets::Snippets;
use super::typhoon::WorkerLists;
use super::{exposure, inherited_arguments};

const SNIPPET_KEYS: [(&str, ReadBy); 2] = [
    ("snippets", ReadBy::Ignition),
    ("install_snippets", ReadBy::Glowplug),
];

#[derive(Clone)]
pub struct Machine {
    pub member: Member,
    pub mac: Mac,
    pub node_ips: Vec<IpAddr>,
    pub is_controller: bool,
    /// How the machine's key becomes trusted. Only glowplug-server uses this.
    pub admission: Admission,
    pub bmc: Option<Bmc>,
    pub line: u64,
    pub provisioning: Provisioning,
    /// The machine's labels, taints and node IP, as written in the file.
    pub settings: Map<String, Value>,
    /// The machine's other node settings, or `None` if they are the same as the cluster's.
    pub node: Option<Arc<MachineSettings>>,
}

/// Returns the controllers and then the workers, each with the index of its node settings in
/// `pending`.
pub fn read<'a>(
    fields: &mut Fields<'a>,
    defaults: &Provisioning,
    served: Option<&Served>,
    sources: &Sources<'_>,
    pending: &mut PendingSettings<'a>,
) -> Vec<(Machine, Option<usize>)> {
    let classes = Classes::read(fields);
    let cluster_bmc = served.and_then(|_| bmc::read(fields));
    let mut reader = Reader {
        snippets: SNIPPET_KEYS
            .map(|(key, read_by)| Snippets::read(key, read_by, fields.get(key), &classes.all)),
        worker_lists: WorkerLists::read(fields),
        classes,
        defaults,
        served,
        cluster_bmc,
        sources,
        pending,
        seen: HashSet::new(),
    };
    let [controllers, workers] = ["controllers", "workers"].map(|key| fields.one_or_more(key));
    let strictness: Vec<_> = (reader.classes.all.clone().iter())
        .map(|(_, class)| reader.check_class(class, !controllers.is_empty()))
        .collect();
    let roles = (controllers.iter().map(|item| (item, true)))
        .chain(workers.iter().map(|item| (item, false)));
    let machines = roles
        .filter_map(|(item, is_controller)| reader.machine(item, is_controller))
        .collect();
    for snippets in &reader.snippets {
        snippets.check_unused(defaults.has_strict_snippets, &strictness, sources);
    }
    reader.worker_lists.reject_unclaimed();
    machines
}

struct Reader<'a, 'r> {
    classes: Classes<'a>,
    snippets: [Snippets<'a>; 2],
    worker_lists: WorkerLists<'a>,
    defaults: &'r Provisioning,
    served: Option<&'r Served>,
    cluster_bmc: Option<Bmc>,
    sources: &'r Sources<'r>,
    pending: &'r mut PendingSettings<'a>,
    /// The key and value pairs seen so far that must be unique among machines.
    seen: HashSet<(&'static str, String)>,
}

impl<'a> Reader<'a, '_> {
    /// Checks a class, even if no machine uses it yet. Returns the class's `strict_snippets`.
    fn check_class(&mut self, layer: &Layer<'a>, has_controllers: bool) -> bool {
        let class = &layer.field;
        let merged = self.classes.merge(&[], layer, class.node);
        class.with_merged_node(&merged).fields(|fields| {
            if let Some(field) = fields.get("classes") {
                field.reject("a class takes no classes; list them all on the machine");
            }
            if self.served.is_some() {
                bmc::read(fields);
                fields.choice(
                    "admission",
                    glowplug_cluster::settings::choices("admission"),
                );
            }
            // A class that sets a version is checked as a worker, because only workers may run a
            // different version from the cluster's.
            let as_controller = has_controllers && !fields.has("kubernetes_version");
            let (provisioning, _) = self.settings(class, fields, as_controller);
            provisioning.has_strict_snippets
        })
    }

    /// Reads the settings that both a class and a machine can have, except the snippets.
    fn settings(
        &mut self,
        source: &Field<'a>,
        merged: &mut Fields<'_>,
        is_controller: bool,
    ) -> (Provisioning, Option<usize>) {
        if source.is_map() {
            exposure::refuse_secrets(source, self.sources.reading.by);
        }
        self.sources.commas.check_kernel_args(source);
        SNIPPET_KEYS.iter().for_each(|(key, _)| _ = merged.get(key));
        merged.get("replace");
        settings::labels_and_taints(merged);
        (
            self.defaults.overridden(merged, self.sources),
            self.pending
                .take(source, merged, is_controller, self.served),
        )
    }

    fn machine(
        &mut self,
        source: &Field<'a>,
        is_controller: bool,
    ) -> Option<(Machine, Option<usize>)> {
        let classes = self.classes.of(source);
        let mut written = source.node.clone();
        if !is_controller {
            self.worker_lists.move_into(&mut written);
        }
        let layer = Layer::read(source);
        let merged = self.classes.merge(&classes, &layer, &written);
        source.with_merged_node(&merged).fields(|fields| {
            fields.get("classes");
            let member = controller::member(fields, &mut self.seen);
            let mac = mac(fields, &mut self.seen);
            let (mut provisioning, node) = self.settings(source, fields, is_controller);
            let name = member.as_ref().map_or("", |member| &member.name);
            let (os, is_strict) = (&mut provisioning.os, provisioning.has_strict_snippets);
            [os.snippets, os.install_snippets] = self
                .snippets
                .each_mut()
                .map(|snippets| snippets.take(name, &layer, &classes, is_strict, self.sources));
            inherited_arguments::check(
                source,
                &self.defaults.kernel_args,
                &provisioning.kernel_args,
            );
            fields.whole.check(provisioning.check());
            mac.and_then(|mac| fields.whole.check(provisioning.resolve_network(mac)));
            for &port in &provisioning.other_ports {
                fields.whole.check(claim(port, &mut self.seen));
            }
            let node_ips = network::addresses(fields, "node_ip");
            let (admission, bmc) = (self.admission(fields), self.bmc(fields, &provisioning));
            let reported_mac = bmc.as_ref().and_then(|bmc| bmc.mac.as_ref()?.parse().ok());
            if let Some(port) = reported_mac
                && Some(port) != mac
                && !provisioning.other_ports.contains(&port)
            {
                fields.whole.check(claim(port, &mut self.seen));
            }
            let machine = Machine {
                settings: fields.as_written(&["node_labels", "node_taints", "node_ip"]),
                member: member?,
                mac: mac?,
                node_ips,
                is_controller,
                admission,
                bmc,
                line: source.node.line,
                provisioning,
                node: None,
            };
            Some((machine, node))
        })
    }

    fn bmc(&self, fields: &mut Fields<'_>, provisioning: &Provisioning) -> Option<Bmc> {
        let bmc = match self.served.is_some() && fields.has("bmc") {
            true => bmc::read(fields),
            false => self.cluster_bmc.clone(),
        }?;
        if bmc.boots_from_media && !provisioning.boots_glowplug() {
            (fields.whole)
                .reject("bmc: virtual media boots only glowplug's own installer; use boot: pxe");
        }
        Some(bmc)
    }

    fn admission(&mut self, fields: &mut Fields<'_>) -> Admission {
        let Some(served) = self.served else {
            return Admission::default();
        };
        let admission = Admission::read(fields, served.admission);
        if let (Admission::Tpm(digest), Some(field)) = (&admission, fields.get("tpm_ek_sha256"))
            && !digest.is_empty()
            && !self.seen.insert(("tpm", digest.clone()))
        {
            field.reject("this is repeated; each machine has a TPM of its own");
        }
        admission
    }
}

fn mac(fields: &mut Fields<'_>, seen: &mut HashSet<(&'static str, String)>) -> Option<Mac> {
    (fields.require("mac")?).parse(|written| claim(written.parse()?, seen))
}

fn claim(mac: Mac, seen: &mut HashSet<(&'static str, String)>) -> anyhow::Result<Mac> {
    ensure!(
        seen.insert(("mac", mac.to_string())),
        "{mac} is repeated; each machine needs its own"
    );
    Ok(mac)
}
