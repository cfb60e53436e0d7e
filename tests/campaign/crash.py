"""Has tsbridge's processes die at each of their crash points, once: crash.py tick

A crash point is a call with a durable effect, together with the calls that led to it. The first process to come to one
notes it in the folder `points` beside the home, and kills itself before the effect. The file `victim` there names the
role that does so. This tick also leaves launchers through which the other roles come here.
"""

import os
import sys
from zlib import crc32

TESTS = os.path.dirname(os.path.abspath(__file__))
HOME = os.environ.get("TSBRIDGE_HOME", "")
FOLDER = os.path.dirname(HOME)
# The waiter dies once with the line that it has just read. If a tick or a hook is the victim, that does the work.
WAITER = f"""
grep -qx cycle {FOLDER}/victim && mkdir {FOLDER}/points/read && kill -9 $$
grep -qx -e tick -e hook {FOLDER}/victim && exit
"""
visited = set()  # by this process


def _callers(frame):
    while frame:
        if frame.f_globals.get("__name__", "").startswith(("tsbridge.", "on_finish")):
            yield f"{frame.f_code.co_name}:{frame.f_lineno}"
        frame = frame.f_back


def _come_to(role, effect, arguments):
    callers = " ".join(_callers(sys._getframe()))
    if effect in ("rename", "unlink"):  # one line removes tickets, receipts and logs
        callers += " " + os.path.basename(os.path.dirname(arguments[0]))
    name = f"{effect}.{crc32(callers.encode()):x}"
    # A worker may have carried a run before this one, and a cycle may have handed over only some of its runs.
    if name in visited and (role == "worker" or effect in ("rename",)):
        name += ".again"
    visited.add(name)
    try:
        with open(f"{FOLDER}/points/{name}", "x") as point:
            point.write(callers)
    except FileExistsError:
        return
    os.kill(os.getpid(), 9)


def arm(role):
    with open(f"{FOLDER}/victim") as victim:
        if victim.read() != role:
            return

    def watch(owner, name, when=lambda *arguments: True):
        real = getattr(owner, name)

        def watched(*arguments, **options):
            if when(*arguments):
                _come_to(role, name, arguments)
            return real(*arguments, **options)

        setattr(owner, name, watched)

    from tsbridge.runner import wakeup

    for name in ("rename", "pwrite", "fsync", "posix_spawn", "_exit"):
        watch(os, name)
    watch(wakeup, "become_waiter")
    watch(os, "unlink", os.path.exists)
    watch(wakeup, "wake")
    if role == "worker":
        return

    from tsbridge import programs
    from tsbridge.db.backend.dialects import Sqlite

    changes = [0]

    def has_changes(database):
        changes.append(database.connection().total_changes)
        return changes[-1] != changes[-2]

    watch(Sqlite, "commit", has_changes)
    watch(programs, "call", lambda argv, env: "-V" not in argv)


def _replace(text, old, new):
    assert old in text, f"a launcher no longer has {old!r}"
    return text.replace(old, new, 1)


def _armed(scripts):
    for name, role in (("bin/worker", "worker"), ("bin/on_finish", "hook")):
        arming = f"sys.path.append({TESTS!r})\nimport crash\ncrash.arm({role!r})"
        scripts[name] = _replace(scripts[name], "\nfrom ", f"\n{arming}\nfrom ")
    scripts["bin/background"] = _replace(scripts["bin/background"], "-m tsbridge", f"{TESTS}/crash.py")
    scripts["bin/waiter"] = _replace(scripts["bin/waiter"], "\nexec ", f"{WAITER}exec ")
    return scripts


if __name__ == "__main__":
    from tsbridge import __main__, launchers

    real_scripts = launchers.scripts
    launchers.scripts = lambda home: _armed(real_scripts(home))
    arm(sys.argv[2].partition(".")[0] if sys.argv[1] == "background" else "tick")
    __main__.main()
