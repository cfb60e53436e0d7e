#!/bin/sh
# Installs task-spooler, unless it is there already. Without root, on Debian and Ubuntu, it goes under ~/.local.
set -eu

installed() {
    for program in ${TSBRIDGE_TS:+"$TSBRIDGE_TS"} tsp ts "$HOME/.local/bin/tsp"; do
        # moreutils has a ts too, so ask for the version
        if "$program" -V </dev/null 2>/dev/null | grep -q '^Task Spooler '; then
            echo "task-spooler is installed: $(command -v "$program")"
            return 0
        fi
    done
    return 1
}

has() { command -v "$1" >/dev/null; }

unpack_for_user() {
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$HOME/.local/bin"
    cd "$work"
    if ! apt-get -qq download task-spooler 2>/dev/null; then # the system's package lists are missing or stale
        set -- -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work"
        apt-get -qq "$@" update
        apt-get -qq "$@" download task-spooler
    fi
    dpkg-deb -x ./task-spooler_*.deb files
    install -m 755 files/usr/bin/tsp "$HOME/.local/bin/tsp"
}

installed && exit

if [ "$(id -u)" = 0 ]; then
    as_root=
elif has sudo && { sudo -n true 2>/dev/null || ! has apt-get; }; then
    as_root=sudo
elif has apt-get; then
    unpack_for_user
    installed
    exit
else
    echo "Run this as root: without it, only Debian's and Ubuntu's package can be unpacked." >&2
    exit 1
fi

if has apt-get; then
    $as_root apt-get -qq update
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install task-spooler
elif has dnf; then
    $as_root dnf -y install task-spooler
elif has zypper; then
    $as_root zypper -n install task-spooler
elif has pacman; then
    $as_root pacman -S --noconfirm task-spooler
elif has apk; then
    $as_root apk add task-spooler
else
    echo "No known package manager. Build task-spooler from source, and set TSBRIDGE_TS to it." >&2
    exit 1
fi
installed
