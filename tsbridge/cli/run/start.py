"""The command `run`, and the options that `retry` and `resume` share with it."""

import re
from functools import partial
from typing import Annotated

from tsbridge.api.run.start import Running
from tsbridge.cli.common import Name, Reason, Wait, option, pairs, switch
from tsbridge.cli.run.attending import Follow, make_and_attend
from tsbridge.errors import InvalidInput
from tsbridge.text import quoted

Start = Annotated[list[str] | None, option("Begin the chain at this step. May be repeated.", "STEP")]
Mark = Annotated[
    list[str] | None, option("Do not run this step; count it as succeeded, failed or an exit code.", "STEP=RESULT")
]
Force = Annotated[bool, switch("--force", "Start despite its window, its `after`, or a paused or disabled job.")]


def marks_of(items: list[str] | None) -> dict[str, int]:
    marks = {}
    for step, result in pairs(items, "--mark").items():
        code = {"succeeded": "0", "failed": "1"}.get(result.lower(), result)
        if not re.fullmatch("[0-9]{1,3}", code):
            raise InvalidInput(f"--mark {step}: {quoted(result)} is not succeeded, failed or an exit code")
        marks[step] = int(code)
    return marks


def run(
    name: Name,
    param: Annotated[list[str] | None, option("A value for a parameter. May be repeated.", "NAME=VALUE")] = None,
    env: Annotated[list[str] | None, option("An environment variable. May be repeated.", "NAME=VALUE")] = None,
    start: Start = None,
    mark: Mark = None,
    force: Force = False,
    reason: Reason = None,
    wait: Wait = False,
    follow: Follow = False,
) -> None:
    """Run a job now, and print the run's id.

    Example: tsbridge run backup --param TARGET=/mnt/spare --wait
    """
    variables = pairs(env, "--env")
    params = pairs(param, "--param")
    make = partial(
        Running().run,
        name,
        env=variables,
        params=params,
        start=start or (),
        mark=marks_of(mark),
        force=force,
        reason=reason,
    )
    make_and_attend(make, wait, follow)
