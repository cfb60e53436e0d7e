"""SQLite as some hosts have it: an old version, or under a home on NFS."""

import sqlite3

import pytest

from tests.support.harness import until
from tsbridge import Bridge
from tsbridge.db.backend import connection, mounts
from tsbridge.db.fields import db
from tsbridge.errors import InvalidInput
from tsbridge.home import Home
from tsbridge.setup import hosts


def test_values_beyond_the_limit_of_variables_arrive_unchanged(rig):
    values = [0, -1, 1 << 62, True, "it's", "?", "'); --", "a\0b", "é\\", "", "7", 0.1, b"\xff", None] * 100
    with rig.session():
        assert db.connection().getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) == 999
        assert list(db.execute_sql(f"SELECT {', '.join('?' * len(values))}", values).fetchone()) == values


def test_more_runs_than_variables_are_listed_retried_and_awaited(site):
    api = site.api
    ids = list(api.submit_many([f"test -e {site.dir}/mended"] * 1500, batch="many", at="+1h"))
    scattered = ids[::3] + ids[1::3]
    api.cancel_many(scattered)
    assert api.wait_all(scattered, timeout=60) == sorted(scattered)
    assert len(list(api.history(since="1h", limit=0))) == 1500
    (site.dir / "mended").touch()
    assert len(api.retry_many(batch="many")) == 1000
    api.cancel_many(ids[2::3])
    assert api.wait_all(batch="many", timeout=120) == ids[2::3]


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    """A folder that the table of mounts shows on NFS, with a local disk mounted inside it."""
    (tmp_path / "all homes/disk").mkdir(parents=True)
    point = f"{tmp_path}/all\\040homes"
    table = ["/dev/a / ext4 rw", f"auto {point} autofs rw", f"files:/ {point} nfs4 rw", f"/dev/b {point}/disk xfs rw"]
    (tmp_path / "mounts").write_text("\n".join(table))
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    yield tmp_path / "all homes"
    connection.close()


def test_init_refuses_sqlite_on_nfs_and_makes_nothing(nfs, tmp_path):
    (tmp_path / "link").symlink_to(nfs)
    for home, url in [(nfs / "me", None), (tmp_path / "link/me", None), (tmp_path / "me", f"sqlite:///{nfs}/a.db")]:
        with pytest.raises(InvalidInput, match=r"network file system \(nfs4\).*init --db"):
            hosts.initialize_home(Home(str(home)), url, None)
        assert not home.exists()


def test_a_home_on_nfs_may_keep_its_database_on_a_local_disk(nfs):
    home, url = Home(str(nfs / "me")), f"sqlite:///{nfs}/disk/jobs.db"
    hosts.initialize_home(home, url, None)
    hosts.initialize_home(home, None, None)
    assert home.settings.db == url


def test_whatever_would_make_the_file_refuses_it(nfs):
    bridge = Bridge(nfs / "me")
    for call in (lambda: bridge.submit("true"), lambda: bridge.define("a", "true"), bridge.status):
        with pytest.raises(InvalidInput, match="network file system"):
            call()
    assert not list(nfs.glob("me/*.db*"))


AS_ON_NFS = """
import fcntl, stat
def flock(file, how, real=fcntl.flock):
    fd = file if isinstance(file, int) else file.fileno()
    lacks = os.O_RDONLY if how & fcntl.LOCK_EX else os.O_WRONLY
    if not how & fcntl.LOCK_UN and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == lacks:
        raise OSError(9, "Bad file descriptor")
    real(fd, how)
fcntl.flock = flock
"""


def patch_hook(site, code):
    site.patch_workers(AS_ON_NFS)
    hook = site.home / "bin/on_finish"
    hook.write_text(hook.read_text().replace("\nfrom on_finish", f"\n{code}\nfrom on_finish"))


def test_the_hook_and_the_worker_lock_as_nfs_needs(site):
    site.tick()
    patch_hook(site, AS_ON_NFS)
    assert site.wait(site.submit("true")).state == "succeeded"
    assert site.quiet() == []
    assert site.lines("home/errors.log") == []


def test_a_hook_that_crashes_says_so_in_the_log(site):
    site.tick()
    patch_hook(site, "import fcntl\nfcntl.flock = lambda fd, how, real=fcntl.flock: real(-1 if how & 4 else fd, how)")
    site.submit("true")
    until(lambda: "take_cycles" in "".join(site.lines("home/errors.log")))
