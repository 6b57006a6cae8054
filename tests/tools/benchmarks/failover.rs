//! Times how soon the API answers again after each kind of fault, with real etcd and API servers.
//!
//! Usage: failover ROUNDS

// Each target that has this module uses a part of it.
#[allow(dead_code)]
#[path = "../../support/mod.rs"]
mod support;

use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use support::control_plane::soon;
use support::failover::{BALANCER, CURL, Rack, VIRTUAL_ADDRESSES};
use support::{Sandbox, sandboxed};

const ADDRESS: &str = VIRTUAL_ADDRESSES[0];
const IDLE_CONNECTIONS: usize = 500;

fn main() {
    let rounds: usize = std::env::args().nth(1).unwrap().parse().unwrap();
    sandboxed(|sandbox| {
        let mut rack = Rack::start(sandbox);
        for _ in 0..rounds {
            for fault in [
                silence_the_serving_controller,
                crash_the_holder,
                stop_the_holder,
            ] {
                // The pause varies the moment of the fault between two checks or renewals.
                sleep(Duration::from_millis(fastrand::u64(5000..6000)));
                fault(&mut rack, sandbox);
                rack.repair();
            }
        }
        measure_memory(&rack, sandbox);
    });
}

/// Returns once the worker has read an object at `server`, which needs etcd's quorum.
fn await_answer(rack: &Rack<'_>, server: &str) {
    let read = format!(
        "{CURL} --connect-timeout 0.2 -m 1 https://{server}/api/v1/namespaces/default/services/kubernetes"
    );
    soon(
        &rack.worker,
        &format!("for _ in {{1..100}}; do {read} && exit; done; exit 1"),
    );
}

fn silence_the_serving_controller(rack: &mut Rack<'_>, _: &Sandbox) {
    let (mut watch, serving) = rack.watch();
    let started = Instant::now();
    rack.silence(serving);
    while watch.child.try_wait().unwrap().is_none() {
        assert!(started.elapsed().as_secs() < 60, "the watch was not closed");
        sleep(Duration::from_millis(10));
    }
    await_answer(rack, BALANCER);
    println!(
        "  a controller goes silent: a node is on another after {:.2?}",
        started.elapsed()
    );
}

fn crash_the_holder(rack: &mut Rack<'_>, _: &Sandbox) {
    let holder = rack.holder(ADDRESS, None);
    let metrics = rack.controllers[holder]
        .host
        .sh("curl -fsS 127.0.0.1:2381/metrics");
    let role = if metrics.contains("etcd_server_is_leader 1") {
        "leader"
    } else {
        "follower"
    };
    let started = Instant::now();
    rack.silence(holder);
    let controller = &mut rack.controllers[holder];
    (controller.vip, controller.api_server, controller.etcd) = (None, None, None);
    await_answer(rack, &format!("{ADDRESS}:6443"));
    println!(
        "  the holder, etcd's {role}, crashes: the address answers after {:.2?}",
        started.elapsed()
    );
}

/// Stops the holder's API server and the API server behind the balancer, under two clients that never retry.
fn stop_the_holder(rack: &mut Rack<'_>, sandbox: &Sandbox) {
    let clients = [
        ("balancer", BALANCER),
        ("address", &format!("{ADDRESS}:6443")),
    ]
    .map(|(name, server)| {
        let read = format!("{CURL} -m 5 -o /dev/null https://{server}/api/v1/namespaces/default/services/kubernetes");
        sandbox.write(&format!("w1-{name}.log"), "");
        rack.worker.start(
            name,
            &format!("bash -c 'while :; do {read} && echo served; sleep 0.02; done'"),
        )
    });
    let mut stopped = vec![rack.holder(ADDRESS, None), rack.watch().1];
    stopped.dedup();
    for &index in &stopped {
        rack.signal(&rack.controllers[index].api_server, "TERM");
    }
    for &index in &stopped {
        support::failover::await_exit(&mut rack.controllers[index].api_server.take().unwrap());
    }
    drop(clients);
    for name in ["balancer", "address"] {
        let log = sandbox.read(&format!("w1-{name}.log"));
        let failed = log.lines().filter(|line| *line != "served").count();
        println!(
            "  a clean stop: {failed} of {} requests to the {name} failed",
            log.lines().count()
        );
    }
}

fn measure_memory(rack: &Rack<'_>, sandbox: &Sandbox) {
    let connect = |_| TcpStream::connect(BALANCER).unwrap();
    let _connections = rack
        .worker
        .enter(|| Vec::from_iter((0..IDLE_CONNECTIONS).map(connect)));
    await_answer(rack, BALANCER);
    let id = rack.balancer.as_ref().unwrap().child.id();
    let peak: f64 = sandbox
        .sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{id}/status"))
        .parse()
        .unwrap();
    println!(
        "  the balancer's peak memory, with {IDLE_CONNECTIONS} connections: {:.1} MiB",
        peak / 1024.0
    );
}
