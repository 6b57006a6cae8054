//! `ssh_authorized_key`, with keys that OpenSSH made.

use serde_json::json;

use crate::support::configs::{CLUSTER, data, render};
use crate::support::{Ran, Sandbox, in_folder};

fn new_key(sandbox: &Sandbox, kind: &str) -> String {
    sandbox.sh(&format!(
        "rm -f id id.pub; ssh-keygen -q -t {kind} -N '' -C 'a b' -f id; cat id.pub"
    ))
}

fn render_with(sandbox: &Sandbox, key: &str) -> Ran {
    let worker = format!(
        "w1.example.com, ssh_authorized_key: {}, replace: ssh_authorized_key}}",
        json!(key)
    );
    render(sandbox, &CLUSTER.replace("W1.example.com}", &worker), "")
}

#[test]
fn a_key_that_sshd_reads_is_delivered_as_written() {
    in_folder(|sandbox| {
        for (options, kind) in [
            ("", "ed25519"),
            ("", "rsa -b 2048"),
            ("restrict,No-Pty ", "ecdsa -b 521"),
            (r#"command="echo \"a, ssh-b\" c",from="::1" "#, "ecdsa"),
        ] {
            let key = format!("{options}{}", new_key(sandbox, kind));
            render_with(sandbox, &key).succeeds();
            let config = data(sandbox, "ignition/mercury-worker-w1.ign");
            assert_eq!(
                config["passwd"]["users"][0]["sshAuthorizedKeys"],
                json!([key])
            );
        }
    });
}

#[test]
fn a_key_that_sshd_would_skip_is_refused() {
    in_folder(|sandbox| {
        let key = new_key(sandbox, "rsa -b 2048");
        let certificate = sandbox.sh("ssh-keygen -q -s id -I me id.pub; cat id-cert.pub");
        for (written, cause) in [
            (key[..200].to_owned(), "cut short"),
            (format!("{} {}", &key[..80], &key[80..]), "wrapped"),
            (format!("{}\n{}", &key[..80], &key[80..]), "wrapped"),
            (key.replace("ssh-rsa", "ssh-ed25519"), "could not read"),
            ("ssh-rsa AAAAB3Nz...".to_owned(), "could not read"),
            (key.replacen(' ', "\u{a0}", 1), "ssh_authorized_key"),
            (format!("host.example.com {key}"), "has no option"),
            (format!("command=\"a {key}"), "expected the key itself"),
            (certificate, "ssh_authorized_key"),
            ("# none".to_owned(), "at least one key"),
        ] {
            render_with(sandbox, &written).refused_for(cause);
        }
    });
}

#[test]
fn render_requires_a_key() {
    in_folder(|sandbox| {
        let without_key = CLUSTER.replace("ssh_authorized_key:", "x-key:");
        render(sandbox, &without_key, "").refused_for("ssh_authorized_key");
        let empty_list = without_key + "ssh_authorized_key: []\n";
        render(sandbox, &empty_list, "").refused_for("at least one key");
    });
}

#[test]
fn the_old_manuals_example_gets_a_warning() {
    in_folder(|sandbox| {
        let example = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIExample admin";
        let warnings = render_with(sandbox, example).succeeds().stderr();
        assert!(warnings.contains("lets nobody log in"), "{warnings}");
    });
}
