#!/bin/sh
# Installs tsbridge beside its peers, in .venv-benchmarks, and measures them. Arguments name the parts to run.
set -eu
cd "$(dirname "$0")/.."
sh scripts/install_ts.sh >&2
parallel --version 2>&1 | grep -q GNU || { echo "GNU parallel is missing; on Debian: apt install parallel" >&2; exit 1; }
venv=${VENV:-.venv-benchmarks}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check ".[apprise,postgresql,mariadb]" huey prefect psutil
exec "$venv/bin/python" benchmarks/compare.py "$@"
