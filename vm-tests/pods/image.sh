# shellcheck shell=bash
# Makes container images with no registry, in the current folder.

# shellcheck disable=SC2034 # for the scripts that source this
glibc=(/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,libc.so.6,libdl.so.2,libpthread.so.0,libresolv.so.2})

# image NAME PROGRAM [LIBRARY...]: one layer, in the form of `docker save`, as PROGRAM.tar. It also
# holds whatever has been put in work/root.
image() {
    local file=${2##*/}
    mkdir -p work/root/{bin,lib}
    ln -s lib work/root/lib64
    cp "$2" work/root/bin/
    (($# == 2)) || cp "${@:3}" work/root/lib/
    tar -C work/root -cf work/layer.tar .
    cat >work/config.json <<JSON
{"os": "linux", "architecture": "amd64", "config": {"Env": ["PATH=/bin"], "Entrypoint": ["$file"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <work/layer.tar | cut -c-64)"]}}
JSON
    echo '[{"Config": "config.json", "RepoTags": ["'"$1"'"], "Layers": ["layer.tar"]}]' >work/manifest.json
    tar -C work -cf "$file.tar" manifest.json config.json layer.tar
    rm -r work
}

# pause_image NAME
pause_image() {
    echo '#include <unistd.h>
int main(void) { for (;;) pause(); }' | cc -static -o pause -xc -
    image "$1" pause
}
