"""The list of commands. Only the one that is called is loaded and built."""

import importlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from tsbridge.cli.common import AFTER_DASHES
from tsbridge.errors import InvalidInput

# For each heading in `--help`: its commands, and the module that has each.
GROUPS = {
    "Define jobs": {
        "add": "define.jobs",
        "set": "define.jobs",
        "rename": "define.jobs",
        "remove": "define.jobs",
        "queue": "define.jobs",
        "apply": "define.jobs",
        "check": "define.jobs",
        "export": "define.jobs",
        "import-crontab": "define.crontab",
    },
    "Run": {
        "run": "run.start",
        "submit": "run.submit",
        "backfill": "run.backfill",
        "wait": "run.wait",
        "retry": "run.retry",
        "resume": "run.retry",
    },
    "Steer": {
        "cancel": "steer.cancel",
        "pause": "steer.pause",
        "unpause": "steer.pause",
        "silence": "steer.pause",
        "ack": "steer.ack",
    },
    "Look": {
        "status": "look.status",
        "history": "look.runs",
        "show": "look.runs",
        "log": "look.runs",
        "next": "look.next",
        "graph": "look.graph",
        "alerts": "look.alerts",
        "changes": "look.changes",
        "report": "look.status",
        "metrics": "look.status",
    },
    "Set up and maintain": dict.fromkeys(("init", "doctor", "tick", "env", "prune"), "maintain"),
}
MODULES = {name: module for group in GROUPS.values() for name, module in group.items()}
BUILT_INS = ("next", "set")  # their functions end in an underscore
# What people try who know other tools, and what does it here.
OTHER_WORDS = {
    (
        "list",
        "ls",
        "jobs",
        "ps",
    ): "`tsbridge status` lists the jobs and the queues, and `tsbridge history` the runs",
    (
        "stop",
        "kill",
        "abort",
    ): "`tsbridge cancel RUN` stops a run, and `tsbridge pause JOB` holds a job back",
    ("start", "trigger"): "`tsbridge run JOB` runs a job now, and `tsbridge unpause JOB` ends a pause",
    ("restart", "rerun"): "`tsbridge retry RUN` starts a run afresh, and `tsbridge resume RUN` goes on with a chain",
    ("logs", "tail", "output"): "`tsbridge log RUN` prints a run's output",
    ("info", "describe", "inspect"): "`tsbridge show RUN` shows a run, and `tsbridge export` the jobs' definitions",
    ("rm", "delete"): "`tsbridge remove JOB` removes a job",
    ("create", "new"): "`tsbridge add` defines a job, and `tsbridge submit` queues a one-off",
    ("edit", "update"): "`tsbridge set JOB` changes a job",
    ("disable", "enable"): "`tsbridge pause JOB` holds a job back, and `tsbridge unpause JOB` lets it run again",
    ("mute", "snooze"): "`tsbridge silence` holds alerts back",
    ("help",): "`tsbridge --help` lists the commands",
}
HELP = """Cron jobs with a history, alerts and chains, on task-spooler.

Begin with `tsbridge init`, define a job with `add`, and see how all is going with `status`.
"""


class Grouped(TyperGroup):
    """Lists the commands under headings, with a line for each."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, MODULES))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].short_help) for name in names])


class Strict(TyperCommand):
    """Keeps what the parser would drop: where `--` stood, and the first of two values for one option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            ctx.meta[AFTER_DASHES] = args[args.index("--") + 1 :]
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            is_dropped = times > 1 and isinstance(option, TyperOption) and _keeps_only_last(option)
            if is_dropped and not ctx.resilient_parsing:
                names = "/".join([option.opts[0], *option.secondary_opts])
                raise InvalidInput(f"{names} is given more than once; it can have only one value")
        return super().parse_args(ctx, args)


def _keeps_only_last(option: TyperOption) -> bool:
    is_plain_switch = option.is_flag and not option.secondary_opts
    return not option.multiple and not is_plain_switch


def build(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        cls=Grouped,
        help=HELP,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=only is None,
    )
    app.callback()(_options)
    for name in [only] if only else MODULES:
        command = _function(name)
        # What follows the program in `submit` is the program's, also without `--`.
        settings = {"allow_interspersed_args": name != "submit"}
        app.command(name, cls=Strict, context_settings=settings, short_help=_summary(command))(command)
    return app


def _function(name: str) -> Callable[..., None]:
    module = importlib.import_module(f"tsbridge.cli.{MODULES[name]}")
    function: Callable[..., None] = getattr(module, f"{name}_" if name in BUILT_INS else name.replace("-", "_"))
    return function


def _summary(command: Callable[..., None]) -> str:
    """Its help up to the first stop or colon."""
    return re.split(r"[.:]\s", command.__doc__ or "")[0] + "."


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tsbridge", version("tsbridge"))
        raise typer.Exit


def _options(version: bool = typer.Option(False, "--version", help="Print the version.", callback=_version)) -> None:
    return


def run(arguments: list[str]) -> None:
    name = arguments[0] if arguments else None
    for words, advice in OTHER_WORDS.items():
        if name in words:
            raise InvalidInput(f'there is no command "{name}"; {advice}')
    build(name if name in MODULES else None)(arguments, prog_name="tsbridge")
