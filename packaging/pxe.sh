# shellcheck shell=bash
# Functions that make a PXE folder, for packaging/build-pxe and the VM tests. Source this file after
# packaging/lib.sh.

# Prints a folder that holds the firmware that common network cards need to get a link, and the
# firmware's licences.
card_firmware() {
    local unpacked folder file
    unpacked=$(debian_files bookworm amd64 firmware-{bnx2,bnx2x,qlogic,misc-nonfree}) || return
    folder=$unpacked/cards
    if [[ ! -e $folder/LICENSES ]]; then
        for file in "$unpacked"/lib/firmware/{bnx2/*,bnx2x/*,qed/*,tigon/tg3*,intel/ice/ddp/ice.pkg}; do
            # CRC32 is the only xz checksum that the kernel supports.
            xz -C crc32 <"$file" | install -D -m 644 /dev/stdin "$folder/${file#"$unpacked"/lib/firmware/}.xz" || return
        done
        cp "$unpacked/usr/share/doc/firmware-bnx2/copyright" "$folder/LICENSES" || return
    fi
    echo "$folder"
}

# add_boot_loaders FOLDER ARCH: adds Debian's signed shim and GRUB for UEFI. On x86_64 it also adds
# a GRUB for BIOS.
add_boot_loaders() {
    local arch uefi=x64 unpacked
    [[ $2 == x86_64 ]] || uefi=aa64
    arch=$(debian_arch "$2")
    unpacked=$(debian_files bookworm "$arch" shim-signed "grub-efi-$arch-signed")
    install -D -m 644 "$unpacked/usr/lib/shim/shim$uefi.efi.signed" "$1/shim$uefi.efi"
    install -m 644 "$unpacked"/usr/lib/grub/*/"grubnet$uefi.efi.signed" "$1/grub$uefi.efi"
    install -m 644 "$unpacked"/usr/lib/grub/*/"gcd$uefi.efi.signed" "$1/grub$uefi-cd.efi"
    [[ $2 == x86_64 ]] || return 0
    need_packages grub-common
    unpacked=$(debian_files bookworm amd64 grub-pc-bin)/usr/lib/grub/i386-pc
    grub-mkimage -d "$unpacked" -O i386-pc-eltorito -p /boot/grub -o "$1/grub-cd.img" biosdisk iso9660 linux normal echo
    install -m 644 "$unpacked/boot_hybrid.img" "$1/grub-mbr.img"
}

# make_pxe_folder FOLDER ARCH BUILDER BINARY [ARGUMENT...]: BUILDER is a glowplug that runs on this
# machine, and BINARY is the glowplug for ARCH. The arguments are passed to `glowplug initrd`.
make_pxe_folder() {
    local folder=$1 arch=$2 kernel firmware root=/ build packages
    need_packages xz-utils
    kernel=$(debian_kernel "$arch")
    firmware=$(card_firmware)
    # shellcheck disable=SC2154 # packaging/lib.sh sets both lists
    if [[ $arch == "$(uname -m)" ]]; then
        need_packages "${storage_packages[@]}"
    else
        mapfile -t packages < <(debian_needs "$(debian_arch "$arch")" "${storage_packages[@]}")
        root=$(debian_files bookworm "$(debian_arch "$arch")" "${packages[@]}")
    fi
    build=("$3" initrd --binary "$4" --root "$root" --modules "$kernel"/lib/modules/* --firmware "$firmware" "${@:5}")
    add_boot_loaders "$folder" "$arch"
    install -m 755 "$4" "$folder/glowplug"
    # The kernel's file name must not start with "glowplug.". iPXE passes the name as a kernel
    # argument, where it would be read as one of glowplug's settings.
    install -m 644 "$kernel"/boot/vmlinuz-* "$folder/glowplug-vmlinuz"
    "${build[@]}" -o "$folder/glowplug-initrd.gz"
    # shellcheck disable=SC2154
    "${build[@]}" -o "$folder/glowplug-initrd-storage.gz" "${storage_programs[@]/#/--with=}"
}
