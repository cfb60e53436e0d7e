"""Gives commands whole sets of options, such as one for each key that `Definition` declares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tsbridge.cli.common import pairs
from tsbridge.jobs import values
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.keys import Key, On, Option, Takes

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
REPEATABLE = Takes.SEVERAL | Takes.PAIRS


def expanded(name: str, options: list[inspect.Parameter], gather: Callable[[dict[str, object]], object]) -> Decorator:
    """Put options in the place of a command's parameter, which gets what `gather` makes of those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: object) -> None:
            given = {each.name: value for each in options if (value := arguments.pop(each.name)) is not None}
            command(**arguments, **{name: gather(given)})

        parameters = []
        for own in inspect.signature(command).parameters.values():
            parameters += options if own.name == name else [own.replace(kind=own.KEYWORD_ONLY)]
        with_options.__dict__["__signature__"] = inspect.Signature(parameters)
        with_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_options

    return decorate


def parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_keys(on: On) -> Decorator:
    """The command's parameter `keys` gets the options that were given, as the jobs file would have them."""
    offered = {name: (key, key.option) for name, key in Definition.declared().items() if key.option and key.on & on}
    options = [_parameter(name, option) for name, (_, option) in offered.items()]
    return expanded(
        "keys", options, lambda given: {name: _written(name, *offered[name], given[name]) for name in given}
    )


def _flags(name: str, option: Option) -> tuple[str, ...]:
    if option.flags:
        return option.flags
    dashed = name.replace("_", "-")
    if option.takes == Takes.SWITCH:
        return (f"--{dashed}/--no-{dashed}",)
    return (f"--{dashed}",)


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind: Any = str
    help = option.help
    if Takes.SWITCH in option.takes:
        kind = bool
    if Takes.NUMBER in option.takes:
        kind = int
    if option.takes & REPEATABLE:
        kind = list[kind]
        help += " May be repeated."
    declared = typer.Option(*_flags(name, option), help=help, metavar=option.metavar or None, show_default=False)
    return parameter(name, Annotated[kind | None, declared])


def _written(name: str, key: Key, option: Option, given: Any) -> object:
    if Takes.PAIRS in option.takes:
        return pairs(given, _flags(name, option)[0])
    takes_one_or_a_list = key.convert is values.as_tuple
    if takes_one_or_a_list and len(given) == 1:
        return given[0]
    return given
