"""Reads and writes a crontab, and keeps the tick's line in it. A `source` is a file's path, or None for the user's."""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tsbridge import programs
from tsbridge.crontab import installed, tick_command
from tsbridge.errors import InvalidInput
from tsbridge.home import Home, account
from tsbridge.launchers import quote
from tsbridge.runner import records

LONGEST_LINE = 990
TICK = re.compile(r"\btsbridge'? tick\b")
VARIABLE = re.compile(r"""(?P<name>[^\s='"]++|'[^'=]++'|"[^"=]++")[ \t]*+=[ \t]*+(?P<value>.*)""")


def lines(text: str) -> list[str]:
    """With their ends, so that they join up to the same text."""
    return io.StringIO(text, newline="").readlines()


def clean(line: str) -> str:
    return line.lstrip("\ufeff").strip(" \t\r\n")


def active_lines(text: str) -> list[str]:
    return [line for line in map(clean, lines(text)) if line and not line.startswith("#")]


def variable_in(line: str) -> tuple[str, str] | None:
    match = VARIABLE.fullmatch(clean(line))
    if not match or match["name"].startswith("#"):
        return None
    return _unquoted(match["name"]), _unquoted(match["value"])


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] in "'\"" and text[-1] == text[0]:
        return text[1:-1].rstrip(" \t")
    return text


def _crontab(*arguments: str, stdin: bytes = b"") -> str:
    advice = "install cron (sudo apt install cron), or use init --systemd"
    return tick_command.call(["crontab", *arguments], advice, stdin)


def read(source: str | None = None) -> str:
    """Bytes that are not UTF-8 survive being written back."""
    if source:
        return os.fsdecode(Path(source).read_bytes())
    try:
        return _crontab("-l")
    except programs.Failed as error:
        if "no crontab for" in str(error) or ("can't open" in str(error) and "No such file" in str(error)):
            return ""
        raise  # Taking this for an empty crontab would wipe it.


def write(source: str | None, text: str) -> None:
    if not source:
        _crontab("-", stdin=os.fsencode(text))
        return
    with _draft_of(source) as draft:
        draft.write_bytes(os.fsencode(text))
        records.sync(str(draft))
        draft.replace(source)
    records.sync(os.path.dirname(source))


@contextmanager
def _draft_of(source: str) -> Iterator[Path]:
    """A copy beside the file, with its owner and mode, since cron refuses a file in which those have changed."""
    draft = Path(source).with_name(f".{Path(source).name}.new")  # Cron ignores names with a dot.
    draft.unlink(missing_ok=True)
    draft.touch(0o600, exist_ok=False)
    try:
        shutil.copy2(source, draft)
        original = os.stat(source)
        os.chown(draft, original.st_uid, original.st_gid)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def check_writable(source: str) -> None:
    """Try all that `write` needs, and change nothing."""
    if not os.path.isfile(source):
        raise InvalidInput(f"{source} is not a file that can be edited")
    try:
        with open(source, "r+b"), _draft_of(source):
            return
    except OSError as error:
        raise InvalidInput(
            f"{source} cannot be rewritten ({error.strerror}), so nothing was changed. "
            "You need the right to write both the file and its folder"
        ) from None


def tick_line(home: Home) -> str:
    program, *arguments = tick_command.tick_command()
    words = [f"TSBRIDGE_HOME={quote(home.path)}", quote(program), *arguments, "tick"]
    line = "* * * * * " + installed.flavour().escaped(" ".join(words))
    if "\n" in line or len(line) > LONGEST_LINE:
        raise InvalidInput("cron cannot take a path that is this long, or that has a line break")
    return line


def is_tick(home: Home, line: str) -> bool:
    """Ours, and not another home's. One that names no home is the default home's."""
    if line.lstrip().startswith("#") or not TICK.search(line):
        return False
    if "TSBRIDGE_HOME=" not in line:
        return home.path == f"{account().pw_dir}/.local/state/tsbridge"
    # Backslashes are left out, because how many a path needs depends on the cron that it was written for.
    named = [f"TSBRIDGE_HOME={path} ".replace("\\", "") for path in (quote(home.path), home.path)]
    return any(name in line.replace("\\", "") for name in named)


def _harms_tick(line: str) -> bool:
    """Cron's mail is the last resort for alerts, and a tick must be on time."""
    variable = variable_in(line)
    return variable is not None and (variable == ("MAILTO", "") or variable[0] == "RANDOM_DELAY")


def with_tick(home: Home, text: str, wanted: bool = True) -> str:
    """The tick stays where it is, or goes at the end, unless a line above that place would harm it."""
    old = [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
    new = [line for line in old if not is_tick(home, line)]
    if wanted:
        place = next((index for index, line in enumerate(old) if is_tick(home, line) or _harms_tick(line)), len(old))
        new.insert(place, tick_line(home) + "\n")
    return "".join(new)


def set_tick(home: Home, wanted: bool) -> bool:
    """Say whether the crontab had to change."""
    old = read()
    new = with_tick(home, old, wanted)
    if new != old:
        write(None, new)
    return new != old
