//! Every migration of stored data. The rest of the crate reads only the newest schema.

use anyhow::{Result, ensure};

use glowplug_provision::machine::SNIPPETS_AT_INSTALL;

use super::status_record::{DesiredConfig, IGNITION, StatusRecord};
use super::{Db, copy_in_memory, transact};

/// "glow" in ASCII, which marks a database as this program's.
const APPLICATION_ID: i32 = 0x676c_6f77;

/// A database's version is the number of these scripts that it has run. Never change the
/// statements of a script: add a new script at the end.
const MIGRATIONS: [&str; 8] = [
    include_str!("1_schema.sql"),
    include_str!("2_rollouts.sql"),
    include_str!("3_imports.sql"),
    include_str!("4_lifecycle.sql"),
    include_str!("5_typed_tables.sql"),
    include_str!("6_waves.sql"),
    include_str!("7_power.sql"),
    include_str!("8_rotation.sql"),
];

pub const NEWEST_VERSION: usize = MIGRATIONS.len();

/// Returns 0 for an empty database. Fails for a database of another program or a newer release.
pub fn version_of(db: &Db) -> Result<usize> {
    let number = |name: &str| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let (version, is_empty) = (number("user_version")?, number("schema_version")? == 0);
    ensure!(
        is_empty || number("application_id")? == APPLICATION_ID,
        "it is not a database of glowplug-server"
    );
    ensure!(
        (0..=NEWEST_VERSION as i32).contains(&version),
        "its schema version {version} is newer than this glowplug-server's, {NEWEST_VERSION}; use the newer program"
    );
    Ok(version as usize)
}

/// Runs the scripts that a database of this version lacks. Call this inside a transaction.
pub fn run_scripts(db: &Db, version: usize) -> Result<()> {
    Ok(db.execute_batch(&MIGRATIONS[version..].concat())?)
}

/// Brings a database of this version to the newest, in one transaction.
pub fn migrate(db: &mut Db, version: usize) -> Result<()> {
    if version == NEWEST_VERSION {
        return Ok(());
    }
    transact(db, |db| {
        run_scripts(db, version)?;
        db.pragma_update(None, "application_id", APPLICATION_ID)?;
        Ok(db.pragma_update(None, "user_version", NEWEST_VERSION as u32)?)
    })
}

/// Reads a database of any version through the newest schema. It writes nothing to `db`, so it
/// works on a read-only backup, on a full disk, and beside an older server that is running.
pub fn read_migrated<T>(db: &Db, read: impl FnOnce(&Db) -> Result<T>) -> Result<T> {
    let version = version_of(db)?;
    if version == NEWEST_VERSION {
        return read(db);
    }
    let mut copy = copy_in_memory(db)?;
    migrate(&mut copy, version)?;
    read(&copy)
}

