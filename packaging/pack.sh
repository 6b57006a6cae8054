# shellcheck shell=bash
# Functions shared by the scripts that build packages. Source this file after packaging/lib.sh, and
# set $out to the folder for the packages.
#
# Those scripts read these environment variables:
#   GLOWPLUG_BINARY     a glowplug to pack instead of building one, with glowplug-server beside it
#   GLOWPLUG_NOTICES    a file from packaging/licence-notices, to pack instead of generating one
#   GLOWPLUG_PACKAGES   another folder for the packages

notices_name=THIRD-PARTY-NOTICES.txt

# version_of BINARY: prints the version without the commit. `--version` prints a line such as
# "glowplug 0.2.0 (1a2b3c4)".
version_of() {
    "$1" --version | cut -d' ' -f2
}

# archive FOLDER TAR_ARGUMENT...: runs `tar -c` in FOLDER so that the same files give the same bytes.
archive() {
    tar -C "$1" -c --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" "${@:2}"
}

# write_checksums FILE...: writes and prints $out/SHA256SUMS, for these files in $out.
write_checksums() {
    (cd "${out:?}" && sha256sum "$@" | tee SHA256SUMS)
}

# start_tree BINARY: makes a package's /usr in $usr, with the documentation, the licence notices, and
# the program's manual pages and completions. Also sets $name, $version and the scratch folder $work.
start_tree() {
    local program
    program=$("$1" --version | cut -d' ' -f1)
    version=$(version_of "$1")
    name=$program-$version-$(uname -m)
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    umask 022
    export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(stat -c %Y "$1")}

    usr=$work/tree/usr
    mkdir -p "${out:?}" "$usr"/{bin,lib/systemd/system} \
        "$usr"/share/{doc/"$program",man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    cp -r README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md LICENSE docs "$usr/share/doc/$program/"
    if [[ ${GLOWPLUG_NOTICES-} ]]; then
        cat "$GLOWPLUG_NOTICES"
    else
        packaging/licence-notices
    fi >"$usr/share/doc/$program/$notices_name"
    "$1" man "$usr/share/man/man1"
    gzip -9n "$usr"/share/man/man1/*
    "$1" completions bash >"$usr/share/bash-completion/completions/$program"
    "$1" completions zsh >"$usr/share/zsh/vendor-completions/_$program"
    "$1" completions fish >"$usr/share/fish/vendor_completions.d/$program.fish"
}

# pack_tree PROGRAM DESCRIPTION [FIELD]: writes $usr as a tarball and as a .deb. FIELD is an extra
# line for the .deb's control file. Sets $architecture to Debian's name for this machine's.
pack_tree() {
    archive "$work/tree" --transform="s/^usr/$name/" --gzip usr >"$out/$name.tar.gz"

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
