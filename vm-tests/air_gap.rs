//! A cluster with real pods comes up from a folder and a registry that needs a password, as
//! docs/guides/air-gap.md describes. The sandbox has no route to anywhere else.

use crate::cluster::{Cluster, NEW};
use crate::machine::built;
use crate::nodes::{start_site, within};
use crate::support::{Daemon, Sandbox, await_port, sandboxed};

const REGISTRY: &str = "192.0.2.1:5000";

fn start_registry(sandbox: &Sandbox, password: &str) -> Daemon {
    sandbox.sh(&format!("htpasswd -Bbc htpasswd jo {password}"));
    let registry = sandbox.start("registry", "docker-registry serve registry.yaml");
    await_port(5000);
    registry
}

#[test]
fn a_cluster_comes_up_from_a_registry_behind_a_password_and_follows_a_new_one() {
    sandboxed(|sandbox| {
        let release_pages = start_site(sandbox);
        let registries = format!(
            "registries:\n  registry.k8s.io: &mirror {{mirror: '{REGISTRY}/carried', ca: registry.pem, secret: registry}}\n  localhost: *mirror\n"
        );
        let one_controller = |file: String| {
            let lines = file
                .lines()
                .filter(|line| !line.contains("name: c2") && !line.contains("name: c3"));
            lines.map(|line| format!("{line}\n")).collect::<String>() + &registries
        };
        let mut cluster = Cluster::prepare(sandbox, NEW, one_controller);
        sandbox.write("registry.yaml", "version: 0.1\nstorage: {filesystem: {rootdirectory: layers}}\nauth: {htpasswd: {realm: site, path: htpasswd}}\n\
            http: {addr: ':5000', tls: {certificate: registry.pem, key: registry.key}}");
        sandbox.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry \
            -addext subjectAltName=IP:192.0.2.1 -keyout registry.key -out registry.pem");
        let registry = start_registry(sandbox, "first");

        cluster.stage("Filling the folder and the registry");
        sandbox.sh(&format!(
            "glowplug mirror cluster.yaml -o carried -k key.asc -b mirror
            for image in $(glowplug-server --state state images cluster.yaml) localhost/busybox:1; do
                name=${{image##*/}}; archive=$(find {0}/*.tar {0}/{NEW} -name ${{name%:*}}.tar)
                skopeo copy -q --dest-tls-verify=false --dest-creds jo:first docker-archive:$archive docker://{REGISTRY}/carried/${{image#*/}}
            done
            rm -r mirror; mkdir -m 700 state; mv carried state/assets",
            built("STOCK").display()
        ));
        drop(release_pages);

        cluster.boot(&["c1", "w1"], "-k key.asc");
        sandbox
            .operate("secret set registry <<< jo:first")
            .succeeds();
        for node in &cluster.nodes {
            // containerd is then free to start with no images.
            within(60, || node.run("touch /var/lib/containerd/stocked"));
        }
        cluster.approve();
        cluster.write_kubeconfig();
        cluster.await_nodes();
        cluster.kubectl("apply -f web.yaml");
        cluster.await_workloads();
        cluster.resolves_a_service();

        cluster.stage("Rolling out a new password, and a unit");
        drop(registry);
        let _registry = start_registry(sandbox, "second");
        sandbox
            .operate("secret set registry <<< jo:second")
            .succeeds();
        let unit = "{name: hello.service, enabled: true, contents: \"[Service]\\nExecStart=/usr/bin/sleep 1d\\n[Install]\\nWantedBy=multi-user.target\"}";
        let snippet = format!(
            "snippets: [{{variant: flatcar, version: 1.0.0, systemd: {{units: [{unit}]}}}}]\nworkers:"
        );
        sandbox.edit_cluster("workers:", &snippet);
        let web_pod = cluster.web_pod();
        cluster.rollout("").succeeds();
        assert_eq!(cluster.web_pod(), web_pod);
        cluster.nodes[1].sh("systemctl is-active hello; systemctl is-enabled hello");
        cluster.kubectl("run pulled --image localhost/busybox:1 --image-pull-policy Always --dry-run=client -o yaml -- sleep 999 | kubectl apply -f -");
        cluster.kubectl("wait --for condition=Ready pod/pulled");
        // A machine downloads images ahead of its turn in this way.
        cluster.nodes[1].sh(&format!("ctr -n k8s.io images pull --hosts-dir /etc/glowplug/registry-hosts registry.k8s.io/kube-scheduler:{NEW}"));

        cluster.stage("Rolling out a unit that fails");
        sandbox.edit_cluster("/usr/bin/sleep 1d", "/usr/bin/false");
        cluster.rollout("w1").fails(1, "hello.service has failed");
        cluster.nodes[1].sh("systemctl is-active hello");

        cluster.stage("Rebooting the controller for a file");
        sandbox.edit_cluster("/usr/bin/false", "/usr/bin/sleep 1d");
        sandbox.edit_cluster(
            "1.0.0, systemd:",
            "1.0.0, storage: {files: [{path: /etc/unknown}]}, systemd:",
        );
        let boot_id = || cluster.nodes[0].sh("cat /proc/sys/kernel/random/boot_id");
        let first_boot = boot_id();
        cluster.rollout("c1").succeeds();
        assert_ne!(boot_id(), first_boot);
        cluster.nodes[0].sh("test -e /etc/unknown; test ! -e /var/lib/glowplug/trial.json");
        cluster.assert_none_cordoned();
        cluster.stage("Done");
    });
}
