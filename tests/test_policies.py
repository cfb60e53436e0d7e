import pytest

from tsbridge.jobs import policies
from tsbridge.jobs.policies import DAY, HOUR, Backlog, Streak


@pytest.mark.parametrize(
    ("policy", "due", "now", "runs"),
    [
        ("latest", [0, 60, 120], 130, [120]),
        ("latest", [0], 9000, [0]),
        ("all", [0, 60, 120], 130, [0, 60, 120]),
        ("all", list(range(150)), 150, list(range(50, 150))),
        ("none", [0, 60], 65, [60]),
        ("none", [0, 60], 600, []),
    ],
)
def test_catch_up(policy, due, now, runs):
    assert policies.catch_up(policy, due, now) == runs


@pytest.mark.parametrize(
    ("policy", "skipped"),
    [("queue", "    "), ("allow", "    "), ("skip", " xxx"), ("merge", "  xx")],
)
def test_overlap(policy, skipped):
    earlier = [(False, False), (False, True), (True, False), (True, True)]
    assert "".join("x" if policies.overlaps(policy, *state) else " " for state in earlier) == skipped


@pytest.mark.parametrize(
    ("state", "attempt", "retries", "first", "delay"),
    [
        ("failed", 1, 0, 30, None),
        ("failed", 1, 2, 30, 30),
        ("timeout", 2, 2, 30, 60),
        ("failed", 3, 2, 30, None),
        ("lost", 1, 0, 30, None),
        ("lost", 1, 1, 30, 30),
        ("cancelled", 1, 5, 30, None),
        ("stalled", 1, 5, 30, None),
        ("failed", 999, 1000, 30, HOUR),
        ("failed", 3, 5, DAY, DAY),
    ],
)
def test_retry_delay(state, attempt, retries, first, delay):
    assert policies.retry_delay(state, attempt, retries, first) == delay


@pytest.mark.parametrize(("after", "first"), [(1, 1), (3, 3)])
def test_600_failures_make_one_alert_daily_reminders_and_a_recovery(after, first):
    streak, raised = Streak(), []
    for number in range(600):
        streak, kind = policies.job_failed(streak, after, now=number * 300)
        raised += [(kind, streak.failures)] * bool(kind)
    assert raised == [("failure", first), ("reminder", first + 288), ("reminder", first + 576)]
    assert policies.job_succeeded(streak) == (Streak(), "recovery")


def test_a_reminder_set_by_a_wrong_clock_is_due():
    assert policies.job_failed(Streak(1, 0, 1, remind_at=1000 * DAY), 1, now=0)[1] == "reminder"


def test_a_failure_that_nobody_heard_of_needs_no_recovery():
    assert policies.job_succeeded(policies.job_failed(Streak(), 2, 0)[0]) == (Streak(), None)


def test_a_trickle_of_failing_one_offs_is_told_in_full_in_a_few_alerts_an_hour():
    streak, counts = Streak(), []
    for now in range(0, 3 * HOUR + 1, 10):
        if now < 2.5 * HOUR:
            streak, kind = policies.one_off_failed(streak, now)
            counts += [1] * bool(kind)
        if streak.untold and (after := policies.summary(streak, drained=True, now=now)):
            counts.append(streak.untold)
            streak = after
    assert sum(counts) == 900
    assert len(counts) <= 15


@pytest.mark.parametrize(
    ("sizes", "alerts"),
    [
        ([1, 2, 3, 4, 5], True),
        ([1, 1, 2, 1, 3, 3, 4, 5], True),
        ([900, 800, 700, 600, 500], False),
        ([1, 2, 3, 0, 4, 5], False),
        ([5000, 9, 10, 11, 12, 13, 14], True),
    ],
)
def test_backlog(sizes, alerts):
    seen, growing = Backlog(), False
    for number, size in enumerate(sizes, 1):
        seen, growing = policies.backlog(seen, size, number * 600)
    assert growing == alerts
