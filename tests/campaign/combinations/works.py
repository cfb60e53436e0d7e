"""Which piece of work each run tried, and which failed work is still undone.

It goes by what the commands were given and how they ended, and never reads tsbridge's own list of open failures.
Where no command of a run has started, it goes by what the operator asked for.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from tests.campaign.combinations.files import DEFAULT_REGION
from tests.support.rig import BY_GUARD

FAILURES = ("failed", "timeout", "lost", "missed", "stalled")


class Work(NamedTuple):
    """With none of these, it is a job's ordinary work."""

    one_off: int | None = None  # the number of its command
    file: str | None = None
    region: str | None = None  # the parameter, unless it has its default
    asked: str | None = None  # the variable
    backfill: int | None = None  # the due time


ORDINARY = Work()


@dataclass(eq=False)
class Try:
    """A run that is not a step."""

    id: int
    job: str | None
    version: str | None  # the content of its file
    work: Work = ORDINARY
    due: int = 0
    has_begun: bool = False  # a command other than a guard or a clean-up has started
    has_succeeded: bool = False  # at the whole of its work
    ended_in: int | None = None  # the number of the move

    def has_same_work(self, other):
        """A back-fill does the work of the ordinary run with its due time."""
        if self.job != other.job:
            return False
        is_pair = {self.work, other.work} == {ORDINARY, Work(backfill=self.due)}
        return self.work == other.work or (is_pair and self.due == other.due)

    def __repr__(self):
        given = {name: value for name, value in self.work._asdict().items() if value is not None}
        return f"<run {self.id} of {self.job or 'a one-off'} {given} {self.version or ''}>"


