#!/bin/sh
# Installs what the tests need and runs them. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
sh scripts/setup.sh test
.venv/bin/python -m compileall -q tsbridge hooks # the tests start the command hundreds of times
exec .venv/bin/pytest -n 4 "$@"
