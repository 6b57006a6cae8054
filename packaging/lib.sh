# shellcheck shell=bash
# Functions shared by the build and test scripts. Sourcing this file changes the current folder to
# the top of the checkout.

[[ ! ${GLOWPLUG_BINARY-} ]] || GLOWPLUG_BINARY=$(realpath -sm "$GLOWPLUG_BINARY")
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# The cache holds downloads that all checkouts share: Rust's sources, Kubernetes, kernels and VM images.
cache=${GLOWPLUG_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/glowplug}
mkdir -p "$cache"

# The programs that a storage snippet may need, and the Debian packages that provide them.
# shellcheck disable=SC2034 # used by the scripts that source this file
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

# need_packages PACKAGE...: installs any of these Debian packages that are missing.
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
    # apt fails instead of waiting if another script is installing packages too.
    local locked=(flock --timeout 1800 "$cache/apt.lock")
    as_root "${locked[@]}" apt-get -qq update >&2
    as_root "${locked[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >&2
}

# short_hash FILE...: prints eight hex digits that identify the contents of the files.
short_hash() {
    cat "$@" | sha256sum | cut -c1-8
}

# debian_arch x86_64|aarch64: prints Debian's name for the architecture.
debian_arch() {
    case $1 in
    aarch64) echo arm64 ;;
    x86_64) echo amd64 ;;
    *) die "the architecture must be x86_64 or aarch64, not $1" ;;
    esac
}

# folder_for_arch FOLDER ARCH: prints FOLDER for this machine's architecture, and FOLDER/ARCH for
# any other.
folder_for_arch() {
    debian_arch "$2" >/dev/null
    if [[ $2 == "$(uname -m)" ]]; then echo "$1"; else echo "$1/$2"; fi
}

# binaries_folder [--quick|--unoptimised]: prints where packaging/build-static puts that build.
binaries_folder() {
    case ${1-} in
    --quick | --unoptimised) echo "$PWD/target/${1#--}-static" ;;
    *) echo "$PWD/dist" ;;
    esac
}

# static_binary [--quick|--unoptimised]: prints the path of the static glowplug, which has
# glowplug-server beside it. That is GLOWPLUG_BINARY if it is set. Otherwise both programs are built
# first.
# shellcheck disable=SC2120 # most callers want the release build
static_binary() {
    if [[ ${GLOWPLUG_BINARY-} ]]; then
        [[ -x $GLOWPLUG_BINARY ]] || die "GLOWPLUG_BINARY is $GLOWPLUG_BINARY, which is not a program; correct it or unset it"
        echo "$GLOWPLUG_BINARY"
        return
    fi
    packaging/build-static "$@" >&2 && echo "$(binaries_folder "$@")/glowplug"
}

# use_musl x86_64|aarch64: installs the C compiler for that musl target, and tells cargo to use it.
use_musl() {
    local debian_arch target=$1_unknown_linux_musl
    debian_arch=$(debian_arch "$1") || return
    need_packages build-essential musl-tools
    export "CC_$target=musl-gcc"
    [[ $1 != "$(uname -m)" ]] || return 0
    as_root dpkg --add-architecture "$debian_arch"
    need_packages "gcc-${1//_/-}-linux-gnu" "musl-dev:$debian_arch"
    export "CC_$target=$1-linux-musl-gcc" "CARGO_TARGET_${target^^}_LINKER=$1-linux-gnu-gcc"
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

# debian_apt RELEASE ARCH ARGUMENT...: runs apt-get for any Debian release and architecture,
# including non-free firmware. The package lists are kept in the cache, so this needs no root and
# does not affect the system's apt.
debian_apt() {
    local release=$1 arch=$2 state=$cache/apt-$1-$2 main security
    shift 2
    local apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none -o "APT::Architecture=$arch"
        -o "APT::Architectures=$arch" -o "Dir::Cache=$state" -o "Dir::State::Lists=$state/lists" -o Debug::NoLocking=1
        -o "Dir::State::Status=$state/status" -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-)
    # Refresh the lists daily, because older ones may name files that the archive has removed.
    if [[ ! $(find "$state/status" -mtime -1 2>/dev/null) ]]; then
        # shellcheck disable=SC2016 # apt expands the variable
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

# debian_files RELEASE ARCH PACKAGE...: unpacks the packages into the cache without installing them,
# and prints the folder. The folder is reused until one of the packages has a new version.
debian_files() {
    local apt=(debian_apt "$1" "$2") names folder deb
    shift 2
    names=$("${apt[@]}" download --print-uris "$@" | cut -d' ' -f2 | sort) && [[ $names ]] || return
    folder=$cache/files-$1-$(short_hash - <<<"$names")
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

# debian_needs ARCH PACKAGE...: prints the names of these Debian 12 packages and their dependencies.
debian_needs() {
    debian_apt bookworm "$1" install --print-uris --no-install-recommends "${@:2}" | cut -d' ' -f2 | cut -d_ -f1
}

# debian_kernel [x86_64|aarch64]: prints a folder that holds Debian's signed Linux 6.12, in boot/
# and lib/modules/.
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
