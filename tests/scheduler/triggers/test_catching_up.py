"""After downtime, runs start in the order of their due times."""

import pytest

from tests.support.scheduling import DAY, HOUR, define, tick_at


def started(rig):
    rig.drain()
    return [rig.api.get(run) for run in rig.started]


@pytest.mark.parametrize("others", [0, 60])
def test_off_goes_before_on(rig, others):
    define(rig, "off", cron="0 8 * * *")
    for number in range(others):
        define(rig, f"other{number}", cron="0 23 * * *")
    evening = define(rig, "on", cron="0 22 * * *")
    rig.tick()
    tick_at(rig, evening + DAY + HOUR / 2)
    assert [run.job for run in started(rig)] == [*(f"other{number}" for number in range(others)), "off", "on"]


def test_all_due_times_go_in_order_whatever_their_jobs(rig):
    define(rig, "rare", cron="30 */3 * * *", catch_up="all")
    first = define(rig, "hourly", catch_up="all")
    define(rig, "on_time", cron="45 20 * * *")
    rig.tick()
    tick_at(rig, first + 7.75 * HOUR)
    due = [run.due_at for run in started(rig)]
    assert (len(due), due) == (12, sorted(due))
