//! Whole backups: encryption with the real age, the schedule, and a real etcd's snapshot.

use super::*;
use crate::controllers::{ETCDCTL, soon, start_etcd};
use crate::support::{eventually, sandboxed};

fn make_identity(sandbox: &Sandbox, name: &str) -> String {
    sandbox.sh(&format!(
        "age-keygen -o {name} 2> /dev/null; age-keygen -y {name}"
    ))
}

#[test]
fn an_encrypted_backup_has_the_cluster_file_and_all_that_it_names() {
    sandboxed(|sandbox| {
        let [recipient, _] = ["identity", "other"].map(|name| make_identity(sandbox, name));
        sandbox.write("site/tree.bu", "variant: flatcar\nversion: 1.0.0\nstorage: {trees: [{local: site/tree, path: /opt/tree}]}\n");
        sandbox.sh("mkdir -p site/tree/empty; echo hello > site/tree/run; chmod 755 site/tree/run; ln -s run site/tree/link");
        let server = start(sandbox, 1, "snippets: [site/tree.bu]");
        let worker = enrolled(1);
        sandbox.sh("cp cluster.yaml good.yaml; echo 'mistake: [' >> cluster.yaml");
        eventually("the refusal", || {
            sandbox
                .read("server.log")
                .contains("last good")
                .then_some(())
        });
        let backup = format!("backup saved --encrypt-to {recipient}");
        sandbox.operate(&backup).succeeds();
        sandbox.operate(&backup).succeeds();
        sandbox.sh("age -d -i identity saved | tar --zstd -t | grep -x state.db; ! grep -a 'PRIVATE KEY' saved");
        sandbox.operate("backup saved").refused_for("in the clear");
        let said = sandbox
            .operate("restore saved -i $(tail -1 identity)")
            .refused_for("not the key itself");
        assert!(!said.stderr().contains("AGE-SECRET"));
        let message = sandbox
            .operate("backup new --encrypt-to $(tail -1 identity)")
            .refused_for("private key")
            .stderr();
        assert!(!message.to_uppercase().contains("AGE-SECRET"), "{message}");
        sandbox
            .operate(&format!("backup new --encrypt-to {recipient}q"))
            .refused_for("mistyped");
        sandbox.sh("glowplug-server --state state backup - | glowplug-server restore - --dry-run | grep '1 enrolled'");
        drop(server);

        sandbox.sh("rm -r state cluster.yaml; mv site expected; sed -i 's/$/\\r/' identity");
        sandbox.operate("restore saved").refused_for("--identity");
        sandbox
            .operate("restore saved --identity other")
            .refused_for("another key");
        sandbox.sh("age -d -i <(tr -d '\\r' < identity) saved > plain");
        for whole in ["saved", "plain"] {
            let size = std::fs::metadata(sandbox.path(whole)).unwrap().len();
            for damage in [
                "truncate -s -1 damaged".to_owned(),
                format!(
                    "printf XXXX | dd of=damaged bs=1 seek={} conv=notrunc",
                    size - 99
                ),
            ] {
                sandbox.sh(&format!("cp {whole} damaged; {damage}"));
                for flag in ["--dry-run", ""] {
                    sandbox
                        .operate(&format!("restore damaged --identity identity {flag}"))
                        .refused_for("the backup damaged");
                }
            }
        }
        let found = sandbox
            .operate("restore saved --identity identity --dry-run")
            .succeeds()
            .stdout();
        assert!(
            found.contains("backup of mercury") && found.contains("3 file(s)"),
            "{found}"
        );
        sandbox.sh("test ! -e state/state.db; glowplug-server --state state restore - --identity identity < saved
            cp -a state/restored/$PWD/. .; cmp cluster.yaml good.yaml; diff -r --no-dereference site expected; test -x site/tree/run");
        let _server = sandbox.start_server("");
        assert!(renews(&worker, 1));
    });
}

#[test]
fn scheduled_backups_keep_the_latest_few_and_show_a_failure() {
    sandboxed(|sandbox| {
        let recipient = make_identity(sandbox, "identity");
        list(sandbox, 0, "backups: {to: shared}");
        sandbox
            .operate("check cluster.yaml")
            .refused_for("encrypt_to is missing");
        for remote in ["s3://bucket/x", "nas:/x", "~/x"] {
            list(
                sandbox,
                0,
                &format!("backups: {{to: '{remote}', encrypt_to: {recipient}}}"),
            );
            sandbox
                .operate("check cluster.yaml")
                .refused_for("mount a remote one");
        }
        let settings =
            format!("backups: {{to: disk/shared, encrypt_to: {recipient}, every: 1s, keep: 2}}");
        let _server = start(sandbox, 0, &settings);
        let metric = |value: u8| {
            let line = format!(
                "curl -s 127.0.0.1:8081/metrics | grep -x 'glowplug_server_backup_ok {value}'"
            );
            eventually("the metric", || {
                sandbox.run(&line).output.status.success().then_some(())
            })
        };
        metric(0);
        let warnings = sandbox.operate("machines").succeeds().stderr();
        assert!(
            warnings.contains("backups are failing") && warnings.contains("disk/shared"),
            "{warnings}"
        );
        has(
            &sandbox
                .sh("curl -s 127.0.0.1:8081/machines | jq .problems")
                .into(),
            "backups are failing",
        );

        let foreign = "mercury-00000000-20200101T000000Z.tar.zst.age";
        sandbox.sh(&format!(
            "mkdir -p disk/shared; touch disk/shared/{foreign}"
        ));
        metric(1);
        let written = || {
            sandbox
                .read("server.log")
                .matches("wrote the backup")
                .count()
        };
        eventually("more backups", || (written() > 3).then_some(()));
        sandbox.edit_cluster("every: 1s", "every: 1h");
        eventually("the pruning", || {
            let check = format!("test -e disk/shared/{foreign}; test $(ls disk/shared | wc -l) = 3
                glowplug-server restore $(ls -t disk/shared/* | head -1) --identity identity --dry-run");
            sandbox.run(&check).output.status.success().then_some(())
        });
    });
}

#[test]
fn a_controller_sends_its_snapshot_and_a_new_one_gets_it_back() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let c1 = &hosts[0];
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        let server = sandbox.start_server("");
        configure(sandbox, c1);
        c1.sh("glowplug node; glowplug etcd join");
        let (etcd, follow) = (start_etcd(c1), c1.start("follow", "glowplug follow"));
        // This is more than one piece of a transfer.
        soon(
            c1,
            &format!(
                "for key in $(seq 9); do head -c 700K /dev/urandom | base64 | ({ETCDCTL} put $key); done; {ETCDCTL} put key before"
            ),
        );
        eventually("its report", || {
            (sandbox.show("c1")["etcd"] == "serving").then_some(())
        });
        let said = sandbox.operate("backup saved").succeeds().stderr();
        assert!(said.contains("and a snapshot of etcd"), "{said}");
        sandbox
            .operate("restore-etcd")
            .refused_for("c1 may still have etcd's data");
        c1.sh("for verb in GET PUT; do
            curl -sk -X $verb --cert /var/lib/glowplug/machine.pem --key /var/lib/glowplug/machine-key.pem \
                https://192.0.2.1:8443/v1/snapshots/etcd-snapshot.db/0/512 | grep 'has not asked'
            done");
        drop((server, etcd, follow));
        let said = sandbox.operate("backup saved").succeeds().stderr();
        assert!(
            said.contains("no new snapshot") && said.contains("and a snapshot of etcd"),
            "{said}"
        );

        sandbox.sh("rm -r state; glowplug-server --state state restore saved");
        c1.sh("rm -rf /var/lib/etcd/* /var/lib/glowplug/etcd-*");
        let _server = sandbox.start_server("");
        let _follow = c1.start("follow", "glowplug follow");
        eventually("the restore", || {
            sandbox
                .operate("restore-etcd")
                .output
                .status
                .success()
                .then_some(())
        });
        c1.sh("glowplug etcd join");
        let _etcd = start_etcd(c1);
        assert_eq!(
            soon(c1, &format!("{ETCDCTL} get key --print-value-only")),
            "before\n"
        );
    });
}

#[test]
fn healthz_fails_on_a_corrupt_database() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        sandbox.sh("sqlite3 state/state.db 'PRAGMA wal_checkpoint(TRUNCATE)'
            page=$(sqlite3 state/state.db \"SELECT rootpage FROM sqlite_schema WHERE name = 'secrets'\")
            head -c 4096 /dev/zero | dd of=state/state.db bs=4096 seek=$((page - 1)) conv=notrunc");
        let answer = || sandbox.sh("curl -s -w ' %{http_code}' 127.0.0.1:8081/healthz");
        let answer = eventually("the check", || {
            Some(answer()).filter(|answer| answer.ends_with("503"))
        });
        assert!(answer.contains("damaged"), "{answer}");
    });
}

#[test]
fn the_cache_loses_only_its_own_downloads_that_no_machine_needs() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let downloads = |version: &str| {
            sandbox.write(&format!("site/{version}/kubelet"), version);
            let digest = sandbox.sh(&format!("sha256sum < site/{version}/kubelet | cut -c-64"));
            let download = format!(
                "{{url: 'http://127.0.0.1:8000/{version}/kubelet', hash: sha256-{digest}}}"
            );
            format!("downloads: {{kubelet: {download}, cni: {download}, etcd: {download}}}")
        };
        let [first, second] = ["first", "second"].map(downloads);
        let _site = sandbox.start("site", "busybox httpd -f -p 127.0.0.1:8000 -h site");
        list(sandbox, 1, &format!("cached_install: true\n{first}"));
        sandbox.write("state/assets/carried-in", "first");
        let _server = sandbox.start_server("-k key.asc -b mirror");
        let await_copies = |version: &str, count: usize| {
            let copies = format!("grep -rlx {version} state/assets || true");
            eventually("the cache", || {
                (sandbox.sh(&copies).lines().count() == count).then_some(())
            })
        };
        await_copies("first", 4);
        sandbox.edit_cluster(&first, &second);
        await_copies("second", 3);
        await_copies("first", 1);
        sandbox.sh("test -e state/assets/carried-in; ls state/assets/flatcar/9999.0.0/*.bz2");
        sandbox.edit_cluster(&second, &first);
        await_copies("first", 4);
    });
}
