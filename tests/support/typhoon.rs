//! A stand-in for what `terraform apply` leaves of a Typhoon bare-metal cluster: its keys in
//! typhoon/, its flags, and its state.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Sandbox;

pub const TOKEN: [&str; 2] = ["abcdef", "0123456789abcdef"];
pub const ISSUER: &str = "https://tokens.example.com";
pub const REGISTRY_SNIPPET: &str = "variant: flatcar
version: 1.0.0
storage:
  files:
    # Ours.
    - path: /etc/registry.conf
      mode: 0640
      contents: {inline: 'mirror: yes'}
";
const CAS: [&str; 3] = ["kube-ca", "etcd-ca", "aggregation-ca"];
const LEAVES: [&str; 7] = [
    "apiserver",
    "admin",
    "controller-manager",
    "client",
    "server",
    "peer",
    "aggregation-client",
];
const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];

pub fn mac(name: &str) -> String {
    let role = if name.starts_with('c') { "c" } else { "a" };
    format!("52:54:00:00:00:{role}{}", &name[1..])
}

/// With its files in /etc/kubernetes/pki.
pub fn flags(component: &str) -> Vec<String> {
    let etcd = CONTROLLERS.map(|name| format!("https://{name}.example.com:2379"));
    let all = match component {
        "kube-apiserver" => format!(
            "allow-privileged=true anonymous-auth=false authorization-mode=Node,RBAC client-ca-file=@kube-ca.crt
            enable-admission-plugins=NodeRestriction enable-bootstrap-token-auth=true etcd-servers={}
            etcd-cafile=@etcd-ca.crt etcd-certfile=@client.crt etcd-keyfile=@client.key
            kubelet-client-certificate=@apiserver.crt kubelet-client-key=@apiserver.key
            kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname
            proxy-client-cert-file=@aggregation-client.crt proxy-client-key-file=@aggregation-client.key
            requestheader-client-ca-file=@aggregation-ca.crt requestheader-username-headers=X-Remote-User
            runtime-config=admissionregistration.k8s.io/v1beta1=true secure-port=6443
            service-account-issuer={ISSUER} service-account-jwks-uri={ISSUER}/openid/v1/jwks
            service-account-key-file=@service-account.pub service-account-signing-key-file=@service-account.key
            service-cluster-ip-range=10.3.0.0/20 tls-cert-file=@apiserver.crt tls-private-key-file=@apiserver.key",
            etcd.join(",")
        ),
        _ => "allocate-node-cidrs=true cluster-cidr=10.40.0.0/14 service-cluster-ip-range=10.3.0.0/20
            cluster-signing-cert-file=@kube-ca.crt cluster-signing-key-file=@kube-ca.key cluster-signing-duration=72h
            controllers=*,tokencleaner kubeconfig=@controller-manager.conf leader-elect=true root-ca-file=@kube-ca.crt
            service-account-private-key-file=@service-account.key use-service-account-credentials=true"
            .to_owned(),
    };
    let flag = |text: &str| format!("--{}", text.replace('@', "/etc/kubernetes/pki/"));
    all.split_whitespace().map(flag).collect()
}

fn file(path: &str, text: &str) -> Value {
    let source = format!("data:,{}", utf8_percent_encode(text, NON_ALPHANUMERIC));
    json!({"path": path, "contents": {"compression": "", "source": source}, "mode": 420})
}

fn config(files: Vec<Value>, units: Vec<Value>) -> String {
    json!({
        "ignition": {"version": "3.4.0"},
        "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 ops"]}]},
        "storage": {"files": files},
        "systemd": {"units": units},
    })
    .to_string()
}

