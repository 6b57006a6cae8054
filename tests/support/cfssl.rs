//! A real cfssl server with a P-521 CA, set up as users' are.

use serde_json::Value;

use super::{Daemon, Sandbox, await_port};

/// All digits, so YAML would take it for a number.
pub const AUTH_KEY: &str = "00112233445566778899001122334455";

pub fn config() -> Value {
    serde_json::from_str(&include_str!("../cfssl-config.json").replace("AUTH_KEY", AUTH_KEY))
        .unwrap()
}

impl Sandbox {
    /// Makes NAME.pem and NAME-key.pem.
    pub fn make_ca(&self, name: &str) {
        self.sh(&format!(r#"echo '{{"CN":"{name}","key":{{"algo":"ecdsa","size":521}}}}' | cfssl gencert -initca - | cfssljson -bare {name}"#));
    }

    pub fn serve_ca(&self, name: &str, port: u16, config: &Value, flags: &str) -> Daemon {
        self.write(&format!("{name}.json"), config.to_string());
        let daemon = self.start(
            name,
            &format!("cfssl serve -port {port} -ca {name}.pem -ca-key {name}-key.pem -config {name}.json {flags}"),
        );
        await_port(port);
        daemon
    }

    /// The CA `ca` on port 8888, and settings for it in node.yaml, with `more` added.
    pub fn start_cfssl(&self, more: &str) -> Daemon {
        self.make_ca("ca");
        self.write_settings(more);
        self.serve_ca("ca", 8888, &config(), "")
    }

    pub fn write_settings(&self, more: &str) {
        let key = self.write("cfssl.key", format!("{AUTH_KEY}\n"));
        self.write(
            "node.yaml",
            format!(
                "master_address: 192.0.2.10:6443\nnode_name: ' Node1.Example.COM '\nnode_ip: 192.0.2.10\n\
                 cfssl:\n  servers: [http://127.0.0.1:8888]\n  auth_key_file: {key}\n{more}"
            ),
        );
    }

    /// Runs `glowplug node` with node.yaml, into root/.
    pub fn node(&self, flags: &str) -> super::Ran {
        self.run(&format!(
            "glowplug node --config node.yaml --root root {flags}"
        ))
    }

    /// Everything about the files under root/ that a write would change.
    pub fn snapshot(&self) -> String {
        self.sh("mkdir -p root; find root -mindepth 1 -printf '%p %i %m %s %C@ %l\\n' | sort")
    }

    /// A YAML file as JSON.
    pub fn yaml(&self, name: &str) -> Value {
        serde_saphyr::from_str(&self.read(name)).unwrap()
    }
}
