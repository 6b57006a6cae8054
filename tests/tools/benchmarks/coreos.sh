# shellcheck shell=bash
# The benchmark's case for Fedora CoreOS. It uses the disk functions in install.sh.

cat >"${scratch:?}/xz-pipeline" <<'SCRIPT'
set -euo pipefail
curl -fsS -o "$3/image.sig" "$1.sig"
rm -f "$3/fifo" && mkfifo "$3/fifo"
gpg --batch --quiet --no-autostart --verify "$3/image.sig" - <"$3/fifo" &
curl -fsS "$1" | tee "$3/fifo" | xz -d $4 | dd bs=1M iflag=fullblock conv=nocreat,fsync of="$2" status=none
wait $!
SCRIPT

# time_coreos NAME COMMAND...: times COMMAND, with a blank disk added as its last argument.
time_coreos() {
    blank_disk
    measure "$@" "${disk:?}"
    check_partitions 1 2 4
}

case_coreos() {
    local coreos image url
    coreos=$(cached_release full coreos)
    # shellcheck disable=SC2034 # check_partitions reads it
    image=$coreos/metal.raw
    ln -sfn "$coreos/mirror" "$scratch/mirror/coreos"
    url=${mirror:?}/coreos/$(cd "$coreos/mirror" && find prod -name '*.xz')
    gpg --batch --quiet --import "$coreos/key.asc" 2>/dev/null
    echo "$(stat -c %s "$coreos"/mirror/prod/streams/*/builds/*/*/*.xz) bytes, by $(xz --version | head -1)"
    local ours=("${binary:?}" install --os fedora-coreos -b "$mirror/coreos" -k "$coreos/key.asc" -i "$scratch/config.ign" -d)
    # shellcheck disable=SC2016 # the inner shell expands these
    local pipeline=(bash -c 'bash "$0/xz-pipeline" "$1" "$3" "$0" "$2"' "$scratch" "$url")
    # coreos-installer trusts only Fedora's keys, so it runs without checking a signature. It also
    # needs udev, which is faked here.
    ln -sf "$coreos"/mirror/prod/streams/*/builds/*/*/*.xz "$scratch/mirror/unsigned.raw.xz"
    mkdir -p "$scratch/no-udev"
    ln -sf /usr/bin/true "$scratch/no-udev/udevadm"
    mount -t tmpfs none /run
    install -D /dev/null /run/udev/control
    local theirs=(env "PATH=$scratch/no-udev:$PATH" "${cache:?}/coreos-installer/bin/coreos-installer" install --insecure)
    for ((round = 1; round <= ${rounds:?}; round++)); do
        time_coreos coreos-installer "${theirs[@]}" --image-url "$mirror/unsigned.raw.xz"
        time_coreos glowplug "${ours[@]}"
        measure glowplug-used-disk "${ours[@]}" "$disk"
        time_coreos pipeline "${pipeline[@]}" ""
    done
    # The remaining variants are timed only once.
    time_coreos glowplug-one-thread prlimit --data=$((256 << 20)) "${ours[@]}"
    time_coreos pipeline-threaded "${pipeline[@]}" -T0
    umount /run
    compare glowplug pipeline
    compare glowplug coreos-installer
    compare glowplug pipeline-threaded
    compare glowplug glowplug-used-disk
    compare glowplug-one-thread pipeline
}
