"""Old and new values, as the record of changes keeps them."""

from collections.abc import Iterator, Mapping

from tsbridge.jobs.channels import SECRET_KEYS
from tsbridge.jobs.toml import toml_key, toml_value

Path = tuple[str, ...]


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    before, after = dict(_flat((), old)), dict(_flat((), new))
    lines = []
    for path in before | after:
        if before.get(path) != after.get(path):
            key = ".".join(map(toml_key, path))
            lines.append(f"{key}: {_shown(path, before.get(path))} -> {_shown(path, after.get(path))}")
    return lines


def _flat(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        yield from _flat((*path, name), inner)


def _shown(path: Path, value: object) -> str:
    """A variable or a command's input may be a password, and the record outlives the definition."""
    if value is None:
        return "(not set)"
    is_secret = path[0] in SECRET_KEYS or path[-1] == "stdin" or "env" in path[:-1]
    return "(hidden)" if is_secret else toml_value(value)
