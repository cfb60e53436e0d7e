"""The one module that knows Slurm. It asks only the controller, so no accounting database is needed."""

import shutil
from collections.abc import Iterator, Mapping, Sequence

from tsbridge.errors import Unavailable
from tsbridge.spool import programs, tickets
from tsbridge.spool.spooler import Spooler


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
        for token, label in labels.items():
            # These come last, and so win. A requeued job would only find its ticket gone.
            ours = ["--parsable", "--no-requeue", f"--job-name={label}", f"--comment={token}", "--chdir=."]
            output = f"{self.home.path.replace('%', '%%')}/output/{token}.out"
            ours += ["--open-mode=append", f"--output={output}", f"--error={output}"]
            script = f"#!/bin/sh\nexec {tickets.WORKER} {token}\n"
            said = self._call("sbatch", *self.options, *ours, stdin=script.encode()).partition(";")[0].strip()
            if not said.isdecimal():
                raise Unavailable("sbatch did not answer with a job id")
            yield int(said)

    def _jobs(self) -> dict[str, str]:
        """Slurm's id for each token. By default squeue lists every job that has not ended, completing ones too."""
        rows = self._call("squeue", "--me", "--all", "--noheader", "--format=%i %k").splitlines()
        return {token: job for job, _, token in (row.strip().partition(" ") for row in rows)}

    def held(self) -> set[str]:
        return set(self._jobs())

    def withdraw(self, tokens: Sequence[str]) -> None:
        # By token, not by the stored id: an sbatch that timed out gave none, and a new controller reuses them.
        if jobs := [job for token, job in self._jobs().items() if token in tokens]:
            self._call("scancel", *jobs)

    def stop(self, token: str) -> None:
        if job := self._jobs().get(token):
            self._call("scancel", "--batch", "--signal=TERM", job)
