#!/bin/sh
# Installs what the tests need and runs them. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
sh scripts/setup.sh test
exec .venv/bin/pytest -n 3 "$@"
