"""Turns a run into what its ticket says: the same command in the same surroundings, whoever asked for it."""

from collections.abc import Mapping
from datetime import UTC, datetime

from tsbridge.db.models import Run
from tsbridge.errors import InvalidInput
from tsbridge.home import cron_environment
from tsbridge.runner.tickets import Command
from tsbridge.text import zone


class CommandMaker:
    """It lasts for one ticket, whose commands mostly have the same due time."""

    def __init__(self, home: str, spooler_variables: Mapping[str, str]) -> None:
        self._base = cron_environment()
        self._shared = {"TSBRIDGE_HOME": home, **spooler_variables}
        self._due_times: dict[tuple[int, str | None], str] = {}

    def command_of(self, run: Run) -> Command:
        definition = run.definition
        facts = {
            "TSBRIDGE_JOB": run.owner or "",
            "TSBRIDGE_RUN": str(run.id),
            "TSBRIDGE_ATTEMPT": str(run.attempt),
            "TSBRIDGE_DUE": self._due_time(int(run.due_at), definition.tz),
        }
        return Command(
            run=run.id,
            argv=_argv(definition.command or "", definition.shell),
            only_if=_argv(definition.only_if, definition.shell) if definition.only_if else None,
            cwd=definition.cwd or self._base["HOME"],
            env={**self._base, "SHELL": definition.shell, **definition.env},
            env_file=definition.env_file,
            variables={**(run.params or {}), **(run.variables or {}), **self._shared, **facts},
            stdin=definition.stdin,
            timeout=definition.timeout,
            grace=definition.grace,
            deadline=run.expires_at,
            max_output=definition.max_output,
            is_step=run.parent is not None,
        )

    def _due_time(self, due: int, tz: str | None) -> str:
        if (due, tz) not in self._due_times:
            try:
                moment = datetime.fromtimestamp(due, zone(tz))
            except InvalidInput:  # the zone has left the system
                moment = datetime.fromtimestamp(due, UTC)
            self._due_times[due, tz] = moment.isoformat()
        return self._due_times[due, tz]


def _argv(command: str | list[str], shell: str) -> list[str]:
    return [shell, "-c", command] if isinstance(command, str) else command
