"""The one answer to "is all well?", for `status`, `metrics`, `doctor` and the page."""

import json
from dataclasses import dataclass

from tsbridge.db import failures
from tsbridge.db.models import Host
from tsbridge.home import Home
from tsbridge.monitor.alerts import channels
from tsbridge.monitor.health import conditions
from tsbridge.monitor.health.conditions import Condition, plain
from tsbridge.monitor.health.overdue import Overdue
from tsbridge.monitor.health.ticks import TICK_LATE
from tsbridge.monitor.health.ticks import tick_problem as tick_problem
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.text import clip, counted

TICK_EXPECTED = "tick_expected.json"


@dataclass(frozen=True)
class Verdict:
    found: list[Condition]  # all that is wrong, but for failures
    failing: list[str]  # the jobs that have open failures
    one_offs: Condition | None  # those that are open failures
    ticking: bool
    warnings: list[str]  # worth saying, though all may be well

    @property
    def ok(self) -> bool:
        return not (self.found or self.failing or self.failed_one_off)

    @property
    def overdue(self) -> list[Overdue]:
        return [each.overdue for each in self.found if each.overdue]

    @property
    def failed_one_off(self) -> int | None:
        """The latest."""
        return self.one_offs.run if self.one_offs else None

    @property
    def problems(self) -> list[str]:
        return [problem.text for problem in self.found]

    @property
    def failures(self) -> list[Condition]:
        found = []
        if self.failing:
            verb = "is" if len(self.failing) == 1 else "are"
            names = clip(", ".join(self.failing), 55)
            found.append(plain(f"{counted(len(self.failing), 'job')} {verb} failing: {names}"))
        if self.one_offs:
            found.append(self.one_offs)
        return found

    @property
    def lines(self) -> list[str]:
        return [problem.text for problem in [*self.found, *self.failures]]


def assess(home: Home, host: Host, now: float) -> Verdict:
    found = []
    warnings = []
    if first_tick_is_due(home, host, now):
        warnings.append("The first tick is due within a minute.")
    elif stopped := tick_problem(host, now):
        was_installed = host.last_tick is not None or _tick_installed_at(home, host) is not None
        found.append(plain(f"{stopped}. Run `tsbridge {'doctor' if was_installed else 'init'}`."))
    found += conditions.find(home, host, Snapshot(host.name, now))
    if host.name == home.host and (nobody := channels.reach_nobody(home, host)):
        warnings.append(nobody)
    counts = failures.counts(host.name)
    one_offs = _failed_one_offs(host, counts.pop(None, 0))
    return Verdict(found, sorted(map(str, counts)), one_offs, not tick_problem(host, now), warnings)


def expect_tick(home: Home) -> None:
    """The host has just been set up, so the tick's absence is no problem yet."""
    home.write(TICK_EXPECTED, json.dumps({"since": home.now()}))


def first_tick_is_due(home: Home, host: Host, now: float) -> bool:
    since = _tick_installed_at(home, host)
    return host.last_tick is None and since is not None and abs(now - since) < TICK_LATE


def _tick_installed_at(home: Home, host: Host) -> float | None:
    since = home.read(TICK_EXPECTED).get("since")
    return since if host.name == home.host and isinstance(since, int | float) else None


def _failed_one_offs(host: Host, count: int) -> Condition | None:
    newest = failures.latest(*failures.of(host.name, None)) if count else []
    if not newest:
        return None
    if count == 1:
        return plain(f"A one-off has failed: see `tsbridge show {newest[0].id}`.", newest[0].id)
    return plain(f"{count:,} one-offs have failed: see `tsbridge history --open`.", newest[0].id)
