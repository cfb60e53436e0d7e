"""What the operator asked for and what really ran, and beside it what tsbridge says of that."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from tests.campaign.combinations.files import CLEAN_UPS, ITEMS
from tests.campaign.combinations.works import ORDINARY, Works
from tests.support.rig import BY_GUARD, STOPPED, Rig
from tsbridge.db.models import Run
from tsbridge.monitor.health.waiting import Snapshot
from tsbridge.runner.command import _has_changed
from tsbridge.runner.tickets import FILE_CHANGED
from tsbridge.scheduler.admission.blockers import blocker


class RigWithFiles(Rig):
    """A real worker looks at a run's file before the command starts. The plain rig looks when it ends."""

    def _take_ticket(self, worker):
        known = len(self.events)
        super()._take_ticket(worker)
        for _, work in self.events[known:]:
            path = work.command.variables.get("TSBRIDGE_FILE")
            work.version = path and Path(path).exists() and Path(path).read_text()
            file, work.command.file = work.command.file, None
            if file and _has_changed(*file, work.command.file_may_be_gone):
                self._end(work.run, 0, FILE_CHANGED)


def number_of(argv):
    """The number that the ledger gave a command. A chain's guard and a list's command have none."""
    number = argv[-1].split()[-1]
    return int(number) if number.isdigit() else None


@dataclass(eq=False)
class Ran:
    """One start of a command."""

    work: object  # the rig's: `run`, `command`, `env`, `printed`, `started`, `ended`, `code`, `cause` and `version`
    keys: dict  # as they were written beside the command; a chain's guard has none
    beside: list  # those that were running when it started
    slots: dict  # of each queue, at that time
    outputs: dict = field(default_factory=dict)

    @property
    def run(self):
        return self.work.run

    @property
    def attempt(self):
        return int(self.work.env["TSBRIDGE_ATTEMPT"])

    @property
    def number(self):
        return number_of(self.work.command.argv)

    @property
    def found_another_file(self):
        return self.work.cause == FILE_CHANGED

    @property
    def succeeded(self):
        return self.work.cause is None and self.work.code in self.keys.get("ok_codes", [0])

    @property
    def was_not_wanted(self):
        if self.work.cause == BY_GUARD:
            return self.work.code == 1
        if self.found_another_file:
            return True
        return self.work.cause is None and self.work.code in self.keys.get("skip_codes", [])

    @property
    def failed(self):
        if self.work.ended is None or self.work.cause == STOPPED:
            return False
        return not self.succeeded and not self.was_not_wanted

    def __repr__(self):
        return f"<run {self.run}, attempt {self.attempt}: {self.work.cause or 'code'} {self.work.code}>"


@dataclass
class Request:
    """Why a run exists, if no schedule made it."""

    kind: str  # run, submit, backfill, retry or resume
    keys: dict = field(default_factory=dict)  # what makes it other work than the job's usual run
    options: dict = field(default_factory=dict)  # of a one-off
    repeats: int | None = None  # the run that it retries or resumes, or the latest retry of that
    is_for_finished_work: bool = False  # the operator gave the id of a success, or a step to start again

    @property
    def leaves_out_steps(self):
        return "mark" in self.keys or (self.kind == "run" and "start" in self.keys)


