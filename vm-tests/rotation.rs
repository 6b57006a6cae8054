//! A cluster with real pods replaces every key after a leak, under load.

use crate::cluster::{Cluster, ETCDCTL, NEW};
use crate::nodes::{NAMES, start_site, within};
use crate::support::{Daemon, checkout, sandboxed};

const ROTATE: &str = "glowplug-server --state state rotate all";
const SECOND_WORKER: &str = "  - {name: w2, mac: '52:54:00:00:00:15', domain: w2.example.com}\n";
const SECRETS: usize = 40;
/// What a thief would hold, as arguments of curl.
const STOLEN: [&str; 4] = [
    "--cert stolen/admin.pem --key stolen/admin.pem",
    "--cert stolen/node.pem --key stolen/node-key.pem",
    "-H \"Authorization: Bearer $(cat stolen/token)\"",
    "-H \"Authorization: Bearer $(cat stolen/lasting-token)\"",
];

#[test]
fn rotating_every_key_fails_no_request_and_voids_what_was_stolen() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        let edit = |file: String| file.replace("encrypt_secrets: false", "") + SECOND_WORKER;
        let mut cluster = Cluster::install(sandbox, &NAMES, NEW, edit);
        cluster.leaks();
        cluster.rotates_under_load();
        cluster.refuses_what_was_stolen();
        cluster.stage("Done");
    });
}