class Works:
    def __init__(self, ledger):
        self.ledger = ledger
        self.tries = {}  # by run
        self.undone = []  # the tries that failed, and whose work has been neither done since nor acknowledged

    def update(self):
        ledger = self.ledger
        for run in sorted(ledger.just_made(), key=lambda run: run.id):
            if not run.parent:
                self.tries[run.id] = Try(run.id, run.job, ledger.files.get(run.file))
        ended = [run for run in ledger.just_finished() if not run.parent]
        stirred = {ledger.around(ledger.runs[ran.run])[-1].id for ran in ledger.just_started + ledger.just_ended}
        for number in sorted(stirred | {run.id for run in ledger.just_made() + ended if not run.parent}):
            self._describe(self.tries[number], ledger.runs[number])
        for run in ended:
            self.tries[run.id].ended_in = ledger.moves
            if self._counts_as_failure(run) and not self._is_overtaken(self.tries[run.id]):
                self.undone.append(self.tries[run.id])
        for run in ended:
            self._note_success(run)

    def _describe(self, attempt, run):
        ledger = self.ledger
        requests = ledger.requests_behind(run)
        starts = [ran for ran in ledger.starts_within(run) if not ran.found_another_file]
        begun = [ran for ran in starts if ran.keys and "cleans_up" not in ran.keys and ran.work.cause != BY_GUARD]
        attempt.has_begun = bool(begun)
        attempt.due = int(run.due_at.timestamp())
        attempt.work = self._asked_for(requests, attempt.due)
        if starts:
            attempt.due = int(datetime.fromisoformat(starts[0].work.env["TSBRIDGE_DUE"]).timestamp())
            attempt.work = self._given(starts[0], attempt, is_edited=ledger.lineage(run)[-1] <= ledger.edited_at)
        if begun:
            attempt.version = starts[0].work.version
        elif requests and requests[0].kind == "resume":  # it may have only clean-ups left, of the old version
            attempt.version = self.tries[requests[0].repeats].version

    def _asked_for(self, requests, due):
        keys = {name: value for request in requests for name, value in request.keys.items()}
        return Work(
            one_off=keys.get("command"),
            file=keys.get("file"),
            region=keys.get("params", {}).get("REGION"),
            asked=keys.get("env", {}).get("ASKED"),
            backfill=due if any(request.kind == "backfill" for request in requests) else None,
        )

    def _given(self, ran, attempt, is_edited):
        env = ran.work.env
        region = None if env.get("REGION") == DEFAULT_REGION else env.get("REGION")
        return Work(
            one_off=None if attempt.job else ran.number,
            file=env.get("TSBRIDGE_FILE"),
            region=attempt.work.region if is_edited else region,  # its job may have lost the parameter
            asked=env.get("ASKED"),
            backfill=attempt.work.backfill and attempt.due,
        )

    def _counts_as_failure(self, run):
        if run.state not in FAILURES or self.may_leave_out_steps(run) or self._is_caught_up_on(run):
            return False
        return run.job in self.ledger.jobs if run.job else self.ledger.keys_of_whole(run).get("alert") != "never"

    def _is_overtaken(self, attempt):
        """A later run did the same work while this one was still trying."""
        later = [each for each in self.tries.values() if each.id > attempt.id and each.has_same_work(attempt)]
        return any(self.ledger.runs[each.id].state == "succeeded" for each in later)

    def _is_caught_up_on(self, run):
        """It counts the due times of an outage, for which the job's `catch_up` lets a later one stand."""
        ledger = self.ledger
        if not (run.state == "missed" and ledger.is_scheduled(run) and run.id not in ledger.earlier_runs):
            return False
        return ledger.jobs[run.job].get("catch_up") != "none" and "no tick ran" in run.reason

    def may_leave_out_steps(self, run):
        for request in self.ledger.requests_behind(run):
            if request.kind == "retry":  # which begins afresh
                return False
            if request.leaves_out_steps:
                return True
        return False

    def _note_success(self, run):
        """For a chain this trusts its state, which other checks compare with its commands."""
        attempt, request = self.tries[run.id], self.ledger.requests.get(run.id)
        if request and request.leaves_out_steps:
            return
        own = self.ledger.starts_of(run)
        has_succeeded = own[-1].succeeded if own else run.state == "succeeded"
        same = [each for each in self.undone if each.has_same_work(attempt)]
        if has_succeeded:
            attempt.has_succeeded = not self.may_leave_out_steps(run)
            self._close(same)

    def _close(self, failures):
        """The latest failure of some work stands for the earlier ones."""
        closed = {(each.job, each.work) for each in failures}
        self.undone = [each for each in self.undone if (each.job, each.work) not in closed]

    # What the operator does

    def acknowledge(self, is_chosen):
        """`is_chosen` takes a run. A failure that leaves out steps may stand for one that does not."""
        runs = self.ledger.runs
        chosen = [each for each in self.tries.values() if each.ended_in and is_chosen(runs[each.id])]
        chosen = [each for each in chosen if runs[each.id].state in (*FAILURES, "cancelled")]
        self._close(
            [each for each in self.undone for other in chosen if other.has_same_work(each) and _stands_for(other, each)]
        )

    def rename(self, old, new):
        for each in self.tries.values():
            if each.job == old:
                each.job = new

    def forget_removed_jobs(self):
        self.undone = [each for each in self.undone if not each.job or each.job in self.ledger.jobs]

    # What the checks ask

    def needless(self):
        """Each try that nobody asked for and that began work which another has done, with that other."""
        for later in self.tries.values():
            if later.has_begun and not self._was_asked_for(later):
                same = [each for each in self.tries.values() if each.id < later.id and each.has_same_work(later)]
                same = [each for each in same if each.version == later.version]
                done = [each for each in same if each.has_succeeded and each.id > self.ledger.jobs_changed_at]
                if done and not any(each.ended_in for each in same if each.id > done[-1].id):  # which may undo it
                    yield later, done[-1]

    def _was_asked_for(self, attempt):
        """A schedule asks for each of its runs. A file asks for one run of each version."""
        request = self.ledger.requests.get(attempt.id)
        if request is None or request.is_for_finished_work:
            return True
        if request.repeats is None:
            return attempt.work.file is None
        # A job that is still behind has not made up for a missed run by its next success.
        return attempt.work == ORDINARY and self.ledger.runs[request.repeats].state == "missed"


def _stands_for(later, failure):
    return later.ended_in >= failure.ended_in and (later.work.backfill or not failure.work.backfill)
