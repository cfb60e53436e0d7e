"""The public names of the package: the result types, `Bridge`, and functions that use the default home."""

from tsbridge.api.define.crontab import Crontabs as _Crontabs
from tsbridge.api.define.jobs import Definitions as _Definitions
from tsbridge.api.look.alerts import AlertInfo as AlertInfo
from tsbridge.api.look.alerts import Alerts as _Alerts
from tsbridge.api.look.changes import ChangeRecord as ChangeRecord
from tsbridge.api.look.changes import Changes as _Changes
from tsbridge.api.look.graph import Graphs as _Graphs
from tsbridge.api.look.next import Schedules as _Schedules
from tsbridge.api.look.runs import Inspecting as _Inspecting
from tsbridge.api.look.runs import RunDetails as RunDetails
from tsbridge.api.look.status import Reports as _Reports
from tsbridge.api.maintain import Setup as _Setup
from tsbridge.api.run.backfill import Backfills as _Backfills
from tsbridge.api.run.polling import Progress as Progress
from tsbridge.api.run.retry import Repeating as _Repeating
from tsbridge.api.run.start import Running as _Running
from tsbridge.api.run.submit import Submitting as _Submitting
from tsbridge.api.steer.ack import Acks as _Acks
from tsbridge.api.steer.cancel import Cancelling as _Cancelling
from tsbridge.api.steer.pause import Pause as Pause
from tsbridge.api.steer.pause import Pausing as _Pausing
from tsbridge.api.steer.pause import Unpaused as Unpaused
from tsbridge.applying.review import Review as Review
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
from tsbridge.states import State as State


class Bridge(
    _Crontabs,
    _Definitions,
    _Alerts,
    _Changes,
    _Graphs,
    _Schedules,
    _Inspecting,
    _Reports,
    _Setup,
    _Backfills,
    _Repeating,
    _Running,
    _Submitting,
    _Acks,
    _Cancelling,
    _Pausing,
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
