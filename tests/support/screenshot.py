"""Plays a few days of an invented server, and takes docs/page.png: python -m tests.support.screenshot [HTML]"""

import os
import random
import sys
import tempfile
from pathlib import Path

from tests.support.browser import Browser
from tests.support.harness import ROOT
from tests.support.rig import Rig

MINUTE, HOUR, DAY = 60, 3600, 86400
JOBS = """
channels.ops.command = "true"
queues = { web.slots = 2, media.slots = 2 }

[jobs]
vacuum = { cron = "0 1 * * *", command = "vacuumdb --all", description = "Reclaim space in the database" }
reindex = { cron = "30 4 * * *", command = "search reindex", description = "Rebuild the search index" }
mirror = { cron = "0 */6 * * *", command = "apt-mirror", description = "Refresh the package mirror" }
sitemap = { cron = "20 * * * *", command = "make-sitemap", queue = "web" }
digest = { cron = "0 18 * * *", command = "send-digest", queue = "web", description = "Mail the day's summary" }
outbox = { cron = "*/5 * * * *", command = "flush-outbox", queue = "web", description = "Send waiting mail" }

[jobs.invoices]
cron = "0 6 * * *"
command = "export-invoices --to $TARGET"
params = { TARGET = "ledger" }
description = "Export to the accountant"
queue = "web"
retries = 1

[jobs.backup]
cron = "0 23 * * *"
description = "Dump, pack and copy off site"
steps.database = { command = "pg_dumpall" }
steps.files = { command = "tar c /srv" }
steps.upload = { command = "restic backup", after = ["database", "files"] }
steps.verify = { command = "restic check", after = "upload" }
"""
MINUTES = {"vacuum": 50, "reindex": 95, "mirror": 22, "sitemap": 4, "digest": 12, "outbox": 0.05, "invoices": 14}
MINUTES |= {"database": 45, "files": 30, "upload": 85, "verify": 15, None: 13}
ERROR = b"Read 1,284 invoices\nConnecting to ledger\nerror: the certificate of ledger has expired\n"


class Server:
    def __init__(self, rig):
        self.rig = rig
        self.ends = {}
        self.failing = set()
        self.random = random.Random(1)

    def live(self, until):
        rig = self.rig
        while rig.now < until:
            for run in set(rig.running()) - set(self.ends):
                info = rig.api.get(run)
                name = info.step or info.job
                self.ends[run] = (rig.now + MINUTES[name] * MINUTE * self.random.uniform(0.8, 1.2), name)
            next_tick = (rig.now // 300 + 1) * 300
            rig.now = min(until, next_tick, *(end for end, _ in self.ends.values()))
            for run, (end, name) in list(self.ends.items()):
                if end <= rig.now:
                    del self.ends[run]
                    result = {"code": 2, "output": ERROR} if name in self.failing else {"output": b"done\n"}
                    rig.finish(run, cpu_time=8.4, peak_memory=88 << 20, **result)
            if rig.now in (until, next_tick):
                rig.tick()


def play(rig):
    rig.api.apply_text(JOBS)
    server = Server(rig)
    morning = (rig.now // DAY + 5) * DAY + 8.5 * HOUR + 20
    server.live(morning - 12 * HOUR)
    server.failing.add("invoices")
    server.live(morning - 1.5 * HOUR)
    talks = [["ffmpeg", "-nostdin", "-loglevel", "error", "-i", f"talk{n}.mov", f"talk{n}.mp4"] for n in range(40)]
    rig.api.submit_many(talks, batch="talks", queue="media")
    server.live(morning)


def main():
    os.environ["TSBRIDGE_HOST"] = "web1"
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(folder)
        play(rig)
        page = Path(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/page.html").absolute()
        rig.api.report(page)
        with Browser() as browser:
            browser.show(page, rig.now + 2 * MINUTE, width=1200, height=1210)
            browser.save_screenshot(ROOT / "docs/page.png")


if __name__ == "__main__":
    main()
