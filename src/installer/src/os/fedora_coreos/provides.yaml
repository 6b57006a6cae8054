# What Fedora CoreOS provides to the units and files that glowplug delivers. This was read from its
# source (fedora-coreos-config) and its manual. The lists are not complete: before you add an entry,
# find it there.

# Each row holds the first Fedora release of a range, and the oldest containerd in that range.
containerd:
  - {from: 34, version: v1.5.0}
  # Early builds of 35 had 1.5. They are not told apart, so that no working release is refused.
  - {from: 35, version: v1.6.0}
  - {from: 41, version: v1.7.0}
  - {from: 42, version: v2.0.0}

# No account has Flatcar's id for etcd, 232. The stand-in's build reads these too, one entry to a
# line.
users:
  root: 0
  sshd: 74
  nobody: 99
  systemd-resolve: 990
  systemd-network: 991
  chrony: 994
  kube: 996
  dockerroot: 997
  etcd: 998
  polkitd: 999
  core: 1000
groups:
  root: 0
  wheel: 10
  sudo: 16
  sshd: 74
  nobody: 99
  systemd-journal: 190
  dockerroot: 986
  systemd-resolve: 989
  systemd-network: 990
  chrony: 992
  kube: 994
  etcd: 997
  polkitd: 998
  core: 1000

programs:
  - /bin/bash
  - /bin/sh
  - /usr/bin/bash
  - /usr/bin/chcon
  - /usr/bin/chown
  - /usr/bin/containerd
  - /usr/bin/curl
  - /usr/bin/mkdir
  - /usr/bin/mount
  - /usr/bin/rm
  - /usr/bin/sh
  - /usr/bin/sync
  - /usr/bin/systemctl
  - /usr/bin/systemd-sysusers
  - /usr/bin/tar
  - /usr/lib/systemd/systemd-growfs
  - /usr/sbin/modprobe
  - /usr/sbin/setsebool

units:
  - NetworkManager.service
  - chronyd.service
  - containerd.service
  - docker.service
  - local-fs.target
  - multi-user.target
  - network-online.target
  - network.target
  - rpm-ostreed.service
  - shutdown.target
  - sysinit.target
  - systemd-remount-fs.service
  - systemd-resolved.service
  - systemd-sysusers.service
  - systemd-udev-trigger.service
  - time-sync.target
  - timers.target
  - zincati.service

# The initramfs grows the root, before any unit of the real system starts.
grows_root_late: null

# The longest of these paths that contains a file decides whether the file can be written. /home,
# /mnt, /opt, /root, /srv and /usr/local are links into /var.
read_only: [/]
writable: [/etc, /var, /dev, /proc, /run, /sys, /tmp, /home, /mnt, /opt, /root, /srv, /usr/local]

# Folders that exist on a new machine.
folders:
  - /etc/pki/ca-trust/extracted/pem/directory-hash
  - /lib/modules
  - /opt
  - /run
  - /var/lib
  - /var/log
