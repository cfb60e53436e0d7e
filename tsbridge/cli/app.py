"""The list of commands. Only the one that is called is loaded and built."""

import importlib
import re

import typer

COMMANDS = {
    "jobs": ["add", "remove", "queue", "apply", "check", "export", "import-crontab", "next", "graph"],
    "runs": ["run", "submit", "wait", "cancel", "retry", "resume", "pause", "unpause"],
    "views": ["status", "history", "show", "log", "alerts", "metrics"],
    "admin": ["init", "tick", "env", "doctor", "prune"],
}
HELP = """Cron jobs with a history, alerts and chains, on task-spooler.

Begin with `tsbridge init`, define a job with `add`, and see how all is going with `status`.
"""


def build(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        help=HELP, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=not only
    )
    app.callback()(_options)
    for module, names in COMMANDS.items():
        for name in names:
            if only in (None, name):
                command = getattr(
                    importlib.import_module(f"tsbridge.cli.{module}"), name.replace("-", "_").replace("next", "next_")
                )
                # What follows the program in `submit` is the program's, also without `--`.
                settings = {"allow_interspersed_args": name != "submit"}
                app.command(name, context_settings=settings, short_help=re.split(r"\.\s", command.__doc__)[0] + ".")(
                    command
                )
    return app


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tsbridge", version("tsbridge"))
        raise typer.Exit


def _options(version: bool = typer.Option(False, "--version", help="Print the version.", callback=_version)) -> None:
    return


def run(arguments: list[str]) -> None:
    known = arguments and any(arguments[0] in names for names in COMMANDS.values())
    build(arguments[0] if known else None)(arguments, prog_name="tsbridge")
