//! A cluster with real pods gains its balancers and its virtual address, and then loses each
//! controller in turn.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

use crate::cluster::{Cluster, NEW, SECOND_WORKER};
use crate::nodes::{NAMES, start_site, within};
use crate::support::failover::{BALANCER, VIRTUAL_ADDRESSES, with_one_holder};
use crate::support::sandboxed;

const OUTAGE: Duration = Duration::from_secs(90);
const ONE_CONTROLLER: &str = "master_address: c1.example.com:6443";
const VIRTUAL_ADDRESS: &str = "api_vip: 192.0.2.100";
const WEB: [u8; 4] = [10, 3, 0, 80];
/// A DNS pod on the lost controller gets its share of the queries until its Node is NotReady.
const DNS_TRIES: usize = 20;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Silence,
    PowerCut,
}

#[test]
fn a_cluster_outlives_the_loss_of_each_controller() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        let edit = |file: String| file.replace(VIRTUAL_ADDRESS, ONE_CONTROLLER) + SECOND_WORKER;
        let mut cluster = Cluster::install(sandbox, &NAMES, NEW, edit);
        cluster.kubectl("apply -f web.yaml");
        cluster.await_workloads();
        let process = |name: &&str| sandbox.read(&format!("{name}.pid")).trim().parse().ok();
        let controllers = || NAMES[..3].iter().filter_map(process).collect();
        with_one_holder(controllers, &VIRTUAL_ADDRESSES[..1], || {
            cluster.gains_balancers_by_one_rollout();
            for fault in [Fault::Silence, Fault::PowerCut] {
                (0..3).for_each(|index| cluster.loses_controller(index, fault));
            }
        });
        cluster.stage("Done");
    });
}

impl Cluster<'_> {
    fn gains_balancers_by_one_rollout(&self) {
        self.stage("Rolling out the balancers and the virtual address");
        self.sandbox.edit_cluster(ONE_CONTROLLER, VIRTUAL_ADDRESS);
        let client = self.start_kubelet_client("w2");
        self.rollout("").succeeds();
        self.write_kubeconfig();
        self.await_behind(10, |behind| behind.is_empty());
        self.await_workloads();
        let proxy_config =
            self.kubectl("get -n kube-system configmap kubeconfig-in-cluster -o yaml");
        assert!(proxy_config.contains(BALANCER), "{proxy_config}");
        assert!(
            self.sandbox
                .read(".kube/config")
                .contains(VIRTUAL_ADDRESSES[0])
        );

        self.stage("Restarting a balancer under its client");
        for _ in 0..3 {
            self.nodes[4].sh("systemctl restart glowplug-balance.service; sleep 1");
        }
        drop(client);
        self.assert_all_served("kubelet-client");
    }

    fn loses_controller(&mut self, index: usize, fault: Fault) {
        let name = self.nodes[index].name;
        self.stage(&format!("Losing {name}: {fault:?}"));
        let others = format!("nodes -l kubernetes.io/hostname!={name}.example.com");
        let ready_since = ".status.conditions[?(@.type==\"Ready\")].lastTransitionTime";
        let before = self.each(&others, ready_since);
        assert_eq!(before.len(), 4);
        match fault {
            Fault::Silence => drop(self.sandbox.sh(&format!("ip link set {name} nomaster"))),
            Fault::PowerCut => self.nodes[index].cut_power(),
        }
        let end = Instant::now() + OUTAGE;
        std::thread::scope(|scope| {
            scope.spawn(|| use_the_service_and_dns_until(end));
            // A new Service works only if the virtual address, the controller manager and kube-proxy
            // have all moved to another controller.
            self.kubectl("expose deployment web --name late --port 80 --cluster-ip 10.3.0.81 --dry-run=client -o yaml | kubectl apply -f -");
            within(60, || {
                self.nodes[4].run("curl -sm 2 -o /dev/null 10.3.0.81")
            });
            self.kubectl("delete service late --ignore-not-found");
        });
        let states = self.each("nodes", ".status.conditions[?(@.type==\"Ready\")].status");
        assert_eq!(states[index], "Unknown", "the fault had no effect");

        match fault {
            Fault::Silence => drop(self.sandbox.sh(&format!("ip link set {name} master hub"))),
            Fault::PowerCut => self.nodes[index].power_on(),
        }
        self.await_nodes();
        self.await_members();
        self.kubectl("wait -n kube-system --for condition=Ready pods -l tier=control-plane");
        assert_eq!(self.each(&others, ready_since), before);
    }
}

/// Moves this thread to the second worker's network, and fails if a request goes unanswered.
fn use_the_service_and_dns_until(end: Instant) {
    setns(
        std::fs::File::open("/run/netns/w2").unwrap(),
        CloneFlags::CLONE_NEWNET,
    )
    .unwrap();
    while Instant::now() < end {
        let timeout = Duration::from_secs(5);
        let mut web = TcpStream::connect_timeout(&SocketAddr::from((WEB, 80)), timeout).unwrap();
        web.set_read_timeout(Some(timeout)).unwrap();
        web.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let mut protocol = [0; 4];
        web.read_exact(&mut protocol).unwrap();
        assert_eq!(&protocol, b"HTTP");
        assert!((0..DNS_TRIES).any(|_| resolves_web()), "DNS did not answer");
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn resolves_web() -> bool {
    const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x03web\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(250)))
        .unwrap();
    let mut answer = [0; 512];
    let received = socket
        .send_to(QUERY, "10.3.0.10:53")
        .and_then(|_| socket.recv(&mut answer));
    received.is_ok_and(|len| answer[..len].windows(4).any(|bytes| bytes == WEB))
}
