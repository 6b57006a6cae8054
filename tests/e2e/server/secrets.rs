//! Secrets that an operator stores, and the settings that use them.

use super::follow::{CLUSTER, roll_out};
use super::system::{install_under_roots, roll_out_under_roots};
use super::*;
use crate::support::sandboxed;

const USES: &str = "secret_files: [{path: /etc/app/token, secret: token, mode: 0644}]
registries: {docker.io: {mirror: 'mirror.example.com:5000', ca: ca.pem, secret: login}}
extra_manifests: [{secret: manifest}]
";

fn set(sandbox: &Sandbox, name: &str, contents: &str) {
    sandbox.write("contents", contents);
    sandbox
        .operate(&format!("secret set {name} < contents"))
        .succeeds();
}

#[test]
fn secrets_reach_only_their_machines_and_appear_nowhere_else() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        sandbox.make_ca("ca");
        sandbox.write("cluster.yaml", format!("{CLUSTER}{HOSTS}"));
        let _server = sandbox.start_server("");
        install_under_roots(sandbox, &hosts);
        sandbox.edit_cluster("workers:", &format!("{USES}workers:"));
        sandbox
            .operate("rollout")
            .refused_for("login, manifest, token");
        has(&sandbox.operate("secret list").stdout().into(), "missing");
        sandbox
            .operate("secret set token < /dev/null")
            .refused_for("empty");
        sandbox
            .operate("secret set ../ca-key.pem <<< a")
            .refused_for("secret's name");

        for wrong in ["nocolon", r#"'{"auths":{}}'"#] {
            (sandbox.operate(&format!("secret set login <<< {wrong}")))
                .refused_for("USER:PASSWORD");
        }
        set(sandbox, "token", "hush-1");
        set(sandbox, "login", "jo:hush@2\r\n");
        set(
            sandbox,
            "manifest",
            "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {a: hush-3}}",
        );
        sandbox.sh("mkdir c1/etc/app; echo mine > c1/etc/app/token");
        let (_, output) = roll_out(sandbox, &hosts, |root| {
            format!("glowplug follow --root {root}")
        });
        assert!(
            output.contains("would overwrite /etc/app/token"),
            "{output}"
        );
        sandbox.sh("grep -q mine c1/etc/app/token; rm c1/etc/app/token");
        roll_out_under_roots(sandbox, &hosts);
        assert_eq!(
            sandbox.sh("stat -c %a w1/etc/app/token; cat w1/etc/app/token"),
            "644\nhush-1"
        );
        has(
            &sandbox.read("w1/etc/glowplug/registry-logins.json").into(),
            "hush@2\\\"]",
        );
        sandbox.sh(
            "cmp ca.pem w1/etc/containerd/certs.d/docker.io/glowplug-ca.crt
            grep -q hush-3 c1/etc/kubernetes/cluster-manifests/extra-001.yaml",
        );
        sandbox.run("grep -r hush-3 w1").exits(1);
        assert_eq!(sandbox.show("w1")["behind"], json!([]));

        set(
            sandbox,
            "manifest",
            "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {a: hush-4}}",
        );
        assert_eq!(
            sandbox.operate("rollout --dry-run").stdout(),
            "c1: the secret manifest\n"
        );
        set(sandbox, "token", "hush-5");
        assert_eq!(
            sandbox.operate("rollout --dry-run --skip c1 w1").stdout(),
            "nothing to roll out\n"
        );
        let snippet = "snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /etc/app/other}]}}]";
        sandbox.write("clash.yaml", sandbox.read("cluster.yaml") + snippet);
        sandbox.sh("sed -i s,/etc/app/token,/etc/app/other, clash.yaml");
        (sandbox.run("glowplug-server check clash.yaml")).refused_for("also writes /etc/app/other");
        let node = "glowplug node --config w1/etc/glowplug/node.yaml --root w1";
        assert_eq!(hosts[1].sh(node), "up to date");
        roll_out_under_roots(sandbox, &hosts);
        assert_eq!(sandbox.read("w1/etc/app/token"), "hush-5");

        sandbox
            .operate("secret delete token")
            .refused_for("still names token, for c1, w1");
        let shown = sandbox.sh(
            "ask() { glowplug-server --state state \"$@\" 2>&1; }
            ask events; ask machines --json; ask show c1 --json; ask settings c1; ask plan cluster.yaml; ask secret list
            curl -fsSm 60 127.0.0.1:8081/machines/c1 'http://127.0.0.1:8080/ignition?mac=52:54:00:00:00:c1&os=installed'
            echo other > w1/etc/app/token; cat *.log",
        ) + &hosts[1].sh(&format!("{node} --dry-run 2>&1"));
        assert!(
            shown.contains("would write /etc/app/token") && !shown.contains("hush"),
            "{shown}"
        );

        sandbox.edit_cluster(USES, "cached_install: false\n");
        roll_out_under_roots(sandbox, &hosts);
        sandbox.run("grep -r hush c1 w1").exits(1);
        sandbox.operate("secret delete token").succeeds();
    });
}

#[test]
fn a_machine_is_refused_a_secret_that_is_not_named_for_it() {
    sandboxed(|sandbox| {
        list(sandbox, 2, "");
        sandbox.sh("sed -i 's|name: w1,|& secret_files: [{path: /etc/a, secret: token}, {path: /etc/b, secret: ca-key.pem}],|' cluster.yaml");
        let _server = sandbox.start_server("");
        set(sandbox, "token", "hush");
        let keys = [0, 1, 2].map(enrolled);
        let ask = |number: u16, name: &str| {
            let path = format!("/v1/stored-secrets/{name}");
            session(&keys[usize::from(number)], number)
                .call(&path, &Value::Null)
                .unwrap()
        };
        assert_eq!(ask(1, "token").1["contents"], "aHVzaA==");
        refused(ask(0, "token"), "does not name the secret");
        refused(ask(2, "token"), "does not name the secret");
        assert_eq!(ask(1, "ca-key.pem").0, 404);
        assert_eq!(plain("/v1/stored-secrets/token", &Value::Null).0, 404);
    });
}

#[test]
fn a_proxys_login_is_added_on_the_node_which_then_boots_without_the_server() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let proxy = "proxy: {http: 'http://proxy.example.com:3128', secret: proxy}\n";
        sandbox.write("cluster.yaml", format!("{CLUSTER}{HOSTS}{proxy}"));
        sandbox
            .run("glowplug-server check cluster.yaml")
            .refused_for("cached_install: true");
        sandbox.sh("echo 'cached_install: true' >> cluster.yaml; mkdir empty");
        let server = sandbox.start_server("-b empty");
        set(sandbox, "proxy", "jo:p@ss\"%41\n");
        install_under_roots(sandbox, &hosts[1..]);
        drop(server);
        hosts[1].sh("rm w1/etc/glowplug/proxy-login.env; glowplug node --boot --config w1/etc/glowplug/node.yaml --root w1");
        assert_eq!(
            sandbox.sh(". w1/etc/glowplug/proxy-login.env; echo $HTTPS_PROXY; stat -c %a w1/etc/glowplug/proxy-login.env"),
            "http://jo:p%40ss%22%2541@proxy.example.com:3128\n600"
        );
    });
}
