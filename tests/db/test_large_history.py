"""What a call reads must not grow with the history. SQLite counts its own instructions, so no time is measured."""

from itertools import combinations

import pytest

from tsbridge.db.fields import db
from tsbridge.db.models import Batch, Run
from tsbridge.db.statements import insert_all
from tsbridge.jobs.definitions import Definition
from tsbridge.states import Origin, State

STRETCH = 2000
ONE_PASS = 3 * STRETCH  # the fewest instructions in which SQLite can go through a stretch
OLD = {"batch": "old", "queue": "old", "state": "cancelled"}
NEW = {"job": "new", "queue": "default", "state": "succeeded"}


def add_runs(rig, **columns):
    same = {"origin": Origin.REQUEST, "definition": Definition(), "due_at": 1, "ended_at": 2}
    with rig.session() as host, db.atomic():
        insert_all(Run(host=host.name, **same, **columns) for _ in range(STRETCH))


@pytest.fixture
def large(rig):
    """One run that has waited since the beginning, then a stretch of old runs, and then another of new ones."""
    rig.api.set_slots("old", 1)
    rig.api.set_slots("unused", 1)
    rig.api.define("new", "true")
    rig.api.submit("true", at="+1h")
    with rig.session() as host:
        Batch.create(host=host.name, name="old", size=STRETCH, touched_at=rig.now)
    add_runs(rig, batch="old", queue="old", state=State.CANCELLED)
    add_runs(rig, job="new", queue="default", state=State.SUCCEEDED)
    rig.api.submit("true", at="+1h")
    return rig


def instructions(rig, call):
    counted = []
    with rig.session():
        db.connection().set_progress_handler(lambda: counted.append(1), 100)
        call()
    return 100 * len(counted)


def test_the_filters_of_the_history_do_not_read_the_other_runs(large):
    filters = [*OLD.items(), *NEW.items(), ("queue", "unused"), ("state", "lost"), ("since", "1h"), ("all_hosts", True)]
    pairs = set(combinations([*filters, ("problems", True), ("problems", False)], 2))
    # The default queue has runs before and after the old ones, so only a look at those tells that none is in it.
    pairs -= {(("batch", "old"), ("queue", "default")), (("state", "cancelled"), ("queue", "default"))}
    for pair in sorted(pairs):
        assert instructions(large, lambda pair=pair: list(large.api.history(**dict(pair)))) < ONE_PASS, pair


def test_requests_about_a_queue_do_not_read_its_history(large):
    api = large.api
    assert instructions(large, lambda: api._ids(queue="default")) < ONE_PASS
    assert instructions(large, lambda: api.cancel_many(queue="default")) < ONE_PASS
    assert instructions(large, lambda: api.pause(queue="default")) < ONE_PASS
    assert instructions(large, api.status) < ONE_PASS
    assert instructions(large, large.cycle) < ONE_PASS


def test_filters_find_the_same_runs_on_every_database(any_site):
    site = any_site
    site.api.set_slots("other", 1)
    site.define("job", "false", alert="never")
    of_job = site.wait(site.api.run("job")).id
    first, second = site.api.submit_many(["true", "false"], batch="batch", queue="other", alert="never")
    site.drain()
    later = site.submit("true", at="+1h", batch="batch")
    for filters, expected in [
        ({"queue": "other"}, [second, first]),
        ({"queue": "default"}, [later, of_job]),
        ({"batch": "batch", "queue": "default"}, [later]),
        ({"batch": "batch", "state": ["pending", "succeeded", "lost"]}, [later, first]),
        ({"job": "job", "queue": "other"}, []),
        ({"problems": True}, [second, of_job]),
        ({"since": "0s"}, [later]),
        ({"since": "1h", "queue": "other"}, [second, first]),
        ({"problems": True, "state": "succeeded"}, []),
    ]:
        assert [run.id for run in site.api.history(**filters)] == expected, filters


def test_a_summary_counts_the_same_runs_on_every_database(any_site):
    api = any_site.api
    any_site.define("job", "true")
    api.wait_all([api.run("job"), *api.submit_many(["true", "false"], batch="b")], timeout=60)
    api.submit("true", at="+1h")
    counts = {(line.job, line.batch): line.counts for line in api.summary()}
    assert counts == {
        ("job", None): {"succeeded": 1},
        (None, "b"): {"succeeded": 1, "failed": 1},
        (None, None): {"pending": 1},
    }
    assert [line.counts for line in api.summary(since="now")] == [{"pending": 1}]