/// Completes a status record of schema 3 when the cluster file is first loaded. `earlier` is the
/// desired config that the record had until then.
///
/// Schema 3 stored no names, and computed these digests of the setup differently or not at all. SQL
/// cannot fill them in, because they come from the cluster file.
pub fn complete_status_of_schema_3(status: &mut StatusRecord, earlier: &DesiredConfig, now: i64) {
    if earlier.names.is_some() {
        return;
    }
    status.assign_desired_names(now);
    let installed = status.installed_with.get_or_insert_default();
    for key in [
        "architecture",
        "network",
        "networking",
        "os_channel",
        "os_stream",
        "proxy",
    ] {
        if installed.get(key) == earlier.setup.get(key) {
            installed.remove(key);
            let digest = status.wanted.setup.get(key).cloned();
            installed.extend(digest.map(|digest| (key.to_owned(), digest)));
        }
    }
    // A node compares its SSH keys with its own files, so the config may differ in those.
    let config_inputs = ["os", "snippets", "proxy", "trusted_cas", "networking"];
    for (key, inputs) in [
        (SNIPPETS_AT_INSTALL, &["snippets"][..]),
        (IGNITION, &config_inputs),
    ] {
        let wanted = &status.wanted.setup;
        if inputs
            .iter()
            .all(|&input| installed.get(input) == wanted.get(input))
        {
            installed.extend(
                wanted
                    .get(key)
                    .map(|digest| (key.to_owned(), digest.clone())),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::cluster_facts::{self, ClusterFacts};
    use crate::store::problems::{self, ProblemKind};
    use crate::store::secrets::{self, CaName};
    use crate::store::{last_load, query_all, server_addresses, upstream_cas};

    fn database_of_version_4(vault: &[(&str, &str)]) -> Db {
        let db = Db::open_in_memory().unwrap();
        db.execute_batch(&MIGRATIONS[..4].concat()).unwrap();
        db.pragma_update(None, "application_id", APPLICATION_ID)
            .unwrap();
        db.pragma_update(None, "user_version", 4).unwrap();
        for (name, value) in vault {
            db.execute("INSERT INTO vault VALUES (?, ?)", [name, value])
                .unwrap();
        }
        db
    }

    fn texts(db: &Db, sql: &str) -> Vec<String> {
        query_all(db, sql, [], |row| row.get(0)).unwrap()
    }

    #[test]
    fn every_value_of_the_vault_reaches_its_table() {
        let mut db = database_of_version_4(&[
            ("ca.pem", "certificate"),
            ("ca-key.pem", "key"),
            ("encryption.key", "secret"),
            ("upstream-etcd-ca.pem", "bundle"),
            ("cluster-name", "mercury"),
            ("api-url", "https://api:6443"),
            ("upstreams", "{}"),
            ("imported", "pod_cidr, service_cidr"),
            ("etcd-shares-ca", "yes"),
            ("secrets-sent", "yes"),
            ("had-etcd", "yes"),
            ("restored", "yes"),
            ("adopted", "yes"),
            ("server-names", "192.0.2.1\nboot.example.com"),
            ("on-arm64", "52:54:00:00:00:01\n52:54:00:00:00:02"),
            ("inputs", r#"{"/cluster.yaml":[1,2,3,4]}"#),
            ("last-server", "[1]"),
            ("versions", "old"),
            ("offered-versions", "new"),
            ("cluster-problem", "first"),
            ("boot-problem", "second"),
            ("assets-problem", "third"),
        ]);
        migrate(&mut db, 4).unwrap();
        assert_eq!(
            texts(
                &db,
                "SELECT name || '=' || contents FROM secrets ORDER BY name"
            ),
            [
                "ca-key.pem=key",
                "ca.pem=certificate",
                "encryption.key=secret"
            ]
        );
        assert_eq!(
            secrets::ca(&db, CaName::Cluster).unwrap().unwrap().key,
            b"key"
        );
        assert_eq!(upstream_cas::get(&db, CaName::Cluster).unwrap(), None);
        assert_eq!(
            upstream_cas::get(&db, CaName::Etcd).unwrap().unwrap(),
            "bundle"
        );
        let facts = ClusterFacts {
            name: Some("mercury".into()),
            api_url: Some("https://api:6443".into()),
            endpoint: None,
            cfssl_settings: Some("{}".into()),
            assumed_by_import: Some(vec!["pod_cidr".into(), "service_cidr".into()]),
            etcd_shares_ca: true,
            has_sent_secrets: true,
            had_etcd: true,
            is_newly_restored: true,
            is_newly_adopted: true,
        };
        assert_eq!(cluster_facts::get(&db).unwrap(), facts);
        assert_eq!(
            Vec::from_iter(server_addresses::every(&db).unwrap()),
            ["192.0.2.1", "boot.example.com"]
        );
        assert_eq!(
            texts(&db, "SELECT mac FROM arm64_machines ORDER BY mac"),
            ["52:54:00:00:00:01", "52:54:00:00:00:02"]
        );
        let stamps = [("/cluster.yaml".into(), Some((1, 2, 3, 4)))];
        assert_eq!(last_load::file_stamps(&db).unwrap(), stamps.into());
        assert_eq!(texts(&db, "SELECT server FROM last_load"), ["[1]"]);
        assert_eq!(
            texts(
                &db,
                "SELECT name || '=' || baseline FROM versions ORDER BY name"
            ),
            ["offered=new", "recorded=old"]
        );
        assert_eq!(problems::every(&db).unwrap(), ["first", "second", "third"]);
    }

    #[test]
    fn empty_lists_stay_empty_and_reading_leaves_the_old_database_unchanged() {
        let db = database_of_version_4(&[("imported", ""), ("on-arm64", "")]);
        let facts = ClusterFacts {
            assumed_by_import: Some(Vec::new()),
            ..ClusterFacts::default()
        };
        assert_eq!(read_migrated(&db, cluster_facts::get).unwrap(), facts);
        let macs = read_migrated(&db, |db| Ok(texts(db, "SELECT mac FROM arm64_machines")));
        assert!(macs.unwrap().is_empty());
        assert_eq!(version_of(&db).unwrap(), 4);
    }

    #[test]
    fn only_an_edited_or_refused_cluster_file_raises_the_revision() {
        let mut db = database_of_version_4(&[]);
        migrate(&mut db, 4).unwrap();
        for _ in 0..2 {
            last_load::set_file_stamps(&db, &[("/cluster.yaml".into(), None)].into()).unwrap();
            problems::set(&db, ProblemKind::Cluster, Some("refused")).unwrap();
            problems::set(&db, ProblemKind::Boot, Some("no kernel")).unwrap();
            assert_eq!(
                texts(&db, "SELECT CAST(number AS TEXT) FROM revision"),
                ["2"]
            );
        }
    }
}
