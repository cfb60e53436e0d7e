"""Reads a chain's rules, in the syntax of Oracle's DBMS_SCHEDULER."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from tsbridge.chains import condition as c
from tsbridge.errors import InvalidInput

MAX_STEPS = 1_000
MAX_RULES = 5_000
MAX_NAME = 64
MAX_RULE_LENGTH = 100_000
MAX_TOTAL_LENGTH = 1_000_000
MAX_NESTING = 50

_NAME = r"[A-Za-z][A-Za-z0-9_$#]*"
_TOKEN = re.compile(rf"""{_NAME}|"[^"]*"|'[^']*'|[0-9]+:[0-9:]*|[-+]?[0-9]+|[<>!]=|<>|\S""")
_OUTCOMES = {"SUCCEEDED": c.SUCCESS, "FAILED": c.FAILURE, "STOPPED": c.HALTED, "COMPLETED": c.FINISHED}
_STATES = {
    "NOT_STARTED": c.WAITING,
    "SCHEDULED": c.DELAYED,
    "RUNNING": c.WORKING,
    "SUCCEEDED": c.SUCCESS,
    "FAILED": c.FAILURE,
    "STOPPED": c.HALTED,
    "PAUSED": 0,  # Oracle's rules may name these two states, but no step here is ever in them
    "STALLED": 0,
}
_COMPLETED = {"TRUE": c.FINISHED, "FALSE": c.UNFINISHED}
# For each comparison: whether it holds when the left side is less than, equal to and greater than the right.
_COMPARISONS = {
    "=": (False, True, False),
    "!=": (True, False, True),
    "<>": (True, False, True),
    "<": (True, False, False),
    "<=": (True, True, False),
    ">": (False, False, True),
    ">=": (False, True, True),
}
T = TypeVar("T")


class Action(NamedTuple):
    verb: str  # START, STOP or END
    steps: tuple[int, ...] = ()  # indexes into Chain.steps; for END, the step whose code it passes on, if any
    delay: int = 0
    code: int = 0


class Rule(NamedTuple):
    when: str
    do: str
    reads: frozenset[str]
    condition: c.Condition
    action: Action
    impossible_codes: tuple[int, ...] = ()  # those outside 0-255 that the condition compares with


class Chain(NamedTuple):
    steps: tuple[str, ...]
    rules: tuple[Rule, ...]


def parse(steps: Sequence[str], rules: Sequence[tuple[str, str]]) -> Chain:
    """Make a chain of step names and (when, do) pairs. Raises InvalidInput, pointing at the first mistake."""
    if len(steps) > MAX_STEPS or len(rules) > MAX_RULES:
        raise InvalidInput(f"a chain may have at most {MAX_STEPS:,} steps and {MAX_RULES:,} rules")
    if sum(len(when) + len(do) for when, do in rules) > MAX_TOTAL_LENGTH:
        raise InvalidInput(f"a chain's rules may have at most {MAX_TOTAL_LENGTH:,} characters in all")
    index: dict[str, int] = {}
    for position, name in enumerate(steps):
        if len(name) > MAX_NAME or not re.fullmatch(_NAME, name):
            form = f"a letter followed by letters, digits, _, $ or #, at most {MAX_NAME} characters in all"
            raise InvalidInput(f"step {_quote(name)}: a step's name is {form}")
        if (first := index.setdefault(name.upper(), position)) != position:
            raise InvalidInput(f'steps "{steps[first]}" and "{name}" have the same name, since rules ignore case')
    parsed = []
    for number, (when, do) in enumerate(rules, 1):
        reader = _Reader(when, f"rule {number}, when", steps, index)
        condition = reader.either(negated=False, depth=0)
        reader.expect("", wanted="AND, OR or the end of the condition")
        action = _Reader(do, f"rule {number}, do", steps, index).action()
        parsed.append(Rule(when, do, frozenset(reader.reads), condition, action, tuple(reader.impossible_codes)))
    return Chain(tuple(steps), tuple(parsed))


def _quote(text: str) -> str:
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:MAX_NAME])
    return f'"{shown}..."' if len(text) > MAX_NAME else f'"{shown}"'


