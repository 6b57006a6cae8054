//! Simulates many machines that enrol at the same moment, each on its own connection, for the
//! benchmark. Prints the seconds until all have their two certificates, and panics if one fails.
//!
//!     crowd PORT COUNT [AUTH_KEY]      with a key, PORT is cfssl's instead of glowplug-server's
//!     crowd PORT COUNT --poll          enrol, and then poll until killed
//!     crowd PORT COUNT --turns MS      the same, but take turns that last MS, and print their times

#[allow(dead_code)]
#[path = "../../support/client.rs"]
mod client;

use std::net::Ipv4Addr;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use base64::prelude::*;
use serde_json::{Value, json};

use client::{Key, SIGN, Session};

/// Wraps a signing request with the token that cfssl's `authsign` endpoint requires.
fn with_token(body: &Value, key: &str) -> Value {
    let byte = |index: usize| u8::from_str_radix(&key[index..index + 2], 16).unwrap();
    let key: Vec<u8> = (0..key.len()).step_by(2).map(byte).collect();
    let token = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, &key),
        body.to_string().as_bytes(),
    );
    json!({"token": BASE64_STANDARD.encode(token), "request": BASE64_STANDARD.encode(body.to_string())})
}

/// Gets one machine's certificates, and returns the start and end times. The machine's keys are
/// generated before the barrier, so they are not timed.
fn machine(number: u32, port: u16, cfssl_key: Option<&str>, barrier: &Barrier) -> [Instant; 2] {
    let (domain, address) = (
        format!("w{number}.example.com"),
        Ipv4Addr::from_bits(0x0a01_0000 + number),
    );
    let hosts = [domain.as_str(), &address.to_string()];
    let bodies = [("node", "client"), ("kubelet", "client-server")].map(|(kind, profile)| {
        let subject = [format!("system:{kind}:{domain}"), format!("system:{kind}s")];
        let mut body = client::signing(&client::request([&subject[0], &subject[1]], &hosts));
        (body["hosts"], body["profile"]) = (json!(hosts), json!(profile));
        cfssl_key.map_or(body.clone(), |key| with_token(&body, key))
    });
    let key = Key::generate();
    barrier.wait();
    let start = Instant::now();
    let (mut session, path) = match cfssl_key {
        Some(_) => (
            Session::plain(address, port).unwrap(),
            "/api/v1/cfssl/authsign",
        ),
        None => (key.connect(address, port).unwrap(), SIGN),
    };
    if cfssl_key.is_none() {
        assert_eq!(
            session.enrol(&domain).unwrap().1,
            json!({"state": "enrolled"})
        );
    }
    for body in &bodies {
        let (_, answer) = session.call(path, body).unwrap();
        assert!(answer["result"]["certificate"].is_string(), "{answer}");
    }
    [start, Instant::now()]
}

/// Enrols, and then polls every ten seconds with nothing new to report. The machines' polls are
/// spread evenly.
fn poll_for_ever(number: u32, count: u32, port: u16) {
    const INTERVAL: Duration = Duration::from_secs(10);
    std::thread::sleep(INTERVAL * number / count);
    let (key, address) = (Key::generate(), Ipv4Addr::from_bits(0x0a01_0000 + number));
    let mut session = key.connect(address, port).unwrap();
    session.enrol(&format!("w{number}.example.com")).unwrap();
    let poll = json!({"standing": {}, "takes_orders": true, "health": {"is_ready": true}});
    loop {
        assert_eq!(session.call("/v1/poll", &poll).unwrap().0, 200);
        std::thread::sleep(INTERVAL);
    }
}

/// Polls as `glowplug follow` does. The first worker's turn always takes ten seconds.
fn take_turns(number: u32, port: u16, turn: Duration, started: Instant) {
    std::thread::sleep(Duration::from_millis(5) * number);
    let (key, address) = (Key::generate(), Ipv4Addr::from_bits(0x0a01_0000 + number));
    let connect = || key.connect(address, port).unwrap();
    connect().enrol(&format!("w{number}.example.com")).unwrap();
    let poll = |progress: Value| {
        let body = json!({"standing": {}, "takes_orders": true, "health": {"is_ready": true}, "progress": progress});
        let (status, response) = connect().call("/v1/poll", &body).unwrap();
        assert_eq!(status, 200, "{response}");
        response
    };
    loop {
        let response = poll(Value::Null);
        let Some(order) = response["order"]["id"].as_str() else {
            std::thread::sleep(Duration::from_secs(
                response["ask_again_seconds"].as_u64().unwrap(),
            ));
            continue;
        };
        let start = started.elapsed().as_secs_f64();
        std::thread::sleep(if number == 1 {
            Duration::from_secs(10)
        } else {
            turn
        });
        println!("{start:.3} {:.3}", started.elapsed().as_secs_f64());
        poll(json!({"order": order, "stage": "done", "text": "healthy"}));
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (port, count): (u16, u32) = (arguments[0].parse().unwrap(), arguments[1].parse().unwrap());
    let (key, barrier) = (
        arguments.get(2).map(String::as_str),
        &Barrier::new(count as usize),
    );
    if let Some("--poll" | "--turns") = key {
        let turn = arguments
            .get(3)
            .map(|ms| Duration::from_millis(ms.parse().unwrap()));
        let started = Instant::now();
        // A machine that fails would make the figure look better than it is.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::exit(1)
        }));
        return std::thread::scope(|scope| {
            for number in 1..=count {
                scope.spawn(move || match turn {
                    Some(turn) => take_turns(number, port, turn, started),
                    None => poll_for_ever(number, count, port),
                });
            }
        });
    }
    let times: Vec<Instant> = std::thread::scope(|scope| {
        let machines =
            (1..=count).map(|number| scope.spawn(move || machine(number, port, key, barrier)));
        let machines: Vec<_> = machines.collect();
        machines
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    let span = *times.iter().max().unwrap() - *times.iter().min().unwrap();
    println!("{:.3}", span.as_secs_f64());
}
