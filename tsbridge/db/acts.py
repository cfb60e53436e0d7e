"""The audit log that `changes` prints. Each entry is written in the same transaction as its change."""

import os
import pwd
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tsbridge.db.models import Act, Run
from tsbridge.db.selection import with_ids
from tsbridge.db.statements import insert_all, tuples
from tsbridge.jobs import values
from tsbridge.text import counted, some_ids


def user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def who(account: str, behind_sudo: str | None) -> str:
    return f"{behind_sudo} as {account}" if behind_sudo not in (None, account) else account


class Actor:
    """Whoever is calling, with the reason that they gave."""

    def __init__(self, reason: str | None = None) -> None:
        values.table({"reason": reason}, {"reason": values.words})
        self.reason = reason
        self.user = user()
        self.sudo_user = os.environ.get("SUDO_USER") or None

    @property
    def signature(self) -> str:
        name = who(self.user, self.sudo_user)
        return f"{name}: {self.reason}" if self.reason else name

    def act(self, host: str, now: float, action: str, job: str | None, what: str, details: Iterable[str] = ()) -> Act:
        """An unsaved entry."""
        return Act(
            host=host,
            at=now,
            user=self.user,
            sudo_user=self.sudo_user,
            action=action,
            job=job,
            what=what,
            details=list(details),
            reason=self.reason,
        )

    def record(
        self, host: str, now: float, action: str, job: str | None, what: str, details: Iterable[str] = ()
    ) -> None:
        insert_all([self.act(host, now, action, job, what, details)])

    def record_runs(self, now: float, action: str, ids: Sequence[int], details: Sequence[str] = ()) -> None:
        """One entry for each job and batch among them."""
        if not ids:
            return
        groups: dict[tuple[str, str | None, str | None], list[int]] = defaultdict(list)
        runs = Run.select(Run.id, Run.host, Run.chain_job, Run.job, Run.batch).where(with_ids(sorted(set(ids))))
        for number, host, chain, job, batch in tuples(runs.order_by(Run.id)):
            groups[host, chain or job, batch].append(number)
        for (host, job, batch), numbers in groups.items():
            what = f"run {numbers[0]}" if len(numbers) == 1 else f"{counted(len(numbers), 'run')} ({some_ids(numbers)})"
            whose = job or (batch and f"the batch {batch}")
            self.record(host, now, action, job, f"{what} of {whose}" if whose else what, details)
