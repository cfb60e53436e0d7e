"""Keeps one background process busy, and watches for growth: python -m tests.campaign.soak [RUNS]"""

import sys
import tempfile

from tests.support.harness import Site, until
from tsbridge.db.backend import connection

ROUNDS = 10
CHAINS_IN_A_ROUND = 10
MEASURES = "{} processes, {} descriptors, {} files, background {} KiB, ts {} KiB"


def measure(site):
    background = until(lambda: [each for each in site.processes("background") if "cycle" in each.cmdline()])[0]
    (server,) = site.processes("server")
    files = sum(path.is_file() for path in site.home.rglob("*"))
    memory = [each.memory_info().rss >> 10 for each in (background, server)]
    return background.pid, [len(site.processes()), background.num_fds(), files, *memory]


def soak(site, runs):
    site.listen()
    site.api.set_slots("default", 2)
    steps = {"a": 'echo A=1 >> "$TSBRIDGE_OUTPUT"', "b": {"command": "true", "after": "a", "cleans_up": "a"}}
    site.define("chain", steps=steps, overlap="allow")
    commands = ["echo ok" if number % 50 else "false" for number in range(runs // ROUNDS)]
    pids = set()
    samples = []
    for number in range(1, ROUNDS + 1):
        chains = [site.api.run("chain") for _ in range(CHAINS_IN_A_ROUND)]
        failed = site.api.wait_all(site.api.submit_many(commands) + chains)
        assert len(failed) == commands.count("false")
        pid, sample = measure(site)
        pids.add(pid)
        samples.append(sample)
        print(f"{number * len(commands)} runs: {MEASURES.format(*sample)}", flush=True)
    assert len(pids) == 1, "the background process was replaced, so its growth could not be seen"
    left = site.quiet()
    assert not left, left
    for column in zip(*samples, strict=True):
        assert max(column[ROUNDS // 2 :]) <= max(column[: ROUNDS // 2]) * 1.1 + 20
    print("Nothing grew, and only the ts server and the waiter are left.")


def main(runs=20_000):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder).open()
        try:
            soak(site, runs)
        finally:
            connection.close()
            site.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
