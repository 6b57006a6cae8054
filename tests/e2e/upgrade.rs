//! `glowplug upgrade --root`, with a fault at each system call by which it changes the disk.

use serde_json::{Value, json};

use crate::support::tracer::Fault;
use crate::support::{Sandbox, checkout, sandboxed};

const UPGRADE: &str = "glowplug upgrade --root root --config present.yaml";

/// Lists the node's files with their digests. A new address gives the node new certificates, so
/// certificates are compared by their subject names.
fn files(sandbox: &Sandbox) -> String {
    sandbox.sh("find root/etc present.yaml -name '.*' -prune -o -type f ! -name '*.pem' ! -name '*.prom' -exec sha256sum {} + | sort
        for name in node kubelet; do
            openssl x509 -in root/etc/kubernetes/ssl/$name.pem -noout -ext subjectAltName
        done
        glowplug status --root root --config present.yaml >&2")
}

#[test]
fn progress_and_the_result_are_json_events_only_when_the_parent_asks() {
    sandboxed(|sandbox| {
        let _signer = sandbox.start_cfssl("");
        sandbox.sh(
            "mkdir root; cp node.yaml present.yaml; printf 'one: 1\\ntwo: 2\\n' > invalid.yaml",
        );
        let run = |settings: &str| {
            let ran = sandbox.run(&format!(
                "GLOWPLUG_UPGRADE_EVENTS=json {UPGRADE} {settings}"
            ));
            let events: Vec<Value> = (ran.stdout().lines())
                .map(|line| serde_json::from_str(line).unwrap())
                .collect();
            (events, ran.stderr())
        };

        let (events, log) = run("node.yaml");
        let (result, progress) = events.split_last().unwrap();
        assert!(!progress.is_empty());
        for event in progress {
            assert_eq!(event["event"], "progress");
            assert!(log.contains(event["message"].as_str().unwrap()), "{log}");
        }
        let message = sandbox.sh(UPGRADE);
        assert_eq!(*result, json!({ "event": "succeeded", "message": message }));

        let (events, log) = run("invalid.yaml");
        let result = events.last().unwrap();
        let message = result["message"].as_str().unwrap();
        assert!(
            result["event"] == "failed" && log.contains("error: refused"),
            "{log}"
        );
        assert!(
            message.starts_with("refused") && message.contains("two") && !message.contains('\n'),
            "{message}"
        );
    });
}

#[test]
fn a_kill_or_a_full_disk_at_any_write_leaves_the_node_wholly_old_or_wholly_new() {
    sandboxed(|sandbox| {
        let _signer = sandbox.start_cfssl("");
        sandbox.sh(&format!(
            "mkdir memory; mount -t tmpfs none memory; ln -s memory/root root; mkdir memory/root
            cp node.yaml present.yaml; {UPGRADE}
            install -D -m 644 {}/tests/data/glowplug-renew-0.1.service root/etc/systemd/system/glowplug-renew.service
            sed 's/node_ip: .*/node_ip: 192.0.2.11/' node.yaml > new.yaml; echo 'not: valid' > invalid.yaml
            cp -a memory/root memory/old",
            checkout()
        ));
        let old = files(sandbox);
        let preview = sandbox.sh(&format!("{UPGRADE} new.yaml --dry-run"));
        assert!(
            preview.contains("+ExecStart=/opt/bin/glowplug node --renew"),
            "{preview}"
        );
        assert_eq!(files(sandbox), old);
        let command = format!("{UPGRADE} new.yaml");
        let (status, call_count) = sandbox.traced(&command, |_| Fault::None);
        let new = files(sandbox);
        assert!(status == Some(0) && new != old && call_count > 50);

        for call in 0..call_count {
            for fault in [Fault::Kill, Fault::Error(libc::ENOSPC)] {
                sandbox.sh(
                    "rm -r memory/root; cp -a memory/old memory/root; cp node.yaml present.yaml",
                );
                let (status, _) =
                    sandbox.traced(
                        &command,
                        |number| if number == call { fault } else { Fault::None },
                    );
                let context = format!("{fault:?} at call {call}: {}", sandbox.read("traced.log"));
                match status {
                    Some(code) if code == 0 || context.contains("the command ran") => {
                        assert_eq!(files(sandbox), new, "{context}")
                    }
                    Some(_) => assert_eq!(files(sandbox), old, "{context}"),
                    // Even a run with invalid settings rolls back what the killed run left.
                    None => {
                        sandbox.run(&format!("{UPGRADE} invalid.yaml"));
                        assert!([&old, &new].contains(&&files(sandbox)), "{context}");
                    }
                }
            }
        }
        sandbox.sh("umount memory");
    });
}
