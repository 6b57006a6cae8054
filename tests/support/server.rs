//! glowplug-server on its default ports, with cluster.yaml and state/ in the sandbox.

use serde_json::Value;

use super::{Daemon, Ran, Sandbox, await_port, eventually};

impl Sandbox {
    pub fn start_server(&self, flags: &str) -> Daemon {
        // A copy, so that it finds no dist/pxe beside it, whatever else has been built.
        self.sh("mkdir -p own; cp -u $(command -v glowplug glowplug-server) own");
        let mut server = self.start(
            "server",
            &format!("own/glowplug-server run cluster.yaml --state state {flags}"),
        );
        await_port(8081);
        eventually("the server", || {
            assert!(server.child.try_wait().unwrap().is_none(), "it has ended");
            let health = self.run("curl -sm 60 127.0.0.1:8081/healthz");
            health.output.status.success().then_some(())
        });
        server
    }

    /// With the files that `packaging/build-pxe` makes. Each has little more than its architecture.
    pub fn make_boot_folder(&self, folder: &str, architecture: &str) {
        let (uefi, machine) = match architecture {
            "x86_64" => ("x64", [0x64, 0x86]),
            _ => ("aa64", [0x64, 0xaa]),
        };
        let names = format!(
            "glowplug glowplug-vmlinuz shim{uefi}.efi grub{uefi}.efi grub{uefi}-cd.efi grub-cd.img grub-mbr.img"
        );
        for name in names.split(' ') {
            let mut bytes = [b"MZ", name.as_bytes(), &[0; 4096]].concat();
            bytes[0x3c] = 0x40;
            bytes[0x44..0x46].copy_from_slice(&machine);
            self.write(&format!("{folder}/{name}"), bytes);
        }
        self.sh(&format!(
            "echo glowplug for {architecture} | gzip > {folder}/glowplug-initrd.gz"
        ));
    }

    /// As `start`, with a terminal that `type_into` writes to. The command has no single quote.
    pub fn start_on_terminal(&self, name: &str, command: &str) -> Daemon {
        self.sh(&format!("rm -f {name}.keys; mkfifo {name}.keys"));
        self.start(
            name,
            &format!("script -qefc '{command}' /dev/null <> {name}.keys"),
        )
    }

    pub fn type_into(&self, name: &str, line: &str) {
        self.sh(&format!("echo {line} > {name}.keys"));
    }

    /// An operator's command.
    pub fn operate(&self, arguments: &str) -> Ran {
        self.run(&format!("glowplug-server --state state {arguments}"))
    }

    #[track_caller]
    pub fn ask_server(&self, arguments: &str) -> Value {
        let ran = self.operate(&format!("{arguments} --json")).succeeds();
        serde_json::from_str(&ran.stdout()).unwrap()
    }

    #[track_caller]
    pub fn show(&self, name: &str) -> Value {
        self.ask_server(&format!("show {name}"))
    }

    /// Returns once the server has taken the file up.
    pub fn edit_cluster(&self, old: &str, new: &str) {
        let count = || self.read("server.log").matches("reloaded").count();
        let (before, text) = (count(), self.read("cluster.yaml"));
        assert!(text.contains(old), "{text}");
        self.write("cluster.yaml", text.replace(old, new));
        eventually("the edit", || (count() > before).then_some(()));
    }

    /// Starts a TPM on the socket NAME.sock, and returns the digest that tpm2-tools gives of its
    /// endorsement key. `kind` is rsa or ecc.
    pub fn start_tpm(&self, name: &str, kind: &str) -> (Daemon, String) {
        let socket = self.path(&format!("{name}.sock"));
        let socket = socket.display();
        self.sh(&format!("mkdir -p {name}"));
        let tpm = self.start(
            name,
            &format!("swtpm socket --tpm2 --tpmstate dir={name} --server type=unixio,path={socket} --ctrl type=unixio,path={socket}.ctrl --flags startup-clear"),
        );
        let digest = eventually("the TPM", || {
            let ran = self.run(&format!(
                "export TPM2TOOLS_TCTI=swtpm:path={socket}; tpm2_createek -G {kind} -c {name}.ctx -f der -u {name}.der; tpm2_flushcontext -t; sha256sum < {name}.der"
            ));
            ran.output
                .status
                .success()
                .then(|| ran.stdout()[..64].to_owned())
        });
        (tpm, digest)
    }
}
