//! Admission by a TPM, with swtpm on a socket and tpm2-tools as a second opinion.

use aws_lc_rs::hmac;

use super::*;
use crate::support::client::hex;
use crate::support::sandboxed;

#[test]
fn a_node_is_admitted_by_the_named_tpm_and_by_no_other() {
    for kind in ["ecc", "rsa"] {
        sandboxed(|sandbox| {
            // Before the server signs for a worker, it looks up the controller's name too.
            let hosts = sandbox.start_hosts(&["w1", "c1"]);
            let [(_own, digest), (_other, _)] =
                ["own", "other"].map(|name| sandbox.start_tpm(name, kind));
            let machines = HOSTS.replace(
                "name: w1",
                &format!("name: w1, tpm_ek_sha256: {}", digest.to_uppercase()),
            );
            sandbox.write("cluster.yaml", format!("{HEAD}{machines}"));
            let _server = sandbox.start_server("");
            configure(sandbox, &hosts[0]);
            let node = |tpm: &str| {
                hosts[0].run(&format!(
                    "sed \"s|^server:|&\\n  tpm: $PWD/{tpm}.sock|\" /etc/glowplug/node.yaml > tpm.yaml; glowplug node --config tpm.yaml --timeout 2"
                ))
            };
            for (tpm, cause) in [
                ("absent", "is a TPM 2.0 switched on"),
                ("other", "its TPM is another one"),
            ] {
                node(tpm).refused_for(cause);
                let shown = sandbox.show("w1");
                assert_eq!(shown["state"], "pending");
                has(&shown["detail"], cause);
            }
            node("own").succeeds();
            assert_eq!(sandbox.show("w1")["key"]["reason"], "by its TPM");
        });
    }
}

fn tools(sandbox: &Sandbox, tpm: &str, script: &str) {
    sandbox.sh(&format!(
        "export TPM2TOOLS_TCTI=swtpm:path=$PWD/{tpm}.sock; {script}; tpm2_flushcontext -t"
    ));
}

/// Returns the enrolment step that presents both of a TPM's keys.
fn keys(sandbox: &Sandbox, tpm: &str) -> Value {
    tools(
        sandbox,
        tpm,
        &format!(
            "tpm2_createek -G ecc -c {tpm}.ctx -u ek.pub; tpm2_flushcontext -t
            tpm2_createprimary -C e -G ecc256:ecdsa-sha256:null -c {tpm}-ak.ctx \
                -a 'fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign'
            tpm2_flushcontext -t; tpm2_readpublic -c {tpm}-ak.ctx -o ak.pub"
        ),
    );
    let public = |name| hex(&std::fs::read(sandbox.path(name)).unwrap()[2..]);
    json!({"keys": {"endorsement": public("ek.pub"), "attestation": public("ak.pub")}})
}

fn secret(sandbox: &Sandbox, challenge: &Value) -> hmac::Key {
    let sized = |name: &str| {
        let digits = challenge[name]
            .as_str()
            .unwrap_or_else(|| panic!("{challenge}"));
        format!("{:04x}{digits}", digits.len() / 2)
    };
    let credential =
        format!("badcc0de00000001{}{}", sized("blob"), sized("wrapped")).to_uppercase();
    tools(sandbox, "own", &format!(
        "basenc -d --base16 <<< {credential} > credential; tpm2_startauthsession --policy-session -S session; tpm2_policysecret -S session -c e
        tpm2_activatecredential -c own-ak.ctx -C own.ctx -i credential -o secret -P session:session; tpm2_flushcontext session"
    ));
    hmac::Key::new(
        hmac::HMAC_SHA256,
        &std::fs::read(sandbox.path("secret")).unwrap(),
    )
}

#[test]
fn a_challenge_serves_once_and_for_one_key() {
    sandboxed(|sandbox| {
        let [(_own, digest), (_other, _)] =
            ["own", "other"].map(|name| sandbox.start_tpm(name, "ecc"));
        let _server = start(sandbox, 1, "");
        sandbox.edit_cluster("name: w1", &format!("name: w1, tpm_ek_sha256: {digest}"));
        let step = |key: &Key, tpm: &Value| {
            session(key, 1)
                .call("/v1/enrol", &json!({"node_name": domain(1), "tpm": tpm}))
                .unwrap()
                .1
        };
        let proof = |secret: &hmac::Key, key: &Key| json!({"proof": hex(hmac::sign(secret, key.fingerprint.as_bytes()))});
        let (node, thief) = (Key::generate(), Key::generate());
        has(&enrol(&thief, 1), "yet to prove its TPM");
        assert_eq!(sandbox.show("w1")["command"], Value::Null);
        has(
            &step(&thief, &keys(sandbox, "other")),
            "it has a different TPM",
        );

        let node_keys = keys(sandbox, "own");
        let first = secret(sandbox, &step(&node, &node_keys));
        has(&step(&thief, &proof(&first, &thief)), "no open challenge");
        assert_eq!(step(&thief, &node_keys)["state"], "challenge");
        has(&step(&thief, &proof(&first, &node)), "its proof is wrong");
        has(&step(&node, &json!({"proof": "00"})), "its proof is wrong");
        has(&step(&node, &proof(&first, &node)), "no open challenge");

        let second = secret(sandbox, &step(&node, &node_keys));
        assert_eq!(step(&node, &proof(&second, &node))["state"], "enrolled");
        sandbox.operate("reinstall w1 --yes").succeeds();
        boot_script(&mac(1));
        has(&step(&thief, &proof(&second, &thief)), "no open challenge");
        assert_eq!(sandbox.show("w1")["key"], Value::Null);
    });
}
