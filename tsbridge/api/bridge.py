"""The names at the top of the package: the types, `Bridge`, and the methods of a `Bridge` to the default home."""

from tsbridge.api import acks as _acks
from tsbridge.api import alerts as _alerts
from tsbridge.api import backfill as _backfill
from tsbridge.api import changes as _changes
from tsbridge.api import control as _control
from tsbridge.api import definitions as _definitions
from tsbridge.api import inspecting as _inspecting
from tsbridge.api import repeating as _repeating
from tsbridge.api import reports as _reports
from tsbridge.api import schedules as _schedules
from tsbridge.api import setup as _setup
from tsbridge.api import starting as _starting
from tsbridge.api import submitting as _submitting
from tsbridge.api.alerts import AlertInfo as AlertInfo
from tsbridge.api.changes import ChangeRecord as ChangeRecord
from tsbridge.api.control import Pause as Pause
from tsbridge.api.control import Unpaused as Unpaused
from tsbridge.api.inspecting import RunDetails as RunDetails
from tsbridge.api.watching import Progress as Progress
from tsbridge.db.batches import BatchProgress as BatchProgress
from tsbridge.errors import Error as Error
from tsbridge.errors import InvalidInput as InvalidInput
from tsbridge.errors import NotFound as NotFound
from tsbridge.errors import Unavailable as Unavailable
from tsbridge.errors import WaitTimeout as WaitTimeout
from tsbridge.reports.history import AttemptInfo as AttemptInfo
from tsbridge.reports.history import RunInfo as RunInfo
from tsbridge.reports.history import StepInfo as StepInfo
from tsbridge.reports.items import ItemsInfo as ItemsInfo
from tsbridge.reports.status import Status as Status
from tsbridge.reports.summary import Summary as Summary
from tsbridge.setup.review import Review as Review
from tsbridge.states import State as State


class Bridge(
    _submitting.Submitting,
    _starting.Starting,
    _repeating.Repeating,
    _backfill.Backfills,
    _control.Control,
    _acks.Acks,
    _changes.Changes,
    _inspecting.Inspecting,
    _definitions.Definitions,
    _schedules.Schedules,
    _alerts.Alerts,
    _reports.Reports,
    _setup.Setup,
):
    """One home's jobs and runs."""


_default = Bridge()

submit = _default.submit
submit_many = _default.submit_many
run = _default.run
retry = _default.retry
retry_many = _default.retry_many
resume = _default.resume
backfill = _default.backfill

cancel = _default.cancel
cancel_many = _default.cancel_many
pause = _default.pause
unpause = _default.unpause
silence = _default.silence
end_silence = _default.end_silence
ack = _default.ack
changes = _default.changes

get = _default.get
show = _default.show
attempts = _default.attempts
history = _default.history
summary = _default.summary
batch = _default.batch
wait = _default.wait
wait_all = _default.wait_all
output = _default.output
stream = _default.stream

define = _default.define
add = _default.add
rename = _default.rename
remove = _default.remove
set_slots = _default.set_slots
set_queue = _default.set_queue
apply = _default.apply
check = _default.check
export = _default.export

status = _default.status
metrics = _default.metrics
forecast = _default.forecast
next_times = _default.next_times
graph = _default.graph
report = _default.report
