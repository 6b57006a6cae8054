//! Metrics in Prometheus's text format. Every label is a DNS name or a fixed word, so none needs
//! escaping.

use anyhow::Result;

use glowplug_base::pki::validity::Validity;
use glowplug_base::text;

use crate::overview::{self, Row, State};
use crate::shared::Server;
use crate::store::problems::{self, ProblemKind};
use crate::store::secrets::{self, CaName};
use crate::store::{Db, certificates, upstream_cas};

type Samples = Vec<(String, i64)>;

fn authorities(db: &Db) -> Result<Samples> {
    let mut samples = Vec::new();
    for name in [CaName::Cluster, CaName::Etcd, CaName::Server] {
        let bundle = upstream_cas::get(db, name)?.or(secrets::get(db, &name.certificate_file())?);
        let validities = Validity::in_pem(bundle.unwrap_or_default().as_bytes());
        let end = validities.iter().map(|validity| validity.not_after).min();
        samples.extend(end.map(|end| (format!("{{ca=\"{name}\"}}"), end)));
    }
    Ok(samples)
}

pub fn text(server: &Server, db: &Db) -> Result<String> {
    let rows = overview::rows(db, &server.store.folder, text::unix_now())?;
    let count = |is_counted: &dyn Fn(&Row) -> bool| {
        rows.iter().filter(|row| is_counted(row)).count() as i64
    };
    let states = State::ALL.map(|state| {
        (
            format!("{{state=\"{}\"}}", state.name()),
            count(&|row| row.state == state),
        )
    });
    let per_machine = |value: fn(&Row) -> Option<i64>| -> Samples {
        let listed = rows
            .iter()
            .filter(|row| !matches!(row.state, State::Unknown | State::Retired));
        listed
            .filter_map(|row| Some((format!("{{machine=\"{}\"}}", row.name), value(row)?)))
            .collect()
    };
    let single = |value: i64| vec![(String::new(), value)];
    let is_file_good = problems::get(db, ProblemKind::Cluster)?.is_none();
    let families = [
        ("machines", "Machines in each state", states.into()),
        (
            "machines_needing_attention",
            "Machines that wait for an operator",
            single(count(&|row| row.needs_attention)),
        ),
        (
            "machine_last_heard_timestamp_seconds",
            "When the server last heard from a machine",
            per_machine(|row| row.heard_at),
        ),
        (
            "certificate_expiry_timestamp_seconds",
            "When the first of a machine's certificates expires",
            per_machine(|row| row.expires_at),
        ),
        (
            "ca_expiry_timestamp_seconds",
            "When a CA expires",
            authorities(db)?,
        ),
        (
            "signatures_total",
            "Certificates signed",
            single(certificates::count(db)?),
        ),
        (
            "cluster_file_ok",
            "Whether the last edit of the cluster file was loaded",
            single(is_file_good.into()),
        ),
        (
            "assets_ok",
            "Whether the asset cache is complete",
            single(server.assets.is_complete().into()),
        ),
        (
            "state_ok",
            "Whether the state can be written",
            single((!server.store.is_failing()).into()),
        ),
    ];
    let mut text = String::new();
    for (name, help, samples) in families {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let name = format!("glowplug_server_{name}");
        text += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
        text.extend(
            samples
                .iter()
                .map(|(labels, value)| format!("{name}{labels} {value}\n")),
        );
    }
    Ok(text)
}
