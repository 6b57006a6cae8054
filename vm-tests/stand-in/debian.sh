# shellcheck shell=bash
# The Debian system that the stand-ins are made of. Source it after packaging/lib.sh and
# tests/lib.sh.

need_root
need_packages mmdebstrap grub-pc-bin grub-efi-amd64-bin grub-common zstd squashfs-tools
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root

# make_debian KERNEL DRACUT_MODULE PACKAGE: fills $root, and gives it an /initrd that runs Ignition.
make_debian() {
    local kernel=$1 packages debian containerd version modules drivers
    packages=systemd,systemd-sysv,systemd-resolved,udev,dbus,kmod,containerd,iptables,ignition,dracut-core,dracut-network
    packages+=,gdisk,e2fsprogs,btrfs-progs,xfsprogs,dosfstools,mdadm,cryptsetup-bin,iproute2,procps,zstd,openssh-server,sudo,$3,curl
    debian=${cache:?}/debian-$(sha256sum <<<"$packages" | cut -c1-8).tar
    if [[ ! -e $debian ]]; then
        mmdebstrap --quiet --variant=essential --format=tar --include="$packages" \
            --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
            --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$debian.part" http://deb.debian.org/debian
        mv "$debian.part" "$debian"
    fi
    mkdir "$root"
    tar -C "$root" -xf "$debian"
    version=$(ls "$kernel/lib/modules")

    # Debian 12's containerd is 1.6, so only its unit and its runc stay.
    containerd=$(containerd_programs)
    rm "$root"/usr/bin/containerd*
    cp "$containerd"/{containerd,containerd-shim-runc-v2,ctr} "$root/usr/bin/"
    chroot "$root" containerd --version >&2
    install -D vm-tests/stand-in/grow-filesystem "$root/usr/lib/stand-in/grow-filesystem"

    # Only the drivers that the test machines need, to keep the image quick to install under emulation.
    modules=$root/usr/lib/modules/$version
    mkdir -p "$modules"
    cp "$kernel/lib/modules/$version"/modules.{order,builtin,builtin.modinfo} "$modules"
    drivers=(virtio_pci virtio_blk virtio_net virtio_rng e1000 nvme ahci sd_mod ext4 btrfs xfs vfat nls_cp437 nls_ascii nls_utf8
        efivarfs overlay squashfs 8021q bonding autofs4 loop raid1 dm_crypt dm_log_writes crc32c_generic xts nft_compat nft_chain_nat xt_conntrack xt_comment)
    modprobe -d "$kernel" -S "$version" --show-depends -a "${drivers[@]}" | awk '$1 == "insmod" { print $2 }' | sort -u |
        xargs cp -t "$modules"
    depmod -b "$root" "$version" 2>/dev/null

    cp vm-tests/stand-in/dhcp.network "$root/usr/lib/systemd/network/zz-default.network"
    # On a busy host, emulated udev can take minutes.
    mkdir -p "$root/usr/lib/systemd/system.conf.d"
    printf '[Manager]\nDefaultDeviceTimeoutSec=600\n' >"$root/usr/lib/systemd/system.conf.d/patience.conf"
    cp -r "$2" "$root/usr/lib/dracut/modules.d/35stand-in"
    cp vm-tests/stand-in/first-boot.sh "$root/usr/lib/dracut/modules.d/35stand-in"
    # Ignition fetches by itself, and networkd and resolved are all the network that it needs.
    sed -i 's/echo qemu systemd url-lib network/echo systemd/' "$root/usr/lib/dracut/modules.d/30ignition/module-setup.sh"
    unshare -m bash -ec "mount -t proc proc $root/proc; mount --rbind /dev $root/dev; mount -t sysfs sys $root/sys
        chroot $root dracut --quiet --no-hostonly --compress 'zstd -3' --no-early-microcode --add-drivers '${drivers[*]}' \
            --modules 'bash systemd systemd-initrd dracut-systemd systemd-networkd systemd-resolved udev-rules base fs-lib rootfs-block usrmount mdraid ignition stand-in' \
            /initrd $version"
}

# listed_accounts PROVIDES users|groups: prints the name and id of each account in a provides.yaml.
listed_accounts() {
    sed -n "/^$2:/,/^[^ ]/ s/^  \(.*\): /\1 /p" "$1" | grep -v '^root '
}

# put_account FILE NAME ID REST: adds a line to /etc/FILE, in place of any with that name or id.
put_account() {
    sed -i -E "/^$2:/d; /^[^:]*:[^:]*:$3:/d" "$root/etc/$1"
    echo "$2:*:$3:$4" >>"$root/etc/$1"
}

# copy_accounts PROVIDES: gives $root the real system's accounts, with their real ids.
copy_accounts() {
    local name id home_and_shell
    local -A group_ids
    while read -r name id; do
        group_ids[$name]=$id
        put_account group "$name" "$id" ''
    done < <(listed_accounts "$1" groups)
    while read -r name id; do
        home_and_shell=/:/usr/sbin/nologin
        [[ $name != core ]] || home_and_shell=/home/core:/bin/bash
        put_account passwd "$name" "$id" "${group_ids[$name]}::$home_and_shell"
    done < <(listed_accounts "$1" users)
    chroot "$root" pwconv
    chroot "$root" grpconv
}

# make_node_system PROVIDES PRESET: gives $root the accounts that a system's provides.yaml lists, and
# takes away what no test needs.
make_node_system() {
    copy_accounts "$1"
    echo 'core ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/core"
    echo 'AuthorizedKeysFile .ssh/authorized_keys.d/ignition' >"$root/etc/ssh/sshd_config.d/ignition.conf"
    rm -rf "$root"/usr/lib/{python3*,systemd/system-generators/cloud-init*,systemd/system/cloud-*,udev/rules.d/*cloud*} \
        "$root"/{usr/share/i18n,etc/init.d/cloud-*}
    # Ignition's units are enabled by presets, so no others may be.
    rm -rf "$root"/etc/{machine-id,hostname,resolv.conf,containerd/config.toml} "$root"/var/{cache,lib/dpkg,lib/apt,log}/* \
        "$root"/etc/systemd/system/* "$root"/usr/lib/{dracut,x86_64-linux-gnu/gconv,systemd/system-preset/*} \
        "$root"/usr/bin/{ignition-validate,perl*}
    cp "$2" "$root/usr/lib/systemd/system-preset/90-stand-in.preset"
    ln -s ../run/systemd/resolve/resolv.conf "$root/etc/resolv.conf"
    mkdir -p "$root/etc/selinux"
    printf 'SELINUX=disabled\nSELINUXTYPE=none\n' >"$root/etc/selinux/config"
}
