//! Runs real etcd on three hosts, started the way its unit starts it. vm-tests/years.rs also covers
//! systemd.

use serde_json::Value;

use crate::controllers::{ETCDCTL, KUBECTL, set_up, soon, start_etcd, start_pod};
use crate::support::hosts::Host;
use crate::support::{Daemon, sandboxed};

fn members(host: &Host<'_>) -> Vec<Value> {
    serde_json::from_str(&soon(host, "glowplug etcd members --json")).unwrap()
}

fn join(host: &Host<'_>) -> Daemon {
    soon(host, "glowplug etcd join");
    let etcd = start_etcd(host);
    host.sh("glowplug etcd promote --timeout 120");
    etcd
}

/// Joins, and checks that `promote` sends the learner nothing before promoting it. A learner refuses
/// requests, the API servers' among them, so the promotion must not wait on it.
fn join_without_asking_the_learner(host: &Host<'_>) -> Daemon {
    soon(host, "glowplug etcd join");
    let etcd = start_etcd(host);
    let log = host.sh("glowplug --verbose etcd promote --timeout 120 2>&1");
    let (as_learner, _) = log.split_once("/v3/cluster/member/promote").unwrap();
    assert!(!as_learner.contains("127.0.0.1"), "{log}");
    etcd
}

/// Makes glowplug find an etcdctl that always fails.
fn break_etcdctl(host: &Host<'_>) {
    host.sh("mount -t tmpfs none /opt; install -D /bin/false /opt/bin/etcdctl");
}

fn start_all(hosts: &[Host<'_>]) -> Vec<Option<Daemon>> {
    let start = |host: &Host<'_>| {
        soon(host, "glowplug etcd join");
        Some(start_etcd(host))
    };
    let members = hosts.iter().map(start).collect();
    for host in hosts {
        host.sh("glowplug etcd promote --timeout 120");
    }
    members
}

const WIPE: &str = "rm -rf /var/lib/etcd /var/lib/glowplug/etcd-*";

#[test]
fn a_blank_controller_joins_and_never_starts_a_second_cluster() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2", "c3"]);
        let [c1, c2, c3] = hosts.first_chunk().unwrap();
        let _signers = set_up(sandbox, &hosts, "");
        hosts.iter().for_each(break_etcdctl);
        // The cluster starts with two members.
        for host in [c1, c2] {
            host.sh("sed -i 's/, {name: c3[^}]*}//' /etc/glowplug/node.yaml; glowplug node");
        }
        let mut running = start_all(&hosts[..2]);
        running.push(Some(join_without_asking_the_learner(c3)));
        let before = members(c1);
        assert_eq!(before.len(), 3);
        assert_eq!(
            before
                .iter()
                .filter(|member| member["leader"] == true)
                .count(),
            1
        );
        for member in &before {
            assert!(member["version"].as_str().unwrap().starts_with("3."));
            assert!(member["database_bytes"].as_u64().unwrap() > 0);
        }
        c1.run("glowplug etcd remove c3").refused_for("is alive");

        running[2] = None;
        c1.run("glowplug etcd members").fails(1, "are unhealthy");
        c3.sh(WIPE);
        running[2] = Some(join(c3));
        let after = members(c1);
        assert!(after[2]["id"] != before[2]["id"] && after[2]["learner"] == false);

        // Two members are wiped. The third first has no quorum, is then stopped, and is finally
        // unreachable.
        running.truncate(1);
        for host in [c2, c3] {
            host.sh(WIPE);
            host.run("glowplug etcd join").fails(1, "no quorum");
        }
        c1.run("glowplug etcd remove c3")
            .refused_for("needs 2 of its 3");
        running.clear();
        c3.run("glowplug etcd join").fails(1, "no longer answers");
        c3.sh(WIPE);
        sandbox.sh("ip link set c1 down");
        c3.run("glowplug etcd join").fails(1, "may hold a cluster");
        c3.sh("glowplug etcd join --new; glowplug etcd join | grep 'new cluster'");
    });
}

