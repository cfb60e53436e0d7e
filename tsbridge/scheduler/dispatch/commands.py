"""Builds the command line, environment and limits that a run's ticket gives to its worker."""

from datetime import UTC, datetime
from functools import lru_cache

from tsbridge.chains.progress import Inputs
from tsbridge.db.models import Run
from tsbridge.db.reads import chains_around
from tsbridge.errors import InvalidInput
from tsbridge.home import cron_environment
from tsbridge.jobs import sbatch
from tsbridge.localtime import host_zone
from tsbridge.runner.tickets import Command
from tsbridge.scheduler.admission.blockers import open_until
from tsbridge.scheduler.chains import driver
from tsbridge.scheduler.context import Cycle
from tsbridge.spoolers.protocol import Spooler
from tsbridge.text import zone


def commands_of(cycle: Cycle, runs: list[Run], spooler: Spooler) -> list[Command]:
    maker = CommandMaker(cycle.home.path, spooler, cycle.now)
    commands = []
    for run in runs:
        with cycle.handling(run):
            commands.append(maker.command_of(run, driver.inputs_of(cycle, run)))
    return commands


class CommandMaker:
    """It lasts for one ticket."""

    def __init__(self, home: str, spooler: Spooler, now: float) -> None:
        self._now = now
        self._base = cron_environment()
        self._of_queue = sbatch.exported(spooler.definition.sbatch)
        self._shared = {"TSBRIDGE_HOME": home, **spooler.variables}
        self._host_zone = host_zone()

    def command_of(self, run: Run, inputs: Inputs) -> Command:
        definition = run.definition
        facts = {
            "TSBRIDGE_JOB": run.owner or "",
            "TSBRIDGE_RUN": str(run.id),
            "TSBRIDGE_ATTEMPT": str(run.attempt),
            "TSBRIDGE_DUE": _due_time(int(run.due_at), definition.tz, self._host_zone),
        }
        return Command(
            run=run.id,
            argv=_argv(definition.command or "", definition.shell),
            only_if=_argv(definition.only_if, definition.shell) if definition.only_if else None,
            cwd=definition.cwd or self._base["HOME"],
            env={**self._base, "SHELL": definition.shell, **self._of_queue, **definition.env},
            env_file=definition.env_file,
            variables={**(run.params or {}), **(run.variables or {}), **inputs.values, **self._shared, **facts},
            secrets=sorted(inputs.secrets),
            stdin=definition.stdin,
            timeout=definition.timeout,
            grace=definition.grace,
            deadline=min(filter(None, [run.expires_at, open_until(run, self._now)]), default=None),
            max_output=definition.max_output,
            file=(run.file, run.file_stamp) if run.file and run.file_stamp else None,
            file_may_be_gone=bool(run.file_stamp) and _was_tried_before(run),
            watched_file=None if definition.cleans_up else run.file,  # a clean-up may be what frees a dead mount
            list_file=run.items.path if run.items else None,
            ok_codes=definition.ok_codes,
            is_step=run.is_part,
        )


def _was_tried_before(run: Run) -> bool:
    return any(each.attempt > 1 or each.retry_of for each in chains_around(run))


@lru_cache(maxsize=256)
def _due_time(due: int, tz: str | None, host_zone: str) -> str:
    """The host's zone is an argument so that a change of it is not hidden by the cache."""
    try:
        return datetime.fromtimestamp(due, zone(tz)).isoformat()
    except InvalidInput:  # the zone has left the system
        return datetime.fromtimestamp(due, UTC).isoformat()


def _argv(command: str | list[str], shell: str) -> list[str]:
    return [shell, "-c", command] if isinstance(command, str) else command
