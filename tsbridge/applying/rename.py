"""Renames a job in every table that holds its name."""

from peewee import chunked

from tsbridge import sizes
from tsbridge.applying.stored import chains_naming, rows_named
from tsbridge.db import locks
from tsbridge.db.acts import Actor
from tsbridge.db.alert_models import Incident, JobStats, is_step_of, step_subject
from tsbridge.db.models import JOB_HOLDS, Act, Hold, Host, Job, Run
from tsbridge.db.statements import change, save_all
from tsbridge.errors import InvalidInput
from tsbridge.home import Home
from tsbridge.jobs.renaming import renamed_after, renamed_in, renamed_inside
from tsbridge.scheduler import context, transitions
from tsbridge.scheduler.dispatch import stops
from tsbridge.scheduler.triggers import overlap
from tsbridge.states import ACTIVE, State, Waits


def rename(home: Home, me: Host, job: Job, new: str, actor: Actor) -> list[str]:
    """Return the names of the chains that were changed with it."""
    _refuse_if_impossible(me, job, new)
    old = job.name
    # A long history goes first, in short transactions that delay nobody. The job still has its old name
    # meanwhile, so a rename that is interrupted can be repeated.
    while len(ids := _oldest_runs(job.host, old)) == sizes.RUNS_IN_BULK and _have_ended(ids):
        with locks.all_hosts():
            _rename_runs(ids, old, new)
    with context.changing(home, me):
        return rename_at_once(home, me, job, new, actor)


def rename_at_once(home: Home, me: Host, job: Job, new: str, actor: Actor) -> list[str]:
    """The same, for a caller that is within `context.changing`."""
    _refuse_if_impossible(me, job, new)
    old = job.name
    # A ticket has the job's name among its variables.
    queued = Run.select().where(Run.state == State.QUEUED, Run.host == job.host)
    stops.revoke_queued(home, Run.id << [run.id for run in queued if old in (run.job, run.chain_job)])
    while ids := _oldest_runs(job.host, old):
        _rename_runs(ids, old, new)
    transitions.unblock_job(job.host, new)
    transitions.unblock_dependants(job.host, [old])
    chains = chains_naming(job.host, old)
    for chain in chains:
        renamed = renamed_in(chain.definition, old, new)
        change(chain, definition=renamed, follows=renamed.follows)
        for run in overlap.unfinished(job.host, chain.name, with_backfills=True):
            if not run.is_part:
                change(run, definition=renamed_after(run.definition, old, new))
        transitions.unblock_job(job.host, chain.name)
    _rename_in_unfinished_chains(job.host, old, new)
    _rename_stats(job.host, old, new)
    Hold.update(name=new).where(Hold.kind << JOB_HOLDS, Hold.name == old, Hold.host == job.host).execute()
    Incident.update(job=new).where(Incident.job == old, Incident.host == job.host).execute()
    Act.update(job=new).where(Act.job == old, Act.host == job.host).execute()
    actor.record(job.host, home.now(), "rename", new, f"job {old} to {new}")
    change(job, name=new)
    return [chain.name for chain in chains]


def _refuse_if_impossible(me: Host, job: Job, new: str) -> None:
    for other in rows_named([new]):
        if other.host in (job.host, me.name) or other.defined_by == me.name:
            raise InvalidInput(f"there is a job {new} already")
    if job.standby:
        raise InvalidInput(f"{job.name} is still being moved from cron, whose line names it; finish the move first")


def _oldest_runs(host: str, name: str) -> list[int]:
    runs = Run.select(Run.id).where(Run.job == name, Run.host == host).order_by(Run.id).limit(sizes.RUNS_IN_BULK)
    return list(runs.scalars())


def _have_ended(ids: list[int]) -> bool:
    return not Run.select().where(Run.id << ids, Run.ended_at.is_null()).exists()


def _rename_runs(ids: list[int], old: str, new: str) -> None:
    Run.update(job=new).where(Run.id << ids).execute()
    # No index has a step's chain, so the steps are found from their parents, a level at a time.
    while parents := ids:
        ids = []
        for part in chunked(parents, sizes.NAMES_AT_ONCE):
            steps = Run.parent << part, Run.chain_job == old
            ids += Run.select(Run.id).where(*steps, ~Run.needs_slot).scalars()
            Run.update(chain_job=new).where(*steps).execute()


def _rename_in_unfinished_chains(host: str, old: str, new: str) -> None:
    """Each has a copy of the definitions, from which it makes the steps that have not started."""
    chains = Run.select().where(Run.host == host, ~Run.needs_slot)
    changed = []
    for run in (*chains.where(Run.state << ACTIVE), *chains.where(Run.waits << list(Waits))):
        renamed = renamed_inside(run.definition, old, new)
        if renamed.written != run.definition.written:
            run.definition = renamed
            run.revision += 1
            changed.append(run)
    save_all(changed, "definition", "revision")


def _rename_stats(host: str, old: str, new: str) -> None:
    # A job that once had the new name may have left some.
    JobStats.delete().where((JobStats.subject == new) | is_step_of(new), JobStats.host == host).execute()
    JobStats.update(subject=new).where(JobStats.subject == old, JobStats.host == host).execute()
    for stats in list(JobStats.select().where(is_step_of(old), JobStats.host == host)):
        change(stats, subject=step_subject(new, stats.subject.removeprefix(step_subject(old, ""))))
