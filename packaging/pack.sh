# shellcheck shell=bash
# What the packages of both programs share. Source it after lib.sh, and set $out.

# start_tree BINARY: makes $usr, with the program's manual and completions. Sets $name, $version and $work.
start_tree() {
    local program
    read -r program version _ < <("$1" --version)
    name=$program-$version-$(uname -m)
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    umask 022
    export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(stat -c %Y "$1")}

    usr=$work/tree/usr
    mkdir -p "${out:?}" "$usr"/{bin,lib/systemd/system} \
        "$usr"/share/{doc/"$program",man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    cp -r README.md LICENSE docs "$usr/share/doc/$program/"
    "$1" man "$usr/share/man/man1"
    gzip -9n "$usr"/share/man/man1/*
    "$1" completions bash >"$usr/share/bash-completion/completions/$program"
    "$1" completions zsh >"$usr/share/zsh/vendor-completions/_$program"
    "$1" completions fish >"$usr/share/fish/vendor_completions.d/$program.fish"
}

# pack_tree PROGRAM DESCRIPTION [FIELD]: writes the tarball and the .deb. Sets $architecture.
pack_tree() {
    tar -C "$work/tree" --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" --transform="s/^usr/$name/" -czf "$out/$name.tar.gz" usr

    architecture=$(dpkg --print-architecture)
    cp -a "$work/tree" "$work/deb"
    mkdir "$work/deb/DEBIAN"
    cat >"$work/deb/DEBIAN/control" <<CONTROL
Package: $1
Version: $version
Architecture: $architecture
Maintainer: The glowplug project
Section: admin
Priority: optional
Description: $2
${3-}
CONTROL
    dpkg-deb --root-owner-group --build "$work/deb" "$out/$1_${version}_$architecture.deb" >/dev/null
}
