# shellcheck shell=bash
# shellcheck disable=SC2154 # dracut sets initdir, moddir and systemdsystemunitdir

# install_first_boot UNIT...: what each stand-in's dracut module adds, with its own units.
install_first_boot() {
    local unit
    inst_multiple tar chown cp mkdir rm mount umount blkid lsblk sgdisk
    # Debian's Ignition always relabels for SELinux, which the stand-in lacks.
    inst_simple /usr/bin/true /usr/sbin/setfiles
    # udev can miss a new filesystem's label. Ignition has it look again since 2.17; Debian's is older.
    mkdir -p "$initdir$systemdsystemunitdir/ignition-disks.service.d"
    printf '[Service]\nExecStartPost=udevadm trigger --settle --subsystem-match=block\n' \
        >"$initdir$systemdsystemunitdir/ignition-disks.service.d/udev.conf"
    inst_script "$moddir/first-boot" /usr/bin/first-boot
    inst_simple /usr/lib/systemd/network/zz-default.network
    inst_simple /usr/lib/systemd/system.conf.d/patience.conf
    for unit; do
        inst_simple "$moddir/$unit.service" "$systemdsystemunitdir/$unit.service"
        ln_r "$systemdsystemunitdir/$unit.service" "$systemdsystemunitdir/ignition-complete.target.requires/$unit.service"
    done
}