class _Reader:
    """Recursive descent over one condition or action. Position alone makes a word a keyword, so none is reserved."""

    def __init__(self, text: str, place: str, steps: Sequence[str], index: dict[str, int]) -> None:
        if len(text) > MAX_RULE_LENGTH:
            raise InvalidInput(f"{place}: longer than {MAX_RULE_LENGTH:,} characters")
        self.text, self.place, self.steps, self.index = text, place, steps, index
        self.tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text)] + [("", len(text))] * 2
        self.at = 0
        self.reads: set[str] = set()
        self.impossible_codes: list[int] = []

    def action(self) -> Action:
        if self.accept("AFTER"):
            hours, minutes, seconds = self.match(r"([0-9]{1,4}):([0-5]?[0-9]):([0-5]?[0-9])", "hh:mm:ss").groups()
            delay = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
            action = Action(self.expect("START"), self.several(self.step), delay)
        elif not self.accept("END"):
            action = Action(self.expect("START", "STOP", wanted="START, AFTER, STOP or END"), self.several(self.step))
        elif self.at_integer():
            action = Action("END", code=self.integer())
            if not 0 <= action.code <= 255:
                self.fail("END needs a code from 0 to 255", back=1)
        elif self.peek():
            self.accept(":")
            action = Action("END", (self.step(),))
            self.expect(".", wanted=".ERROR_CODE")
            self.expect("ERROR_CODE")
        else:
            action = Action("END")
        self.expect("", wanted="the end of the action (a rule has one action; commas separate steps)")
        return action

    def either(self, negated: bool, depth: int) -> c.Condition:
        """Under a NOT, AND and OR change places and each test is reversed, which leaves *unknown* unknown."""
        return c.join(negated, self.several(lambda: self.both(negated, depth), "OR"))

    def both(self, negated: bool, depth: int) -> c.Condition:
        return c.join(not negated, self.several(lambda: self.term(negated, depth), "AND"))

    def term(self, negated: bool, depth: int) -> c.Condition:
        names_step = self.peek(1) in (*_OUTCOMES, "NOT", "ERROR_CODE") and self.peek() in self.index
        if not names_step and self.accept("NOT"):
            if self.peek() != "(":
                self.fail("a leading NOT needs parentheses, as in NOT (a SUCCEEDED)")
            negated = not negated
        if self.accept("("):
            if depth == MAX_NESTING:
                self.fail(f"parentheses may be nested at most {MAX_NESTING} deep", back=1)
            inner = self.either(negated, depth + 1)
            self.expect(")", wanted='AND, OR or ")"')
            return inner
        if not names_step and (word := self.accept("TRUE", "FALSE")):
            return c.TRUE if (word == "TRUE") != negated else c.FALSE
        if self.at_integer():
            left, (less, equal, greater), right = self.integer(), self.comparison(), self.integer()
            return c.TRUE if (less if left < right else equal if left == right else greater) != negated else c.FALSE
        return self.test(negated)

    def test(self, negated: bool) -> c.Test:
        sql = self.accept(":")
        step = self.step()
        self.reads.add(self.steps[step])
        if sql:
            self.expect(".", wanted=".state, .completed or .error_code")
        if self.accept("ERROR_CODE"):
            mask = self.code_mask()
            if mask & c.SUCCESS << c.STOPPED_CODE:
                mask |= c.HALTED
            return c.Test(step, c.FINISHED & ~mask if negated else mask)
        if sql:
            attribute = self.expect("STATE", "COMPLETED", wanted="state, completed or error_code")
            words = _STATES if attribute == "STATE" else _COMPLETED
            quoted = [f"'{word}'" for word in words]
            mask = self.membership(lambda: words[self.expect(*quoted)[1:-1]], "=, != or IN")
        else:
            negated ^= bool(self.accept("NOT"))
            mask = _OUTCOMES[self.expect(*_OUTCOMES, wanted="SUCCEEDED, FAILED, STOPPED, COMPLETED or ERROR_CODE")]
        return c.Test(step, c.ANYTHING & (~mask if negated else mask))

    def code_mask(self) -> int:
        if self.peek() not in _COMPARISONS:
            return c.EXITED & self.membership(lambda: self.around_code()[1], "a comparison or IN")
        return sum(mask for wanted, mask in zip(self.comparison(), self.around_code(), strict=True) if wanted)

    def around_code(self) -> tuple[int, int, int]:
        """Read a code, and give the masks of the exit codes below, at and above it."""
        code = self.integer()
        if not 0 <= code <= 255:
            self.impossible_codes.append(code)
            return (0, 0, c.EXITED) if code < 0 else (c.EXITED, 0, 0)
        bit = c.SUCCESS << code
        return c.EXITED & (bit - 1), bit, c.EXITED & ~(2 * bit - 1)

    def membership(self, item: Callable[[], int], wanted: str) -> int:
        word = self.expect("=", "!=", "<>", "IN", "NOT", wanted=wanted)
        if word not in ("IN", "NOT"):
            return item() if word == "=" else ~item()
        if word == "NOT":
            self.expect("IN")
        self.expect("(", wanted='"("')
        mask = 0
        for member in self.several(item):
            mask |= member
        self.expect(")", wanted='a comma or ")"')
        return mask if word == "IN" else ~mask

    def step(self) -> int:
        name = self.match(rf'{_NAME}|"[^"]*"', "a step's name")[0].strip('"')
        if name.upper() not in self.index:
            from difflib import get_close_matches  # slow to import, and only a mistake needs it

            near = get_close_matches(name[:MAX_NAME].upper(), self.index, n=1)
            hint = f'; did you mean "{self.steps[self.index[near[0]]]}"?' if near else ""
            self.fail(f"unknown step {_quote(name)}{hint}", back=1)
        return self.index[name.upper()]

    def comparison(self) -> tuple[bool, bool, bool]:
        return _COMPARISONS[self.expect(*_COMPARISONS, wanted="a comparison")]

    def at_integer(self) -> bool:
        return self.peek()[-1:].isdigit() and not self.peek()[0].isalpha()

    def integer(self) -> int:
        return int(self.match(r"[-+]?[0-9]{1,18}", "an integer of at most 18 digits")[0])

    def several(self, item: Callable[[], T], separator: str = ",") -> tuple[T, ...]:
        items = [item()]
        while self.accept(separator):
            items.append(item())
        return tuple(items)

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0].upper()

    def accept(self, *words: str) -> str:
        if (word := self.peek()) not in words:
            return ""
        self.at += 1
        return word

    def expect(self, *words: str, wanted: str = "") -> str:
        if self.peek() not in words:
            self.unexpected(wanted or " or ".join(words))
        return self.accept(*words)

    def match(self, pattern: str, wanted: str) -> re.Match[str]:
        found = re.fullmatch(pattern, self.tokens[self.at][0]) or self.unexpected(wanted)
        self.at += 1
        return found

    def unexpected(self, wanted: str) -> NoReturn:
        token = self.tokens[self.at][0]
        self.fail(f"expected {wanted}, found {_quote(token) if token else 'nothing'}")

    def fail(self, problem: str, back: int = 0) -> NoReturn:
        before = self.text[: self.tokens[self.at - back][1]].split("\n")
        line = f"line {len(before)}, " if "\n" in self.text else ""
        raise InvalidInput(f"{self.place}, {line}column {len(before[-1]) + 1}: {problem}")
