"""The one module that knows Slurm. It asks only the controller, so no accounting database is needed."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from tsbridge import programs
from tsbridge.errors import Unavailable
from tsbridge.runner import tickets
from tsbridge.spoolers.protocol import Spooler

ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class Slurm(Spooler):
    local = False
    lookahead = 0  # Slurm does not know the slots, so it is given no more than may run
    patience = 15.0
    inherit = ("SLURM", "CUDA_", "ROCR_", "GPU_", "ZE_", "TMPDIR")

    def _call(self, *argv: str, stdin: bytes = b"") -> str:
        return programs.call(argv, self.home.environment(), cwd=self.home.path, stdin=stdin)

    def find(self) -> None:
        if not shutil.which("sbatch", path=self.home.environment()["PATH"]):
            raise Unavailable("sbatch was not found; install Slurm's client, and run `tsbridge init` to save your PATH")

    def check(self) -> str:
        self.find()
        self._call("sbatch", *self.options, "--test-only", stdin=b"#!/bin/sh\n")
        return self._call("sbatch", "--version").strip()

    def enqueue(self, labels: Mapping[str, str]) -> Iterator[int]:
        folder = f"{self.home.path}/output"  # a pattern to Slurm, in which any backslash turns % off
        folder = folder.replace("\\", "\\\\") if "\\" in folder else folder.replace("%", "%%")
        for token, label in labels.items():
            # These come last, and so win. A requeued job would only find its ticket gone.
            ours = ["--parsable", "--no-requeue", f"--job-name={label}", f"--comment={token}", "--chdir=."]
            ours += ["--open-mode=append", f"--output={folder}/{token}.out", f"--error={folder}/{token}.out"]
            script = f"#!/bin/sh\nexec {tickets.WORKER} {token}\n"
            said = self._call("sbatch", *self.options, *ours, stdin=script.encode()).partition(";")[0].strip()
            if not said.isdecimal():
                raise Unavailable("sbatch did not answer with a job id")
            yield int(said)

    def _jobs(self) -> dict[str, tuple[str, str]]:
        """The id and state of each token's job, unless it has ended. A state that is new to us counts as alive."""
        rows = self._call("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i %T %k").splitlines()
        jobs = (words for row in rows if len(words := row.split()) == 3)
        return {token: (job, state) for job, state, token in jobs if state not in ENDED}

    def held(self) -> set[str]:
        return set(self._jobs())

    def withdraw(self, tokens: Sequence[str]) -> None:
        # By token, not by the stored id: an sbatch that timed out gave none, and a new controller reuses them.
        if jobs := [job for token, (job, _) in self._jobs().items() if token in tokens]:
            self._call("scancel", *jobs)

    def stop(self, token: str) -> None:
        if found := self._jobs().get(token):
            # The signal alone leaves the grace period to the worker, but Slurm cannot signal a suspended job.
            with suppress(programs.Failed):  # it has just ended; or else the next tick asks again
                self._call("scancel", *["--batch", "--signal=TERM"] * (found[1] == "RUNNING"), found[0])
