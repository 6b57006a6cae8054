//! A small image, and stand-ins for mdadm and cryptsetup, which need drivers that only the VM tests have.

use super::Sandbox;

/// Each maps what lies 1 MiB into its first device, with no cipher. Making one leaves its mark on the device.
const MAPPER: &str = r#"#!/bin/bash -e
map() { ln -s "$(losetup -f --show $3 -o 1M "$1")" "$2"; }
mark() { yes "$1" | head -c 8192 | dd of="$2" conv=notrunc,fsync status=none; }
members=($(printf '%s\n' "$@" | grep ^/dev/loop || true))
echo "$1" >> "$HOME/mapper.log"
case $1 in
luksFormat) mark LUKS "${members[0]}" ;;
open) map "${members[0]}" "/dev/mapper/${@: -1}" "$([[ $* != *--readonly* ]] || echo -r)" ;;
--create) for member in "${members[@]}"; do mark md "$member"; done; map "${members[0]}" "$2" ;;
--assemble) map "${members[0]}" "$2" ;;
close | --stop) losetup -d "$(readlink "$2")"; rm "$2" ;;
esac
"#;

impl Sandbox {
    /// Makes `small`, of 8 MiB, with Flatcar's labels.
    pub fn small_image(&self) {
        self.sh("truncate -s 8M small; sgdisk -n 3:1M:+1M -c 3:USR-A -n 6:2M:+3M -c 6:OEM -n 9:5M:+2M -c 9:ROOT small
            mkfs.ext4 -qF -L OEM -E offset=2097152 small 3M; mkfs.ext4 -qF -L ROOT -E offset=5242880 small 2M");
    }

    /// Puts the stand-ins in stand-ins/, and gives the sandbox a /dev of its own for their devices.
    pub fn stand_in_for_stacks(&self) {
        self.write("stand-ins/mdadm", MAPPER);
        self.sh("chmod +x stand-ins/mdadm; ln -s mdadm stand-ins/cryptsetup
            mkdir /run/dev; mount -t tmpfs none /run/dev; mkdir /run/dev/{md,mapper}; cp -a /dev/{null,zero,urandom,loop-control,fd} /run/dev
            step=$(($(cat /sys/module/loop/parameters/max_part) + 1))
            for n in {0..255}; do mknod /run/dev/loop$n b 7 $((n * step)); done; mount --bind /run/dev /dev");
    }
}

/// The first 8 KiB of a member of a two-way mirror whose data starts 1 MiB in, in md's version 1.2.
pub fn mirror_superblock(name: &str, role: u8, member_bytes: u64) -> Vec<u8> {
    let mut start = vec![0; 8192];
    let mut put =
        |at: usize, bytes: &[u8]| start[4096 + at..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"\xfc\x4e\x2b\xa9\x01");
    put(16, name.as_bytes());
    put(32, format!("any:{name}").as_bytes());
    put(72, &[1]);
    put(92, &[2]);
    put(128, &2048u64.to_le_bytes());
    put(136, &(member_bytes / 512 - 2048).to_le_bytes());
    put(256, &[role]);
    start
}
