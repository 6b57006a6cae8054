//! Imports a running Typhoon cluster from Terraform's state. `run` reads and checks the whole
//! state, and then writes a cluster file and the server's state. No machine is contacted or
//! changed.

mod keys;
mod layout;
mod machines;
mod plane;
mod state;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Map;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::warnings::{self, Warnings};
use glowplug_base::{text, yaml};
use glowplug_cluster::etcd_copy::EtcdEvent;
use glowplug_cluster::lifecycle::Event;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{self, Cluster, ReadOptions};
use glowplug_provision::machine;

use super::fleet::Fleet;
use super::store::events::{self, NO_MACHINE};
use super::store::{self, Folder, cluster_facts, secrets, versions};
use state::State;

const MAX_STATE_BYTES: u64 = 128 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// terraform.tfstate, or the output of terraform show -json
    #[arg(value_name = "STATE.json")]
    terraform_state: PathBuf,
    /// The cluster file to write
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// The module of the cluster to import, if the state has several clusters
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
    /// The name or address by which machines reach this server [default: Matchbox's]
    #[arg(long, value_name = "HOST")]
    server_address: Option<String>,
}

pub struct Imported {
    pub name: String,
    pub machines: usize,
    /// What was not carried over, or must be checked.
    pub notes: Vec<String>,
}

struct ImportPlan {
    text: String,
    cluster: Cluster,
    items: Vec<(String, String)>,
    /// The keys whose values the state did not have.
    assumed: Vec<&'static str>,
    notes: Vec<String>,
}

pub fn run(folder: &Folder, options: &Options) -> Result<Imported, Failure> {
    let check = || {
        let (source, output) = (&options.terraform_state, &options.output);
        let bytes = files::read(source, MAX_STATE_BYTES)?;
        let plan = plan(&bytes, options).with_context(|| source.display().to_string())?;
        ensure!(
            output.symlink_metadata().is_err(),
            "{} exists, and is never replaced; name another file",
            output.display()
        );
        ensure!(
            !folder.database().exists() || !store::holds_cluster(&folder.open()?)?,
            "{} holds a state already; import into an empty folder, which --state names",
            folder.0.display()
        );
        let draft = TemporaryFile::with_contents(output, plan.text.as_bytes(), 0o644, None)?;
        Ok((plan, draft, folder.claim()?))
    };
    let (plan, draft, _claim) = check().map_err(Refused)?;
    let imported = Imported {
        name: plan.cluster.name.clone(),
        machines: plan.cluster.machines.len(),
        notes: plan.notes,
    };
    let store = || {
        store::transact(&mut folder.create()?, |db| {
            for (name, pem) in &plan.items {
                secrets::set(db, name, pem)?;
            }
            let assumed = plan.assumed.iter().map(|&key| key.to_owned()).collect();
            cluster_facts::change(db, |facts| facts.assumed_by_import = Some(assumed))?;
            versions::adopt(db, Some(plan.cluster.node.baseline.clone()))?;
            let now = text::unix_now();
            Fleet::reload(db, folder, plan.cluster, &Default::default(), now)?;
            for record in store::machines::every(db)? {
                store::machines::apply(db, record.id, Event::Imported, now)?;
                if record.listing.is_controller {
                    store::machines::apply_to_etcd(db, record.id, EtcdEvent::Reported(true))?;
                }
            }
            events::command(db, NO_MACHINE, "import")?;
            // The cluster file can safely be published before the commit, because a server refuses
            // that file without its state.
            draft.publish()
        })
    };
    store().map(|()| imported).map_err(Failed)
}

fn plan(bytes: &[u8], options: &Options) -> Result<ImportPlan> {
    let (state, mut notes) = (State::parse(text::decode(bytes)?)?, Vec::new());
    let module = keys::module(&state, options.module.as_deref())?;
    let (name, mut machines) = machines::read(&state, state::parent_module(module), &mut notes)?;
    let keys = keys::read(&state, module)?;
    let controllers = machines.iter().filter(|machine| machine.is_controller);
    let domains: BTreeSet<_> = controllers.map(|machine| machine.domain.clone()).collect();
    ensure!(
        domains == keys.etcd_names,
        "etcd's certificate is for {}, and the controllers are {}, so the state is incomplete; use one from after a complete terraform apply",
        text::first_few(&Vec::from_iter(keys.etcd_names.clone())),
        text::first_few(&Vec::from_iter(domains))
    );
    let host = options.server_address.clone().or(machines[0].host.clone());
    let host = host.context("it does not say where Matchbox is; give --server-address")?;
    let mut file = Map::new();
    file.insert("cluster_name".into(), name.into());
    file.insert("server_address".into(), host.into());
    let (settings, assumed) = plane::settings(&state, &keys, &machines[0], &mut notes)?;
    file.extend(settings);

    let folder = files::folder_of(&options.output);
    let reading = ReadOptions {
        by: ServedBy::USUAL_SERVER,
        recorded: None,
        includes: &cluster_file::OnDisk,
    };
    let translate = |text: &str| cluster_file::check_snippet(text, folder, &reading).ok();
    layout::drop_invalid(&mut machines, translate, &mut notes);
    layout::add(&mut file, &mut machines);
    notes.extend([
        "the network add-on, CoreDNS and kube-proxy are left as they are; no rollout upgrades them until you set networking and remove components".to_owned(),
        "Docker is not enabled on a reinstalled machine, and the kubelet and etcd run outside containers".to_owned(),
        format!("Typhoon's CAs expire on {:.10}; run glowplug-server reissue before then", text::date(keys.end)),
    ]);
    let heading = notes
        .iter()
        .map(|note| format!("# - {}\n", text::shorten(note, 600)));
    let heading: String = heading.collect();
    let body = yaml::render_for_people(&file.into())?;
    let text =
        format!("# Imported from Typhoon. Not carried over, or to be checked:\n{heading}{body}");
    let check = || {
        let cluster = Cluster::parse(text.as_bytes(), folder, &reading)?;
        warnings::log(&cluster.warnings);
        Warnings::logged(|warnings| machine::check(&cluster, warnings)).map(|_| cluster)
    };
    Ok(ImportPlan {
        cluster: check().context("the cluster file made from it would be refused")?,
        text,
        items: keys.items,
        assumed,
        notes,
    })
}