#[test]
fn a_snapshot_brings_back_a_cluster_that_has_lost_its_quorum() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2", "c3"]);
        let [c1, c2, c3] = hosts.first_chunk().unwrap();
        let _signers = set_up(sandbox, &hosts, "");
        c1.run("glowplug etcd backup snapshot")
            .refused_for("not running");
        let mut running = start_all(&hosts);
        soon(c1, &format!("{ETCDCTL} put key before"));
        c1.sh("ETCDCTL_ENDPOINTS=elsewhere glowplug etcd backup snapshot; glowplug etcd backup snapshot");
        assert_eq!(sandbox.sh("stat -c %a snapshot"), "600");
        c1.run("glowplug etcd backup cluster.yaml")
            .refused_for("is not a snapshot");
        sandbox.sh("mkdir kept; touch kept/mine.db; for day in 1 2 3; do cp snapshot kept/etcd-2020010${day}T000000Z.db; done");
        c1.sh("glowplug etcd backup kept --keep 2");
        let kept = sandbox.sh("ls -A kept | xargs");
        assert!(
            kept.starts_with("etcd-20200103T000000Z.db etcd-2") && kept.ends_with("Z.db mine.db")
        );
        assert_eq!(kept.split(' ').count(), 3);
        soon(c1, &format!("{ETCDCTL} put key after"));

        c1.run("glowplug etcd restore snapshot")
            .refused_for("stop it first");
        running[0] = None;
        soon(c2, "glowplug etcd promote");
        c1.run("glowplug etcd restore snapshot")
            .refused_for("second cluster");
        running.clear();
        sandbox.sh("head -c 5000 snapshot > short; cp snapshot bent; printf bent | dd of=bent bs=1 seek=9000 conv=notrunc");
        c1.run("glowplug etcd restore short")
            .refused_for("truncated");
        c1.run("glowplug etcd restore bent").refused_for("damaged");
        c2.sh("rm -r /var/lib/etcd");
        c2.run("glowplug etcd join")
            .fails(1, "a cluster existed before");
        c3.run("glowplug etcd rejoin")
            .refused_for("may be the only copy");

        c1.sh("glowplug etcd restore snapshot; test -s /var/lib/etcd/replaced-*/snap/db");
        let others = [join(c1), join(c2)];
        c3.run("glowplug etcd join")
            .fails(1, "run glowplug etcd rejoin");
        c3.sh("glowplug etcd rejoin");
        let third = join(c3);
        assert_eq!(members(c3).len(), 3);
        assert_eq!(
            soon(c3, &format!("{ETCDCTL} get key --print-value-only")),
            "before\n"
        );

        // A surviving member's database is newer than any snapshot.
        soon(c3, &format!("{ETCDCTL} put key latest"));
        soon(c3, "grep -q latest /var/lib/etcd/member/snap/db");
        drop((others, third));
        c3.sh("glowplug etcd restore --skip-hash-check /var/lib/etcd/member/snap/db");
        let _alone = join(c3);
        let etcdctl = ETCDCTL.replace("//c1.", "//c3.");
        assert_eq!(
            soon(c3, &format!("{etcdctl} get key --print-value-only")),
            "latest\n"
        );
    });
}

#[test]
fn a_quorum_is_noticed_even_when_the_gateway_cannot_be_used() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2"]);
        let [c1, c2] = hosts.first_chunk().unwrap();
        let _signers = set_up(sandbox, &hosts, "");
        c1.sh("sed -i 's/, {name: c2[^}]*}//' /etc/glowplug/node.yaml; glowplug node");
        let check_without_gateway = || {
            assert_eq!(members(c1)[0]["healthy"], true);
            c2.run("glowplug etcd join --new")
                .refused_for("second cluster");
            c2.run("glowplug etcd join")
                .fails(1, "etcd's JSON gateway answered");
        };

        c1.sh("glowplug etcd join; echo ETCD_ENABLE_GRPC_GATEWAY=false >> /run/glowplug/etcd.env");
        let etcd = start_etcd(c1);
        check_without_gateway();
        drop(etcd);

        let _etcd = join(c1);
        c1.sh(&format!("{ETCDCTL} user add root:password; {ETCDCTL} user grant-role root root; {ETCDCTL} auth enable"));
        check_without_gateway();
    });
}

/// Starts a real API server on this controller's etcd, which gives the cluster its identity.
fn run_kubernetes(host: &Host<'_>) {
    let _api = start_pod(host, "kube-apiserver");
    soon(host, &format!("{KUBECTL} get namespace kube-system"));
}

