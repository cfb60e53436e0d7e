"""The whole API in one class."""

from tsbridge.api.alerts import Alerts
from tsbridge.api.chains import Chains
from tsbridge.api.definitions import Definitions
from tsbridge.api.reports import Reports
from tsbridge.api.runs import Runs
from tsbridge.api.schedules import Schedules
from tsbridge.api.setup import Setup


class Bridge(Runs, Definitions, Setup, Schedules, Chains, Alerts, Reports):
    """One home's jobs and runs. The functions at the top of the package are those of the default home."""
