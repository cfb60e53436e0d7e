"""The calls behind `init`, `doctor`, `tick`, `env` and `prune`."""

from collections.abc import Iterator
from dataclasses import dataclass

from tsbridge import unattended
from tsbridge.api.base import Base, Duration, before_any_fork
from tsbridge.db import retention
from tsbridge.db.lookup import find_queue
from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.scheduler import context
from tsbridge.setup import doctor, hosts, install
from tsbridge.setup.doctor import Finding
from tsbridge.setup.install import Installed, Uninstalled
from tsbridge.spoolers.ts import Ts


@dataclass(frozen=True)
class Pruned:
    runs: int
    logs: int


class Setup(Base):
    @before_any_fork()
    def init(
        self, *, db: str | None = None, host: str | None = None, crontab: bool = True, systemd: bool = False
    ) -> Installed:
        """Save the settings that the tick needs, and have cron, or else a systemd timer, call it each minute."""
        return install.install(self.home, db, host, crontab, systemd)

    @before_any_fork()
    def uninstall(self) -> Uninstalled:
        """Stop the ticks. The home, the definitions and the history stay."""
        return install.uninstall(self.home)

    def forget_host(self, name: str) -> None:
        """Remove another host, which has gone for good, and its definitions."""
        with self._opened() as (home, me):
            hosts.forget_host(me, name, home.now())

    def tick(self) -> None:
        """What cron calls once a minute. Jobs inherit the surroundings of the process that calls this."""
        unattended.tick(self.home)

    def doctor(self) -> Iterator[Finding]:
        """Check all that a run depends on. Each finding comes as soon as it is known."""
        self.home.require()
        return doctor.examine(self.home)

    def prune(self, *, older_than: Duration | None = None, logs: Duration | None = None) -> Pruned:
        """Remove old runs and log files. The durations default to the settings `keep_history` and `keep_logs`."""
        given = {}
        for key, duration in (("keep_history", older_than), ("keep_logs", logs)):
            if duration is not None:
                given[key] = values.delay(values.duration_as_text(duration))  # Unlike the settings, these may be 0s.
        with self._opened() as (home, host):
            files, runs = retention.prune(home, host, host.settings.with_keys(**given), home.now())
        return Pruned(runs, files)


class PlainTs(Base):
    """For `tsbridge env`, which is of use only in a shell."""

    def ts_exports(self, queue: str = "default") -> dict[str, str]:
        """The variables that point plain ts at a queue and at the hook."""
        with self._opened(create=True) as (home, host):
            home.install()
            spooler = context.spooler_of(home, find_queue(host.name, queue))
            if not isinstance(spooler, Ts):
                raise InvalidInput(f"the queue {queue} does not run on ts")
            return spooler.exports()