/// Each as its kind, its name and its attributes.
fn machine(name: &str) -> Vec<(&'static str, &'static str, Value)> {
    let (mac, is_controller) = (mac(name), name.starts_with('c'));
    let (role, labels) = match name {
        _ if is_controller => (
            "controller",
            "--node-labels=node.kubernetes.io/controller=\"true\" --register-with-taints=node-role.kubernetes.io/controller=:NoSchedule",
        ),
        "w1" => ("worker", "--node-labels=node.kubernetes.io/node"),
        _ => (
            "worker",
            "--node-labels=gpu=yes --register-with-taints=gpu=yes:NoSchedule --node-labels=node.kubernetes.io/node",
        ),
    };
    let unit = |name: &str, contents: String| json!({"name": name, "contents": format!("[Service]\n{contents}\n")});
    let mut units = vec![unit(
        "kubelet.service",
        format!(
            "Environment=KUBELET_IMAGE=quay.io/poseidon/kubelet:v1.34.3\nExecStart=/usr/bin/docker run --hostname-override={name}.example.com {labels}"
        ),
    )];
    let image = "Environment=ETCD_IMAGE=quay.io/coreos/etcd:v3.5.13".to_owned();
    units.extend(is_controller.then(|| unit("etcd-member.service", image)));
    let sysctl = "fs.inotify.max_user_watches=16184\n";
    let installed = config(
        vec![
            file("/etc/hostname", &format!("{name}.example.com")),
            file("/etc/sysctl.d/max-user-watches.conf", sysctl),
        ],
        units,
    );
    let disk = if name == "w2" { "nvme0n1" } else { "sda" };
    let script = format!(
        "#!/bin/bash -ex\ncurl --retry 10 \"http://192.0.2.1:8080/ignition?mac={mac}&os=installed\" -o ignition.json
flatcar-install \\\n  -d /dev/{disk} \\\n  -C stable \\\n  -V 4459.2.1 \\\n   \\\n   \\\n  -i ignition.json\nudevadm settle\nsystemctl reboot\n"
    );
    let (profile, install) = (
        format!("mercury-{role}-{name}"),
        format!("mercury-install-{name}"),
    );
    let args = [
        "initrd=flatcar_production_pxe_image.cpio.gz",
        "flatcar.config.url=http://192.0.2.1:8080/ignition?uuid=${uuid}&mac=${mac:hexhyp}",
        "flatcar.first_boot=yes",
        "console=ttyS0,115200n8",
    ];
    let snippets = Vec::from_iter((!is_controller).then_some(REGISTRY_SNIPPET));
    let plural = if is_controller { "controllers" } else { role };
    vec![
        (
            "ct_config",
            plural,
            json!({"rendered": installed, "snippets": snippets}),
        ),
        (
            "matchbox_profile",
            plural,
            json!({"name": profile, "raw_ignition": installed}),
        ),
        (
            "matchbox_profile",
            "install",
            json!({"name": install, "args": args, "raw_ignition": config(vec![file("/opt/installer", &script)], vec![])}),
        ),
        (
            "matchbox_group",
            role,
            json!({"name": format!("mercury-{name}"), "profile": profile, "selector": {"mac": mac, "os": "installed"}}),
        ),
        (
            "matchbox_group",
            "install",
            json!({"name": format!("install-{name}"), "profile": install, "selector": {"mac": mac}}),
        ),
    ]
}

