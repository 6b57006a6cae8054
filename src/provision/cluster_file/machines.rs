//! A cluster file's controllers and workers.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::ensure;
use serde_json::{Map, Value};

use super::flow_lists::TightCommas;
use super::provisioning::Provisioning;
use super::served::{Admission, Served};
use super::snippets::{Snippets, Translate};
use super::typhoon::WorkerLists;
use crate::ignition::load::ReadBy;
use crate::kube::etcd::Member;
use crate::kube::names::Mac;
use crate::node::settings::{self, controller, network};
use crate::yaml::{Field, Fields};

const SNIPPET_KEYS: [&str; 2] = ["snippets", "install_snippets"];

pub struct Machine {
    pub member: Member,
    pub mac: Mac,
    pub node_ips: Vec<IpAddr>,
    pub is_controller: bool,
    /// Only glowplug-server heeds it.
    pub admission: Admission,
    pub line: u64,
    pub provisioning: Provisioning,
    /// Its own labels, taints and address, as they were written.
    pub settings: Map<String, Value>,
}

/// The controllers, then the workers.
pub fn read(
    fields: &mut Fields<'_>,
    defaults: &Provisioning,
    served: Option<&Served>,
    translate: &Translate<'_>,
    commas: &TightCommas<'_>,
) -> Vec<Machine> {
    let mut worker_lists = WorkerLists::read(fields);
    // In the order of the keys.
    let translate = [ReadBy::Ignition, ReadBy::Glowplug]
        .map(|read_by| move |field: &Field<'_>| translate(field, read_by));
    let mut snippets =
        [0, 1].map(|index| Snippets::read(fields.get(SNIPPET_KEYS[index]), &translate[index]));
    let (mut machines, mut seen) = (Vec::new(), HashSet::new());
    for (key, is_controller) in [("controllers", true), ("workers", false)] {
        let mut read = |fields: &mut Fields<'_>| {
            let member = controller::member(fields, &mut seen);
            let mac = mac(fields, &mut seen);
            let mut provisioning = defaults.overridden(fields, commas);
            let name = member.as_ref().map_or("", |member| &member.name);
            let os = &mut provisioning.os;
            [os.snippets, os.install_snippets] = [0, 1].map(|index| {
                snippets[index].take(name, fields.get(SNIPPET_KEYS[index]), &translate[index])
            });
            fields.whole.check(os.provisioner.check(os));
            settings::labels_and_taints(fields);
            let node_ips = network::addresses(fields);
            let mut settings = fields.as_written(&["node_labels", "node_taints", "node_ip"]);
            if !is_controller {
                worker_lists.move_into(name, &mut settings);
            }
            let admission = served.map(|served| Admission::read(fields, served.admission));
            if let Some((Admission::Tpm(digest), field)) =
                admission.as_ref().zip(fields.get("tpm_ek_sha256"))
                && !digest.is_empty()
                && !seen.insert(("tpm", digest.clone()))
            {
                field.reject("this is repeated; each machine has a TPM of its own");
            }
            Some(Machine {
                member: member?,
                mac: mac?,
                node_ips,
                is_controller,
                admission: admission.unwrap_or_default(),
                line: fields.whole.node.line,
                provisioning,
                settings,
            })
        };
        let items = fields.one_or_more(key);
        machines.extend(items.iter().filter_map(|item| item.fields(&mut read)));
    }
    snippets.iter().for_each(Snippets::reject_unclaimed);
    worker_lists.reject_unclaimed();
    machines
}

fn mac(fields: &mut Fields<'_>, seen: &mut HashSet<(&'static str, String)>) -> Option<Mac> {
    fields.require("mac")?.parse(|written| {
        let mac: Mac = written.parse()?;
        ensure!(
            seen.insert(("mac", mac.to_string())),
            "{mac} is repeated; each machine needs its own"
        );
        Ok(mac)
    })
}
