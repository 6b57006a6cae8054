#!/bin/bash
# The dracut module that makes Debian's Ignition behave as Flatcar's does.
# shellcheck disable=SC2154 # dracut sets moddir

install() {
    # shellcheck source=vm-tests/stand-in/first-boot.sh
    source "$moddir/first-boot.sh"
    install_first_boot oem-config skeleton first-boot-done
    inst_rules "$moddir/65-root-array.rules"
}
