"""The calls behind `status`, `metrics`, `report`, and `next` without a name."""

import os
from typing import TYPE_CHECKING

from tsbridge.api.base import Base, Path, When, before_any_fork
from tsbridge.errors import InvalidInput
from tsbridge.reports.metrics import metrics_of, metrics_of_trouble
from tsbridge.reports.publish import publish
from tsbridge.reports.status import Status, gather
from tsbridge.text import moment, quoted

if TYPE_CHECKING:
    from tsbridge.forecasting.forecast import Forecast


class Reports(Base):
    """The forecast and the page are imported on use, since `status` must start fast."""

    def status(self, *, all_hosts: bool = False) -> Status:
        """Whether all is well, what runs and waits, and each job's recent results."""
        with self._opened() as (home, host):
            return gather(home, host, home.now(), all_hosts)

    def metrics(self, path: Path | None = None) -> str:
        """The status in the Prometheus text format. `path` gets it in one step, or `tsbridge_ok 0` if this raises."""
        text = metrics_of_trouble(self.home.path)
        try:
            text = metrics_of(self.status(), self.home.path)
        finally:
            if path is not None:
                publish(os.fspath(path), text, 0o644)  # The collector is usually another user.
        return text

    @before_any_fork()
    def forecast(self, *, until: When = "24h") -> "Forecast":
        """What runs until then, and behind whom, if everything takes its usual time."""
        from tsbridge.forecasting.forecast import forecast

        with self._opened() as (home, host):
            now = home.now()
            return forecast(host.name, now, _future(until, now))

    @before_any_fork()
    def page(self, *, since: When = "24h", until: When = "24h", no_output: bool = False) -> str:
        """One self-contained HTML page. `no_output` leaves out commands, parameters, reasons and output."""
        from tsbridge.page.axis import Axis
        from tsbridge.page.render import render

        with self._opened() as (home, host):
            now = home.now()
            return render(home, host, Axis(_past(since, now), now, _future(until, now)), no_output)

    @before_any_fork()
    def report(self, path: Path, *, since: When = "24h", until: When = "24h", no_output: bool = False) -> None:
        """Write the page in one step. A new file is private; one that exists keeps its permissions."""
        publish(os.fspath(path), self.page(since=since, until=until, no_output=no_output), 0o600)


def _past(since: When, now: float) -> float:
    time = moment(since, now, past=True)
    if time > now - 1:
        raise InvalidInput(f"since: {quoted(since)} is not in the past")
    return time


def _future(until: When, now: float) -> float:
    time = moment(until, now)
    if time < now:
        raise InvalidInput(f"until: {quoted(until)} has passed")
    return time
