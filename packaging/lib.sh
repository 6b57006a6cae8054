# shellcheck shell=bash
# Helpers shared by the build and test scripts. Source it; it changes to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Downloads that outlive a checkout: Rust's sources, Kubernetes, kernels and VM images.
cache=${GLOWPLUG_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/glowplug}
mkdir -p "$cache"

# What snippets may need, and the packages that have it.
# shellcheck disable=SC2034 # for the scripts that source this
storage_programs=(mkfs.ext4 mkfs.xfs mkfs.btrfs mkfs.vfat mkswap mdadm cryptsetup)
# shellcheck disable=SC2034
storage_packages=(e2fsprogs xfsprogs btrfs-progs dosfstools mdadm cryptsetup-bin util-linux)

die() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

need_root() {
    ((EUID == 0)) || die "$0 makes loop devices and mounts, so it needs root: sudo -E env \"PATH=\$PATH\" $0"
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null || {
        echo "Not a Debian system; assuming that these are installed: $*" >&2
        return
    }
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    as_root apt-get -qq update >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >&2
}

debian_arch() {
    case $1 in
    aarch64) echo arm64 ;;
    x86_64) echo amd64 ;;
    *) die "the architecture is x86_64 or aarch64, not $1" ;;
    esac
}

# use_musl x86_64|aarch64: installs the C compiler for that musl target, and points cargo at it.
use_musl() {
    local debian_arch variable=$1_unknown_linux_musl
    debian_arch=$(debian_arch "$1") || return
    need_packages build-essential musl-tools
    export "CC_$variable=musl-gcc"
    [[ $1 != "$(uname -m)" ]] || return 0
    as_root dpkg --add-architecture "$debian_arch"
    need_packages "gcc-${1//_/-}-linux-gnu" "musl-dev:$debian_arch"
    export "CC_$variable=$1-linux-musl-gcc" "CARGO_TARGET_${variable^^}_LINKER=$1-linux-gnu-gcc"
}

# conda_prefix NAME PACKAGE...: installs conda-forge packages once, and prints their prefix.
conda_prefix() {
    local prefix=$cache/$1
    shift
    if [[ ! -e $prefix/.complete ]]; then
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || return
        touch "$prefix/.complete"
    fi
    echo "$prefix"
}

# debian_apt RELEASE ARCH ARGUMENT...: apt-get for any release and architecture, with non-free firmware.
# It has lists of its own, so it needs no root, and the system's apt never hears of them.
debian_apt() {
    local release=$1 arch=$2 state=$cache/apt-$1-$2 main security
    shift 2
    local apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none -o "APT::Architecture=$arch"
        -o "APT::Architectures=$arch" -o "Dir::Cache=$state" -o "Dir::State::Lists=$state/lists" -o Debug::NoLocking=1
        -o "Dir::State::Status=$state/status" -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-)
    # Lists that are a day old may name files that the archive has dropped.
    if [[ ! $(find "$state/status" -mtime -1 2>/dev/null) ]]; then
        # shellcheck disable=SC2016 # apt expands it
        main=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
        # shellcheck disable=SC2016
        security=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian-Security' | sed -n 1p)
        mkdir -p "$state"/{lists,archives}/partial
        printf 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main non-free-firmware\n' \
            "${main:-http://deb.debian.org/debian}" "$release" \
            "${security:-http://deb.debian.org/debian-security}" "$release-security" >"$state/sources.list"
        "${apt[@]}" update >&2 || return
        touch "$state/status"
    fi
    "${apt[@]}" "$@"
}

# debian_files RELEASE ARCH PACKAGE...: unpacks the packages once for each version, and prints the folder.
debian_files() {
    local apt=(debian_apt "$1" "$2") names folder deb
    shift 2
    names=$("${apt[@]}" download --print-uris "$@" | cut -d' ' -f2 | sort) && [[ $names ]] || return
    folder=$cache/files-$1-$(sha256sum <<<"$names" | cut -c1-8)
    if [[ ! -e $folder/.complete ]]; then
        rm -rf "$folder"
        mkdir -p "$folder"/usr/{bin,lib,sbin}
        (cd "$folder" && ln -s usr/{bin,lib,sbin} . && "${apt[@]}" download "$@") >&2 || return
        for deb in "$folder"/*.deb; do
            dpkg-deb --fsys-tarfile "$deb" | tar -C "$folder" --keep-directory-symlink -x && rm "$deb" || return
        done
        touch "$folder/.complete"
    fi
    echo "$folder"
}

# debian_needs ARCH PACKAGE...: prints Debian 12's packages with all that they depend on.
debian_needs() {
    debian_apt bookworm "$1" install --print-uris --no-install-recommends "${@:2}" | cut -d' ' -f2 | cut -d_ -f1
}

# debian_kernel [x86_64|aarch64]: prints a folder with Debian's signed Linux 6.12, in boot/ and lib/modules/.
# shellcheck disable=SC2120 # most callers take the default
debian_kernel() {
    local arch package folder
    need_packages kmod
    arch=$(debian_arch "${1:-x86_64}") || return
    package=$(debian_needs "$arch" "linux-image-6.12-$arch" | grep '^linux-image-6\.12\.') || return
    folder=$(debian_files bookworm "$arch" "$package") || return
    [[ -e $folder/lib/modules/${package#linux-image-}/modules.dep ]] || /sbin/depmod -b "$folder" "${package#linux-image-}" || return
    echo "$folder"
}
