# shellcheck shell=bash
# The benchmark's cases for `glowplug install`. Each disk is compared with its image afterwards.

release=$(cached_release full)
packed_name=flatcar_production_image.bin.bz2
mkdir -p "${scratch:?}/mirror"
ln -s "$release/assets/flatcar/9999.0.0" "$scratch/mirror/full"
serve "$scratch/mirror"
echo '{"ignition":{"version":"3.4.0"}}' >"$scratch/config.ign"
export GNUPGHOME=$scratch/gnupg
mkdir -m 700 "$GNUPGHOME"
gpg --batch --quiet --import "$release/secret-key.gpg" 2>/dev/null
gpgconf --kill all

# This is the pipeline with which flatcar-install writes a disk. It leaves out that script's probing,
# its waits for udev and its mount of the OEM partition.
cat >"$scratch/pipeline" <<'SCRIPT'
set -euo pipefail
wget -q -O "$3/image.sig" "$1.sig"
rm -f "$3/fifo" && mkfifo "$3/fifo"
gpg --batch --quiet --no-autostart --verify "$3/image.sig" - <"$3/fifo" &
wget -q -O - "$1" | tee "$3/fifo" | lbzip2 -cd | dd bs=1M conv=nocreat,fsync of="$2" status=none
wait $!
SCRIPT
install=("${binary:?}" install -b "${mirror:?}" -k "$release/key.asc")

# A case overrides these defaults by declaring local variables with the same names.
version=full image=$release/image.bin disk_size=10G disk_folder=$scratch direct_io=on

blank_disk() {
    detach_disks
    rm -f "$scratch/disk" "$disk_folder/backing"
    truncate -s "$disk_size" "$disk_folder/backing"
    ln -s "$disk_folder/backing" "$scratch/disk"
    disk=$(losetup --find --show --partscan --direct-io="$direct_io" "$scratch/disk")
    sync
    # A virtual disk stays busy with the last run's writes and discards after `sync` has returned.
    sleep 10
    # Load the image into the page cache, so that no case measures the mirror's disk.
    [[ ! -e $scratch/mirror/$version/$packed_name ]] || cat "$scratch/mirror/$version/$packed_name" >/dev/null
}

# check_partitions NUMBER...: compares these partitions with the image. qemu-img skips holes, whereas
# cmp would read all 8 GiB.
check_partitions() {
    local number first last part
    for number; do
        read -r first last < <(sgdisk -p "$image" | awk -v n="$number" '$1 == n { print $2, $3 }')
        part=driver=raw,offset=$((first * 512)),size=$(((last - first + 1) * 512)),file.filename
        qemu-img compare -qU --image-opts "$part=$image" "$part=$scratch/disk" || die "partition $number differs from the image"
    done
}

time_pipeline() {
    measure "$1" bash "$scratch/pipeline" "$mirror/$version/$packed_name" "$disk" "$scratch"
    check_partitions 1 2 3 4 6 7 9
}

# time_glowplug NAME [WRAPPER...]
time_glowplug() {
    measure "$@" "${install[@]}" -V "$version" -i "$scratch/config.ign" -d "$disk"
    check_partitions 1 2 3 4 7 9
    sgdisk -v "$disk" | grep -q 'No problems found' || die "sgdisk found problems in the partition table"
}

side_by_side() {
    for ((round = 1; round <= ${rounds:?}; round++)); do
        blank_disk
        time_pipeline pipeline
        blank_disk
        time_glowplug glowplug
        "$@"
    done
    compare glowplug pipeline
}

# Puts standard input on the mirror as the image of release $version, and signs it.
publish() {
    mkdir -p "$scratch/mirror/$version"
    cat >"$scratch/mirror/$version/$packed_name"
    gpg --batch --quiet --yes --digest-algo SHA512 --detach-sign "$scratch/mirror/$version/$packed_name"
    gpgconf --kill all
}

case_install() {
    side_by_side time_glowplug glowplug-used-disk
    compare glowplug-used-disk pipeline
}

case_cores() {
    for ((round = 1; round <= rounds; round++)); do
        blank_disk
        time_glowplug one-core taskset -c 0
        blank_disk
        time_glowplug two-cores taskset -c 0,1
    done
    compare two-cores one-core
}

# Profiles the copy of the release build that still has its symbols. Each thread is named after its
# stage. The stages inside the bzip2 threads are told apart by their symbols.
case_stages() {
    local install=("${CARGO_TARGET_DIR:-target}/$(uname -m)-unknown-linux-musl/release/glowplug" "${install[@]:1}")
    blank_disk
    time_glowplug profiled perf record -e cpu-clock -F 1000 -o "$scratch/profile"
    perf report -i "$scratch/profile" --stdio -q -F sample,comm,sym 2>/dev/null | awk '
        { stage = $2 }
        $2 == "bzip2" { stage = stage (/huffman|coding/ ? ": Huffman" : /mtf/ ? ": move-to-front" : /bwt/ ? ": inverse sort" : ": the rest") }
        { samples[stage] += $1 }
        END { for (stage in samples) printf "  %-22s %6.2f s CPU\n", stage, samples[stage] / 1000 }' | sort
}

