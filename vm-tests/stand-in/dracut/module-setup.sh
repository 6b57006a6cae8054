#!/bin/bash
# The dracut module that makes Debian's Ignition behave as Flatcar's does.
# shellcheck disable=SC2154 # dracut sets moddir, initdir and systemdsystemunitdir

install() {
    local unit
    inst_multiple tar chown cp mkdir rm mount umount
    # Debian's Ignition always relabels for SELinux, which the stand-in lacks.
    inst_simple /usr/bin/true /usr/sbin/setfiles
    inst_script "$moddir/first-boot" /usr/bin/first-boot
    inst_rules "$moddir/65-root-array.rules"
    inst_simple /usr/lib/systemd/network/zz-default.network
    inst_simple /usr/lib/systemd/system.conf.d/patience.conf
    for unit in oem-config skeleton first-boot-done; do
        inst_simple "$moddir/$unit.service" "$systemdsystemunitdir/$unit.service"
        ln_r "$systemdsystemunitdir/$unit.service" "$systemdsystemunitdir/ignition-complete.target.requires/$unit.service"
    done
}
