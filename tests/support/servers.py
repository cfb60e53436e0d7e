"""Real servers for the tests, on loopback, in scratch folders."""

import glob
import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from tests.support.harness import until

PASSWORD = "s3cr3t@pw"
SEARCH = ":".join([os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")])

_port_holders = []


def which(name):
    return shutil.which(name, path=SEARCH)


def free_port():
    """It stays bound, so that the kernel gives it to nobody else. A server that sets SO_REUSEADDR can still listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _port_holders.append(holder)
    return holder.getsockname()[1]


class Database:
    numbers = itertools.count()

    def __init__(self):
        self.dir, self.port, self.process = Path(tempfile.mkdtemp()), free_port(), None
        self.as_user = {"cwd": self.dir, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # both refuse to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.dir, nobody.pw_uid, nobody.pw_gid)
            self.as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        self.prepare()
        self.start()

    @classmethod
    def present(cls):
        return which(cls.program) and find_spec(cls.driver)

    def start(self):
        self.process = subprocess.Popen(self.command(), **self.as_user)
        until(self.answers)

    def answers(self):
        assert self.process.poll() is None
        try:
            self.connect().close()
        except Exception:
            return False
        return True

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.dir)

    def execute(self, sql):
        with closing(self.connect()) as connection:
            connection.cursor().execute(sql)

    def new_database(self, prefix="test"):
        name = f"{prefix}{next(self.numbers)}"
        self.execute(f"CREATE DATABASE {self.quote}{name}{self.quote}")
        return name

    def new_url(self, prefix="test", address=None):
        address = address or f"127.0.0.1:{self.port}"
        return f"{self.scheme}://tester:{quote(PASSWORD)}@{address}/{quote(self.new_database(prefix))}"


class Postgres(Database):
    scheme, program, driver, stop_signal = "postgresql", "initdb", "psycopg", 2
    quote = '"'

    def prepare(self):
        (self.dir / "password").write_text(PASSWORD)
        options = ["-U", "tester", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--locale=C", "--no-sync"]
        subprocess.run([which("initdb"), "data", *options], check=True, **self.as_user)

    def command(self):
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.dir]
        return [which("postgres"), "-D", "data", *listen, "-c", "fsync=off"]

    def connect(self):
        import psycopg

        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="tester", password=PASSWORD, dbname="postgres", autocommit=True
        )


class PgBouncer(Postgres):
    """In its strictest mode: each transaction gets another of the server's connections."""

    program, stop_signal = "pgbouncer", 15

    def __init__(self, server):
        self.server = server
        super().__init__()

    def prepare(self):
        (self.dir / "users").write_text(f'"tester" "{PASSWORD}"\n')
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = md5\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_reset_query_always = 1\n"
        )

    def command(self):
        return [which("pgbouncer"), "pgbouncer.ini"]


class MariaDB(Database):
    scheme, program, driver, stop_signal = "mariadb", "mariadbd", "pymysql", 15
    quote = "`"

    def prepare(self):
        self.options = [
            "--no-defaults",
            f"--datadir={self.dir}/data",
            f"--tmpdir={self.dir}",
            "--innodb-log-file-size=8M",
        ]
        subprocess.run([which("mariadb-install-db"), *self.options, "--skip-test-db"], check=True, **self.as_user)
        (self.dir / "init.sql").write_text(f"GRANT ALL ON *.* TO tester@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n")

    def command(self):
        more = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.dir}/socket", "--skip-name-resolve"]
        return [which("mariadbd"), *self.options, *more, f"--init-file={self.dir}/init.sql"]

    def connect(self):
        import pymysql

        return pymysql.connect(host="127.0.0.1", port=self.port, user="tester", password=PASSWORD)


class Cluster:
    """A Slurm controller and two nodes of two CPUs each."""

    @staticmethod
    def present():
        programs = all(map(which, ["munged", "slurmctld", "slurmd", "sbatch"]))
        # The daemons bind to the address of the host's name.
        return os.geteuid() == 0 and programs and socket.gethostbyname(socket.gethostname()).startswith("127.")

    def __init__(self):
        self.dir, self.daemons = Path(tempfile.mkdtemp()), {}
        self.dir.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": "root",
            "AuthInfo": f"socket={self.dir}/munge.sock",
            "StateSaveLocation": f"{self.dir}/state",
            "SlurmdSpoolDir": f"{self.dir}/%n",
            "SlurmctldPidFile": f"{self.dir}/ctld.pid",
            "SlurmdPidFile": f"{self.dir}/%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "MessageTimeout": 30,
            "KillWait": 3,
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        lines += [
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2" for node in ("n1", "n2")
        ]
        (self.dir / "slurm.conf").write_text(
            "\n".join(
                [*lines, "PartitionName=test Nodes=n1,n2 Default=YES", "PartitionName=short Nodes=n1 MaxTime=60\n"]
            )
        )
        (self.dir / "munge.key").write_bytes(os.urandom(64))
        (self.dir / "munge.key").chmod(0o600)
        self.env = {"PATH": SEARCH, "SLURM_CONF": str(self.dir / "slurm.conf")}
        self.start("munge")
        until((self.dir / "munge.sock").exists)
        for name in ("controller", "n1", "n2"):
            self.start(name)
        self.ready()

    def start(self, name):
        files = [f"--{kind}-file={self.dir}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        commands = {
            "munge": ["munged", "-F", "--force", f"--socket={self.dir}/munge.sock", *files],
            "controller": ["slurmctld", "-D"],
        }
        with (self.dir / f"{name}.out").open("a") as log:
            command = commands.get(name, ["slurmd", "-D", "-N", name])
            self.daemons[name] = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, cwd=self.dir)

    def stop(self, name):
        self.daemons[name].terminate()
        self.daemons.pop(name).wait()

    @contextmanager
    def without_controller(self):
        """Clients try again until their MessageTimeout, which is short only while none of them can succeed."""
        conf = self.dir / "slurm.conf"
        text = conf.read_text()
        self.stop("controller")
        self._replace(conf, text.replace("MessageTimeout=30", "MessageTimeout=1"))
        try:
            yield
        finally:
            self._replace(conf, text)
            self.start("controller")
            self.ready()

    def _replace(self, path, text):
        (self.dir / "draft").write_text(text)
        (self.dir / "draft").rename(path)

    def ready(self):
        until(lambda: set(self.call("sinfo", "-h", "-N", "-o", "%t").split() or ["?"]) <= {"idle", "mix", "alloc"})

    def call(self, *argv):
        return subprocess.run(list(map(str, argv)), env=self.env, capture_output=True, text=True).stdout

    def clear(self):
        self.call("scancel", "--me")
        until(lambda: not self.call("squeue", "-h"))

    def close(self):
        for name in reversed(list(self.daemons)):
            self.stop(name)
        shutil.rmtree(self.dir)


@contextmanager
def server_of(kind):
    """Yields a function that gives a new database's URL, or None for SQLite."""
    if kind == "sqlite":
        yield lambda: None
        return
    server = {"postgresql": Postgres, "mariadb": MariaDB}[kind]()
    try:
        yield server.new_url
    finally:
        server.close()