#[test]
fn a_backup_replaces_only_an_earlier_one_of_the_same_cluster() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let (c1, _signers) = (&hosts[0], set_up(sandbox, &hosts, ""));
        let refuses = |name: &str, cause: &str| {
            let stat = || sandbox.sh(&format!("stat -c '%i %s %y' {name}"));
            let before = stat();
            c1.run(&format!("glowplug etcd backup {name}"))
                .refused_for(cause);
            assert_eq!(stat(), before);
        };
        let etcd = join(c1);
        c1.sh("glowplug etcd backup first");
        run_kubernetes(c1);
        c1.sh("glowplug etcd backup first");
        sandbox.sh(
            "head -c 32 /dev/urandom > key; head -c 4128 /dev/urandom > sized; ln -s nowhere link",
        );
        for name in ["key", "sized", "link"] {
            refuses(name, "is not a snapshot");
        }

        // An empty cluster on the same controller has the same member id.
        drop(etcd);
        c1.sh(WIPE);
        let etcd = join(c1);
        refuses("first", "another cluster");
        run_kubernetes(c1);
        refuses("first", "another cluster");
        sandbox.sh("mkdir kept; cp first kept/etcd-20200101T000000Z.db; cp sized kept/etcd-20200102T000000Z.db");
        c1.sh("glowplug etcd backup kept/etcd-20200103T000000Z.db; glowplug etcd backup kept --keep 1");
        assert_eq!(
            sandbox.sh("ls kept | grep ^etcd-2020 | xargs"),
            "etcd-20200101T000000Z.db etcd-20200102T000000Z.db"
        );

        // A restored cluster has a new member id, but still counts as the same cluster.
        drop(etcd);
        c1.sh("glowplug etcd restore first");
        let _etcd = join(c1);
        c1.sh("glowplug etcd backup first");
    });
}

#[test]
fn the_ids_that_etcd_runs_with_get_accounts_on_every_system() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let (c1, _signers) = (&hosts[0], set_up(sandbox, &hosts, ""));
        let value = |unit: &str, key: &str| {
            c1.sh(&format!(
                "sed -n s/^{key}=//p /etc/systemd/system/{unit}.service"
            ))
        };
        for key in ["Wants", "After"] {
            assert!(value("etcd-member", key).contains("glowplug-etcd-account.service"));
        }
        let command = value("glowplug-etcd-account", "ExecStart");
        let (uid, gid) = (value("etcd-member", "User"), value("etcd-member", "Group"));
        // These are Fedora CoreOS's ids, Flatcar's, and those of systems that have only one of ours.
        for (user, group) in [(998, 997), (232, 232), (998, 232), (232, 997)] {
            let account = format!("etcd:x:{user}:{group}::/:/bin/false");
            c1.sh(&format!(
                "rm -rf os; mkdir -p os/etc; cp -r /etc/sysusers.d os/etc; echo {account} > os/etc/passwd; echo etcd:x:{group}: > os/etc/group"
            ));
            let accounts_after_boot = || {
                c1.sh(&format!("{command} --root $PWD/os 2>&1"));
                c1.sh("cat os/etc/passwd os/etc/group")
            };
            assert_eq!(accounts_after_boot(), accounts_after_boot());
            c1.sh(&format!("grep -x {account} os/etc/passwd"));
            for (file, id) in [("passwd", &uid), ("group", &gid)] {
                let count = c1.sh(&format!("cut -d: -f3 os/etc/{file} | grep -cx {id}"));
                assert_eq!(count, "1", "{file} beside {account}");
            }
        }
    });
}

const SMALL_QUOTA: &str = "extra_args: {etcd: {quota-backend-bytes: 8000000}}\n";

/// Writes `count` values of 200 kB, or fewer if etcd becomes full. `key` may use the counter `$n`.
fn fill(host: &Host<'_>, key: &str, count: u32) {
    host.sh(&format!(
        "head -c 200000 /dev/zero | tr '\\0' x > /run/value
        for n in $(seq {count}); do ({ETCDCTL} put {key} < /run/value) || break; done"
    ));
}

fn leader(host: &Host<'_>) -> Value {
    let mut members = members(host).into_iter();
    members.find(|member| member["leader"] == true).unwrap()["name"].clone()
}

