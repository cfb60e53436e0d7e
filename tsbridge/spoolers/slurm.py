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
from tsbridge.runner import tickets
from tsbridge.runner.tickets import Claim, Terms
from tsbridge.spoolers.protocol import Spooler, SpoolerEntry, Workers

INHERITED = ("SLURM", "CUDA_", "ROCR_", "GPU_", "ZE_", "TMPDIR")

LIFETIME = 30.0  # as long as the controller takes to notice a time limit
MARGIN = 30.0  # for the worker's own start and end
LONG_LIMIT = 3600.0  # of which LIFETIME is less than a hundredth

# A state that is not here counts as alive, since a later Slurm may have new ones.
ENDED = re.compile("BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
# The reasons for waiting that stay until somebody changes the job or the cluster's rules.
STUCK = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Inactive)|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|(Assoc|QOS)Max\w*Per(SlurmJob|Node)\w*|QOSMin\w*|MaxMemPerLimit|ReservationDeleted"
    r"|JobHeld\w*|JobHoldMaxRequeue|.*requeued.held.*"
)
WAITING_STATES = ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")


class SlurmJob(NamedTuple):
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

    def may_share(self, definition: Definition) -> bool:
        """A run may then begin up to LIFETIME into its job's time, so the limit must have that to spare."""
        if self._undisturbed_for is None:
            return False
        if definition.timeout is None:
            return self._undisturbed_for >= LONG_LIMIT
        return self._undisturbed_for >= LIFETIME + definition.timeout + definition.grace + MARGIN

    def terms(self, ts_id: int | None, is_shared: bool) -> Terms:
        lifetime = LIFETIME if is_shared else 0
        return Terms(ts_id=ts_id, at_home=False, inherit=INHERITED, lifetime=lifetime, options=self.definition.sbatch)

    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        for worker, label in labels.items():
            # A warning that comes while Python starts must not kill it.
            script = f"#!/bin/sh\ntrap '' {' '.join(sbatch.PASSED_SIGNALS)}\nexec {tickets.WORKER} {worker}\n"
            said = self._call("sbatch", *self._options(worker, label), stdin=script.encode())
            # A site's plug-in may print lines of its own, and the cluster's name may follow the id.
            ids = re.findall(r"^(\d+)(?:;\S+)?$", said, re.MULTILINE | re.ASCII)
            if not ids:
                raise Unavailable("sbatch did not answer with a job id")
            yield int(ids[-1])

    def _options(self, worker: str, label: str) -> list[str]:
        """Of two options, the later one wins."""
        folder = f"{self.home.path}/output"  # a pattern to Slurm, in which any backslash turns % off
        folder = folder.replace("\\", "\\\\") if "\\" in folder else folder.replace("%", "%%")
        return [
            f"--comment={worker}",
            *self.definition.sbatch,
            f"--job-name={label}:{worker}",
            "--parsable",
            "--no-requeue",  # a requeued job would only find its ticket gone
            "--chdir=.",
            "--open-mode=append",
            f"--output={folder}/{worker}.out",
            f"--error={folder}/{worker}.out",
        ]

    def _jobs(self, workers: Workers) -> dict[str, SlurmJob]:
        """The workers' jobs that have not ended.

        A worker's name in the job's name or comment is the best proof: an sbatch that timed out gave no id, and a new
        controller uses ids again. But a site may rewrite both, so a job is also known by its id and its directory.
        """
        by_id = {str(terms.ts_id): name for name, terms in workers.items() if terms}
        home = os.path.realpath(self.home.path)
        in_home = (f"{home}|", f"{home}/.|")  # sbatch may keep the dot of --chdir=.
        listing = self._call("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%r|%Z|%j|%k")
        jobs: dict[str, SlurmJob] = {}
        for number, state, reason, texts in re.findall(r"^(\d+)\|(\w+)\|([^|\n]*)\|(.*)", listing, re.MULTILINE):
            names = re.findall(rf"(?<![\w-]){re.escape(self.queue)}(?:\.\w+)*\.[0-9a-f]{{8,}}", texts)
            if not names and number in by_id and texts.startswith(in_home):
                names = [by_id[number]]
            if not ENDED.fullmatch(state):
                jobs |= {name: SlurmJob(number, state, reason) for name in names if name in workers}
        return jobs

    def poll(self, workers: Workers) -> Mapping[str, SpoolerEntry]:
        entries = {name: _entry_of(job) for name, job in self._jobs(workers).items()}
        for name, entry in entries.items():
            terms = workers[name]
            if entry.is_stuck and terms and terms.options != self.definition.sbatch:  # they may have been mended
                tickets.revoke(self.home.path, tickets.first_token(name))
        return entries

    def remove(self, workers: Workers) -> None:
        if waiting := [job.id for job in self._jobs(workers).values() if job.state in WAITING_STATES]:
            self._call("scancel", *waiting)

    def stop(self, claim: Claim) -> None:
        job = self._jobs({claim.worker_token: self.terms(claim.ts_id, False)}).get(claim.worker_token)
        if job is None:
            return
        # The signal alone leaves the grace period to the worker, but Slurm cannot signal a suspended job.
        how = ["--batch", "--signal=TERM"] if job.state == "RUNNING" else []
        with suppress(programs.Failed):  # it has just ended; or else the next tick asks again
            self._call("scancel", *how, job.id)


def _entry_of(job: SlurmJob) -> SpoolerEntry:
    if job.state not in WAITING_STATES or job.reason in ("", "None"):
        return SpoolerEntry()
    return SpoolerEntry(job.reason, is_stuck=bool(STUCK.fullmatch(job.reason)))
