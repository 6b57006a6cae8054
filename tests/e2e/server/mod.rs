//! glowplug-server, with real nodes and with clients that misbehave.

mod admission;
mod approval;
mod backups;
mod clocks;
mod coreos;
mod diagnostics;
mod dual_stack;
mod edits;
mod etcd;
mod faults;
mod follow;
mod guard;
mod hardware;
mod health;
mod import;
mod installs;
mod jobs;
mod metrics;
mod moving;
mod page;
mod power;
mod preview;
mod provided;
mod pxe;
mod recovery;
mod released;
mod rollout;
mod rotation;
mod secrets;
mod serving;
mod signing;
mod system;
mod tpm;
mod typhoon;
mod waves;

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::support::client::{Key, SIGN, Session, request, signing};
use crate::support::hosts::Host;
use crate::support::{Daemon, Sandbox};

const HEAD: &str = "cluster_name: mercury
server_address: 192.0.2.1
os_version: 9999.0.0
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
api_servers: [c1.example.com]
admission: address
";

/// The machines that `Sandbox::start_hosts` starts. Their addresses come from DNS.
const HOSTS: &str = "controllers: [{name: c1, mac: '52:54:00:00:00:c1', domain: c1.example.com}]
workers: [{name: w1, mac: '52:54:00:00:00:01', domain: w1.example.com}]
";

/// The numbers of the controllers c1, c2 and c3.
const CONTROLLERS: [u16; 3] = [0, 20_002, 20_003];

/// Machine 0 is the controller c1, and N is the worker wN.
fn address(number: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a01_0001 + u32::from(number))
}

fn mac(number: u16) -> String {
    format!("52:54:00:01:{:02x}:{:02x}", number >> 8, number & 255)
}

fn name(number: u16) -> String {
    match number {
        0 => "c1".to_owned(),
        20_000.. => format!("c{}", number - 20_000),
        _ => format!("w{number}"),
    }
}

fn domain(number: u16) -> String {
    format!("{}.example.com", name(number))
}

/// The machine's line in the cluster file.
fn line(number: u16) -> String {
    let (name, mac, domain, address) = (name(number), mac(number), domain(number), address(number));
    format!("- {{name: {name}, mac: '{mac}', domain: {domain}, node_ip: {address}}}\n")
}

/// Writes a file of machines with fixed addresses, from any of which the sandbox can connect.
fn list(sandbox: &Sandbox, workers: u16, more: &str) {
    let room = if workers > 250 {
        "pod_cidr: 10.64.0.0/10\n"
    } else {
        ""
    };
    let workers: String = (1..=workers).map(line).collect();
    sandbox.write(
        "cluster.yaml",
        format!(
            "{HEAD}{room}{more}\ncontrollers:\n{}workers:\n{workers}",
            line(0)
        ),
    );
    sandbox.sh("ip route replace local 10.1.0.0/16 dev lo");
}

fn start(sandbox: &Sandbox, workers: u16, more: &str) -> Daemon {
    list(sandbox, workers, more);
    sandbox.start_server("")
}

/// Starts the server with all of `CONTROLLERS` in its file.
fn start_three_controllers(sandbox: &Sandbox, workers: u16, more: &str) -> Daemon {
    list(sandbox, workers, more);
    let file = sandbox.read("cluster.yaml");
    sandbox.write(
        "cluster.yaml",
        file.replace(&line(0), &CONTROLLERS.map(line).concat()),
    );
    sandbox.start_server("")
}

fn session(key: &Key, number: u16) -> Session {
    key.connect(address(number), 8443).unwrap()
}

/// Returns the server's response to this key, sent from the machine's own address.
fn enrol(key: &Key, number: u16) -> Value {
    session(key, number).enrol(&domain(number)).unwrap().1
}

#[track_caller]
fn enrolled(number: u16) -> Key {
    let key = Key::generate();
    assert_eq!(enrol(&key, number), json!({"state": "enrolled"}));
    key
}

fn node_request(number: u16) -> Value {
    let subject = format!("system:node:{}", domain(number));
    signing(&request(
        [&subject, "system:nodes"],
        &[&domain(number), &address(number).to_string()],
    ))
}

/// Whether the server signs the machine's usual request.
fn renews(key: &Key, number: u16) -> bool {
    let answer = session(key, number).call(SIGN, &node_request(number));
    answer.unwrap().0 == 200
}

/// Reports what a node runs, as `glowplug etcd join` does. Returns `others_hold_etcd`.
fn tell(key: &Key, number: u16, node_status: Value) -> Value {
    let poll = json!({ "standing": node_status, "takes_orders": false });
    let (status, mut response) = session(key, number).call("/v1/poll", &poll).unwrap();
    assert_eq!(status, 200, "{response}");
    response["others_hold_etcd"].take()
}

/// Reports a node's health, as `glowplug follow` does.
fn tell_health(key: &Key, number: u16, health: Value) {
    let poll =
        json!({ "standing": { "boot_id": "first" }, "takes_orders": true, "health": health });
    let (status, response) = session(key, number).call("/v1/poll", &poll).unwrap();
    assert_eq!(status, 200, "{response}");
}

#[track_caller]
fn refused((status, answer): (u16, Value), cause: &str) {
    let message = answer["errors"][0]["message"].as_str().unwrap_or_default();
    assert!(
        status == 403 && message.contains(cause),
        "wanted {cause:?}: {status} {answer}"
    );
}

fn plain(path: &str, body: &Value) -> (u16, Value) {
    Session::plain(Ipv4Addr::LOCALHOST, 8080)
        .unwrap()
        .call(path, body)
        .unwrap()
}

fn boot_script(mac: &str) -> String {
    let (status, script) = plain(&format!("/ipxe?uuid=x&mac={mac}"), &Value::Null);
    assert_eq!(status, 200, "{script}");
    script.as_str().unwrap().to_owned()
}

fn report(mac: &str, body: Value) -> u16 {
    plain(&format!("/report?mac={mac}"), &body).0
}

/// Gives the machine the settings that its install would.
fn configure(sandbox: &Sandbox, host: &Host<'_>) {
    let settings = sandbox
        .operate(&format!("settings {}", host.name))
        .succeeds()
        .stdout();
    sandbox.write("settings.yaml", settings);
    host.sh("install -D settings.yaml /etc/glowplug/node.yaml");
}

#[track_caller]
fn has(value: &Value, text: &str) {
    assert!(
        value.to_string().contains(text),
        "wanted {text:?} in {value:#}"
    );
}