# A loop device on ramfs has no command for zeroing, so the kernel must write every zero.
case_no_zeroing() {
    local disk_folder=$scratch/ram direct_io=off
    mkdir "$disk_folder"
    mount -t ramfs none "$disk_folder"
    side_by_side
    (($(cat "/sys/block/${disk#/dev/}/queue/write_zeroes_max_bytes") == 0)) || die "the loop device supports zeroing, so this case did not measure a disk without it"
    detach_disks
    umount "$disk_folder"
}

at_a_gigabit() {
    tc qdisc add dev lo root tbf rate 1gbit burst 1m latency 50ms
    "$@"
    tc qdisc delete dev lo root
}

case_gigabit() {
    at_a_gigabit side_by_side measure download wget -q -O /dev/null "$mirror/$version/$packed_name"
    awk -v ours="$(median glowplug)" -v bare="$(median download)" 'BEGIN {
        printf "the bare download: median %.2f s, and the install takes %.1f%% longer\n", bare, 100 * (ours / bare - 1)
    }'
}

# Compares each percentage in the progress bar with the percentage of the install's time that had
# passed when it was shown, and prints the largest difference.
watch_progress() {
    local line started
    for ((round = 1; round <= rounds; round++)); do
        blank_disk
        started=$EPOCHREALTIME
        {
            TERM=xterm script -qefc "${install[*]@Q} -V $version -d $disk" /dev/null </dev/null |
                while read -r -d $'\r' line; do
                    [[ ! $line =~ \]\ writing\ ([0-9]+)% ]] || echo "$EPOCHREALTIME ${BASH_REMATCH[1]}"
                done
            echo "$EPOCHREALTIME 100"
        } | awk -v name="$1" -v started="$started" '{ time[NR] = $1 - started; shown[NR] = $2 } END {
            for (at in time) {
                error = shown[at] - 100 * time[at] / time[NR]
                if (error ^ 2 > worst ^ 2) worst = error
            }
            printf "  %-22s %3d readings in %.2f s, at most %+.1f points off\n", name, NR - 1, time[NR], worst
        }'
    done
}

case_progress() {
    watch_progress loopback
    at_a_gigabit watch_progress gigabit
}

# Publishes the full image with the contents of its USR-A partition replaced by text files from this
# machine.
publish_text() {
    [[ ! -e $image ]] || return 0
    cp --sparse=always "$release/image.bin" "$image"
    {
        find /usr/include /usr/share "${CARGO_HOME:-$HOME/.cargo}/registry/src" -type f -size +1 -print0 | sort -z |
            xargs -0 grep -lIZ . | xargs -0 cat 2>/dev/null | head -c 420M >"$scratch/text"
    } || [[ -s $scratch/text ]]
    while (($(stat -c %s "$scratch/text") < 420 << 20)); do head -c 10M "$scratch/text" | tee -a "$scratch/text" >/dev/null; done
    dd if="$scratch/text" of="$image" bs=1M seek=$(($(sgdisk -p "$image" | awk '$1 == 3 { print $2 }') / 2048)) conv=notrunc status=none
    rm "$scratch/text"
    lbzip2 -c "$image" | publish
}

case_text() {
    local version=text image=$scratch/text.bin
    publish_text
    side_by_side
}

# Installs an image whose one partition holds ten copies of the full image. The copies need no new
# compression, because concatenated bzip2 files are a valid bzip2 file.
case_large() {
    local size
    size=$(stat -c %s "$image")
    blank_disk
    time_glowplug glowplug
    local version=large disk_size=$((10 * size + (2 << 20)))
    truncate -s "$disk_size" "$scratch/table"
    sgdisk -n "1:1M:+$((10 * size >> 20))M" "$scratch/table" >/dev/null
    {
        head -c 1M "$scratch/table" | lbzip2
        for _ in {1..10}; do cat "$scratch/mirror/full/$packed_name"; done
        tail -c 1M "$scratch/table" | lbzip2
    } | publish
    blank_disk
    measure ten-times-as-large "${install[@]}" -V large -d "$disk"
    cmp -i "0:$((9 * size + (1 << 20)))" -n "$size" "$image" "$disk" || die "the last copy differs from the image"
    rm -r "$scratch/mirror/large"
}

# For an image without a signature, the first pass of --verify-first does nothing but decode, so the
# time that glowplug logs for that pass is the decoder's.
time_decoders() {
    ln -sf "$scratch/mirror/$version/$packed_name" "$scratch/unsigned.bz2"
    echo "the $version image, $(stat -Lc %s "$scratch/unsigned.bz2") bytes:"
    for ((round = 1; round <= rounds; round++)); do
        measure lbzip2 lbzip2 -t "$scratch/unsigned.bz2"
        # shellcheck disable=SC2016 # the inner shell expands these
        measure mibz2 sh -c 'exec "$0" "$(nproc)" <"$1" >/dev/null' "${cache:?}/mibz2/bin/bzcat" "$scratch/unsigned.bz2"
        blank_disk
        "$binary" install -f "$scratch/unsigned.bz2" --verify-first always -d "$disk" 2>&1 |
            grep -oP 'verifying 100%.* done in \K[0-9.]+' >>"$scratch/glowplug.times"
    done
    echo "medians: glowplug $(median glowplug) s, mibz2 $(median mibz2) s, lbzip2 $(median lbzip2) s"
    rm "$scratch"/*.times
}

case_decoder() {
    time_decoders
    local version=text image=$scratch/text.bin
    publish_text
    time_decoders
}
