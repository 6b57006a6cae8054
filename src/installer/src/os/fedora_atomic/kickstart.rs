//! The kickstart, which installs the system and fetches its cloud-config.

use crate::os::provisioner::Host;

const NOCLOUD: &str = "/var/cloud-init";

/// Returns the kickstart. `FedoraAtomic::check` and the cluster file's parser have made sure that
/// every value used here is present and needs no quoting.
pub fn text(host: &Host<'_>, folder: &str) -> String {
    let (name, endpoint, mac) = (host.cluster_name, host.endpoint, host.mac);
    let disk = host.os.disk.as_deref().unwrap_or_default();
    let (disk, version) = (disk.trim_start_matches("/dev/"), host.os.version());
    format!(
        r#"lang en_US.UTF-8
keyboard us
timezone --utc Etc/UTC
network --bootproto=dhcp --device=link --activate --onboot=on

ignoredisk --only-use={disk}
zerombr
clearpart --all --initlabel
autopart --type=lvm --noswap
bootloader --timeout=1 --append="ds=nocloud\;seedfrom={NOCLOUD}/"
ostreesetup --osname=fedora-atomic --remote=fedora-atomic --url={endpoint}{folder}/repo --ref=fedora/{version}/x86_64/atomic-host --nogpg

# Anaconda insists on an account. cloud-init makes the real one.
rootpw --lock
user --name=none
selinux --permissive
firewall --disabled
services --enabled=cloud-init,cloud-init-local,cloud-config,cloud-final
reboot

%post --erroronfail
set -e
mkdir -p -m 700 {NOCLOUD}
curl --fail --retry 10 "{endpoint}/generic?mac={mac}&os=installed" -o {NOCLOUD}/user-data
grep -q '^#cloud-config' {NOCLOUD}/user-data
echo "instance-id: {name}-{}" > {NOCLOUD}/meta-data
userdel -r none
%end
"#,
        host.member.name
    )
}
