import gc
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support import forked, servers
from tests.support.chain_driver import Driver
from tests.support.harness import Site
from tests.support.rig import Rig
from tsbridge.__main__ import YOUNG_OBJECTS
from tsbridge.db.backend import connection

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
forked.preload()
forked.limit_variables()

SERVERS = {"postgresql": servers.Postgres, "mariadb": servers.MariaDB}


def pytest_addoption(parser):
    parser.addoption(
        "--need-all", action="store_true", help="fail, rather than skip, where a server or tool is missing"
    )


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this same hook
def pytest_collection_modifyitems(items):
    """The tests of one server go to one worker, so that it is started once."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        for kind in SERVERS:
            if any(isinstance(value, str) and value == kind for value in parameters):
                item.add_marker(pytest.mark.xdist_group(kind))


def pytest_collection_finish():
    gc.freeze()  # or else each full collection would go through all that pytest and the libraries have loaded
    gc.set_threshold(YOUNG_OBJECTS)


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{reason} ({count} tests)")


@pytest.fixture(autouse=True)
def no_real_home(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("TS_", "TSBRIDGE_")) and name != "TSBRIDGE_TS"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TSBRIDGE_HOME", str(tmp_path / "default-home"))


@pytest.fixture(scope="session")
def need(request):
    def check(present, what):
        if not present:
            (pytest.fail if request.config.getoption("--need-all") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def server_of(need):
    running = {}

    def get(kind):
        need(SERVERS[kind].present(), f"a {kind} server and the extra [{kind}]")
        running[kind] = running.get(kind) or SERVERS[kind]()
        return running[kind]

    yield get
    for server in running.values():
        server.close()


@pytest.fixture
def make_site(tmp_path, request):
    sites = []
    forks = not request.node.get_closest_marker("installed")

    def make(name="site", **options):
        sites.append(Site(tmp_path / name, forks=forks, **options))
        return sites[-1]

    yield make
    connection.close()
    for site in sites:
        site.close()


@pytest.fixture(params=["sqlite", *SERVERS])
def url(request, server_of):
    return None if request.param == "sqlite" else server_of(request.param).new_url()


@pytest.fixture(params=SERVERS)
def server(request, server_of):
    return server_of(request.param)


@pytest.fixture
def any_site(make_site, url):
    """A home on each of the three databases, for what depends on how things are stored."""
    return make_site(db=url).open()


@pytest.fixture
def site(make_site):
    """A home on SQLite and the real ts."""
    return make_site().open()


@pytest.fixture
def rig(tmp_path):
    """A home in this process, with a clock that the test moves."""
    made = Rig(tmp_path / "rig")
    yield made
    made.close()
    connection.close()


@pytest.fixture(params=["one_process", "new_processes"])
def driver(request, rig):
    """A chain must go the same way when each cycle has nothing but its steps' rows to go by."""
    return Driver(rig, forgets=request.param == "new_processes")
