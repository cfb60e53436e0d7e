#!/bin/sh
# Installs tsbridge into .venv and shows it at work in a scratch home. Your crontab is not touched.
set -eu
cd "$(dirname "$0")/.."
sh scripts/setup.sh
PATH="$PWD/.venv/bin:$PATH"

unset TSBRIDGE_DB
TSBRIDGE_HOME=$(mktemp -d)
export TSBRIDGE_HOME
clean_up() {
    eval "$(tsbridge env)"
    for ts in ${TSBRIDGE_TS:+"$TSBRIDGE_TS"} tsp "$HOME/.local/bin/tsp" ts; do
        "$ts" -K </dev/null >/dev/null 2>&1 && break
    done
    python -c 'import sys; from tsbridge.runner import wakeup; wakeup.dismiss_waiter(sys.argv[1])' "$TSBRIDGE_HOME"
    rm -rf "$TSBRIDGE_HOME"
}
trap clean_up EXIT

show() {
    printf '\n$ %s\n' "$1"
    eval "$1"
}

tsbridge tick
show "tsbridge add tidy --cron '*/15 * * * *' -- echo removed 12 files"
show "tsbridge add backup --cron '30 2 * * *' -- 'echo no space left on /backup >&2; exit 3'"
show "tsbridge run tidy --wait"
show "tsbridge run backup --wait || true"
show "tsbridge tick  # cron does this each minute, and mails the alerts that it prints"
show "tsbridge status"
show "tsbridge next --until 1h"
show "tsbridge report --since 10m --until 1h -o demo.html"
printf '\nOpen %s/demo.html in a browser.\n' "$PWD"
