//! Writes the text of a first cluster file. Every value in it has been parsed, and is quoted unless it
//! is an address.

use std::collections::HashMap;

use serde_json::json;

use glowplug_base::mac::Mac;
use glowplug_cluster::kube::defaults::Defaults;

use super::Discovery;
use super::sheet::{Address, Row};

pub const BMC_SECRET: &str = "bmc";

const HEAD: &str = "\
# Fill in the blanks below, and then run: glowplug-server check cluster.yaml

# The cluster's name, such as mercury. It cannot change later.
cluster_name:
# The address of the host that runs glowplug-server, as the machines reach it. A name needs DNS.
server_address:

# The server downloads the operating system and Kubernetes once, for all machines.
cached_install: true
# Name a Flatcar release here, such as 4459.2.1, to keep the machines on it.
# os_version: current
# Nobody can log in to the machines without this.
# ssh_authorized_key: ssh-ed25519 AAAA...
# A machine with several disks needs this. The installer prints a selector for each disk.
# install_disk: transport=nvme,smallest
";

const BMC: &str = "
# Once the server runs, store the BMCs' login with: glowplug-server secret set bmc <<< USER:PASSWORD
# Then start the machines with: glowplug-server power --all on
";

const NETWORK: &str = "
# The machines with a fixed address need no DHCP, and find the controllers without DNS.
write_hosts: true
# To reach other networks, or to pull images, they need these:
# network: {gateways: 192.0.2.1, name_servers: [192.0.2.53]}
";

pub fn cluster_file(rows: &[Row], discoveries: &[Option<Discovery>]) -> String {
    let mut text = HEAD.to_owned();
    let baseline = Defaults::NEWEST.baseline();
    text += &format!(
        "# These pin the versions of Kubernetes, etcd and the add-ons.\ndefaults: {}\nkubernetes_version: {}\n",
        baseline.defaults.name(),
        baseline.kubernetes_version
    );
    let is_fixed = |row: &Row| matches!(row.address, Some(Address::Fixed(_)));
    if rows.iter().any(is_fixed) {
        text += NETWORK;
    }
    if rows.iter().any(|row| row.bmc.is_some()) {
        text += &format!("{BMC}bmc: {{secret: {BMC_SECRET}}}\n");
    }
    let has_roles = rows.iter().any(|row| row.is_controller == Some(true));
    let mut unassigned_controllers = if has_roles {
        0
    } else if rows.len() < 4 {
        1
    } else {
        3
    };
    let mut domain_counts = HashMap::new();
    for row in rows {
        *domain_counts.entry(&row.domain).or_insert(0) += 1;
    }
    let [mut controllers, mut workers] = [String::new(), String::new()];
    for (row, discovery) in rows.iter().zip(discoveries) {
        let is_controller = row.is_controller.unwrap_or(unassigned_controllers > 0);
        unassigned_controllers -= i32::from(is_controller);
        // A domain that several rows share, or one such as example.com, is the one that the name is in.
        let labels = Vec::from_iter(row.domain.split('.'));
        let is_parent =
            domain_counts[&row.domain] > 1 || (labels.len() == 2 && labels[0] != row.name);
        let domain = match is_parent {
            true => format!("{}.{}", row.name, row.domain),
            false => row.domain.clone(),
        };
        *(if is_controller {
            &mut controllers
        } else {
            &mut workers
        }) += &entry(row, &domain, discovery.as_ref());
    }
    if controllers.is_empty() {
        text += "\n# The sheet has no controller. Give the address of the cluster that the workers join.\nmaster_address:\n";
    } else {
        let note = if has_roles {
            ""
        } else {
            "# The sheet names no controller, so the first rows were chosen.\n"
        };
        text += &format!("\n{note}controllers:\n{controllers}");
    }
    if !workers.is_empty() {
        text += &format!("\nworkers:\n{workers}");
    }
    text
}

fn entry(row: &Row, domain: &str, discovery: Option<&Discovery>) -> String {
    let quoted = |macs: &[Mac]| Vec::from_iter(macs.iter().map(|mac| format!("\"{mac}\"")));
    let macs = quoted(discovery.map_or(row.mac.as_slice(), |discovery| &discovery.macs));
    let mac = match macs.split_first() {
        None => " # Its BMC could not give it. Fill it in.".to_owned(),
        Some((first, [])) => format!(" {first}"),
        Some((first, others)) => format!(" {first} # Its BMC also reports {}", others.join(", ")),
    };
    let mut text = format!(
        "  - name: {}\n    mac:{mac}\n    domain: {}\n",
        json!(row.name),
        json!(domain)
    );
    match (&row.address, row.gateway) {
        (None, _) => {}
        (Some(Address::Reserved(address)), _) => {
            text += &format!("    node_ip: \"{address}\" # Reserve it in DHCP\n");
        }
        (Some(Address::Fixed(address)), gateway) => {
            let gateway = gateway.map(|gateway| format!(", gateways: \"{gateway}\""));
            text += &format!(
                "    network: {{addresses: \"{address}\"{}}}\n",
                gateway.unwrap_or_default()
            );
        }
    }
    if let Some(address) = &row.bmc {
        let boot = matches!(row.address, Some(Address::Fixed(_))).then_some(", boot: media");
        let pin = discovery.map(|discovery| format!(", sha256: \"{}\"", discovery.sha256));
        let address = json!(address.as_str().trim_end_matches('/'));
        text += &format!(
            "    bmc: {{address: {address}{}{}}}\n",
            boot.unwrap_or_default(),
            pin.unwrap_or_default()
        );
    }
    text
}

/// Returns an entry for `workers`, for a machine that has booted without being listed.
pub fn unknown_entry(mac: &str, note: &str) -> String {
    let name = format!("node-{}", mac.replace(':', ""));
    // YAML could take some letters outside ASCII for the end of the comment.
    let note = glowplug_base::text::excerpt(note).replace(|letter: char| !letter.is_ascii(), "?");
    format!("  - {{name: {name}, mac: \"{mac}\", domain: {name}}} # {note}\n")
}
