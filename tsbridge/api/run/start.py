"""The call that runs a job now."""

from collections.abc import Mapping, Sequence

from tsbridge.api.base import Base
from tsbridge.applying.differences import differences
from tsbridge.db import locks, lookup
from tsbridge.db.acts import Actor
from tsbridge.db.models import Job
from tsbridge.db.statements import insert
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler.triggers import new_runs
from tsbridge.states import Origin
from tsbridge.text import unknown


class Running(Base):
    def run(
        self,
        name: str,
        *,
        env: Mapping[str, str] | None = None,
        params: Mapping[str, str] | None = None,
        start: Sequence[str] = (),
        mark: Mapping[str, int] | None = None,
        force: bool = False,
        reason: str | None = None,
    ) -> int:
        """Run a job now; with `force`, also if it is paused or disabled.

        A chain may `start` at some steps, and have others `mark`ed with an exit code.
        """
        with self._changing() as (home, host):
            given = Definition.load(Definition.check({"env": env, "params": params}))
            job = lookup.find_job(host.name, name)
            plan = None
            if start or mark:
                from tsbridge.api.run.chain_plans import start_plan  # an ordinary run does not need the prover

                plan = start_plan(job, start, mark or {})
            if not (job.definition.enabled or force):
                raise InvalidInput(f"the job {name} is disabled; `tsbridge run {name} --force` runs it all the same")
            _check_params(job, given.params)
            now = home.now()
            with locks.one_host(job.host):
                new = new_runs.of_job(job, Origin.REQUEST, now, now, given.env, given.params, plan, is_forced=force)
                number = insert(new).id
                asked: dict[str, object] = {"env": given.env, "params": given.params, "force": force or None}
                asked |= {"start": list(start) or None, "mark": mark}
                details = map(str, differences({}, asked))
                Actor(reason).record(job.host, now, "run", job.name, f"job {name} as run {number}", details)
                return number


def _check_params(job: Job, given: Mapping[str, str]) -> None:
    declared = job.definition.params
    for name in given:
        if not declared:
            raise NotFound(f"the job {job.name} declares no parameters; --env sets any variable")
        if name not in declared:
            raise NotFound(f"{unknown('parameter', name, declared)} ({job.name} has {', '.join(declared)})")
