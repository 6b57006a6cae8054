//! Several machines inside one sandbox, each with namespaces of its own, on one bridge.

use nix::sched::{CloneFlags, setns, unshare};

use super::{Daemon, Sandbox, eventually};

/// The sandbox's own address on the bridge.
pub const HUB: &str = "192.0.2.1";

pub struct Host<'a> {
    sandbox: &'a Sandbox,
    pub name: String,
    holder: Daemon,
}

impl Sandbox {
    /// NAME.example.com has the address 192.0.2.11, and so on.
    pub fn start_hosts(&self, names: &[&str]) -> Vec<Host<'_>> {
        let hosts: String = names
            .iter()
            .zip(11..)
            .map(|(name, number)| format!("192.0.2.{number} {name}.example.com\n"))
            .collect();
        self.write("hosts", format!("127.0.0.1 localhost\n{hosts}"));
        self.sh(&format!("ip link add hub type bridge; ip address add {HUB}/24 dev hub; ip link set hub up; mount --bind hosts /etc/hosts"));
        let start = |(name, number): (&&str, u8)| {
            let holder = self.start(
                name,
                &format!("unshare --net --mount --uts sh -c 'touch {name}.up; exec sleep 1h'"),
            );
            eventually("namespaces", || {
                self.path(&format!("{name}.up")).exists().then_some(())
            });
            self.sh(&format!(
                "ip link add {name} master hub up type veth peer name eth0 netns {}",
                holder.child.id()
            ));
            let host = Host {
                sandbox: self,
                name: name.to_string(),
                holder,
            };
            host.enter(|| {
                self.sh(&format!(
                    "mount -t tmpfs none /run; hostname {name}.example.com; ip link set lo up; ip link set eth0 up
                    ip address add 192.0.2.{number}/24 dev eth0; ip route add default via {HUB}"
                ));
                self.shield_host();
                // A container has a /tmp of its own, but the checkout may lie in the host's.
                self.sh("mount --bind hosts /etc/hosts; mkdir -p /run/tmp/{upper,work}; chmod 1777 /run/tmp/upper
                    mount -t overlay overlay -o lowerdir=/tmp,upperdir=/run/tmp/upper,workdir=/run/tmp/work /tmp");
            });
            host
        };
        names.iter().zip(11..).map(start).collect()
    }
}

impl Host<'_> {
    /// Whatever `work` starts runs on this machine.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let id = self.holder.child.id();
        let inside = || {
            unshare(CloneFlags::CLONE_FS).unwrap();
            for kind in ["net", "uts", "mnt"] {
                setns(
                    std::fs::File::open(format!("/proc/{id}/ns/{kind}")).unwrap(),
                    CloneFlags::empty(),
                )
                .unwrap();
            }
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// The id of a process that is always in this machine's namespaces.
    pub fn process(&self) -> u32 {
        self.holder.child.id()
    }

    pub fn run(&self, script: &str) -> super::Ran {
        let sandbox = self.sandbox;
        self.enter(|| sandbox.run(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).succeeds().stdout().trim_end().to_owned()
    }

    pub fn start(&self, name: &str, script: &str) -> Daemon {
        let sandbox = self.sandbox;
        self.enter(|| sandbox.start(&format!("{}-{name}", self.name), script))
    }
}
