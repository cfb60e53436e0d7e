"""Runs one of tsbridge's processes, and kills it just before its Nth durable effect: crash.py ROLE ARGUMENTS...

The file `plan` beside the home says "ROLE N". The effects of all processes of that role count together.
"""

import os
import posix
import runpy
import sys
from pathlib import Path

role, home = sys.argv.pop(1), Path(os.environ["TSBRIDGE_HOME"])
role = sys.argv[1].partition(".")[0] if role == "background" else role
victim, fatal = (home.parent / "plan").read_text().split()


def boundary(name):
    if role == victim:
        fd = os.open(home.parent / "effects", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(fd, name.encode().ljust(15) + b"\n")
        passed = os.lseek(fd, 0, os.SEEK_CUR) // 16
        os.close(fd)
        if passed == int(fatal):
            os.kill(os.getpid(), 9)


def watch(owner, name, when=lambda *arguments: True):
    real = getattr(owner, name)

    def watched(*arguments, **options):
        if when(*arguments):
            boundary(name)
        return real(*arguments, **options)

    setattr(owner, name, watched)


for call in ("rename", "pwrite", "fsync", "posix_spawn"):
    watch(os, call)
    watch(posix, call)
watch(posix, "unlink", os.path.exists)

if role == "worker":
    from tsbridge.runner import worker

    for call in ("posix_spawnp", "fork", "execve", "_exit"):
        watch(posix, call)
    posix._exit(worker.main(str(home), sys.argv[1]))
elif role == "hook":
    from tsbridge.runner import wakeup as wake

    watch(wake, "wake")
    runpy.run_path(str(Path(__file__).parent.parent / "hooks/on_finish.py"), run_name="__main__")
else:
    import peewee

    from tsbridge import __main__, programs
    from tsbridge.home import Home
    from tsbridge.runner import tickets
    from tsbridge.scheduler import dispatch

    def has_changes(database, seen=[0]):  # noqa: B006
        seen.append(database.connection().total_changes)
        return seen[-1] != seen[-2]

    Home.install = lambda home: None  # it would put the real launchers back
    watch(peewee.SqliteDatabase, "commit", has_changes)
    watch(tickets, "write")
    watch(programs, "call", lambda argv, env: "-V" not in argv)
    watch(dispatch, "_set_each", lambda batch, column: column == "ts_id")
    watch(peewee.Update, "execute", lambda query: role == "deliver")
    sys.argv[1:1] = ["tick" if role == "tick" else "background"]
    __main__.main()
