# shellcheck shell=bash
# Functions shared by the test scripts. Source this file after packaging/lib.sh.

# cached_release small|full [coreos]: builds a test release of Flatcar or Fedora CoreOS, unless the
# cache already has it, and prints its folder.
cached_release() {
    local folder flags=() maker=tests/tools/make-${2:+$2-}release
    folder=${cache:?}/${2:+$2-}release-$1-$(short_hash "$maker" tests/tools/add-grub)
    [[ $1 == small ]] || flags=(--full)
    if [[ ! -e $folder/assets/flatcar/current && ! -e $folder/mirror/streams/stable.json ]]; then
        echo "Building the $1 ${2:+$2 }test release" >&2
        "$maker" "${flags[@]}" "$folder" >&2 || return
    fi
    echo "$folder"
}

# Makes the temporary folder $scratch. When the script exits, its background jobs are killed, the
# loop devices of $scratch/disk are detached, and the folder is removed.
start_scratch() {
    scratch=$(mktemp -d -p /var/tmp glowplug.XXXXXX)
    trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; detach_disks; rm -rf "$scratch"' EXIT
}

detach_disks() {
    [[ ! -e $scratch/disk ]] || losetup -n -O NAME -j "$scratch/disk" | xargs -r losetup -d
}

free_port() {
    local port
    while port=$((20000 + RANDOM % 10000)) && is_listening "$port"; do :; done
    echo "$port"
}

is_listening() {
    (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

await_port() {
    for _ in {1..200}; do
        is_listening "$1" && return
        sleep 0.05
    done
    die "timed out waiting for a server to listen on port $1"
}

# serve FOLDER: serves the folder with nginx on loopback, and sets $mirror to its URL.
serve() {
    local port
    port=$(free_port)
    cat >"$scratch/nginx.conf" <<CONF
daemon off; user root; pid $scratch/nginx.pid; events {}
http { access_log off; sendfile on; server { listen 127.0.0.1:$port; root "$1"; } }
CONF
    nginx -e stderr -c "$scratch/nginx.conf" &
    await_port "$port"
    export mirror=http://127.0.0.1:$port
}

# start_cfssl BITS: starts cfssl on loopback with a new ECDSA CA, and sets $cfssl_url.
# The key that authenticates clients is in $scratch/cfssl.key.
start_cfssl() {
    local port key
    port=$(free_port)
    key=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    echo "$key" >"$scratch/cfssl.key"
    echo '{"CN":"Demo CA","key":{"algo":"ecdsa","size":'"$1"'}}' | cfssl gencert -loglevel 3 -initca - | cfssljson -bare "$scratch/ca"
    sed "s/AUTH_KEY/$key/" tests/cfssl-config.json >"$scratch/cfssl.json"
    cfssl serve -address 127.0.0.1 -port "$port" -ca "$scratch/ca.pem" -ca-key "$scratch/ca-key.pem" \
        -config "$scratch/cfssl.json" 2>"$scratch/cfssl.log" &
    await_port "$port"
    export cfssl_url=http://127.0.0.1:$port
}

# python_program PACKAGE PROGRAM: prints a folder that holds only this program of a package from PyPI.
python_program() {
    local folder=${cache:?}/$1
    if [[ ! -e $folder/only/$2 ]]; then
        /usr/bin/python3 -m venv "$folder" && "$folder/bin/pip" install -q "$1" >&2 || return
        install -D "$folder/bin/$2" "$folder/only/$2"
    fi
    echo "$folder/only"
}

# Prints a folder that holds pykickstart's ksvalidator and nothing else. The virtual environment's
# own bin/ cannot go on PATH, because its Python would hide the system's.
ksvalidator_program() {
    python_program pykickstart ksvalidator
}

# Prints a folder that holds nmcli. The package is only unpacked, because installing it would start
# NetworkManager.
nmcli_program() {
    local folder
    need_packages libnm0 libpolkit-agent-1-0 libreadline8
    folder=$(debian_files bookworm amd64 network-manager) && echo "$folder/usr/bin"
}

# Prints a folder that holds promtool. The package is only unpacked, because installing it would
# start Prometheus.
promtool_program() {
    local folder
    folder=$(debian_files bookworm amd64 prometheus) && echo "$folder/usr/bin"
}

# program_folder NAME[=VERSION] URL [TAR_OPTION...]: prints a folder that holds the program NAME. It
# comes from conda-forge if micromamba is installed, and otherwise from the gzipped tarball at URL.
program_folder() {
    local folder
    if command -v micromamba >/dev/null; then
        folder=$(conda_prefix "${1/=/-}" "$1")/bin || return
    else
        folder=${cache:?}/unpacked-${2##*/}
        if [[ ! -e $folder/.complete ]]; then
            need_packages curl
            mkdir -p "$folder"
            curl -fsSL "$2" | tar -C "$folder" -xz "${@:3}" || return
            touch "$folder/.complete"
        fi
    fi
    echo "$folder"
}

coredns_program() {
    local version=1.13.1
    program_folder coredns "https://github.com/coredns/coredns/releases/download/v$version/coredns_${version}_linux_amd64.tgz"
}

cargo_deny_program() {
    local version=0.19.0
    program_folder "cargo-deny=$version" \
        "https://github.com/EmbarkStudios/cargo-deny/releases/download/$version/cargo-deny-$version-x86_64-unknown-linux-musl.tar.gz" \
        --strip-components 1
}

actionlint_program() {
    local version=1.7.12
    program_folder "actionlint=$version" "https://github.com/rhysd/actionlint/releases/download/v$version/actionlint_${version}_linux_amd64.tar.gz"
}

# Prints a folder that holds etcd, etcdctl and etcdutl 3.5, from Debian 13. Debian 12 has 3.4.
newer_etcd_programs() {
    local folder
    folder=$(debian_files trixie amd64 etcd-{server,client}) && echo "$folder/usr/bin"
}

# Prints a folder that holds containerd 2, its shim and ctr, from Debian 14. Debian 12 has 1.6, and
# 13 has 1.7.
containerd_programs() {
    local folder
    folder=$(debian_files forky amd64 containerd) && echo "$folder/usr/bin"
}

# kubernetes_programs [VERSION]: prints a folder that holds the kubelet, kubectl and the control plane.
# shellcheck disable=SC2120 # most callers take the default
kubernetes_programs() {
    local version=${1:-1.34.3} folder program url
    if command -v micromamba >/dev/null; then
        folder=$(conda_prefix "kubernetes-$version" kubernetes-{server,node,client}="$version") || return
        echo "$folder/bin"
        return
    fi
    folder=${cache:?}/kubernetes-$version-release
    for program in kubelet kubectl kube-{apiserver,controller-manager,scheduler,proxy}; do
        [[ -x $folder/$program ]] && continue
        url=https://dl.k8s.io/release/v$version/bin/linux/amd64/$program
        curl -fsSL --create-dirs -o "$folder/$program" "$url" || return
        echo "$(curl -fsSL "$url.sha256")  $folder/$program" | sha256sum --check --quiet >&2 || return
        chmod +x "$folder/$program"
    done
    echo "$folder"
}

# Prints a folder that holds the last release's glowplug and glowplug-server, built from git.
released_binaries() {
    local commit=650c61d folder
    folder=${cache:?}/released-$commit
    if [[ ! -x $folder/dist/glowplug-server ]]; then
        mkdir -p "$folder"
        git archive "$commit" | tar -C "$folder" -x || return
        env -u CARGO_TARGET_DIR "$folder/packaging/build-static" >&2 || return
        rm -rf "$folder/target"
    fi
    echo "$folder/dist"
}
