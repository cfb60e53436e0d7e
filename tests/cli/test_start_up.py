"""Each command loads what it needs by itself. Most other tests fork it from a Python that has loaded everything."""

import shlex

import pytest

from tsbridge.cli import app

TOUR = """
    init
    apply jobs.toml
    check jobs.toml
    add new --cron "0 0 1 3 *" true
    set new --retries 1
    rename new yearly
    queue other --slots 2
    export
    import-crontab
    submit --wait true
    run chain --wait
    resume chain --start a --wait
    retry 1 --wait
    backfill yearly --from 2020-03-01 --to 2020-03-01 --wait
    wait 1
    pause yearly
    run yearly
    cancel yearly
    unpause yearly
    silence --for 1h
    ack chain
    changes
    tick
    status
    history
    show chain
    log chain
    next yearly
    graph chain
    alerts
    report -o page.html
    metrics
    doctor
    env
    remove yearly
    prune --older-than 0s
"""


@pytest.mark.installed
def test_every_command_works_in_a_new_process(make_site):
    site = make_site()
    (site.dir / "jobs.toml").write_text('channels.c.command = "cat"\njobs.chain.steps.a = "true"')
    site.crontab.write_text("@weekly true\n")
    commands = [shlex.split(line) for line in TOUR.strip().splitlines()]
    assert {command[0] for command in commands} == set(app.MODULES)
    for command in commands:
        site.cli(*command)
