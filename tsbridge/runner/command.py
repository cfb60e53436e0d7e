"""Runs one command to its end, in the surroundings that its ticket describes."""

import os
import sys
import time

from tsbridge.runner import processes, records, tickets
from tsbridge.runner.claims import OpenTicket
from tsbridge.runner.events import Events
from tsbridge.runner.lean import TYPE_CHECKING, signal
from tsbridge.runner.output import STDERR, STDOUT, Output

if TYPE_CHECKING:
    from collections.abc import Callable

    from tsbridge.runner.item_list import ItemWriter

ANNOUNCE_AFTER = 0.05  # a command that ends sooner is never recorded as running
QUIET = 0.1  # once the command has ended, a silence this long ends its output, unless a filter is at work
LONGEST_DRAIN = 10  # how long output may go on after the command has ended
MOST_AFTER_DEATH = 64 << 20  # the size up to which a log grows once its worker was killed
MARKS = ("TSBRIDGE_HOME", "TSBRIDGE_RUN", "TSBRIDGE_ATTEMPT")
ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class CannotStart(Exception):
    def __init__(self, message: str, code: int = NOT_EXECUTABLE) -> None:
        super().__init__(message)
        self.code = code


class Execution:
    """`announce` is called once, if the command turns out not to be a short one."""

    def __init__(
        self, command: tickets.Command, ticket: OpenTicket, events: Events, announce: "Callable[[str], object]"
    ) -> None:
        self._command = command
        self._ticket = ticket
        self._events = events
        self._announce = announce
        self._log = tickets.log_name(ticket.token, command.run)
        self._outputs_file = tickets.outputs_path(ticket.home, ticket.token, command.run)
        self._secrets = frozenset(command.secrets)
        self._list: ItemWriter | None = None
        self._is_announced = False
        self._has_bequeathed = False
        self._begun = time.monotonic()
        self._result = tickets.Result(run=command.run, started=time.time(), ended=0, code=0)

    def run(self, inherited: dict[str, str]) -> tickets.Result:
        result = self._result
        marks = {name: self._command.variables[name] for name in MARKS}
        self._ticket.add(tickets.Starting(run=result.run, time=result.started, marks=marks))
        output = None
        try:
            env = self._environment(inherited)
            output = self._new_output()
            self._open_list()
            if len(self._ticket.commands) == 1:  # a ticket of many short commands cannot afford a log for each
                self._keep_output_safe(output)
            if self._command.file and _has_changed(*self._command.file, self._command.file_may_be_gone):
                result.cause = tickets.FILE_CHANGED
            else:
                before = _stamp(self._command.watched_file)
                self._run_guard_and_command(env, output)
                if before and _stamp(self._command.watched_file) not in (before, None):
                    result.file_changed = True
        except CannotStart as error:
            result.code = error.code
            result.cause = tickets.CANNOT_START
            result.fault = str(error)
            output = output or self._new_output()
            output.write(os.fsencode(f"tsbridge: {error}\n"))
        result.ended = time.time()
        if self._has_bequeathed:
            self._events.bequeath("", 0)
        self._keep(output)
        self._read_outputs()
        self._close_list()
        return result

    def _open_list(self) -> None:
        if self._command.list_file:
            from tsbridge.runner.item_list import ItemWriter

            try:
                self._list = ItemWriter(self._command.list_file, self._secrets)
            except OSError as error:
                raise CannotStart(f"the list cannot be kept: {error.strerror}") from None

    def _close_list(self) -> None:
        if self._list is None:
            return
        self._list.close()
        result = self._result
        result.items = self._list.count
        result.secrets = sorted({*(result.secrets or ()), *self._list.secrets})
        if self._list.fault:
            result.cause = tickets.BAD_LIST
            result.fault = self._list.fault

    def _new_output(self) -> Output:
        return Output(f"{self._ticket.home}/logs/{self._log}", self._command.max_output, self._secrets)

    def _keep_output_safe(self, output: Output) -> None:
        """From now on the output goes to the log, even if this process is killed."""
        output.spill()
        if not self._secrets and not self._list and not self._has_bequeathed:  # the keeper cannot mask
            self._has_bequeathed = True
            self._events.bequeath(self._log, min(self._command.max_output, MOST_AFTER_DEATH))

    def _environment(self, inherited: dict[str, str]) -> dict[str, str]:
        command = self._command
        env = inherited | command.env
        if command.env_file:
            from tsbridge.runner import env_file

            try:
                loaded = env_file.load(command.env_file, env | command.variables)
            except (OSError, ValueError) as error:
                raise CannotStart(f"cannot read the env_file: {error}") from None
            self._secrets |= loaded.secrets
            env |= loaded.values
        env |= command.variables
        env["TSBRIDGE_OUTPUT"] = self._outputs_file
        if command.is_step:  # a batch cannot afford a file for each command, so others make their own
            try:
                os.close(records.private(self._outputs_file, os.O_CREAT))
                os.makedirs(env["TSBRIDGE_SCRATCH"], 0o700, exist_ok=True)
            except OSError as error:  # a clean-up has to run all the same, and a step that needs these will fail
                print(error, file=sys.stderr)
        return env

    def _run_guard_and_command(self, env: dict[str, str], output: Output) -> None:
        command, result = self._command, self._result
        if command.only_if:
            self._run_process(command.only_if, env, None, output)
            if result.code and not result.cause:
                result.cause = tickets.NOT_WANTED
            if result.cause:
                return
            self._note_process(None)
        self._run_process(command.argv, env, command.stdin, output)

    def _run_process(self, argv: list[str], env: dict[str, str], stdin: str | None, output: Output) -> None:
        events, result = self._events, self._result
        pid = self._spawn_in_directory(argv, env, stdin, output)
        events.watch(pid)
        self._note_process(processes.identity(pid))
        while not (ended := events.ended):
            events.wait(self._time_to_next_alarm())
            if not events.ended:
                self._act_on_alarms(pid, output)
        if events.stop_asked:  # whoever signalled may have signalled the command too, which then ended first
            self._stop(pid, tickets.SIGNALLED)
        output.is_unfinished = not self._read_to_end(pid, output)
        result.code, usage = ended
        result.cpu_time = (result.cpu_time or 0) + usage.ru_utime + usage.ru_stime
        result.peak_memory = max(result.peak_memory or 0, usage.ru_maxrss * 1024)

    def _read_to_end(self, pid: int, output: Output) -> bool:
        """Output may trail its command, as with `exec > >(filter)`. False means that more was coming at the end."""
        events = self._events
        give_up_at = time.monotonic() + LONGEST_DRAIN
        while True:
            before = output.received
            events.drain(QUIET)
            if not events.has_writers:
                return True
            if not processes.has_busy_filter(pid):
                events.drain(0)  # one may have finished just now
                if output.received == before:
                    return True
            if events.stop_asked or time.monotonic() > give_up_at:
                return False
            self._announce_once(output)

    def _note_process(self, identity: str | None) -> None:
        try:
            self._ticket.add(tickets.Spawned(process=identity))
        except OSError:  # the disk is full, and the command's marks will have to do
            return

    def _spawn_in_directory(self, argv: list[str], env: dict[str, str], stdin: str | None, output: Output) -> int:
        """The worker leaves the directory at once, or else its mount would stay busy."""
        try:
            os.chdir(self._command.cwd)
        except OSError as error:
            raise CannotStart(f"cannot enter the directory: {error}") from None
        try:
            return self._spawn(argv, env, stdin, output)
        finally:
            os.chdir("/")

    def _spawn(self, argv: list[str], env: dict[str, str], stdin: str | None, output: Output) -> int:
        program = _find_program(argv[0], env.get("PATH", ""))
        reader = self._open_input(stdin)
        out = self._events.open_output(self._list or output, STDOUT)
        # One pipe keeps the exact order. With secrets it takes two, since each stream must be masked by itself.
        err = self._events.open_output(output, STDERR) if self._secrets or self._list else os.dup(out)
        streams = [(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_DUP2, out, 1), (os.POSIX_SPAWN_DUP2, err, 2)]
        try:
            return os.posix_spawn(program, argv, env, file_actions=streams, setpgroup=0, setsigdef=ALL_SIGNALS)
        except FileNotFoundError:  # the interpreter that its first line names is missing
            raise CannotStart(f"{argv[0]}: not found", NOT_FOUND) from None
        except OSError as error:
            raise CannotStart(f"{argv[0]}: not executable: {error.strerror}") from None
        except ValueError as error:
            raise CannotStart(f"cannot start: {error}") from None
        finally:
            for fd in (reader, out, err):
                os.close(fd)

    def _open_input(self, text: str | None) -> int:
        if text is None:
            return os.open(os.devnull, os.O_RDONLY)
        path = f"{self._ticket.home}/output/{self._ticket.token}.input"
        try:
            with open(path, "wb", opener=records.private) as file:
                file.write(os.fsencode(text))
            return os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CannotStart(f"cannot write its input: {error}") from None
        finally:
            records.remove(path)

    def _time_to_next_alarm(self) -> float | None:
        if self._result.cause:
            return 0.02
        alarms = []
        if not self._is_announced:
            alarms.append(ANNOUNCE_AFTER)
        if self._command.timeout:
            alarms.append(self._command.timeout)
        if not alarms:
            return None
        return self._begun + min(alarms) - time.monotonic()

    def _act_on_alarms(self, pid: int, output: Output) -> None:
        elapsed = time.monotonic() - self._begun
        if elapsed >= ANNOUNCE_AFTER:
            self._announce_once(output)
        if self._events.stop_asked:
            self._stop(pid, tickets.SIGNALLED)
        elif self._list and self._list.fault:
            self._stop(pid, tickets.BAD_LIST)
        elif self._command.timeout and elapsed >= self._command.timeout:
            self._stop(pid, tickets.TIMED_OUT)

    def _announce_once(self, output: Output) -> None:
        if not self._is_announced:
            self._is_announced = True
            self._keep_output_safe(output)
            self._announce(self._log)

    def _stop(self, pid: int, cause: str) -> None:
        if not self._result.cause:
            self._result.cause = cause
            processes.terminate(pid, self._command.grace, adopter=True, meanwhile=self._events.pass_time)

    def _keep(self, output: Output) -> None:
        kept, result = output.close(), self._result
        result.size = kept.size
        result.dropped = kept.dropped
        result.output = kept.ends
        result.has_log = kept.has_log

    def _read_outputs(self) -> None:
        result = self._result
        try:
            is_empty = os.stat(self._outputs_file).st_size == 0
        except OSError:
            return
        if not is_empty:
            from tsbridge.runner import step_outputs

            has_succeeded = not result.cause and result.code in (0, *self._command.ok_codes)
            outputs = step_outputs.gather(self._outputs_file, self._secrets, has_succeeded)
            result.outputs = outputs.values
            result.secrets = outputs.secrets
            result.fault = result.fault or outputs.fault
        try:
            os.unlink(self._outputs_file)
        except OSError as error:  # the command has put something else there, which retention will clear away
            print(error, file=sys.stderr)


def _stamp(path: str | None) -> str | None:
    try:
        return records.stamp_of(os.stat(path)) if path else None
    except OSError:
        return None


def _has_changed(path: str, stamp: str, may_be_gone: bool) -> bool:
    try:
        return records.stamp_of(os.stat(path)) != stamp
    except (FileNotFoundError, NotADirectoryError):
        return not may_be_gone
    except OSError as error:
        raise CannotStart(f"cannot look at its file: {error.strerror}") from None


def _find_program(name: str, search_path: str) -> str:
    """As a shell would, with the code that a shell would give."""
    if "/" in name:
        paths = [name]
    else:
        paths = [f"{folder or '.'}/{name}" for folder in search_path.split(":")]
    for path in paths:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    if any(os.path.exists(path) for path in paths):
        raise CannotStart(f"{name}: not executable: Permission denied")
    raise CannotStart(f"{name}: not found", NOT_FOUND)
