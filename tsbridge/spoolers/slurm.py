"""The one module that knows Slurm's programs. It asks only the controller, so no accounting database is needed."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import ClassVar, NamedTuple

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.home import AWAY
from tsbridge.jobs import sbatch
from tsbridge.jobs.definitions import Definition
from tsbridge.runner import passes, tickets
from tsbridge.runner.tickets import Claim
from tsbridge.spoolers.protocol import Entry, Spooler

INHERITED = ("SLURM", "CUDA_", "ROCR_", "GPU_", "ZE_", "TMPDIR")

CARRIES_FOR = 30.0  # as long as the controller takes to notice a time limit
MARGIN = 30.0  # for the worker's own start and end
LONG_LIMIT = 3600.0  # of which CARRIES_FOR is less than a hundredth

# A state that is not here counts as alive, since a later Slurm may have new ones.
ENDED = re.compile("BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
# The reasons for waiting that stay until somebody changes the job or the cluster's rules.
STUCK = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Inactive)|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|(Assoc|QOS)Max\w*Per(Job|Node)\w*|QOSMin\w*|MaxMemPerLimit|ReservationDeleted"
    r"|JobHeld\w*|JobHoldMaxRequeue|.*requeued.held.*"
)
# A pass's token, or a ticket's of release 0.1.0.
TOKEN = re.compile(r"[\w-]+\.(?:[a-z]\d*\.[0-9a-f]{13}\.[0-9a-f]{8}|\d+\.[0-9a-f]{12})", re.ASCII)


class Job(NamedTuple):
    id: str
    state: str
    reason: str


class Slurm(Spooler):
    lookahead = 0  # Slurm does not know the slots, so it is given no more than may run
    poll_interval = 15.0
    needs_polling = True
    lock_proves_life = False
    keeps_places = True
    variables: ClassVar[Mapping[str, str]] = {AWAY: "1"}
    why_dropped = "It was cancelled from outside while it waited, or the node cannot run the worker in the home."

    def _call(self, *argv: str, stdin: bytes = b"") -> str:
        return programs.call(argv, self.home.environment(), cwd=self.home.path, stdin=stdin)

    def find(self) -> None:
        if not shutil.which("sbatch", path=self.home.environment()["PATH"]):
            raise Unavailable("sbatch was not found; install Slurm's client, and run `tsbridge init` to save your PATH")

    def check(self) -> str:
        self.find()
        self._call("sbatch", *self.definition.sbatch, "--test-only", stdin=b"#!/bin/sh\n")
        return self._call("sbatch", "--version").strip()

    @cached_property
    def _undisturbed_for(self) -> float | None:
        return sbatch.undisturbed_for(self.definition.sbatch)

    def carrying(self, definition: Definition) -> bool:
        """A carried run begins up to CARRIES_FOR into its job's time, so the limit must have that to spare."""
        if self._undisturbed_for is None:
            return False
        if definition.timeout is None:
            return self._undisturbed_for >= LONG_LIMIT
        return self._undisturbed_for >= CARRIES_FOR + definition.timeout + definition.grace + MARGIN

    def pass_for(self, ts_id: int) -> passes.Pass:
        options = self.definition.sbatch
        return passes.Pass(ts_id=ts_id, at_home=False, inherit=INHERITED, carries_for=CARRIES_FOR, options=options)

    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        for token, label in labels.items():
            # A warning that comes while Python starts must not kill it.
            script = f"#!/bin/sh\ntrap '' {' '.join(sbatch.PASSED_SIGNALS)}\nexec {passes.WORKER} {token}\n"
            said = self._call("sbatch", *self._options(token, label), stdin=script.encode())
            # A site's plug-in may print lines of its own, and the cluster's name may follow the id.
            ids = re.findall(r"^(\d+)(?:;\S+)?$", said, re.MULTILINE | re.ASCII)
            if not ids:
                raise Unavailable("sbatch did not answer with a job id")
            yield int(ids[-1])

    def _options(self, token: str, label: str) -> list[str]:
        """Of two options, the later one wins."""
        folder = f"{self.home.path}/output"  # a pattern to Slurm, in which any backslash turns % off
        folder = folder.replace("\\", "\\\\") if "\\" in folder else folder.replace("%", "%%")
        return [
            f"--comment={token}",
            *self.definition.sbatch,
            f"--job-name={label}:{token}",
            "--parsable",
            "--no-requeue",  # a requeued job would only find its pass gone
            "--chdir=.",
            "--open-mode=append",
            f"--output={folder}/{token}.out",
            f"--error={folder}/{token}.out",
        ]

    def _jobs(self, ids: Mapping[str, int | None]) -> dict[str, Job]:
        """The queue's jobs that have not ended, by their passes' tokens. `ids` has the ids that sbatch gave for those.

        A token in the name or the comment is the best proof: an sbatch that timed out gave no id, and a new controller
        uses ids again. But a site may rewrite both, so a job without a token is known by its id and its directory.
        """
        by_id = {str(number): token for token, number in ids.items()}
        home = os.path.realpath(self.home.path)
        in_home = (f"{home}|", f"{home}/.|")  # sbatch may keep the dot of --chdir=.
        listing = self._call("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%r|%Z|%j|%k")
        jobs: dict[str, Job] = {}
        for number, state, reason, texts in re.findall(r"^(\d+)\|(\w+)\|([^|\n]*)\|(.*)", listing, re.MULTILINE):
            tokens = TOKEN.findall(texts)
            if not tokens and number in by_id and texts.startswith(in_home):
                tokens = [by_id[number]]
            if not ENDED.fullmatch(state):
                jobs |= dict.fromkeys(tokens, Job(number, state, reason))
        return {token: job for token, job in jobs.items() if tickets.queue_of(token) == self.queue}

    def poll(self) -> Mapping[str, Entry]:
        home = self.home.path
        own = [token for token in passes.stages(home) if tickets.queue_of(token) == self.queue]
        given = {token: content for token in own if (content := passes.look(home, token))}
        outdated = {token for token, content in given.items() if content.options != self.definition.sbatch}
        entries = {}
        for token, job in self._jobs({token: content.ts_id for token, content in given.items()}).items():
            entry = _entry_of(job)
            # The queue's `sbatch` may have been mended. Without its pass, the next cycle submits another job.
            if entry.is_stuck and token in outdated and passes.revoke(home, token):
                self._call("scancel", job.id)
            else:
                entries[token] = entry
        return entries

    def withdraw(self, ids: Mapping[str, int | None]) -> None:
        jobs = self._jobs(ids)
        if found := [jobs[token].id for token in ids if token in jobs]:
            self._call("scancel", *found)

    def stop(self, claim: Claim) -> None:
        job = self._jobs({claim.worker_token: claim.ts_id}).get(claim.worker_token)
        if job is None:
            return
        # The signal alone leaves the grace period to the worker, but Slurm cannot signal a suspended job.
        how = ["--batch", "--signal=TERM"] if job.state == "RUNNING" else []
        with suppress(programs.Failed):  # it has just ended; or else the next tick asks again
            self._call("scancel", *how, job.id)


def _entry_of(job: Job) -> Entry:
    if job.state not in ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT") or job.reason in ("", "None"):
        return Entry()
    return Entry(job.reason, is_stuck=bool(STUCK.fullmatch(job.reason)))
