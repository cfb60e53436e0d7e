"""Reads a chain's rules, in the syntax of Oracle's DBMS_SCHEDULER."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache, reduce
from operator import eq, ge, gt, le, lt, ne, or_
from typing import NamedTuple, NoReturn, TypeVar

from tsbridge.chains import condition as c
from tsbridge.chains import names
from tsbridge.chains.names import NAME, quote
from tsbridge.errors import InvalidInput
from tsbridge.text import unknown

MAX_RULES = 5_000
MAX_RULE_LENGTH = 100_000
MAX_TOTAL_LENGTH = 1_000_000
MAX_NESTING = 50

_TOKEN = re.compile(rf"""{NAME}|"[^"]*"|'[^']*'|[0-9]+:[0-9:]*|[-+]?[0-9]+|[<>!]=|<>|\S""")
_RESULTS = {"SUCCEEDED": c.SUCCESS, "FAILED": c.FAILURE, "STOPPED": c.HALTED}
_OUTCOMES = {**_RESULTS, "COMPLETED": c.FINISHED}
STATES = {
    "NOT_STARTED": c.WAITING,
    "SCHEDULED": c.DELAYED,
    "RUNNING": c.WORKING,
    **_RESULTS,
    "PAUSED": 0,  # Oracle's rules may name these two states, but no step here is ever in them
    "STALLED": 0,
}
_COMPLETED = {"TRUE": c.FINISHED, "FALSE": c.UNFINISHED}
_COMPARISONS = {"=": eq, "!=": ne, "<>": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
T = TypeVar("T")


class Verb(StrEnum):
    START = "START"
    STOP = "STOP"
    END = "END"


class RuleAction(NamedTuple):
    verb: Verb
    steps: tuple[int, ...] = ()  # indexes into Chain.steps; for END, the step whose code it passes on, if any
    delay: int = 0
    code: int = 0


class Rule(NamedTuple):
    number: int  # as written, from 1; a rule that starts clean-ups is split into several with the same number
    when: str
    do: str
    reads: frozenset[str]
    condition: c.Condition
    action: RuleAction
    impossible_codes: tuple[int, ...] = ()  # those outside 0-255 that the condition compares with


class Chain(NamedTuple):
    steps: tuple[str, ...]
    rules: tuple[Rule, ...]
    undoes: Mapping[str, str]  # for each clean-up, the step that it undoes
    places: Mapping[str, int]  # each step's index in `steps`


def parse(steps: Sequence[str], rules: Sequence[tuple[str, str]], cleans_up: Mapping[str, str] | None = None) -> Chain:
    """Make a chain of step names and (when, do) pairs. Raises InvalidInput, pointing at the first mistake."""
    if len(rules) > MAX_RULES:
        raise InvalidInput(f"a chain may have at most {MAX_RULES:,} rules")
    if sum(len(when) + len(do) for when, do in rules) > MAX_TOTAL_LENGTH:
        raise InvalidInput(f"a chain's rules may have at most {MAX_TOTAL_LENGTH:,} characters in all")
    index = names.index_steps(steps)
    undoes = names.check_clean_ups(steps, index, cleans_up or {})
    places = {name: step for step, name in enumerate(steps)}
    undone_by = {places[clean_up]: places[undone] for clean_up, undone in undoes.items()}
    parsed = []
    for number, (when, do) in enumerate(rules, 1):
        reader = _RuleReader(when, f"rule {number}, when", steps, index)
        condition = reader.condition()
        action = _RuleReader(do, f"rule {number}, do", steps, index).action()
        rule = Rule(number, when, do, frozenset(reader.reads), condition, action, tuple(reader.impossible_codes))
        parsed += _guard_clean_ups(rule, steps, undone_by)
    return Chain(tuple(steps), tuple(parsed), undoes, places)


def _guard_clean_ups(rule: Rule, steps: Sequence[str], undone_by: Mapping[int, int]) -> list[Rule]:
    """Let a rule start a clean-up only once the step that it undoes has ended.

    That is put into the condition, so the evaluator and the prover cannot understand it differently.
    """
    action = rule.action
    clean_ups = [step for step in action.steps if step in undone_by]
    if not clean_ups or action.verb == Verb.END:
        return [rule]
    if action.verb == Verb.STOP:
        raise InvalidInput(f"rule {rule.number}, do: {steps[clean_ups[0]]} is a clean-up, which no rule may stop")
    parts = []
    others = tuple(step for step in action.steps if step not in undone_by)
    if others:
        parts.append(rule._replace(action=action._replace(steps=others)))
    for step in clean_ups:
        guarded = c.all_of([rule.condition, c.Test(undone_by[step], c.FINISHED)])
        parts.append(rule._replace(condition=guarded, action=action._replace(steps=(step,))))
    return parts


@lru_cache(maxsize=1024)  # the rules may name a code half a million times
def _codes_that(compare: Callable[[int, int], bool], code: int) -> int:
    return sum(c.exit_value(other) for other in range(256) if compare(other, code))


class _RuleReader:
    """Recursive descent over one condition or action. Position alone makes a word a keyword, so none is reserved."""

    def __init__(self, text: str, place: str, steps: Sequence[str], index: dict[str, int]) -> None:
        if len(text) > MAX_RULE_LENGTH:
            raise InvalidInput(f"{place}: longer than {MAX_RULE_LENGTH:,} characters")
        self.text = text
        self.place = place
        self.steps = steps
        self.index = index
        self.tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text)]
        self.tokens += [("", len(text))] * 2  # so that looking ahead never runs off the end
        self.at = 0
        self.reads: set[str] = set()
        self.impossible_codes: list[int] = []

    def condition(self) -> c.Condition:
        condition = self.either(negated=False, depth=0)
        self.expect("", wanted="AND, OR or the end of the condition")
        return condition

    def action(self) -> RuleAction:
        verb = self.expect("START", "AFTER", "STOP", "END", wanted="START, AFTER, STOP or END")
        if verb == "AFTER":
            action = self.delayed_start()
        elif verb == "END":
            action = self.end()
        else:
            action = RuleAction(Verb(verb), self.several(self.step))
        self.expect("", wanted="the end of the action (a rule has one action; commas separate steps)")
        return action

    def delayed_start(self) -> RuleAction:
        hours, minutes, seconds = self.match(r"([0-9]{1,4}):([0-5]?[0-9]):([0-5]?[0-9])", "hh:mm:ss").groups()
        delay = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
        self.expect("START")
        return RuleAction(Verb.START, self.several(self.step), delay)

    def end(self) -> RuleAction:
        if not self.peek():
            return RuleAction(Verb.END)
        if self.at_integer():
            code = self.integer()
            if not 0 <= code <= 255:
                self.fail("END needs a code from 0 to 255", back=1)
            return RuleAction(Verb.END, code=code)
        self.accept(":")
        step = self.step()
        self.expect(".", wanted=".ERROR_CODE")
        self.expect("ERROR_CODE")
        return RuleAction(Verb.END, (step,))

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
        if not names_step and self.peek() in ("TRUE", "FALSE"):
            is_true = self.accept("TRUE", "FALSE") == "TRUE"
        elif self.at_integer():
            left = self.integer()
            is_true = self.comparison()(left, self.integer())
        else:
            return self.test(negated)
        return c.FALSE if is_true == negated else c.TRUE

    def test(self, negated: bool) -> c.Test:
        is_sql = self.accept(":")
        step = self.step()
        self.reads.add(self.steps[step])
        if is_sql:
            self.expect(".", wanted=".state, .completed or .error_code")
        if self.accept("ERROR_CODE"):
            mask = self.code_mask()
            if mask & c.exit_value(c.STOPPED_CODE):
                mask |= c.HALTED
            # A step that has no code yet passes neither the test nor its opposite.
            return c.Test(step, c.FINISHED & ~mask if negated else mask)
        mask = self.attribute_mask() if is_sql else self.outcome_mask()
        return c.Test(step, c.ANYTHING & (~mask if negated else mask))

    def attribute_mask(self) -> int:
        attribute = self.expect("STATE", "COMPLETED", wanted="state, completed or error_code")
        words = STATES if attribute == "STATE" else _COMPLETED
        masks = {f"'{word}'": mask for word, mask in words.items()}
        return self.membership(lambda: masks[self.expect(*masks)], "=, != or IN")

    def outcome_mask(self) -> int:
        is_opposite = self.accept("NOT")
        mask = _OUTCOMES[self.expect(*_OUTCOMES, wanted="SUCCEEDED, FAILED, STOPPED, COMPLETED or ERROR_CODE")]
        return ~mask if is_opposite else mask

    def code_mask(self) -> int:
        if self.peek() not in _COMPARISONS:
            return c.EXITED & self.membership(lambda: self.codes_that(eq), "a comparison or IN")
        return self.codes_that(self.comparison())

    def codes_that(self, compare: Callable[[int, int], bool]) -> int:
        """Read a code, and give the mask of the exit codes that compare so with it."""
        code = self.integer()
        if not 0 <= code <= 255:
            self.impossible_codes.append(code)
        return _codes_that(compare, code)

    def membership(self, item: Callable[[], int], wanted: str) -> int:
        word = self.expect("=", "!=", "<>", "IN", "NOT", wanted=wanted)
        if word not in ("IN", "NOT"):
            return item() if word == "=" else ~item()
        if word == "NOT":
            self.expect("IN")
        self.expect("(", wanted='"("')
        mask = reduce(or_, self.several(item))
        self.expect(")", wanted='a comma or ")"')
        return mask if word == "IN" else ~mask

    def step(self) -> int:
        name = self.match(rf'{NAME}|"[^"]*"', "a step's name")[0].strip('"')
        if name.upper() not in self.index:
            self.fail(unknown("step", name, self.steps), back=1)
        return self.index[name.upper()]

    def comparison(self) -> Callable[[int, int], bool]:
        return _COMPARISONS[self.expect(*_COMPARISONS, wanted="a comparison")]

    def at_integer(self) -> bool:
        token = self.peek()
        return token[-1:].isdigit() and not token[0].isalpha()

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
        word = self.peek()
        if word not in words:
            return ""
        self.at += 1
        return word

    def expect(self, *words: str, wanted: str = "") -> str:
        if self.peek() not in words:
            self.unexpected(wanted or " or ".join(words))
        return self.accept(*words)

    def match(self, pattern: str, wanted: str) -> re.Match[str]:
        found = re.fullmatch(pattern, self.tokens[self.at][0])
        if not found:
            self.unexpected(wanted)
        self.at += 1
        return found

    def unexpected(self, wanted: str) -> NoReturn:
        token = self.tokens[self.at][0]
        self.fail(f"expected {wanted}, found {quote(token) if token else 'nothing'}")

    def fail(self, problem: str, back: int = 0) -> NoReturn:
        before = self.text[: self.tokens[self.at - back][1]].split("\n")
        line = f"line {len(before)}, " if "\n" in self.text else ""
        raise InvalidInput(f"{self.place}, {line}column {len(before[-1]) + 1}: {problem}")
