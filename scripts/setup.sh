#!/bin/sh
# Installs task-spooler, and this checkout into .venv, with the extras given (such as: test,lint).
set -eu
cd "$(dirname "$0")/.."
sh scripts/install_ts.sh

if [ ! -x .venv/bin/pip ]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tsbridge needs Python 3.11 or later; set PYTHON")'
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then # Debian ships it apart
        echo "Installing python3-venv."
        [ "$(id -u)" = 0 ] && as_root= || as_root=sudo
        $as_root apt-get -qq update
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install python3-venv
    fi
    "$python" -m venv .venv
fi
.venv/bin/pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
