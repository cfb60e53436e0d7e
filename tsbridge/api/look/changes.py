"""Lists what people did."""

from dataclasses import dataclass
from datetime import datetime

from tsbridge.api.base import Base
from tsbridge.db import acts, lookup
from tsbridge.db.models import Act
from tsbridge.jobs import values
from tsbridge.text import local


@dataclass(frozen=True)
class ChangeRecord:
    at: datetime | None
    user: str
    sudo_user: str | None
    action: str
    job: str | None
    what: str
    details: list[str]  # such as old and new values
    reason: str | None

    @property
    def who(self) -> str:
        return acts.who(self.user, self.sudo_user)


class Changes(Base):
    def changes(self, job: str | None = None, *, limit: int = 20) -> list[ChangeRecord]:
        """What people did to this host's work, or to one job, newest first. A `limit` of 0 gives all."""
        most = values.most_shown(limit)
        with self._opened() as (_, host):
            rows = Act.select().where(Act.host == host.name)
            if job is not None:
                rows = rows.where(Act.job == values.job_name(job))
                if not rows.exists():  # a job that was removed still has its record
                    rows = Act.select().where(Act.host == lookup.host_of(host.name, job), Act.job == job)
            return [_described(act) for act in rows.order_by(Act.id.desc()).limit(most)]


def _described(act: Act) -> ChangeRecord:
    return ChangeRecord(
        at=local(act.at),
        user=str(act.user),
        sudo_user=act.sudo_user,
        action=act.action,
        job=act.job,
        what=str(act.what),
        details=act.details or [],
        reason=act.reason,
    )
