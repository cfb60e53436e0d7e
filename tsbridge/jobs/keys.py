"""How a dataclass declares the keys that users write. The file, the API and the options all follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from functools import cache
from typing import Any, Self

from tsbridge.jobs import values
from tsbridge.jobs.values import Check, Table


class On(Flag):
    """What a key may be written on."""

    NOTHING = 0
    JOB = auto()
    STEP = auto()
    ONE_OFF = auto()
    ALL = JOB | STEP | ONE_OFF


class Takes(Flag):
    """What a key's option takes on the command line."""

    TEXT = auto()
    NUMBER = auto()
    SEVERAL = auto()  # the option may be repeated
    PAIRS = auto()  # NAME=VALUE, which may be repeated
    SWITCH = auto()


@dataclass(frozen=True)
class Option:
    metavar: str
    help: str
    takes: Takes = Takes.TEXT
    flags: tuple[str, ...] = ()  # by default, the key's name with dashes


@dataclass(frozen=True)
class Key:
    check: Check
    convert: Callable[[Any], object] | None  # from the stored form to the field's type, if they differ
    on: On
    inherited: bool  # a chain passes it on to its steps
    option: Option | None


def key(
    default: object,
    check: Check,
    convert: Callable[[Any], object] | None = None,
    *,
    on: On = On.ALL,
    inherited: bool = False,
    option: Option | None = None,
) -> Any:
    metadata = {"key": Key(check, convert, on, inherited, option)}
    if isinstance(default, dict):
        return field(default_factory=lambda: default, metadata=metadata)  # shared, since nothing changes it
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, slots=True)
class Written:
    """A table as typed fields. It keeps the written form too, so that `export` gives back what `apply` took."""

    written: Mapping[str, object] = field(default_factory=dict, repr=False)

    @property
    def projects(self) -> set[str]:
        """Those that it belongs to."""
        return set(map(str, values.as_tuple(self.written.get("project", []))))

    @classmethod
    @cache
    def declared(cls) -> Mapping[str, Key]:
        return {each.name: each.metadata["key"] for each in fields(cls) if each.metadata}

    @classmethod
    @cache
    def _checks(cls, on: On) -> Mapping[str, Check]:
        return {name: key.check for name, key in cls.declared().items() if key.on & on}

    @classmethod
    def check(cls, value: object, on: On = On.ALL) -> Table:
        """Check each key of what a user wrote."""
        return values.table(value, cls._checks(on))

    @classmethod
    def load(cls, written: Mapping[str, object]) -> Self:
        """From a table that has been checked. What is stored is never checked again, so it always opens."""
        declared = cls.declared()
        typed: dict[str, Any] = {}
        for name, value in written.items():
            if key := declared.get(name):
                typed[name] = key.convert(value) if key.convert else value
        return cls(written, **typed)

    def with_keys(self, **changes: object) -> Self:
        """A copy with other written values, which are not checked. None removes a key."""
        merged = {**self.written, **changes}
        return self.load({name: value for name, value in merged.items() if value is not None})


@dataclass(frozen=True)
class Shared(Written):
    """A table that several projects may define alike."""

    project: str | list[str] | None = key(None, values.one_or_list_of(values.short_name))