impl Cluster<'_> {
    /// Returns the HTTP status with which each controller answers these credentials.
    fn statuses(&self, credentials: &str) -> String {
        self.sandbox.sh(&format!(
            "for name in c1 c2 c3; do curl -skm 20 -o /dev/null -w '%{{http_code}} ' {credentials} https://$name.example.com:6443/api; done"
        ))
    }

    fn lasting_token(&self) -> String {
        self.kubectl("get secret lasting-token -o jsonpath={.data.token} | base64 -d | grep .")
    }

    fn leaks(&mut self) {
        self.stage("Stealing w2, a kubeconfig and two tokens");
        let sandbox = self.sandbox;
        self.nodes.pop().unwrap().cut_power();
        let advice = sandbox.operate("retire w2 --yes").succeeds().stdout();
        assert!(advice.contains("rotate ca service-account-key"), "{advice}");
        self.kubectl("delete node w2.example.com");
        self.kubectl("apply -f web.yaml");
        self.await_workloads();
        self.kubectl("apply -f api-client.yaml");
        self.kubectl("rollout status deployment/api-client");
        sandbox.write("stolen/lasting-token", self.lasting_token());
        sandbox.sh(&format!(
            "for part in certificate key; do
                kubectl config view --raw -o \"jsonpath={{.users[0].user.client-$part-data}}\" | base64 -d
            done > stolen/admin.pem
            cp -L w2/etc/kubernetes/ssl/node*.pem c1/etc/kubernetes/pki/apiserver/{{ca,etcd-client*,proxy*}}.pem stolen
            kubectl create token default --duration 24h > stolen/token; kubectl create configmap counter
            for number in $(seq {SECRETS}); do
                echo \"--- {{apiVersion: v1, kind: Secret, metadata: {{name: secret-$number}}, stringData: {{value: '$number'}}}}\" | sed 's/ /\\n/'
            done | kubectl create -f -"
        ));
        for credentials in STOLEN {
            assert_eq!(
                self.statuses(credentials).trim(),
                "200 200 200",
                "{credentials}"
            );
        }
    }

    fn start_client(&self, log: &str) -> Daemon {
        (self.sandbox).start(log, &format!("{}/vm-tests/pods/client", checkout()))
    }

    /// Waits until `machines` says this of the rotation.
    #[track_caller]
    fn await_rotation(&self, pattern: &str) {
        let listed = || {
            let said = self.sandbox.operate("machines").stderr();
            assert!(!said.contains("rotate all stopped"), "{said}");
            self.sandbox.write("said", said);
            self.sandbox
                .run(&format!("grep -E '{pattern}' said || ! cat said >&2"))
        };
        within(900, listed);
    }

    fn kills_the_server_in(&mut self, phase: u8) {
        self.await_rotation(&format!("in phase {phase} .* at c2"));
        self.stage(&format!("Killing the server in phase {phase}"));
        self.restart_server("");
    }

    fn rotates_under_load(&mut self) {
        self.stage("Rotating every key");
        let sandbox = self.sandbox;
        let client = self.start_client("client");
        let kubelet_client = self.start_kubelet_client("w1");
        let mut rotate = sandbox.start("rotate", &format!("{ROTATE} < /dev/null"));
        self.kills_the_server_in(1);
        self.kills_the_server_in(2);
        self.await_rotation("choose --restart-pods");
        assert_eq!(rotate.child.wait().unwrap().code(), Some(1));
        let listed = sandbox.read("rotate.log");
        assert!(
            listed.contains("  default/api-client-") && !listed.contains("kube-apiserver-c1"),
            "{listed}"
        );

        self.stage("Restarting the old pods, within a budget that allows nothing at first");
        drop(client);
        self.assert_all_served("client");
        self.write_kubeconfig();
        let client = self.start_client("new-client");
        let old_pods = self.each("pods -l app=api-client", ".metadata.name");
        let mut rotate = sandbox.start("rotate", &format!("{ROTATE} --restart-pods"));
        self.await_rotation("a disruption budget blocks");
        assert_eq!(
            self.each("pods -l app=api-client", ".metadata.name"),
            old_pods
        );
        self.kubectl(r#"patch pdb api-client --type merge -p '{"spec": {"minAvailable": 1}}'"#);
        self.kills_the_server_in(3);
        let status = rotate.child.wait().unwrap();
        assert!(status.success(), "{}", sandbox.read("rotate.log"));
        drop((client, kubelet_client));
        for log in ["new-client", "kubelet-client", "w1/var/log/pod-client"] {
            self.assert_all_served(log);
        }
    }

    fn refuses_what_was_stolen(&self) {
        self.stage("Trying what was stolen");
        let sandbox = self.sandbox;
        let as_proxy =
            "--cert stolen/proxy.pem --key stolen/proxy-key.pem -H 'X-Remote-User: thief'";
        for credentials in STOLEN.into_iter().chain([as_proxy]) {
            assert_eq!(
                self.statuses(credentials).trim(),
                "401 401 401",
                "{credentials}"
            );
        }
        let renewed = format!("-H 'Authorization: Bearer {}'", self.lasting_token());
        assert_eq!(self.statuses(&renewed).trim(), "200 200 200");
        for (folder, status) in [
            ("c1/etc/kubernetes/pki/apiserver", "200"),
            ("stolen", "000"),
        ] {
            let ask = format!(
                "curl -skm 20 -o /dev/null -w '%{{http_code}}' --cert {folder}/etcd-client.pem --key {folder}/etcd-client-key.pem https://c2.example.com:2379/health"
            );
            assert_eq!(sandbox.run(&ask).stdout(), status, "{folder}");
        }
        let key_names = self.nodes[0].sh(&format!(
            "{ETCDCTL} get --prefix / | grep -ao 'k8s:enc:secretbox:v1:[^:]*' | sort | uniq -c"
        ));
        let (count, name) = key_names.trim().split_once(' ').unwrap();
        assert!(
            count.parse::<usize>().unwrap() > SECRETS
                && name.contains(":key-")
                && !name.contains('\n'),
            "{key_names}"
        );
        assert_eq!(
            self.kubectl("get secret secret-7 -o jsonpath={.data.value} | base64 -d"),
            "7"
        );
        let published = self.kubectl("get -n kube-system configmap extension-apiserver-authentication kube-root-ca.crt -o jsonpath={.items[*].data}");
        assert_eq!(
            published.matches("BEGIN CERTIFICATE").count(),
            3,
            "{published}"
        );
        for name in ["ca", "proxy-ca"] {
            assert!(!published.contains(&sandbox.sh(&format!("sed -n 4p stolen/{name}.pem"))));
        }
        self.await_behind(0, |behind| behind.is_empty());
        self.assert_none_cordoned();
        self.await_workloads();
        self.resolves_a_service();
        for node in &self.nodes {
            node.sh("glowplug status; glowplug node --dry-run");
        }
    }
}