#[test]
fn one_controller_defragments_the_members_in_turn_and_cures_their_alarms() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2", "c3"]);
        let [c1, c2, c3] = hosts.first_chunk().unwrap();
        let _signers = set_up(sandbox, &hosts, SMALL_QUOTA);
        c1.sh("grep -r Wants=.*glowplug-etcd-defragment.timer /etc/systemd/system/multi-user.target.d");
        let mut running = start_all(&hosts);
        let defragment = "glowplug etcd defragment 2>&1";
        assert_eq!(c1.sh(defragment), "defragmented 0 of 3 member(s)");

        // A corrupt member takes its alarm with it when it is replaced. This comes first, because a
        // new member replays the log, and the large values below would fill its quota.
        let id = u64::from_str_radix(members(c1)[2]["id"].as_str().unwrap(), 16).unwrap();
        c1.sh(&format!(
            r#"cd /etc/kubernetes/pki/apiserver; curl -sf --cacert etcd-ca.pem --cert etcd-client.pem --key etcd-client-key.pem \
            https://127.0.0.1:2379/v3/maintenance/alarm -d '{{"action": "ACTIVATE", "alarm": "CORRUPT", "memberID": "{id}"}}'"#
        ));
        c1.run("glowplug etcd members").fails(1, "rejoin on c3");
        c1.run("glowplug etcd defragment").refused_for("CORRUPT");
        running[2] = None;
        soon(c1, "glowplug etcd promote");
        c1.run("glowplug etcd defragment")
            .refused_for("c3 is unhealthy");
        soon(c3, "glowplug etcd rejoin");
        running[2] = Some(join(c3));
        assert_eq!(members(c1).len(), 3);
        c1.sh(&format!("{ETCDCTL} put key rejoined"));

        // Compacted history leaves unused space, which etcd counts only after further commits.
        fill(c1, "key", 15);
        c1.sh(&format!(
            "{ETCDCTL} compact --physical 17; for n in 1 2 3; do {ETCDCTL} put small $n; sleep .3; done"
        ));
        assert!(c2.sh(defragment).contains("c1 defragments every member"));
        let old_leader = leader(c1);
        let log = c1.sh(defragment);
        assert!(log.ends_with("defragmented 3 of 3 member(s)"), "{log}");
        let (_, after_handover) = log.split_once("moving the leadership").unwrap();
        assert!(
            after_handover.contains(&format!("defragmenting {}", old_leader.as_str().unwrap()))
        );
        assert_ne!(leader(c1), old_leader);
        for member in members(c1) {
            assert!(member["database_bytes"].as_u64().unwrap() < 1_000_000);
        }

        fill(c1, "key", 100);
        let cure = "run glowplug etcd defragment on c1";
        c2.run("glowplug etcd members").fails(1, "NOSPACE");
        c2.run("glowplug etcd defragment").refused_for(cure);
        assert!(c1.sh(defragment).ends_with("disarmed the alarm NOSPACE"));
        c1.sh(&format!("{ETCDCTL} put key cured"));
    });
}

#[test]
fn an_alarm_stays_until_there_is_room_and_is_not_restored() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let (c1, _signers) = (&hosts[0], set_up(sandbox, &hosts, SMALL_QUOTA));
        let etcd = join(c1);
        fill(c1, "key$n", 100);
        // With a lower quota, the data itself is too large.
        drop(etcd);
        c1.sh("sed -i s/8000000/3000000/ /etc/glowplug/node.yaml; glowplug node");
        let etcd = join(c1);
        c1.run("glowplug etcd defragment")
            .fails(1, "raise etcd's quota-backend-bytes");
        let listing = c1.run("glowplug etcd members --json").fails(1, "NOSPACE");
        let listing: Value = serde_json::from_str(&listing.stdout()).unwrap();
        assert!(listing[0]["healthy"] == false && listing[0]["alarm"] == "NOSPACE");
        c1.run("glowplug doctor --root /")
            .fails(1, "glowplug etcd defragment on c1");

        // The snapshot has the alarm, and is larger than the quota although little of it is in use.
        // How many keys fitted depends on timing, so only key5 is kept.
        c1.sh(&format!(
            "{ETCDCTL} del key1 key5; {ETCDCTL} del key50 keyz; {ETCDCTL} compact --physical $({ETCDCTL} get none -w fields | sed -n 's/.*Revision. : //p')"
        ));
        c1.sh("glowplug etcd backup snapshot");
        drop(etcd);
        c1.sh("glowplug etcd restore snapshot");
        let _etcd = join(c1);
        assert_eq!(c1.sh(&format!("{ETCDCTL} alarm list")), "");
        fill(c1, "key", 2);
        c1.sh(&format!(
            "{ETCDCTL} put key small; {ETCDCTL} get key5 --keys-only | grep key5"
        ));
    });
}
