"""The patterns of `on_file`, which match what they would in bash with `globstar`. One that begins with `!` excludes.

wcmatch takes 20 ms to load, so it is imported only where a pattern is used.
"""

import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from tsbridge.errors import InvalidInput
from tsbridge.jobs import values
from tsbridge.text import quoted

ANY_FOLDERS = "**"
MOST_BRACES = 100  # in one pattern; many thousands would take seconds to read
MOST_EXPANSIONS = 1000  # of one pattern's braces

Matcher = Callable[[str], bool]


class PathSearch(NamedTuple):
    """A pattern without braces, split at its slashes."""

    root: str  # the folder in front of the first wildcard or brace, which must exist
    parts: tuple[str, ...]


class Exclusions(NamedTuple):
    has_path: Matcher
    has_name: Matcher  # by those that have no slash


def check(value: object) -> object:
    written = values.one_or_list_of(_check_one)(value)
    patterns = list(map(str, values.as_tuple(written)))
    only_exclude = patterns and all(pattern.startswith("!") for pattern in patterns)
    values.require(not only_exclude, "a pattern that begins with ! only excludes; add one that finds files")
    return written


def _check_one(value: object) -> str:
    pattern = values.words(value)
    values.require(pattern.count("{") <= MOST_BRACES, f"it has more than the limit of {MOST_BRACES} braces")
    _without_braces(pattern)
    if pattern.endswith("/") and not pattern.startswith("!") and not literal(pattern):
        raise InvalidInput(f"it matches only folders; for the files in them, write {quoted(pattern + '*')}")
    return pattern


def anchored(patterns: Sequence[str], folder: str) -> list[str]:
    """Make the relative ones begin at the folder, whose name may have any character."""
    # Of the alternatives at a pattern's very beginning, only some may be relative.
    split = [_without_braces(pattern) if pattern.startswith("{") else [pattern] for pattern in patterns]
    return [_anchored(pattern, folder) for alternatives in split for pattern in alternatives]


def _anchored(pattern: str, folder: str) -> str:
    if pattern.startswith("!"):
        excluded = pattern.removeprefix("!").rstrip("/")
        return f"!{_anchored(excluded, folder)}" if "/" in excluded else pattern
    first, _, rest = pattern.partition("/")
    if os.path.expanduser(first) != first:
        folder, pattern = os.path.expanduser(first), rest
    return os.path.normpath(os.path.join(escape(os.path.abspath(folder)), pattern))


def escape(path: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", path)


def literal(pattern: str) -> str | None:
    """The one path or name that it matches. None if it has a wildcard or a brace."""
    if re.search(r"[*?\[{]", re.sub(r"\\.", "", pattern)):
        return None
    return re.sub(r"\\(.)", r"\1", pattern)


def names_a_folder(path: str) -> str:
    return f"it is a folder; for the files in it, write {escape(path.rstrip('/'))}/*"


def searches(patterns: Sequence[str]) -> list[PathSearch]:
    found = []
    for pattern in patterns:
        if not pattern.startswith("!"):
            plain = [literal(part) for part in takewhile(literal, _parts(pattern)[:-1])]
            root = "".join(f"/{name}" for name in plain) + "/"
            found += [PathSearch(root, _parts(each)[len(plain) :]) for each in _without_braces(pattern)]
    return found


def _parts(pattern: str) -> tuple[str, ...]:
    without_repeats = re.sub(r"(/\*\*)+(?=/|$)", "/**", pattern)
    return tuple(filter(None, without_repeats.split("/"))) or (".",)


def _without_braces(pattern: str) -> list[str]:
    import bracex

    try:
        return list(bracex.expand(pattern, keep_escapes=True, limit=MOST_EXPANSIONS))
    except (bracex.ExpansionLimitException, RecursionError):
        raise InvalidInput(f"its braces stand for more than the limit of {MOST_EXPANSIONS:,} patterns") from None


def matcher(part: str) -> Matcher:
    """For the names in one folder. A wildcard passes over a dot at the beginning."""
    from wcmatch import fnmatch

    return fnmatch.compile(part).match


def exclusions(patterns: Sequence[str]) -> Exclusions:
    from wcmatch import glob

    written = [pattern[1:].rstrip("/") for pattern in patterns if pattern.startswith("!")]
    excluded = [each for pattern in written for each in _without_braces(pattern)]
    paths = glob.compile([each for each in excluded if "/" in each], flags=glob.GLOBSTAR | glob.DOTGLOB, limit=0)
    names = glob.compile([each for each in excluded if "/" not in each], flags=glob.DOTGLOB, limit=0)
    return Exclusions(paths.match, names.match)
