"""Keeps one advancing process busy, and watches for growth: python tests/soak.py [RUNS]"""

import sys
import tempfile

from harness import Site

from tsbridge.db import connection as database


def main(runs=20_000):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder).open()
        try:
            site.listen()
            site.cli("queue", "default", "--slots", 2)
            ids = site.api.submit_many(["echo ok" if n % 50 else "false" for n in range(runs + 500)])
            samples = []
            for end in range(runs // 10, runs + 1, runs // 10):
                site.api.wait_all(ids[end - 10 : end])
                engine = next(each for each in site.processes("background") if each.cmdline()[-1] == "advance")
                (server,) = site.processes("server")
                files = sum(path.is_file() for path in site.home.rglob("*"))
                memory = [each.memory_info().rss >> 10 for each in (engine, server)]
                samples.append([len(site.processes()), engine.num_fds(), files, *memory])
                print(
                    "{} runs: {} processes, {} descriptors, {} files, engine {} KiB, ts {} KiB".format(
                        end, *samples[-1]
                    ),
                    flush=True,
                )
            assert len(site.api.wait_all(ids)) == len(ids[::50])
            assert (site.quiet(), len(site.processes())) == ([], 1)
            early, late = ([max(column) for column in zip(*part, strict=True)] for part in (samples[:5], samples[5:]))
            assert all(after <= before * 1.1 + 20 for before, after in zip(early, late, strict=True))
            print("Nothing grew, and only the ts server is left.")
        finally:
            database.close()
            site.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
