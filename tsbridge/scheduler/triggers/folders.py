"""Finds the files that match a job's `on_file`, and the folders that cannot be read.

wcmatch's own search would take a folder that it cannot read for an empty one.
"""

import os
import stat
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tsbridge.jobs import patterns
from tsbridge.jobs.patterns import ANY_FOLDERS, PathSearch
from tsbridge.runner import records

MOST_FILES = 500_000  # of one job
EVERYWHERE = "/"


class Watch(NamedTuple):
    patterns: tuple[str, ...]
    mounts: list[str]  # of the listing before


class Listing(NamedTuple):
    files: dict[bytes, tuple[str, int]]  # by path: the stamp, and the change time in nanoseconds
    faults: dict[str, str]  # by path; a file there or below it may exist without being listed
    mounts: list[str]  # the mount points on the way to its files

    def may_lack(self, path: bytes) -> bool:
        """Whether the file is at or below a place that could not be looked at."""
        place = os.fsdecode(path)
        while self.faults and place not in self.faults and place != EVERYWHERE:
            place = os.path.dirname(place)
        return place in self.faults


def list_files(watch: Watch) -> Listing:
    walk = _Walk(watch)
    while walk.to_visit:
        walk.visit(walk.to_visit.pop())
        if len(walk.files) > MOST_FILES:
            return Listing({}, {EVERYWHERE: f"more than {MOST_FILES:,} files match"}, watch.mounts)
    mounts = {folder for folder in walk.passed - {"/"} if os.path.ismount(os.path.realpath(folder))}
    unmounted = [folder for folder in watch.mounts if folder in walk.passed - mounts and not walk.has_files(folder)]
    for folder in unmounted:
        walk.note_fault(folder, "it is no longer mounted; if that is meant, put any file in it")
    return Listing(walk.files, walk.faults, sorted({*mounts, *unmounted}))


def _way_to(root: str) -> list[str]:
    """The folder and those above it."""
    return [root[:end] for end, letter in enumerate(root) if letter == "/" and end]


class _Walk:
    """Each search that it visits has a folder, with a slash at its end, and what is left of a pattern."""

    def __init__(self, watch: Watch) -> None:
        self.files: dict[bytes, tuple[str, int]] = {}
        self.faults: dict[str, str] = {}
        self._excluded = patterns.exclusions(watch.patterns)
        searches = patterns.searches(watch.patterns)
        self.to_visit = [each for each in searches if not any(map(self._excluded.has_path, _way_to(each.root)))]
        self._visited: set[PathSearch] = set()
        self._roots = {search.root for search in self.to_visit}
        self._named = {patterns.literal(patterns.escape(root) + "/".join(parts)) for root, parts in searches}
        self.passed = {f"{folder}/" for root in self._roots for folder in _way_to(root)}
        self._matcher = cache(patterns.matcher)

    def note_fault(self, path: str, cause: str | None) -> None:
        self.faults[path.rstrip("/") or EVERYWHERE] = str(cause)

    def has_files(self, folder: str) -> bool:
        """Any file in the folder itself counts, and below it one that matches."""
        with suppress(OSError):
            if any(entry.is_file() for entry in list(os.scandir(folder))):
                return True
        return any(path.startswith(os.fsencode(folder)) for path in self.files)

    def visit(self, search: PathSearch) -> None:
        if search in self._visited:
            return
        self._visited.add(search)
        self.passed.add(search.root)
        try:
            self._search(search.root, search.parts[0], search.parts[1:])
        except OSError as error:
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError) and search.root not in self._roots
            is_unwanted = self._excluded.has_path(search.root + search.parts[-1])
            if not is_absent and not is_unwanted:
                self.note_fault(search.root, error.strerror)

    def _search(self, folder: str, part: str, rest: tuple[str, ...]) -> None:
        name = patterns.literal(part)
        if part == ANY_FOLDERS:
            self._search_all_levels(folder, rest)
        elif name is None:
            for each in filter(self._matcher(part), os.listdir(folder)):
                self._take(folder, each, rest)
        else:
            os.stat(f"{folder}.")
            self._take(folder, name, rest)

    def _search_all_levels(self, folder: str, rest: tuple[str, ...]) -> None:
        """As bash does, it looks into a link to a folder, but no deeper."""
        self.to_visit.append(PathSearch(folder, rest or ("*",)))
        for entry in list(os.scandir(folder)):
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                self._take(folder, entry.name, (ANY_FOLDERS, *rest))
            elif entry.is_symlink() and rest:
                self._take(folder, entry.name, rest)

    def _take(self, folder: str, name: str, rest: tuple[str, ...]) -> None:
        path = folder + name
        if self._excluded.has_path(path) or self._excluded.has_name(name):
            return
        if rest:
            self.to_visit.append(PathSearch(f"{path}/", rest))
            return
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return
        except OSError as error:
            self.note_fault(path, error.strerror)
            return
        if stat.S_ISREG(status.st_mode):
            self.files[os.fsencode(path)] = records.stamp_of(status), status.st_ctime_ns
        elif stat.S_ISDIR(status.st_mode) and path in self._named:
            self.note_fault(path, patterns.names_a_folder(path))
