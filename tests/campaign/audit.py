"""The work of the fault campaign, and its audit: the commands keep a ledger, which is compared with the database."""

import itertools
import os
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from tsbridge.db.alert_models import Alert
from tsbridge.db.models import Attempt, Job, Run
from tsbridge.states import FAILURES, UNFINISHED, Origin, State

SLOTS = {"default": 1, "two": 2, "three": 3}
RATE = 25  # a second, in the queue `two`
MAX_OUTPUT = 100_000
ITEMS = [f"item-{number}" for number in range(1, 9)]
# work QUEUE MANNER [NAME]. A short one starts no other program, so that many fit on one ticket.
WORK = """
me="$TSBRIDGE_RUN $TSBRIDGE_ATTEMPT" queue=$1 manner=$2 name=${3:-${TSBRIDGE_FILE##*/}}
trap 'echo "end $me 143" >> ledger; exit 143' TERM
read -r stat < /proc/$$/stat
set -- $stat
echo "start $me $queue ${19} ${HANDED_ON:-0} $manner ${TSBRIDGE_ITEM:--} ${name:--}" >> ledger
echo "$me"
case $manner in
    slow) sleep 0.$((TSBRIDGE_RUN % 3 + 1)) ;;
    long|locked) sleep 0.06 ;;
    held) until [ -e gate ]; do sleep 0.05; done ;;
    flood) head -c 3000000 /dev/zero ;;
    hand-on) echo "HANDED_ON=$TSBRIDGE_RUN" >> "$TSBRIDGE_OUTPUT" ;;
    vandal) rm -r "$TSBRIDGE_SCRATCH"; echo x > "$TSBRIDGE_SCRATCH" ;;
esac
code=$(( (TSBRIDGE_RUN + TSBRIDGE_ATTEMPT) % 9 ? 0 : TSBRIDGE_RUN % 100 + 1 ))
trap '' TERM
echo "end $me $code" >> ledger
exit $code
"""
RULES = [
    {"when": "TRUE", "do": "START a, b"},
    {"when": "a COMPLETED AND b COMPLETED", "do": "START c"},
    {"when": "c COMPLETED", "do": "END c.ERROR_CODE"},
]


class Start(NamedTuple):
    queue: str
    niceness: int
    handed_on: int
    manner: str
    item: str
    name: str  # of a one-off or a file, which its retries share
    beside: list[tuple[int, int]]  # the attempts that were under way


class Ledger:
    """Attempts are named by their run and their number."""

    def __init__(self, lines):
        self.starts = defaultdict(list)
        self.codes = {}
        self.ended_after_lost = []
        active = set()
        lost = set()
        for word, *fields in map(str.split, lines):
            attempt = tuple(map(int, fields[:2]))
            if word == "reboot":
                active.clear()
            elif word == "lost":
                lost.add(attempt)
            elif word == "start":
                queue, niceness, handed_on, manner, item, name = fields[2:]
                start = Start(queue, int(niceness), int(handed_on), manner, item, name, sorted(active))
                self.starts[attempt].append(start)
                active.add(attempt)
            else:
                self.codes[attempt] = int(fields[2])
                active.discard(attempt)
                if attempt in lost:
                    self.ended_after_lost.append(attempt)

    def breaches(self):
        """Promises 2, 4, 5 and 7 need no database, so they can be checked at any time."""
        for attempt, starts in self.starts.items():
            if len(starts) > 1:
                yield f"started twice: {attempt}"
            for start in starts:
                if sum(self.starts[other][0].queue == start.queue for other in start.beside) >= SLOTS[start.queue]:
                    yield f"slots exceeded: {attempt} beside {start.beside}"
                if start.manner == "locked" and any(self.starts[other][0].manner == "locked" for other in start.beside):
                    yield f"lock broken: {attempt} beside {start.beside}"
                if start.niceness != os.nice(0):
                    yield f"a caller's surroundings: {attempt}"
        for attempt in self.ended_after_lost:
            yield f"lost while it lived: {attempt}"


