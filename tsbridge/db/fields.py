"""Columns that hold typed values. Users' text is kept as ASCII JSON, which every database holds."""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, Self, TypeVar, cast

from peewee import SQL, BigAutoField, CharField, DatabaseProxy, Field, Model, ModelSelect, TextField

from tsbridge.errors import InvalidInput, Unavailable
from tsbridge.jobs.keys import Written

T = TypeVar("T")
E = TypeVar("E", bound=Enum)
W = TypeVar("W", bound=Written)

db: Any = DatabaseProxy()
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Row(Model):
    id = BigAutoField()

    class Meta:
        database = db

        @staticmethod
        def table_function(model: type) -> str:
            return f"tsbridge_{model.__name__.lower()}"  # the database may be an application's

    def copy(self, **changes: object) -> Self:
        """For a row that is not yet stored. It takes a third of the time of making each of many afresh."""
        other = type(self)()
        other.__data__ = {**self.__data__, **changes}
        return other

    @classmethod
    def select(cls, *fields: object) -> "ModelSelect[Self]":
        """Spelling out every column takes peewee longer than the query takes the database."""
        return super().select(*fields or [SQL("*")])


class Damaged(Unavailable):
    """A column holds what tsbridge would never have written."""

    def __init__(self, column: "Field[T]", stored: str) -> None:
        super().__init__(f"a row of the table {column.model._meta.table_name} has a damaged {column.name}")
        self.table = column.model
        self.name = column.name
        self.stored = stored


class _Json(TextField):
    def __init__(self, load: Callable[[str], object], dump: Callable[[Any], object], column: str | None) -> None:
        super().__init__(null=True, column_name=column)
        self._load = load
        self._dump = dump

    def db_value(self, value: object) -> str | None:
        return None if value is None else _encode(self._dump(value))

    def python_value(self, value: str | None) -> object:
        try:
            return None if value is None else self._load(value)
        except (ValueError, TypeError, KeyError, AttributeError, InvalidInput) as error:
            raise Damaged(self, value or "") from error


class _Word(CharField):
    def __init__(self, kind: type[Enum], null: bool) -> None:
        super().__init__(12, null=null)
        self._members = {member.value: member for member in kind}

    def db_value(self, value: object) -> str | None:
        return None if value is None else str(value)

    def python_value(self, value: str | None) -> Enum | None:
        if value is not None and value not in self._members:
            raise Damaged(self, value)
        return self._members.get(value)


def word_column(kind: type[E]) -> "CharField[E]":
    """A member of an enum of text."""
    return cast("CharField[E]", _Word(kind, null=False))


def optional_word_column(kind: type[E]) -> "CharField[E | None]":
    return cast("CharField[E | None]", _Word(kind, null=True))


def json_column(kind: type[T], column: str | None = None) -> "TextField[T | None]":
    """Text, a list or a table of plain values."""
    return cast("TextField[T | None]", _Json(json.loads, lambda value: value, column))


def data_column(kind: type[T], column: str | None = None) -> "TextField[T | None]":
    """A dataclass whose fields are plain values."""
    return cast("TextField[T | None]", _Json(lambda text: kind(**json.loads(text)), vars, column))


def written_column(kind: type[W], column: str | None = None) -> "TextField[W]":
    """A definition. Many rows have the same one, and it is frozen, so it is parsed once."""

    @lru_cache(maxsize=64)
    def load(text: str) -> W:
        return kind.load(json.loads(text))

    return cast("TextField[W]", _Json(load, lambda value: value.written, column))


def written_by_name_column(kind: type[W]) -> "TextField[Mapping[str, W]]":
    def load(text: str) -> Mapping[str, W]:
        return {name: kind.load(written) for name, written in json.loads(text).items()}

    def dump(value: Mapping[str, W]) -> object:
        return {name: each.written for name, each in value.items()}

    return cast("TextField[Mapping[str, W]]", _Json(load, dump, None))