impl Sandbox {
    /// Of c1 to c3, w1 and w2, with the API at k8s.example.com.
    pub fn make_typhoon(&self) -> Value {
        self.sh(&format!(
            r#"mkdir typhoon; cd typhoon
            key() {{ openssl genrsa -traditional -out $1.key 2048; }}
            ca() {{ key $1; openssl req -x509 -key $1.key -subj $2 -days 365 -addext keyUsage=critical,keyCertSign,digitalSignature -out $1.crt; }}
            leaf() {{
                key $1; openssl req -x509 -key $1.key -CA $2.crt -CAkey $2.key -subj $3 -days 365 -out $1.crt \
                    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth ${{4:+-addext subjectAltName=$4}}
            }}
            conf() {{
                printf 'apiVersion: v1\nkind: Config\ncurrent-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n'
                echo "clusters: [{{name: c, cluster: {{server: 'https://k8s.example.com:6443', certificate-authority-data: $(base64 -w0 kube-ca.crt)}}}}]"
                echo "users: [{{name: u, user: {{$1}}}}]"
            }}
            ca kube-ca /O=typhoon/CN=kubernetes-ca; ca etcd-ca /O=etcd/CN=etcd-ca; ca aggregation-ca /CN=kubernetes-front-proxy-ca
            leaf apiserver kube-ca /O=system:masters/CN=kube-apiserver \
                $(printf DNS:%s, k8s.example.com kubernetes{{,.default{{,.svc{{,.cluster.local}}}}}})IP:10.3.0.1
            leaf admin kube-ca /O=system:masters/CN=kubernetes-admin
            leaf controller-manager kube-ca /CN=system:kube-controller-manager
            leaf aggregation-client aggregation-ca /CN=kube-apiserver
            members=DNS:c1.example.com,DNS:c2.example.com,DNS:c3.example.com
            leaf peer etcd-ca /O=etcd/CN=etcd-peer $members
            for name in client server; do leaf $name etcd-ca /O=etcd/CN=etcd-$name $members,DNS:localhost,IP:127.0.0.1; done
            key service-account; openssl pkey -in service-account.key -pubout -out service-account.pub
            for name in admin controller-manager; do
                conf "client-certificate-data: $(base64 -w0 $name.crt), client-key-data: $(base64 -w0 $name.key)" > $name.conf
            done
            conf "token: {}" > kubelet.conf"#,
            TOKEN.join(".")
        ));
        let read = |name: &str, ending: &str| self.read(&format!("typhoon/{name}.{ending}"));
        let mut all = Vec::new();
        let mut add = |module: &str, kind: &str, name: &str, attributes: Value| {
            let module = format!("module.mercury{module}");
            let is_it = |resource: &Value| {
                resource["module"] == module && resource["type"] == kind && resource["name"] == name
            };
            let index = all.iter().position(is_it).unwrap_or_else(|| {
                let mode = if kind == "ct_config" { "data" } else { "managed" };
                all.push(json!({"module": module, "mode": mode, "type": kind, "name": name, "instances": []}));
                all.len() - 1
            });
            let instances = all[index]["instances"].as_array_mut().unwrap();
            instances.push(json!({"index_key": instances.len(), "attributes": attributes}));
        };
        for name in CONTROLLERS {
            for (kind, name, attributes) in machine(name) {
                add("", kind, name, attributes);
            }
        }
        for (index, name) in ["w1", "w2"].into_iter().enumerate() {
            for (kind, name, attributes) in machine(name) {
                add(&format!(".module.workers[{index}]"), kind, name, attributes);
            }
        }
        let mut add = |kind, name, attributes| add(".module.bootstrap", kind, name, attributes);
        for (kind, names) in [
            ("tls_self_signed_cert", &CAS[..]),
            ("tls_locally_signed_cert", &LEAVES),
        ] {
            for name in names {
                add(kind, name, json!({"cert_pem": read(name, "crt")}));
                add(
                    "tls_private_key",
                    name,
                    json!({"private_key_pem": read(name, "key")}),
                );
            }
        }
        let [private, public] = ["key", "pub"].map(|ending| read("service-account", ending));
        let both = json!({"private_key_pem": private, "public_key_pem": public});
        add("tls_private_key", "service-account", both);
        let assets: Value = ["kube-apiserver", "kube-controller-manager"]
            .into_iter()
            .map(|name| {
                let command = [vec![name.to_owned()], flags(name)].concat();
                let pod = json!({"kind": "Pod", "spec": {"containers": [{"command": command}]}});
                (format!("static-manifests/{name}.yaml"), pod.to_string())
            })
            .collect();
        json!({"version": 4, "outputs": {"assets_dist": {"value": assets, "sensitive": true}}, "resources": all})
    }

    pub fn import(&self, state: &Value) -> super::Ran {
        self.write("terraform.tfstate", state.to_string());
        self.operate("import terraform.tfstate -o cluster.yaml")
    }
}
