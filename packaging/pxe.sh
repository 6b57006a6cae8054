# shellcheck shell=bash
# What packaging/build-pxe and the VM tests make a boot folder with. Source it after packaging/lib.sh.

# Prints a folder with the firmware without which a common card has no link, and its licences.
card_firmware() {
    local all folder file
    all=$(debian_files bookworm amd64 firmware-{bnx2,bnx2x,qlogic,misc-nonfree}) || return
    folder=$all/cards
    if [[ ! -e $folder/LICENSES ]]; then
        for file in "$all"/lib/firmware/{bnx2/*,bnx2x/*,qed/*,tigon/tg3*,intel/ice/ddp/ice.pkg}; do
            # The kernel knows no other check.
            xz -C crc32 <"$file" | install -D -m 644 /dev/stdin "$folder/${file#"$all"/lib/firmware/}.xz" || return
        done
        cp "$all/usr/share/doc/firmware-bnx2/copyright" "$folder/LICENSES" || return
    fi
    echo "$folder"
}

# add_boot_loaders FOLDER ARCH: Debian's signed shim and GRUB, and on x86_64 a GRUB for a BIOS.
add_boot_loaders() {
    local arch uefi=x64 all
    [[ $2 == x86_64 ]] || uefi=aa64
    arch=$(debian_arch "$2")
    all=$(debian_files bookworm "$arch" shim-signed "grub-efi-$arch-signed")
    install -D -m 644 "$all/usr/lib/shim/shim$uefi.efi.signed" "$1/shim$uefi.efi"
    install -m 644 "$all"/usr/lib/grub/*/"grubnet$uefi.efi.signed" "$1/grub$uefi.efi"
    install -m 644 "$all"/usr/lib/grub/*/"gcd$uefi.efi.signed" "$1/grub$uefi-cd.efi"
    [[ $2 == x86_64 ]] || return 0
    need_packages grub-common
    all=$(debian_files bookworm amd64 grub-pc-bin)/usr/lib/grub/i386-pc
    grub-mkimage -d "$all" -O i386-pc-eltorito -p /boot/grub -o "$1/grub-cd.img" biosdisk iso9660 linux normal echo
    install -m 644 "$all/boot_hybrid.img" "$1/grub-mbr.img"
}

# make_pxe_folder FOLDER ARCH BUILDER BINARY [ARGUMENT...]: BUILDER runs here, and BINARY on that architecture.
make_pxe_folder() {
    local folder=$1 arch=$2 kernel firmware root=/ build needs
    need_packages xz-utils
    kernel=$(debian_kernel "$arch")
    firmware=$(card_firmware)
    # shellcheck disable=SC2154 # packaging/lib.sh sets both lists
    if [[ $arch == "$(uname -m)" ]]; then
        need_packages "${storage_packages[@]}"
    else
        mapfile -t needs < <(debian_needs "$(debian_arch "$arch")" "${storage_packages[@]}")
        root=$(debian_files bookworm "$(debian_arch "$arch")" "${needs[@]}")
    fi
    build=("$3" initrd --binary "$4" --root "$root" --modules "$kernel"/lib/modules/* --firmware "$firmware" "${@:5}")
    add_boot_loaders "$folder" "$arch"
    install -m 755 "$4" "$folder/glowplug"
    # It is not called glowplug.something, since iPXE passes its name as a kernel argument.
    install -m 644 "$kernel"/boot/vmlinuz-* "$folder/glowplug-vmlinuz"
    "${build[@]}" -o "$folder/glowplug-initrd.gz"
    # shellcheck disable=SC2154
    "${build[@]}" -o "$folder/glowplug-initrd-storage.gz" "${storage_programs[@]/#/--with=}"
}
