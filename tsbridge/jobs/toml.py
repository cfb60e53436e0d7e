"""TOML as the jobs file needs it: read in bounded memory, and written with a line for each key."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

import tomli_w

from tsbridge.errors import InvalidInput
from tsbridge.jobs.values import Table, require
from tsbridge.text import clip, escaped, size_in_words

# tomllib takes up to 1 kB for each table, and a dotted key costs it the square of its length. A limit on the size
# alone would have to be tiny to hold in 512 MiB, so the punctuation is counted as well.
LARGEST_FILE = 16 << 20
MOST_KEYS = 200_000
MOST_ENTRIES = 1_000_000
MOST_DOTS = 20
TOO_DEEP = "not valid TOML: nested too deeply"

_TOKEN = re.compile(
    r'''
      """(?:[^"\\]++|\\.|"(?!""))*+"{0,5}
    | \'\'\'(?:[^']++|'(?!''))*+'{0,5}
    | "(?:[^"\\\n]++|\\.)*+"?
    | '[^'\n]*+'?
    | (?P<end>(?:\#[^\n]*+|\n)++)
    | (?P<dot>\.)
    | (?P<comma>,)
    | (?P<mark>[=\[{])
    ''',
    re.VERBOSE | re.DOTALL,
)


def read_toml(text: str) -> Table:
    import tomllib

    require(len(text) <= LARGEST_FILE, f"it is larger than the limit of {size_in_words(LARGEST_FILE)}")
    _check_shape(text)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(TOO_DEEP) from None
    except ValueError as error:
        cause, at, place = str(error).rpartition(" (at ")
        message = f"not valid TOML: {escaped(clip(cause, 120))}{at}{clip(place, 120)}"
        if character := _odd_character(text, place):
            message += f"; the character there is {character}"
        raise InvalidInput(message) from None


def _odd_character(text: str, place: str) -> str | None:
    """A no-break space or a curly quote, as pasted from a web page, looks just like the one that TOML wants."""
    found = re.fullmatch(r"line (\d+), column (\d+)\)", place)
    if not found:
        return None
    line, column = map(int, found.groups())
    character = text.split("\n", line)[line - 1][column - 1 : column]
    if character.isascii():
        return None
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()


def _check_shape(text: str) -> None:
    """Count the punctuation that is outside strings and comments."""
    counts: Counter[str | None] = Counter()
    dots_in_key = 0
    for token in _TOKEN.finditer(text):
        counts[token.lastgroup] += 1
        if token.lastgroup == "dot":
            dots_in_key += 1
        elif token.lastgroup:
            dots_in_key = 0
        if dots_in_key > MOST_DOTS:
            raise InvalidInput(TOO_DEEP)
        if counts["dot"] + counts["mark"] > MOST_KEYS:
            raise InvalidInput(f"it has more than the limit of {MOST_KEYS:,} keys, tables and lists; split it")
        if counts["comma"] > MOST_ENTRIES:
            raise InvalidInput(f"its lists have more than the limit of {MOST_ENTRIES:,} entries; split it")


def render_table(title: str, table: Mapping[str, object]) -> str:
    return f"[{title}]\n" + "".join(f"{_pair(key, value)}\n" for key, value in table.items())


def toml_key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def toml_value(value: object) -> str:
    """On one line, but for a list of tables. tomli_w would give each step and each rule a table of its own."""
    if isinstance(value, Mapping):
        pairs = ", ".join(_pair(key, entry) for key, entry in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if not isinstance(value, list | tuple):
        return tomli_w.dumps({"": value}).removeprefix('"" = ').removesuffix("\n")
    if value and isinstance(value[0], Mapping):
        return "[\n" + "".join(f"  {toml_value(entry)},\n" for entry in value) + "]"
    return f"[{', '.join(map(toml_value, value))}]"


def _pair(key: str, value: object) -> str:
    return f"{toml_key(key)} = {toml_value(value)}"