class Campaign:
    def __init__(self, site):
        self.site = site
        self.asked = set()  # the ids that the API gave out
        self.due_times = 0
        self.cancelled = set()
        self._seen_lost = set()
        self._numbers = itertools.count()
        self._program = str(site.program("work", WORK))
        site.open().listen()
        for queue, slots in SLOTS.items():
            site.api.set_slots(queue, slots)
            site.define(queue, **self.work(queue, "slow"), cron="@yearly", alert="always")
        site.api.set_queue("two", rate=f"{RATE}/s")
        (site.dir / "inbox").mkdir()
        self.files = {}  # when each was put there
        site.define("load", **self.work("three", "short"), on_file=f"{site.dir}/inbox/*", settle="0s", alert="always")
        site.define("publish", **self.work("three", "short"), after="load", alert="always")
        site.define("report", **self.work("two", "short"), cron="@yearly", after="load", alert="always")
        ruled = {"a": self.work("default", "slow"), "b": self.work("two", "long"), "c": self.work("three", "short")}
        self.define_chain("ruled", ruled, rules=RULES)
        self.define_chain("backup", self.backup("slow"))
        self.define_chain("hurried", self.backup("slow"), timeout="0.3s")
        self.define_chain("vandal", {"a": self.work("two", "vandal"), "b": {"job": "backup", "after": "a"}})
        self.define_chain("few", self.for_each("long", parallel=2, retries=1, retry_delay="0.1s"))
        self.define_chain("all", self.for_each("short"))

    def work(self, queue, manner):
        return {"command": [self._program, queue, manner], "queue": queue}

    def one_off(self, queue, manner):
        return [self._program, queue, manner, f"one-off-{next(self._numbers)}"]

    def backup(self, manner, queue="three"):
        return {
            "stop": self.work(queue, "hand-on"),
            "copy": self.work(queue, manner) | {"after": "stop"},
            "start": self.work(queue, "short") | {"after": "copy", "cleans_up": "stop"},
        }

    def for_each(self, manner, **keys):
        return {
            "each": self.work("three", manner) | {"for_each": f"printf '%s\\n' {' '.join(ITEMS)}"} | keys,
            "merge": self.work("three", "short") | {"after": "each"},
        }

    def define_chain(self, name, steps, **keys):
        self.site.define(name, steps=steps, alert="always", overlap="allow", **keys)

    def make_due(self, job):
        """As if its time had come. The next tick makes the run."""
        with self.site.session():
            now = time.time()
            self.due_times += Job.update(next_due=now).where(Job.name == job, Job.next_due > now).execute()

    def run(self, job):
        self.asked.add(run := self.site.api.run(job))
        return run

    def submit(self, queue, manner, **keys):
        self.asked.add(run := self.site.submit(self.one_off(queue, manner), queue=queue, alert="always", **keys))
        return run

    def submit_with_key(self, queue, key):
        """Its name is its key, so the audit notices if it is done twice."""
        command = [self._program, queue, "short", f"key-{key}"]
        self.asked.add(self.site.submit(command, queue=queue, alert="always", key=key, unique_for="1d"))

    def submit_batch(self, queue, manners):
        commands = [self.one_off(queue, manner) for manner in manners]
        runs = self.site.api.submit_many(commands, queue=queue, cwd=self.site.dir, max_output=MAX_OUTPUT)
        self.asked.update(runs)
        return runs

    def repeat(self, verb, run, force):
        """Work that is under way or done gives the id of the run that does it, which may be nobody's request."""
        number = getattr(self.site.api, verb)(run, force=force)
        with self.site.session():
            if Run.get_by_id(number).retry_of:
                self.asked.add(number)

    def put_a_file(self):
        path = self.site.dir / "inbox" / str(len(self.files))
        path.touch()
        self.files[str(path)] = time.time()

    def cancel(self, run):
        self.cancelled.update(self.site.api.cancel_many([run]))

    def note(self, line):
        with open(self.site.dir / "ledger", "a") as ledger:
            ledger.write(f"{line}\n")

    def unfinished(self):
        """Their ids. This also notes what has been called lost, since no line of its own may follow that."""
        with self.site.session():
            lost = set(Attempt.select(Attempt.run, Attempt.number).where(Attempt.state == State.LOST).tuples())
            runs = [run.id for run in Run.select(Run.id).where(Run.state << UNFINISHED, Run.parent.is_null())]
        for run, number in lost - self._seen_lost:
            self.note(f"lost {run} {number}")
        self._seen_lost = lost
        return runs

    def has_undelivered_alerts(self):
        with self.site.session():
            return Alert.select().where(Alert.delivered_at.is_null()).exists()

    def ledger(self):
        return Ledger(self.site.lines("ledger"))

    def breaches(self, may_lose):
        """Once all has ended. `may_lose` is the number of commands that may have been in a killed worker's hands."""
        ledger = self.ledger()
        alerts = self.site.alerts()
        with self.site.session():
            self.runs = {run.id: run for run in Run.select() if run.queue in SLOTS}
            attempts = [attempt for attempt in Attempt.select() if attempt.run in self.runs]
        attempts = [attempt for attempt in attempts if self.runs[attempt.run].needs_slot]
        self.states = Counter(str(attempt.state) for attempt in attempts)
        found = [*ledger.breaches(), *self._forgotten(ledger, attempts), *self._unalerted(alerts)]
        found += self._too_fast(attempts)
        found += self._started_too_early(attempts)
        found += self._done_twice(ledger, attempts)
        for attempt in attempts:
            if not self._is_lister(self.runs[attempt.run]):
                found += self._wrong_result(ledger, attempt)
        for chain in self.runs.values():
            if "start" in chain.definition.steps:
                found += self._wrong_backup(ledger, chain)
            if "each" in chain.definition.steps and not (chain.plan and chain.plan.resumes):
                found += self._wrong_items(ledger, chain)
        if self.states["lost"] > may_lose:
            found.append(f"{self.states['lost']} were lost, but only {may_lose} were killed")
        return found

    def _forgotten(self, ledger, attempts):
        """Promises 1 and 2."""
        scheduled = sum(run.times for run in self.runs.values() if run.origin == Origin.SCHEDULE)
        if scheduled != self.due_times:
            yield f"forgotten: {self.due_times} due times have {scheduled} runs"
        asked = {run.id for run in self.runs.values() if run.origin not in (Origin.SCHEDULE, Origin.STEP, Origin.EVENT)}
        if asked != self.asked:
            yield f"forgotten or made up: the runs {asked ^ self.asked}"
        loads = [run for run in self.runs.values() if run.job == "load"]
        firsts = [run for run in loads if not run.retry_of]
        if sorted(run.file for run in firsts) != sorted(self.files):
            yield f"forgotten or doubled: {len(self.files)} files have {len(firsts)} runs"
        causes = [run.caused_by for run in self.runs.values() if run.job == "publish" and not run.retry_of]
        if sorted(causes) != sorted(run.id for run in loads if run.state == State.SUCCEEDED):
            yield "forgotten or doubled: a run after a success"
        recorded = Counter((attempt.run, attempt.number) for attempt in attempts)
        for attempt in ledger.starts.keys() | recorded.keys():
            if recorded[attempt] != 1:
                yield f"recorded {recorded[attempt]} times: {attempt}"
        for run in self.runs.values():
            is_excused = run.state == State.SKIPPED or (run.state == State.CANCELLED and self._may_be_stopped(run))
            is_excused = is_excused or (run.cause and run.cause.kept_from)  # by a resume
            is_excused = is_excused or (run.job == "report" and run.state == State.MISSED)
            if run.state in UNFINISHED or (run.needs_slot and not is_excused and not recorded[run.id, run.attempt]):
                yield f"never ran: {run.id} is {run.state}"

    def _done_twice(self, ledger, attempts):
        """Promise 13. An attempt that was lost or cancelled may have done its work, but nobody could know."""
        unsure = {(each.run, each.number) for each in attempts if each.state in (State.LOST, State.CANCELLED)}
        done = {}
        for attempt, (start, *_) in ledger.starts.items():
            if start.name in done:
                yield f"done twice: {start.name} by {done[start.name]} and {attempt}"
            if start.name != "-" and ledger.codes.get(attempt) == 0 and attempt not in unsure:
                done[start.name] = attempt

    def _started_too_early(self, attempts):
        """Promise 14: each file that came before a report was due has been loaded, or a person has given it up."""
        loads = defaultdict(list)
        for run in self.runs.values():
            loads[run.file].append(run)
        for attempt in attempts:
            report = self.runs[attempt.run]
            if report.job != "report" or report.is_forced or not attempt.started_at:
                continue
            for file in (file for file, came_at in self.files.items() if came_at < report.due_at):
                ended = [run for run in loads[file] if run.ended_at <= attempt.started_at]
                if all(run.state in FAILURES and not run.acked_by for run in ended):
                    yield f"started too early: {report.id}, without {file}"

    def _too_fast(self, attempts):
        """Promise 5. The start of a lost attempt may be unknown."""
        rated = [each for each in attempts if self.runs[each.run].queue == "two" and each.state != State.LOST]
        starts = sorted(attempt.started_at for attempt in rated if attempt.started_at)
        for earlier, later in zip(starts, starts[RATE:], strict=False):
            if later - earlier < 1:
                yield f"rate broken: at {later}"

    def _may_be_stopped(self, run):
        """A cancel or a timeout may reach a chain's steps, but not its clean-up, and no other run."""
        if run.id in self.cancelled or run.state == State.TIMEOUT or "cut off (timeout)" in (run.reason or ""):
            return True
        return bool(run.parent) and run.step != "start" and self._may_be_stopped(self.runs[run.parent])

    def _wrong_result(self, ledger, attempt):
        """Promises 3 and 10."""
        run = self.runs[attempt.run]
        name = run.id, attempt.number
        output = bytes(attempt.output)
        if attempt.size > run.definition.max_output:
            yield f"too much output: {name}"
        if attempt.state == State.LOST or (attempt.state == State.CANCELLED and self._may_be_stopped(run)):
            return
        if "cannot make the scratch directory" in (run.reason or "") and name not in ledger.starts:
            return
        if attempt.exit_code != ledger.codes.get(name) or attempt.exit_code == 143:
            yield f"wrong result: {name} is {attempt.state} with {attempt.exit_code}: {run.reason}"
        elif run.definition.command[2] == "flood":
            if not output.startswith(b"%d %d\n\0" % name) or not attempt.dropped:
                yield f"wrong output: {name}"
        elif output != b"%d %d\n" % name:
            yield f"wrong output: {name} has {output}"

    def _wrong_backup(self, ledger, chain):
        """Promise 9, and the values that steps hand on."""
        steps = {run.step: run for run in self.runs.values() if run.parent == chain.id}
        starts = {name: ledger.starts[step.id, 1][0] for name, step in steps.items() if (step.id, 1) in ledger.starts}
        # A clean-up that is lost may have died in the instant before its first line.
        has_cleaned_up = "start" in starts or ("start" in steps and steps["start"].state == State.LOST)
        if "stop" in starts and not has_cleaned_up:
            yield f"no clean-up: {chain.id}"
        if "start" in starts:
            if "stop" not in starts and steps["stop"].started_at is None and steps["stop"].state != State.LOST:
                yield f"needless clean-up: {chain.id}"
            if any(self.runs[other].parent == chain.id for other, _ in starts["start"].beside):
                yield f"clean-up beside another step: {chain.id}"
        if "copy" in starts and starts["copy"].handed_on != steps["stop"].id:
            yield f"wrong value handed on: {chain.id}"

    def _children(self, parent):
        return [run for run in self.runs.values() if run.parent == parent.id]

    def _is_lister(self, run):
        """It prints a list, and so keeps no ledger."""
        return run.step == "each(list)"

    def _wrong_items(self, ledger, chain):
        """Each item has one run, at most `parallel` run at once, and the step ends after them with their result."""
        steps = {run.step: run for run in self._children(chain)}
        if "each" not in steps:
            if not self._may_be_stopped(chain):
                yield f"forgotten: the list of {chain.id}"
            return
        each = steps["each"]
        children = self._children(each)
        items = {run.id: run for run in children if not self._is_lister(run)}
        has_list = any(self._is_lister(run) and run.state == State.SUCCEEDED for run in children)
        expected = list(enumerate(ITEMS, 1)) if has_list else []
        if self._may_be_stopped(each):
            expected = expected[: len(items)]
        if sorted((run.position, run.item) for run in items.values()) != expected:
            yield f"forgotten or doubled: items of {chain.id}"
        for attempt, (start, *_) in ledger.starts.items():
            run = self.runs[attempt[0]]
            beside = [other for other, _ in start.beside if other in items]
            if run.id in items and start.item != run.item:
                yield f"wrong item: {attempt} got {start.item}"
            if run.id in items and len(beside) >= (each.definition.parallel or len(ITEMS)):
                yield f"parallel exceeded: {attempt} beside {beside}"
            if run.parent == chain.id and beside:
                yield f"merged too early: {chain.id}"
        has_succeeded = has_list and all(run.state == State.SUCCEEDED for run in items.values())
        if (each.state == State.SUCCEEDED) != has_succeeded and not self._may_be_stopped(each):
            yield f"wrong result: the list of {chain.id} is {each.state}"

    def _unalerted(self, alerts):
        """Promise 6. The failures of a batch share their alerts."""
        alerted = {alert["run"] for alert in alerts}
        for run in self.runs.values():
            if run.state in FAILURES and not run.parent and not run.batch and run.id not in alerted:
                yield f"no alert: {run.id}"
