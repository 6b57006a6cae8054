//! The benchmark's `ready` case, which splits a first boot into its stages. It is not a test.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::cluster::{Cluster, NEW, SECOND_WORKER};
use crate::nodes::{say, start_site, within};
use crate::support::{Sandbox, sandboxed};

/// The line in the journal that ends each stage, and the stage.
type Stage = (&'static str, &'static str);

const BOOT: Stage = ("Starting glowplug-node.service", "systemd starts");
const FILES: Stage = (
    "Finished glowplug-node.service",
    "glowplug: certificates and files",
);
const KUBELET: Stage = (
    "Started kubelet.service",
    "containerd, and the kubelet's start",
);
/// These nodes have a pod network that needs no pod, so they are Ready as soon as they register.
const READY: Stage = ("Successfully registered node", "the Node is Ready");
const OF_CONTROLLER: [Stage; 7] = [
    BOOT,
    FILES,
    KUBELET,
    ("Started etcd-member.service", "glowplug: etcd starts"),
    (":6443 is ready", "the API server is ready"),
    (
        "Finished glowplug-apply.service",
        "glowplug: the add-ons are applied",
    ),
    READY,
];
const OF_WORKER: [Stage; 4] = [BOOT, FILES, KUBELET, READY];

#[test]
#[ignore = "tests/tools/benchmark runs it"]
fn from_power_on_to_ready() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        let one_controller = |file: String| {
            let lines = file
                .lines()
                .filter(|line| !line.contains("name: c2") && !line.contains("name: c3"));
            Vec::from_iter(lines).join("\n") + "\n" + SECOND_WORKER
        };
        let mut cluster = Cluster::prepare(sandbox, NEW, one_controller);
        // The nodes get their images while they wait for approval, and then start afresh.
        cluster.boot(&["c1", "w1", "w2"], "-k key.asc -b mirror");
        cluster.pull_images(NEW);
        for node in &mut cluster.nodes[..2] {
            node.sh("sync");
            node.cut_power();
        }
        sandbox.operate("approve c1 w1").succeeds();
        for (node, stages) in cluster
            .nodes
            .iter_mut()
            .zip([&OF_CONTROLLER[..], &OF_WORKER])
        {
            time_stages(sandbox, node.name, stages, || node.power_on());
        }
        // This worker has been waiting long enough for its pauses to reach their longest.
        say("» w2 is already running, and is approved at 0 s");
        let approve = || drop(sandbox.operate("approve w2").succeeds());
        time_stages(sandbox, "w2", &OF_WORKER[1..], approve);
        cluster.write_kubeconfig();
        cluster.kubectl("wait --for condition=Ready --timeout 0 node/{c1,w1,w2}.example.com");
    });
}

fn time_stages(sandbox: &Sandbox, name: &str, stages: &[Stage], start: impl FnOnce()) {
    let started = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs_f64();
    start();
    // Reading the journal any earlier would slow the boot down.
    std::thread::sleep(std::time::Duration::from_secs(15));
    let end_of = |&(line, stage): &Stage| {
        let time = within(60, || {
            sandbox.run(&format!(
                "journalctl -D {name}/var/log/journal -S @{started:.6} -o short-unix > journal; grep -m1 -F '{line}' journal | cut -d' ' -f1"
            ))
        });
        (time.parse::<f64>().unwrap() - started, stage)
    };
    let mut ends = Vec::from_iter(stages.iter().map(end_of));
    ends.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (seconds, stage) in ends {
        say(&format!("» {name} {seconds:6.2} s  {stage}"));
    }
}
