//! A cluster of containers with real pods, installed by a real server.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::machine::built;
use crate::nodes::{Node, post_mortem, say, within};
use crate::support::hosts::HUB;
use crate::support::{Daemon, Ran, Sandbox, checkout};

pub const OLD: &str = "v1.33.4";
pub const NEW: &str = "v1.34.3";
pub const ROLLOUT: &str =
    "timeout 900 setpriv --pdeathsig KILL glowplug-server --state state rollout";
pub const ETCDCTL: &str = "cd /etc/kubernetes/pki/apiserver; etcdctl --endpoints https://127.0.0.1:2379 \
    --cacert etcd-ca.pem --cert etcd-client.pem --key etcd-client-key.pem";
pub const SECOND_WORKER: &str =
    "  - {name: w2, mac: '52:54:00:00:00:15', domain: w2.example.com}\n";
const SERVER_FLAGS: &str = "-k key.asc -b mirror";

pub struct Cluster<'a> {
    pub sandbox: &'a Sandbox,
    /// The three controllers, and then the workers.
    pub nodes: Vec<Node<'a>>,
    server: Option<Daemon>,
    started: Instant,
}

impl<'a> Cluster<'a> {
    /// Installs these machines with this version of Kubernetes. `edit` changes the cluster file first.
    pub fn install(
        sandbox: &'a Sandbox,
        names: &[&'static str],
        version: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        let mut cluster = Self::prepare(sandbox, version, edit);
        cluster.boot(names, SERVER_FLAGS);
        cluster.pull_images(version);
        cluster.approve();
        cluster.write_kubeconfig();
        cluster.await_nodes();
        cluster
    }

    /// Writes the cluster file, and lays out the mirror.
    pub fn prepare(
        sandbox: &'a Sandbox,
        version: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        let cluster = Self {
            sandbox,
            nodes: Vec::new(),
            server: None,
            started: Instant::now(),
        };
        sandbox.lay_out_release();
        sandbox.add_pxe_files();
        sandbox.sh(&format!("cp {}/vm-tests/pods/*.yaml .", checkout()));
        let file = edit(sandbox.read("cluster.yaml").replace(OLD, version));
        sandbox.write("cluster.yaml", file + &cluster.downloads(version));
        cluster
    }

    /// Starts the server, and installs these machines from it.
    pub fn boot(&mut self, names: &[&'static str], server_flags: &str) {
        self.stage(&format!("Installing {}", names.join(", ")));
        self.server = Some(self.sandbox.start_server(server_flags));
        (self.nodes).extend(names.iter().map(|name| Node::install(self.sandbox, name)));
    }

    pub fn write_kubeconfig(&self) {
        (self.sandbox)
            .sh("mkdir -p .kube; glowplug-server --state state kubeconfig > .kube/config");
    }

    /// Starts a client that reaches the API as this node's kubelet does. Its log is `kubelet-client`.
    pub fn start_kubelet_client(&self, name: &str) -> Daemon {
        let node = self.nodes.iter().find(|node| node.name == name).unwrap();
        node.start_on_network(
            "kubelet-client",
            &format!("{}/vm-tests/pods/client {name}", checkout()),
        )
    }

    #[track_caller]
    pub fn assert_all_served(&self, client: &str) {
        let requests = self.sandbox.read(&format!("{client}.log"));
        let (served, failed): (Vec<_>, Vec<_>) =
            requests.lines().partition(|line| *line == "served");
        assert!(
            failed.is_empty() && !served.is_empty(),
            "{client}: {failed:#?}"
        );
        self.stage(&format!(
            "All {} requests of the {client} were served",
            served.len()
        ));
    }

    pub fn stage(&self, text: &str) {
        say(&format!("{:4} s  {text}", self.started.elapsed().as_secs()));
    }

    /// As a script admits machines.
    pub fn approve(&self) {
        let script = "glowplug-server --state state approve --all; glowplug-server --state state wait --timeout 5";
        within(300, || self.sandbox.run(script));
    }

    pub fn controllers(&self) -> &[Node<'_>] {
        &self.nodes[..3]
    }

    /// The cluster file's line for them.
    pub fn downloads(&self, version: &str) -> String {
        let download = |path: &str| {
            let sum = format!(
                "sha256sum < {} | cut -c-64",
                built("STOCK").join(path).display()
            );
            format!(
                "{{url: 'http://{HUB}/{path}', hash: sha256-{}}}",
                self.sandbox.sh(&sum)
            )
        };
        let [kubelet, etcd] =
            ["kubelet", "etcd.tar.gz"].map(|name| download(&format!("{version}/{name}")));
        format!(
            "downloads: {{kubelet: {kubelet}, etcd: {etcd}, cni: {}}}\n",
            download("cni.tar.gz")
        )
    }

    pub fn pull_images(&self, version: &str) {
        std::thread::scope(|scope| {
            for node in &self.nodes {
                scope.spawn(|| node.pull_images(version));
            }
        });
    }

    pub fn restart_server(&mut self, meanwhile: &str) {
        self.server = None;
        self.sandbox.sh(meanwhile);
        self.server = Some(self.sandbox.start_server(SERVER_FLAGS));
    }

    pub fn rollout(&self, arguments: &str) -> Ran {
        self.sandbox.run(&format!("{ROLLOUT} {arguments}"))
    }

    /// It is tried again, since a test may have just broken the API.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        within(180, || {
            self.sandbox.run(&format!("timeout 60 kubectl {arguments}"))
        })
    }

    /// A field of each of the objects that have it.
    #[track_caller]
    pub fn each(&self, objects: &str, field: &str) -> Vec<String> {
        let all = self.kubectl(&format!("get {objects} -o 'jsonpath={{.items[*]{field}}}'"));
        all.split_whitespace().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn web_pod(&self) -> Vec<String> {
        self.each("pods -l app=web", ".metadata.name")
    }

    #[track_caller]
    pub fn resolves_a_service(&self) {
        let lookup = "busybox nslookup -type=a web.default.svc.cluster.local";
        let answer = self.kubectl(&format!("exec deployment/web -- {lookup}"));
        assert!(
            answer.contains("10.3.0.10:53") && answer.contains("10.3.0.80"),
            "{answer}"
        );
    }

    #[track_caller]
    pub fn assert_none_cordoned(&self) {
        assert_eq!(
            self.kubectl("get nodes --field-selector spec.unschedulable=true -o name"),
            ""
        );
    }

    #[track_caller]
    pub fn await_nodes(&self) {
        let names = Vec::from_iter(self.nodes.iter().map(|node| node.name)).join(",");
        self.kubectl(&format!(
            "wait --for condition=Ready node/{{{names}}}.example.com"
        ));
    }

    #[track_caller]
    pub fn await_workloads(&self) {
        self.kubectl("rollout status -n kube-system daemonset/kube-proxy deployment/kube-dns");
        self.kubectl("rollout status deployment/web");
    }

    /// Waits until etcd has three healthy voters, and returns them in order.
    #[track_caller]
    pub fn await_members(&self) -> Vec<Value> {
        let all = r#"glowplug etcd members --json | tee /run/members
            for name in c1 c2 c3; do grep -q "$name.example.com" /run/members; done"#;
        let listed = within(180, || self.nodes[0].run(all));
        let mut members: Vec<Value> = serde_json::from_str(&listed).unwrap();
        members.sort_by_key(|member| member["name"].to_string());
        let votes = |member: &Value| member["healthy"] == true && member["learner"] == false;
        assert!(members.len() == 3 && members.iter().all(votes), "{listed}");
        members
    }

    /// Waits until the names of the machines that are behind are as `wanted`.
    #[track_caller]
    pub fn await_behind(&self, seconds: u64, mut wanted: impl FnMut(&[&str]) -> bool) {
        let end = Instant::now() + Duration::from_secs(seconds);
        loop {
            let machines = self.sandbox.ask_server("machines");
            let rows = machines.as_array().unwrap().iter();
            let behind = rows.filter(|row| !row["behind"].as_array().unwrap().is_empty());
            let mut names: Vec<_> = behind.map(|row| row["name"].as_str().unwrap()).collect();
            names.sort_unstable();
            if wanted(&names) {
                return;
            }
            assert!(Instant::now() < end, "{machines:#}");
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            post_mortem(self.sandbox, &self.nodes);
        }
    }
}
