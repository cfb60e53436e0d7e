"""Compares two definitions key by key, for `apply` and for the record of changes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tsbridge.jobs.channels import SECRET_KEYS
from tsbridge.jobs.toml import toml_key, toml_value

Path = tuple[str, ...]


@dataclass(frozen=True)
class KeyChange:
    """The values are TOML, or "(hidden)" if they may be secret. None means that the key is not written."""

    path: Path  # such as ("timeout",) or ("env", "PATH")
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{'.'.join(map(toml_key, self.path))}: {self.old or '(not set)'} -> {self.new or '(not set)'}"


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[KeyChange]:
    before, after = dict(_flat((), old)), dict(_flat((), new))
    changed = [path for path in before | after if before.get(path) != after.get(path)]
    return [KeyChange(path, _shown(path, before.get(path)), _shown(path, after.get(path))) for path in changed]


def _flat(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        yield from _flat((*path, name), inner)


def _shown(path: Path, value: object) -> str | None:
    """A variable or a command's input may be a password, which belongs neither in a deploy's log nor in the record."""
    if value is None:
        return None
    is_secret = path[0] in SECRET_KEYS or path[-1] == "stdin" or "env" in path[:-1]
    return "(hidden)" if is_secret else toml_value(value)
