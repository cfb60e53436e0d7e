"""What people and programs ask to be run. These only write rows; the next cycle of the run's own host acts on them."""

from collections.abc import Mapping

from tsbridge.chains.progress import ChainPlan
from tsbridge.db import batches, locks, lookup
from tsbridge.db.models import Host, Job, Run
from tsbridge.db.statements import Statement, given, insert
from tsbridge.errors import InvalidInput, NotFound
from tsbridge.jobs.definitions import Definition
from tsbridge.scheduler import new_runs
from tsbridge.states import Origin
from tsbridge.text import unknown

_OPEN_KEY = Statement(Run, lambda: Run.select(Run.id).where(Run.open_key == given("hash")))


def host_for(me: Host, definition: Definition) -> Host:
    """The host that is to run a one-off. It must have the queue and the channels that the one-off names."""
    host = me if definition.host in (None, me.name) else _other_host(str(definition.host))
    lookup.find_queue(host.name, definition.queue)
    for name in definition.channels or ():
        if name not in host.channels:
            raise NotFound(unknown("channel", name, host.channels))
    return host


def _other_host(name: str) -> Host:
    served = {host.name: host for host in Host.select() if host.home}
    if name not in served:
        raise NotFound(unknown("host", name, served))
    return served[name]


def one_off(me: Host, definition: Definition, due: float, now: float) -> Run:
    """An unsaved run."""
    return new_runs.new_run(host_for(me, definition).name, definition, Origin.ONE_OFF, due, now)


def give_key(run: Run, key: str | None) -> None:
    if key is not None:
        run.key = key
        run.key_hash = run.open_key = lookup.hash_of_key(run.host, key)


def holder_of_key(run: Run) -> int | None:
    """The unfinished run that has this one's key."""
    holder = _OPEN_KEY.first(hash=run.key_hash) if run.key_hash else None
    return holder.id if holder else None


def store(run: Run, now: float) -> int:
    """Return its id, or else that of the unfinished run that has its key."""
    if run.open_key is None and run.batch is None:
        return insert(run).id
    with locks.one_host(run.host):
        return store_locked(run, now)


def store_locked(run: Run, now: float) -> int:
    """The same, for a caller that has locked the run's host."""
    if holder := holder_of_key(run):
        return holder
    if run.batch is not None and run.position is None:
        run.position = batches.reserve(run.host, run.batch, 1, now)
    return insert(run).id


def params_for(job: Job, given: Mapping[str, str]) -> dict[str, str] | None:
    declared = job.definition.params
    for name in given:
        if not declared:
            raise NotFound(f"the job {job.name} declares no parameters; --env sets any variable")
        if name not in declared:
            raise NotFound(f"{unknown('parameter', name, declared)} ({job.name} has {', '.join(declared)})")
    return {**declared, **given} or None


def start(
    job: Job, now: float, variables: dict[str, str], params: Mapping[str, str], plan: ChainPlan | None, force: bool
) -> int:
    if not (job.definition.enabled or force):
        raise InvalidInput(f"the job {job.name} is disabled; `tsbridge run {job.name} --force` runs it all the same")
    all_params = params_for(job, params)
    with locks.one_host(job.host):
        run = new_runs.of_job(job, Origin.REQUEST, now, now, variables or None, all_params, plan, is_forced=force)
        return insert(run).id
