#!/bin/bash
# The dracut module that makes Debian's Ignition behave as Fedora CoreOS's does.
# shellcheck disable=SC2154 # dracut sets moddir

install() {
    # shellcheck source=vm-tests/stand-in/first-boot.sh
    source "$moddir/first-boot.sh"
    install_first_boot before-ignition grow-root after-ignition
    inst_multiple sort wc ip findmnt resizepart xfs_growfs /usr/lib/stand-in/grow-filesystem
}
