"""Merges changed keys into one job's definition, for `add` and `set`."""

from collections.abc import Iterable, Mapping

from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import MERGED_KEYS, Definition, overlaid, parse_job
from tsbridge.jobs.keys import On
from tsbridge.jobs.values import Table, require
from tsbridge.text import unknown


def lost_keys(old: Definition, new: Definition) -> list[str]:
    """The keys and variables that the old definition has and the new one lacks."""
    lost = []
    for name, before in old.written.items():
        after = new.written.get(name)
        if after is None:
            lost.append(name)
        elif isinstance(before, Mapping) and isinstance(after, Mapping):
            lost += [f"{name}.{inner}" for inner in before if inner not in after]
    return lost


def edited(old: Definition, keys: Definition, unset: Iterable[str]) -> Definition:
    """With `keys` over its own, and without those of `unset`, which may name one variable as `env.NAME`."""
    written = dict(old.written)
    for path in unset:
        _remove(written, path, keys)
    for new_key, old_key in (("cron", "every"), ("every", "cron")):
        clashes = new_key in keys.written and old_key in written
        require(not clashes, f"the job has `{old_key}`; to give it `{new_key}` instead, add --unset {old_key}")
    return parse_job(overlaid(written, keys.written))


def _remove(written: Table, path: str, keys: Definition) -> None:
    name, dot, variable = path.partition(".")
    name = name.replace("-", "_")
    known = [each for each, key in Definition.declared().items() if key.on & On.JOB]
    if name not in known:
        raise InvalidInput(unknown("key", name, known))
    if not dot:
        # Unsetting a table and setting some of its variables replaces the table.
        require(name not in keys.written or name in MERGED_KEYS, f"`{name}` is both set and unset")
        written.pop(name, None)
        return
    require(name in MERGED_KEYS, f"only {' and '.join(MERGED_KEYS)} have variables that can be unset one by one")
    table = written.pop(name, None)
    if isinstance(table, Mapping) and (rest := {each: value for each, value in table.items() if each != variable}):
        written[name] = rest
