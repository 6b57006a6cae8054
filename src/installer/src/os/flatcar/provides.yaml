# What Flatcar provides to the units and files that glowplug delivers. This was read from Flatcar's
# source (scripts, baselayout and init), for LTS 4081 and stable 4459 and 4593. The lists are not
# complete: before you add an entry, find it in those releases.

# Each row holds the first release of a range, and the oldest containerd in that range.
containerd:
  - {from: 3185, version: v1.6.0}
  - {from: 3665, version: v1.7.0}
  - {from: 4277, version: v2.0.0}

# These are in /usr/share/baselayout. The stand-in's build reads them too, one entry to a line.
users:
  root: 0
  sshd: 204
  etcd: 232
  docker: 233
  systemd-network: 244
  systemd-resolve: 245
  core: 500
  nobody: 65534
groups:
  root: 0
  sudo: 150
  sshd: 204
  etcd: 232
  docker: 233
  systemd-network: 244
  systemd-resolve: 245
  systemd-journal: 248
  core: 500
  nobody: 65534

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

units:
  - containerd.service
  - docker.service
  - extend-filesystems.service
  - local-fs.target
  - locksmithd.service
  - multi-user.target
  - network-online.target
  - network.target
  - shutdown.target
  - sshd.socket
  - sysinit.target
  - systemd-networkd.service
  - systemd-remount-fs.service
  - systemd-resolved.service
  - systemd-sysusers.service
  - systemd-timesyncd.service
  - systemd-udev-trigger.service
  - time-sync.target
  - timers.target
  - update-engine.service

# This unit grows ROOT while other services start, and the system orders nothing after it.
grows_root_late: extend-filesystems.service

# The longest of these paths that contains a file decides whether the file can be written.
read_only: [/usr, /bin, /sbin, /lib, /lib64]
writable: [/, /usr/share/oem]

# Folders that exist on a new machine.
folders:
  - /etc/ssl/certs
  - /lib/modules
  - /opt/bin
  - /run
  - /usr/share/ca-certificates
  - /var/lib/etcd
  - /var/log