class Ledger:
    def __init__(self, rig):
        self.rig = rig
        self.api = rig.api

        # What the operator did
        self.commands = []  # the keys beside each command, by the number that it has as its argument
        self.chains = []  # the steps of each chain that was ever defined
        self.jobs = {}  # the keys of each job, as they are now
        self.slots = {}
        self.files = {}  # the content of each file in the inbox, which differs for each version
        self.rated = {}  # the queues that have the rate, each with the number of starts before it was set
        self.requests = {}  # by run
        self.cancelled = set()
        self.forced = set()
        self.refused = []  # the commands that were pasted as soon as they were suggested, with tsbridge's answers
        self.waived = set()  # the runs that were cancelled without their clean-ups
        self.edited_at = 0  # the id of the latest run when a definition last changed
        self.jobs_changed_at = 0  # the same for when a job last came or went

        # What really happened
        self.ran = []
        self.running = {}  # by run
        self.just_started = []  # in the latest move, as are the next two
        self.just_ended = []
        self.just_due = {}  # the number of each job's due times
        self._events_seen = 0
        self.works = Works(self)

        # What tsbridge says
        self.runs = {}  # by id, with the steps and with those that have been pruned
        self.earlier_runs = {}  # the same before the latest move
        self.made_in = {}  # the number of the move in which each run appeared
        self.ends = {}  # and that in which it ended
        self.were_held_up = set()  # the runs that have waited for a pause, or for another run of their job
        self.status = None
        self.alerts = []
        self.new_alerts = []
        self.moves = 0

    def numbered(self, keys):
        """Give the command a number, by which it is known when it runs."""
        if "steps" in keys:
            self.chains.append(keys["steps"])
            return keys | {"steps": {name: self.numbered(step) for name, step in keys["steps"].items()}}
        if "command" not in keys:
            return keys
        self.commands.append(keys)
        number = str(len(self.commands) - 1)
        return keys | {"command": f"work {number}" if keys["command"] == "work" else ["work", number]}

    def note_due_times(self, until):
        """Before the clock moves."""
        for name, keys in self.jobs.items():
            if keys.get("enabled", True) and ("cron" in keys or "every" in keys):
                times = self.api.next_times(name, count=20, after=datetime.fromtimestamp(self.rig.now, UTC)).times
                self.just_due[name] = sum(time.timestamp() <= until for time in times)

    def update(self):
        """After each move."""
        self.moves += 1
        self._read_events()
        self._read_runs()
        self.status = self.api.status()
        self.ends |= {run.id: self.moves for run in self.just_finished()}
        self._note_held_up()
        self.works.update()
        known = {(alert.id, alert.payload.time) for alert in self.alerts}  # an id is used again after pruning
        self.new_alerts = [
            each for each in self.api.alerts(limit=None)[::-1] if (each.id, each.payload.time) not in known
        ]
        self.alerts += self.new_alerts

    def rename(self, old, new):
        """Also in the runs that have been pruned."""
        self.jobs[new] = self.jobs.pop(old)
        self.runs |= {run.id: replace(run, job=new) for run in self.runs.values() if run.job == old and not run.parent}
        self.works.rename(old, new)

    def _read_events(self):
        self.just_started, self.just_ended = [], []
        for what, work in self.rig.events[self._events_seen :]:
            if what == "start":
                ran = Ran(work, self._keys_of(work.command.argv), list(self.running.values()), dict(self.slots))
                work.listed = "\n".join(ITEMS).encode()  # which counts only if it is a `for_each`
                self.running[ran.run] = ran
                self.ran.append(ran)
                self.just_started.append(ran)
            else:
                self.just_ended.append(self.running.pop(work.run))
        self._events_seen = len(self.rig.events)

    def _keys_of(self, argv):
        number = number_of(argv)
        return {} if number is None else self.commands[number]

    def _read_runs(self):
        self.earlier_runs = self.runs
        self.runs = self.runs | {run.id: run for run in self.api.history(limit=0)}
        unread = [ran.run for ran in self.just_started if ran.run not in self.runs]
        unread += [run.id for run in self.runs.values() if run.parent and not run.ended_at]
        unread += [step for run in self.runs.values() for step in self._new_steps(run)]
        read = set()
        while unread:
            if (number := unread.pop()) not in read:
                read.add(number)
                run = self.runs[number] = self.api.get(number)
                unread += self._new_steps(run)
                unread += [run.parent] if run.parent and run.parent not in self.runs else []
        for run in sorted(self.just_made(), key=lambda run: run.id):
            self._note_event(run)
        for number in self.runs:
            self.made_in.setdefault(number, self.moves)

    def _note_event(self, run):
        if run.parent or run.id in self.requests:
            return
        if run.file:
            self.requests[run.id] = Request("event", {"file": run.file})
        elif run.caused_by:
            is_backfill = any(each.kind == "backfill" for each in self.requests_behind(self.runs[run.caused_by]))
            self.requests[run.id] = Request("backfill" if is_backfill else "event")

    def _note_held_up(self):
        open_runs = [run for run in self.runs.values() if self.ends.get(run.id, self.moves) == self.moves]
        open_runs = [run for run in open_runs if run.state not in ("missed", "skipped") or self.starts_of(run)]
        has_nested_job = any(run.step == "dump" and run.parent for run in open_runs)
        for run in open_runs:
            others = [each for each in open_runs if each.job == run.job and each.id != run.id]
            keys = self.keys_of_whole(run) or {}
            if self.locks_of(keys) or keys.keys() & {"window", "after"}:
                self.were_held_up.add(run.id)
            if has_nested_job or self.is_paused(run) or not all(self._are_in_one_line(run, each) for each in others):
                self.were_held_up.add(run.id)

    def _are_in_one_line(self, run, other):
        """Then the one holds up the other no more than their slot does."""
        return self.slots[run.queue] == 1 and self.made_in[run.id] == self.made_in[other.id] and other.attempt == 1

    def _new_steps(self, chain):
        return [step.run for step in chain.steps or [] if step.run and step.run not in self.runs]

    def just_made(self):
        return [run for run in self.runs.values() if run.id not in self.earlier_runs]

    def just_finished(self):
        """The runs that tsbridge has ended in the latest move."""
        had_ended = {run.id for run in self.earlier_runs.values() if run.ended_at}
        return [run for run in self.runs.values() if run.ended_at and run.id not in had_ended]

    def counted_due_times(self, runs):
        counts = Counter()
        for run in runs.values():
            if self.is_scheduled(run):
                counts[run.job] += run.due_times
        return counts

    def is_scheduled(self, run):
        return run.parent is None and run.id not in self.requests

    def is_ordinary(self, run):
        """It is a job's run with the job's own values, from the first step."""
        if run.parent or not run.job:
            return False
        return all(request.kind != "backfill" and not request.keys for request in self.requests_behind(run))

    def requests_behind(self, run):
        """The request for the run, that for the run which it repeats, and so on."""
        found = []
        number = run.id
        while request := self.requests.get(number):
            found.append(request)
            number = request.repeats
        return found

    def lineage(self, run):
        """The ids of the run, of the run which it repeats, and so on."""
        return [run.id, *(request.repeats for request in self.requests_behind(run) if request.repeats)]

    def is_forced(self, run):
        return not self.forced.isdisjoint(self.lineage(run))

    def around(self, run):
        """The run, its chain, and the chains around that."""
        return [run, *self.around(self.runs[run.parent])] if run.parent else [run]

    def needs_slot(self, run):
        with self.rig.session():
            return Run.get_by_id(run.id).needs_slot

    def unhindered(self):
        """The rows of the pending runs that need nothing but a slot, whatever the scheduler has stored."""
        with self.rig.session() as host:
            view = Snapshot(host.name, self.rig.now).view
            return [run for run in Run.select().where(Run.state == "pending") if blocker(run, view) is None]

    def is_unrelated_to_clean_ups(self, run):
        """It is no part of a chain that has one, nor of a job that may be such a chain's step."""
        jobs_as_steps = {step.get("job") for keys in self.chains for step in keys.values()}
        around = self.around(run)
        has_clean_up = any(step.name in CLEAN_UPS for each in around for step in each.steps or [])
        return not has_clean_up and not any(each.job and each.job in jobs_as_steps | {"renamed"} for each in around)

    def starts_of(self, run):
        return [ran for ran in self.ran if ran.run == run.id]

    def starts_within(self, chain):
        return [ran for ran in self.ran if chain.id in [run.id for run in self.around(self.runs[ran.run])]]

    def starts_of_step(self, chain, step):
        return [ran for ran in self.ran if (self.runs[ran.run].parent, self.runs[ran.run].step) == (chain, step)]

    def work_of(self, ran):
        """What is equal for two starts that try the same work: the first run that was to do it, and the step."""
        *steps, outermost = self.around(self.runs[ran.run])
        return self.lineage(outermost), [step.step for step in steps] + [ran.work.env.get("TSBRIDGE_ITEM")]

    def earlier_tries(self, ran):
        runs, steps = self.work_of(ran)
        before = [(each, *self.work_of(each)) for each in self.ran[: self.ran.index(ran)]]
        return [each for each, its_runs, its_steps in before if its_runs[0] in runs and its_steps == steps]

    def standing_failures(self, job):
        """Of the job's ordinary runs. A missed due time is not among them, since a later one may make up for it."""
        runs = [self.runs[each.id] for each in self.works.undone if (each.job, each.work) == (job, ORDINARY)]
        return [run for run in runs if run.state != "missed" and run.id > self.jobs_changed_at]

    def keys_of_whole(self, run):
        """Those of the job or the one-off that it is part of. None if the ledger cannot tell."""
        outermost = self.around(run)[-1]
        if not outermost.job:
            return self.requests_behind(outermost)[-1].options
        return self.jobs.get(outermost.job) if outermost.id > self.edited_at else None

    def locks_of(self, keys):
        own = keys.get("lock", [])
        nested = [self.jobs[step["job"]] for step in keys.get("steps", {}).values() if "job" in step]
        return {*([own] if isinstance(own, str) else own)}.union(*map(self.locks_of, nested))

    def may_be_blocked(self, run):
        """By a lock, a window, a rate or a kept slot."""
        keys = self.keys_of_whole(run)
        if keys is None or run.queue in self.rated or self.locks_of(keys) or keys.keys() & {"window", "after"}:
            return True
        return any(each.steps and not each.ended_at for each in self.runs.values())

    def owed_clean_ups(self, before):
        """The chains and names of the clean-ups whose step had started before this start, and that began later."""
        earlier = self.ran[: self.ran.index(before)]
        owed = set()
        for ran in earlier:
            run = self.runs[ran.run]
            if run.step in CLEAN_UPS and ran.work.cause != BY_GUARD:
                owed.add((run.parent, CLEAN_UPS[run.step]))
            owed.discard((run.parent, run.step))
        return owed

    def priority_of(self, run):
        """None if the ledger cannot tell."""
        *steps, outermost = self.around(run)
        if not outermost.job:
            return self.requests_behind(outermost)[-1].options.get("priority", 0)
        if len(steps) > 1 or outermost.id <= self.edited_at or outermost.job not in self.jobs:
            return None
        job = self.jobs[outermost.job]
        return job.get("steps", {}).get(run.step, {}).get("priority", job.get("priority", 0))

    def is_paused(self, run):
        pauses = {(hold.kind, hold.name) for hold in self.status.holds}
        return bool(pauses & {("job", run.job), ("queue", run.queue), ("all", None)})
