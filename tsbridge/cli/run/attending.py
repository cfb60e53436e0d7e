"""Prints a new run's id and what holds it up, and waits for it if asked."""

from collections.abc import Callable
from typing import Annotated

from tsbridge.cli import waiting
from tsbridge.cli.common import say, switch
from tsbridge.states import State

Follow = Annotated[bool, switch("--follow", "Like --wait, and print the output as it comes.")]


def make_and_attend(make: Callable[[], int], wait: bool, follow: bool) -> None:
    with waiting.making(lambda: [make()], wait or follow) as (number,):
        attend(number, wait, follow)


def attend(number: int, wait: bool, follow: bool) -> None:
    """Print the run's id, say what holds it up, and wait for it if asked."""
    print(number, flush=True)
    if wait or follow:
        waiting.patiently(lambda: _say_holdup(number))
        waiting.wait_for_one(number, follow)
    _say_holdup(number)
    if (new := waiting.bridge.get(number)).state == State.SKIPPED:
        say(f"Run {number}: {new.result}")


def _say_holdup(number: int) -> None:
    if holdup := waiting.bridge.holdup(number):
        say(f"Run {number}: pending: {holdup}")
