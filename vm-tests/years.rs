//! What happens to a cluster over the years: upgrades, mistakes, a lost controller and a lost etcd.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::cluster::{Cluster, ETCDCTL, NEW, OLD, ROLLOUT};
use crate::nodes::{NAMES, Node, start_site, within};
use crate::support::{checkout, sandboxed};

const SECRET: &str = "swordfish-in-the-clear";

#[test]
fn a_cluster_outlives_upgrades_and_losses() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        let mut cluster = Cluster::install(sandbox, &NAMES[..4], OLD, |file| file);
        cluster.runs_pods();
        cluster.upgrades_under_load();
        cluster.guards_secrets();
        cluster.stops_at_a_bad_flag();
        cluster.stops_at_a_bad_workload();
        cluster.upgrades_one_node_by_itself();
        cluster.reboots_within_budgets();
        cluster.takes_back_a_wiped_controller();
        cluster.recovers_from_a_backup();
        cluster.stage("Done");
    });
}

impl Cluster<'_> {
    fn runs_pods(&self) {
        self.stage("Static pods, DNS, anonymous requests and extra manifests");
        for node in self.controllers() {
            for (uid, program) in (61001..).zip(["apiserver", "controller-manager", "scheduler"]) {
                within(60, || {
                    node.run(&format!("pgrep -u {uid} -f '^kube-{program} '"))
                });
            }
        }
        for runtime in self.each("nodes", ".status.nodeInfo.containerRuntimeVersion") {
            assert!(runtime.starts_with("containerd://2."), "{runtime}");
        }
        self.kubectl("apply -f web.yaml");
        self.await_workloads();
        self.resolves_a_service();
        let hosts = self.each("pods -n kube-system -l k8s-app=kube-dns", ".spec.nodeName");
        let distinct: BTreeSet<_> = hosts.iter().collect();
        assert!(
            hosts.len() > 1 && distinct.len() == hosts.len(),
            "{hosts:?}"
        );

        for node in self.controllers() {
            for (path, status) in [
                ("livez", 200),
                ("readyz", 200),
                ("version", 401),
                ("api", 401),
            ] {
                let ask = format!("curl -sikm 10 https://127.0.0.1:6443/{path} | tee /dev/stderr");
                within(30, || {
                    node.run(&format!("{ask} | grep '^HTTP/.* {status}'"))
                });
            }
        }
        self.kubectl("get configmap -n extra greeting");
    }

    fn guards_secrets(&self) {
        self.stage("A Secret in etcd and in the audit log");
        self.kubectl(&format!(
            "create secret generic password --from-literal value={SECRET}"
        ));
        let stored = self.nodes[0].sh(&format!("{ETCDCTL} get /registry/secrets/default/password"));
        assert!(
            stored.contains("k8s:enc:") && !stored.contains(SECRET),
            "{stored}"
        );
        let entry = r#"grep -h '"verb":"create"' c?/var/log/kubernetes/audit.log | grep '"name":"password"'"#;
        within(30, || self.sandbox.run(entry));
    }

    fn upgrades_under_load(&mut self) {
        self.stage("Rolling out new versions of Kubernetes, etcd and glowplug, and encryption");
        let sandbox = self.sandbox;
        self.pull_images(NEW);
        let old = sandbox.read("cluster.yaml");
        let new = old.replace(&self.downloads(OLD), &self.downloads(NEW));
        let new = new.replace("encrypt_secrets: false", "encrypt_secrets: true");
        sandbox.edit_cluster(&old, &new.replace(OLD, NEW).replace("rack=old", "rack=new"));
        self.restart_server("echo >> own/glowplug");
        self.await_behind(60, |behind| behind == &NAMES[..4]);
        let pod = self.web_pod();

        self.kubectl("create configmap counter");
        let client = sandbox.start("client", &format!("{}/vm-tests/pods/client", checkout()));
        let kubelet_client = self.start_kubelet_client("w1");
        let mut rollout = sandbox.start("rollout", ROLLOUT);
        self.await_behind(600, |behind| {
            !behind.contains(&"c1") || rollout.child.try_wait().unwrap().is_some()
        });
        self.stage("Restarting the server in the middle of that");
        self.restart_server("");
        assert!(
            rollout.child.wait().unwrap().success(),
            "the rollout failed"
        );
        drop((client, kubelet_client));
        self.assert_all_served("client");
        self.assert_all_served("kubelet-client");
        let handovers = "journalctl -u glowplug-vip | grep 'gave up'";
        let has_handed_over = |node: &Node<'_>| node.run(handovers).output.status.success();
        assert!(self.controllers().iter().any(has_handed_over));
        self.await_behind(0, |behind| behind.is_empty());
        assert_eq!(
            self.each("nodes", ".status.nodeInfo.kubeletVersion"),
            [NEW; 4]
        );
        self.assert_none_cordoned();
        assert_eq!(
            self.kubectl("get nodes -l example.com/rack=new -o name"),
            "node/w1.example.com"
        );
        self.await_workloads();
        assert!(!self.web_pod().contains(&pod[0]), "it was not evicted");
        let proxies = self.each(
            "pods -n kube-system -l k8s-app=kube-proxy",
            ".spec.containers[0].image",
        );
        assert_eq!(
            proxies,
            vec![format!("registry.k8s.io/kube-proxy:{NEW}"); 4]
        );
        let digest = sandbox.sh("sha256sum < own/glowplug");
        for node in &self.nodes {
            assert_eq!(node.sh("sha256sum < /opt/bin/glowplug"), digest);
        }
        for node in self.controllers() {
            let version = node.sh(&local_api("version"));
            assert!(version.contains(NEW), "{version}");
        }
        for member in self.await_members() {
            assert!(
                member["version"].as_str().unwrap().contains("3.5."),
                "{member}"
            );
        }
        self.resolves_a_service();
    }

    fn stops_at_a_bad_flag(&self) {
        self.stage("Rolling out a flag that the API server lacks");
        let (good, bad) = (
            "extra_args:\n",
            "extra_args:\n  kube_apiserver: {no-such-flag: x}\n",
        );
        let manifest = "/etc/kubernetes/manifests/kube-apiserver.*";
        let look = || {
            let times = |node: &Node<'_>| node.sh(&format!("stat -c '%i %z' {manifest}"));
            (
                self.nodes[0].sh(&format!("cat {manifest}")),
                times(&self.nodes[1]),
                times(&self.nodes[2]),
            )
        };
        let before = look();
        self.sandbox.edit_cluster(good, bad);
        let said = self.rollout("").exits(1).stderr();
        assert!(
            said.contains("c1") && said.contains("unknown flag"),
            "{said}"
        );
        within(60, || self.nodes[0].run(&local_api("readyz")));
        assert_eq!(look(), before);
        self.sandbox.edit_cluster(bad, good);
        self.await_behind(30, |behind| behind.is_empty());
    }

    fn stops_at_a_bad_workload(&self) {
        self.stage("Rolling out a flag that kube-proxy lacks");
        let (good, bad) = ("kube_proxy: {", "kube_proxy: {no-such-flag: x, ");
        self.sandbox.edit_cluster(good, bad);
        self.rollout("--timeout 40")
            .fails(1, "no new pod of kube-proxy stays ready");
        self.sandbox.edit_cluster(bad, good);
        self.await_workloads();
        let command = self.each(
            "daemonsets -n kube-system",
            ".spec.template.spec.containers[0].command",
        );
        assert!(!command.concat().contains("no-such-flag"), "{command:?}");
    }

    fn upgrades_one_node_by_itself(&self) {
        self.stage("Upgrading w1 with no server: a bad flag, a kill, and a bad download");
        let w1 = &self.nodes[3];
        let files = || w1.sh("cat /etc/glowplug/node.yaml /etc/kubernetes/config/*");
        let before = files();
        w1.sh("(cat /etc/glowplug/node.yaml; echo 'extra_args: {kubelet: {no-such-flag: x}}') > /root/bad.yaml");
        w1.run("glowplug upgrade /root/bad.yaml --timeout 25")
            .fails(1, "was rolled back");
        assert_eq!(files(), before);
        self.assert_none_cordoned();

        w1.sh("glowplug upgrade /root/bad.yaml & timeout 120 sh -c 'until grep -q no-such /etc/kubernetes/config/kubelet.env; do sleep 0.1; done'; kill -KILL $!");
        let unit = "/etc/systemd/system/glowplug-renew.service";
        let first_release = include_str!("../tests/data/glowplug-renew-0.1.service");
        w1.sh(&format!("cat > {unit} <<'UNIT'\n{first_release}UNIT"));
        w1.sh(&format!(
            "glowplug upgrade 2>&1 | grep 'did not finish'; grep 'node --renew' {unit}"
        ));
        assert_eq!(files(), before);
        self.assert_none_cordoned();

        w1.run("sed 's/sha256-.\\{8\\}/sha256-00000000/' /etc/glowplug/node.yaml > /root/bad.yaml; glowplug upgrade /root/bad.yaml")
            .refused_for("its hash is");
        self.await_workloads();
    }

    fn reboots_within_budgets(&self) {
        self.stage("Rebooting w1, against a disruption budget and then without one");
        let boot_id = || self.nodes[3].sh("cat /proc/sys/kernel/random/boot_id");
        let before = (self.web_pod(), boot_id());
        self.kubectl("create poddisruptionbudget web --selector app=web --min-available 1");
        let said = self
            .rollout("w1 --reboot --drain-timeout 10")
            .exits(1)
            .stderr();
        assert!(said.contains("w1"), "{said}");
        assert_eq!((self.web_pod(), boot_id()), before);
        self.assert_none_cordoned();

        self.kubectl("delete poddisruptionbudget web");
        self.rollout("w1 --reboot").succeeds();
        assert_ne!(boot_id(), before.1);
        self.assert_none_cordoned();
        self.await_workloads();
    }

    fn takes_back_a_wiped_controller(&mut self) {
        self.stage("Wiping c3");
        let ids = |members: Vec<Value>| members.into_iter().map(|member| member["id"].clone());
        let before: Vec<_> = ids(self.await_members()).collect();
        self.sandbox.operate("reinstall c3 --yes").succeeds();
        drop(self.nodes.remove(2));
        self.nodes.insert(2, Node::install(self.sandbox, "c3"));
        self.nodes[2].pull_images(NEW);
        self.approve();
        within(180, || self.nodes[2].run(&local_api("readyz")));
        let after: Vec<_> = ids(self.await_members()).collect();
        assert!(
            after[..2] == before[..2] && after[2] != before[2],
            "{before:?} became {after:?}"
        );
        self.await_nodes();
        self.nodes[1]
            .sh("glowplug etcd rejoin --timeout 120; test -d /var/lib/etcd/replaced-*/wal");
        assert_ne!(ids(self.await_members()).nth(1).unwrap(), before[1]);
    }

    fn recovers_from_a_backup(&self) {
        self.stage("Backing etcd up, and losing all of it");
        let c1 = &self.nodes[0];
        self.kubectl("create configmap earlier");
        c1.sh("systemctl is-active glowplug-etcd-backup.timer; systemctl start glowplug-etcd-backup.service");
        assert_ne!(c1.sh("find /var/lib/etcd-snapshots -type f -size +0"), "");
        c1.sh("glowplug etcd backup /root/backup");
        self.kubectl("create configmap later");
        for step in [
            "systemctl stop etcd-member",
            "rm -r /var/lib/etcd/*",
            "systemctl start --no-block etcd-member",
        ] {
            for node in self.controllers() {
                node.sh(step);
            }
        }
        // Long enough for a unit that fails to be started a second time.
        std::thread::sleep(Duration::from_secs(20));
        for node in self.controllers() {
            node.sh("test ! -e /var/lib/etcd/member");
            node.run(&format!("{ETCDCTL} --command-timeout 1s endpoint health"))
                .exits(1);
        }

        self.stage("Restoring it on c1");
        c1.sh("glowplug etcd restore /root/backup");
        self.await_members();
        for node in self.controllers() {
            within(120, || node.run(&local_api("readyz")));
        }
        self.kubectl("get configmap earlier");
        assert_eq!(self.kubectl("get configmap later --ignore-not-found"), "");
        assert_eq!(
            self.kubectl("get secret password -o jsonpath={.data.value} | base64 -d"),
            SECRET
        );
        // A new pod shows that the controllers and the kubelet follow the restored state.
        self.kubectl("rollout restart deployment/web");
        self.await_workloads();
        self.resolves_a_service();
    }
}

/// A controller's command that asks its own API server.
fn local_api(path: &str) -> String {
    let keys = "--cacert ca.pem --cert admin.pem --key admin-key.pem";
    format!("cd /etc/kubernetes/pki/admin; curl -fsSm 10 {keys} https://127.0.0.1:6443/{path}")
}
