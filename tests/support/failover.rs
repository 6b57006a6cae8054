//! Three real API servers behind a virtual address, and a worker with a balancer. The tests and the
//! benchmark break them in the same ways.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::control_plane::{
    controller_settings, soon, start_etcd, start_pod, start_signers, worker_settings,
};
use super::hosts::{HUB, Host};
use super::{Daemon, Sandbox, eventually};

pub const VIRTUAL_ADDRESSES: [&str; 2] = ["192.0.2.100", "2001:db8::100"];
pub const BALANCER: &str = "127.0.0.1:7445";
/// curl with the kubelet's certificate, on any node.
pub const CURL: &str = "curl -fsS --cacert /etc/kubernetes/ssl/ca.pem --cert /etc/kubernetes/ssl/node.pem \
    --key /etc/kubernetes/ssl/node-key.pem";

pub struct Controller<'a> {
    pub vip: Option<Daemon>,
    pub api_server: Option<Daemon>,
    pub etcd: Option<Daemon>,
    pub host: Host<'a>,
}

pub struct Rack<'a> {
    pub balancer: Option<Daemon>,
    pub controllers: Vec<Controller<'a>>,
    pub worker: Host<'a>,
    sandbox: &'a Sandbox,
}

/// Whether the network namespace of this process has the address.
pub fn has_address(process: u32, address: &str) -> bool {
    let table = |name: &str| {
        std::fs::read_to_string(format!("/proc/{process}/net/{name}")).unwrap_or_default()
    };
    match address.parse().unwrap() {
        IpAddr::V4(_) => table("fib_trie").contains(&format!("-- {address}\n")),
        IpAddr::V6(address) => table("if_inet6").contains(&format!("{:032x}", address.to_bits())),
    }
}

/// Runs `work`, and fails if two of the machines have one of the addresses at the same moment.
/// `processes` gives a process on each machine.
pub fn with_one_holder(
    processes: impl Fn() -> Vec<u32> + Sync,
    addresses: &[&str],
    work: impl FnOnce(),
) {
    let is_over = AtomicBool::new(false);
    let watch = || {
        while !is_over.load(Relaxed) {
            for address in addresses {
                let mut holders = processes();
                holders.retain(|&process| has_address(process, address));
                // The address may have moved between two looks, so the first holder is asked again.
                assert!(
                    holders.len() < 2 || !has_address(holders[0], address),
                    "{address} has two holders"
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(watch);
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Relaxed);
        worked.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

impl Controller<'_> {
    /// Starts whatever is not running.
    pub fn start(&mut self) {
        let host = &self.host;
        self.etcd.get_or_insert_with(|| start_etcd(host));
        self.api_server
            .get_or_insert_with(|| start_pod(host, "kube-apiserver"));
        self.vip
            .get_or_insert_with(|| start_unit(host, "glowplug-vip"));
    }

    pub fn await_ready(&self) {
        soon(
            &self.host,
            &format!("{CURL} -m 5 https://127.0.0.1:6443/readyz"),
        );
    }
}

/// Runs the command of a unit that `glowplug node` wrote.
fn start_unit(host: &Host<'_>, name: &str) -> Daemon {
    let command = host.sh(&format!(
        "sed -n s,^ExecStart=/opt/bin/,,p /etc/systemd/system/{name}.service"
    ));
    host.start(name, &command)
}

impl<'a> Rack<'a> {
    pub fn start(sandbox: &'a Sandbox) -> Self {
        let mut hosts = sandbox.start_hosts(&["c1", "c2", "c3", "w1"]);
        let _signers = start_signers(sandbox);
        let balanced = |settings: String| settings.split_once('\n').unwrap().1.to_owned();
        let addresses = VIRTUAL_ADDRESSES.join(", ");
        sandbox.write(
            "c.yaml",
            balanced(controller_settings(HUB, 3)) + &format!("api_vip: [{addresses}]\n"),
        );
        let backends = "api_backends: [c1.example.com, c2.example.com, 192.0.2.13]\n";
        sandbox.write("w.yaml", balanced(worker_settings(HUB)) + backends);
        for (host, number) in hosts.iter().zip(11..) {
            host.sh(&format!(
                "ip address add 2001:db8::{number}/64 dev eth0 nodad; mkdir -p /etc/glowplug; cp -r secrets /etc/glowplug
                cp {}.yaml /etc/glowplug/node.yaml; glowplug node",
                &host.name[..1]
            ));
        }
        let worker = hosts.pop().unwrap();
        let stopped = |host| Controller {
            vip: None,
            api_server: None,
            etcd: None,
            host,
        };
        let mut rack = Self {
            balancer: None,
            controllers: hosts.into_iter().map(stopped).collect(),
            worker,
            sandbox,
        };
        rack.repair();
        rack
    }

    /// Connects and starts everything, and waits until all of it works.
    pub fn repair(&mut self) {
        for controller in &mut self.controllers {
            self.sandbox
                .sh(&format!("ip link set {} master hub", controller.host.name));
            controller.start();
        }
        self.controllers.iter().for_each(Controller::await_ready);
        self.balancer
            .get_or_insert_with(|| start_unit(&self.worker, "glowplug-balance"));
        self.await_answers();
    }

    /// Waits until the worker gets an answer through its balancer, and at each virtual address.
    pub fn await_answers(&self) {
        for server in [BALANCER, "192.0.2.100:6443", "[2001:db8::100]:6443"] {
            soon(
                &self.worker,
                &format!("{CURL} -m 1 https://{server}/readyz"),
            );
        }
    }

    /// Drops every packet to and from a controller. Its link stays up, and it sends no reset.
    pub fn silence(&self, index: usize) {
        let name = &self.controllers[index].host.name;
        self.sandbox.sh(&format!("ip link set {name} nomaster"));
    }

    pub fn holds(&self, index: usize, address: &str) -> bool {
        has_address(self.controllers[index].host.process(), address)
    }

    /// Waits until a controller other than `except` holds the address, and returns its index.
    pub fn holder(&self, address: &str, except: Option<usize>) -> usize {
        eventually("a holder", || {
            (0..3).find(|&index| Some(index) != except && self.holds(index, address))
        })
    }

    /// Starts a watch through the balancer. Returns it, and the index of the controller that serves it.
    pub fn watch(&self) -> (Daemon, usize) {
        self.sandbox.write("w1-watch.log", "");
        let watch = self.worker.start(
            "watch",
            &format!("{CURL} -N 'https://{BALANCER}/api/v1/services?watch=1&resourceVersion=0'"),
        );
        eventually("the watch", || {
            self.sandbox
                .read("w1-watch.log")
                .contains("ADDED")
                .then_some(())
        });
        // The balancer has one connection to each controller for its checks.
        let index = eventually("the watch's connection", || {
            let connections = self.worker.sh("ss -Htn state established dport 6443");
            (0..3).find(|index| {
                connections
                    .matches(&format!("192.0.2.{}:", 11 + index))
                    .count()
                    > 1
            })
        });
        (watch, index)
    }

    pub fn signal(&self, daemon: &Option<Daemon>, signal: &str) {
        self.sandbox.sh(&format!(
            "kill -{signal} {}",
            daemon.as_ref().unwrap().child.id()
        ));
    }
}

pub fn await_exit(daemon: &mut Daemon) -> std::process::ExitStatus {
    eventually("the process to end", || daemon.child.try_wait().unwrap())
}
