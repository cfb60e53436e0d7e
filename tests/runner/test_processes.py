"""Calling, finding and ending other processes."""

import os
import shutil
import signal
import subprocess

import pytest
import sh

from tests.support.harness import alive, until
from tsbridge import programs
from tsbridge.runner import processes

ENV = {"PATH": os.environ["PATH"]}


@pytest.fixture(params=["coreutils", "busybox"])
def timeout(request, monkeypatch, tmp_path, need):
    if request.param == "busybox":
        need(shutil.which("busybox"), "busybox")
        (tmp_path / "timeout").symlink_to(shutil.which("busybox"))
        command = sh.Command(str(tmp_path / "timeout"))
        monkeypatch.setattr(sh, "Command", lambda name, folders: command)


def test_a_program_that_hangs_is_ended_with_its_children(timeout, tmp_path):
    (noted := tmp_path / "child").touch()  # it stays empty on a machine that needs a second to start a shell
    script = f"sleep 999 >/dev/null 2>&1 & echo $! > {noted}; wait"
    with pytest.raises(programs.Hung, match="within 1 seconds"):
        programs.call(["sh", "-c", script], ENV, seconds=1)
    until(lambda: not any(alive(int(child)) for child in noted.read_text().split()))


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo why >&2; exit 124", "sh exited with 124: why"), ("kill -9 $$", "sh was killed by signal 9")],
)
def test_a_program_that_fails_in_time_has_not_hung(timeout, script, message):
    with pytest.raises(programs.Failed, match=message):
        programs.call(["sh", "-c", script], ENV)


@pytest.fixture
def start():
    started = []

    def start(script, **options):
        started.append(subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, **options))
        return started[-1], int(started[-1].stdout.readline())

    yield start
    for process in started:
        processes.terminate(process.pid, grace=0)
        process.communicate()


def test_children_are_found_without_the_kernels_list(start, monkeypatch):
    parent, child = start("sleep 99 & echo $!; wait", process_group=0)
    read = processes.read
    monkeypatch.setattr(processes, "read", lambda pid, name: b"" if "children" in name else read(pid, name))
    assert (processes.children(parent.pid), processes.children(child)) == ([child], [])


def test_a_command_is_found_by_its_variables_but_its_daemon_is_not(start, tmp_path):
    marks = {"MARK": str(tmp_path)}
    command, daemon = start("setsid sh -c 'echo $$; exec sleep 99' & wait", env=ENV | marks, process_group=0)
    assert processes.find_command(marks) == command.pid
    assert processes.find_command(marks | {"OTHER": "1"}) is None
    command.kill()
    until(lambda: not alive(command.pid))
    assert processes.find_command(marks) is None
    os.kill(daemon, signal.SIGKILL)


def test_terminate_reaches_what_left_the_group_and_ignores_term(start):
    command, child = start("""setsid sh -c 'trap "" TERM; echo $$; exec sleep 99' & wait""", process_group=0)
    processes.terminate(command.pid, grace=0.1)
    assert (command.wait(), alive(child)) == (-signal.SIGTERM, False)


def test_an_adopter_spares_what_it_had_before_the_command(start):
    earlier, _ = start("echo $$; exec sleep 99", process_group=0)
    command, _ = start("echo $$; exec sleep 99", process_group=0)
    adopted, _ = start("echo $$; exec sleep 99", start_new_session=True)
    processes.terminate(command.pid, grace=5, adopter=True)
    assert [earlier.poll(), command.poll(), adopted.poll()] == [None, -signal.SIGTERM, -signal.SIGTERM]
