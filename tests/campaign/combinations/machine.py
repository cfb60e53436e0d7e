"""The moves: of an operator, of the commands, and of the clock. Every move ends with the checks."""

import contextlib
import os
import random
import tempfile
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tomli_w
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.campaign.combinations import advice, files, promises
from tests.campaign.combinations.files import CHANNELS, HERE, JOBS, ORDER, QUEUES, SECRETS
from tests.campaign.combinations.ledger import Ledger, Request, RigWithFiles, number_of
from tests.campaign.combinations.works import FAILURES
from tests.support.rig import BY_GUARD, TIMED_OUT
from tsbridge import InvalidInput
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.renaming import renamed_in

MINUTE = 60
HOUR = 3600
MOST_LAST_MOVES = 200
PILE = 7  # more than two pages, when the sizes are small

# How often each is drawn. A move that cannot be made now is not offered.
MOVES = {
    "end_a_command": 30,
    "kill_a_worker": 2,
    "run": 6,
    "be_down": 5,
    "pass_time": 5,
    "submit": 2,
    "submit_a_list": 1,
    "submit_again": 1,
    "put_files": 2,
    "send_a_file_again": 2,
    "cancel": 2,
    "cancel_many": 1,
    "retry": 4,
    "retry_many": 1,
    "resume": 4,
    "retry_a_success": 1,
    "paste_from_an_alert": 8,
    "paste_from_status": 3,
    "paste_from_the_page": 1,
    "paste_later": 3,
    "mend_a_file_and_paste": 3,
    "backfill": 1,
    "prune": 1,
    "pause": 1,
    "unpause": 3,
    "silence": 1,
    "ack": 2,
    "set": 1,
    "set_slots": 1,
    "apply": 1,
    "rename": 1,
    "remove": 1,
    "break_or_mend_channels": 1,
}
# With `night_files`, a story is about failures and what the operator does about them.
MOVES_AT_NIGHT = MOVES | {
    "end_a_command": 60,
    "be_down": 1,
    "pass_time": 10,
    "put_files": 6,
    "send_a_file_again": 8,
    "mend_a_file_and_paste": 12,
    "paste_from_an_alert": 20,
    "paste_from_status": 8,
    "paste_from_the_page": 2,
    "paste_later": 12,
    "backfill": 3,
    "prune": 4,
    "rename": 2,
    "apply": 0,
    "remove": 0,
}


class Machine(RuleBasedStateMachine):
    def __init__(self, kind_of_file):
        super().__init__()
        self.kind_of_file = kind_of_file
        self.folder = tempfile.TemporaryDirectory(prefix="combinations-")
        self.rig = RigWithFiles(self.folder.name)
        self.api = self.rig.api
        self.ledger = Ledger(self.rig)
        self.weights = MOVES_AT_NIGHT if kind_of_file is files.night_files else MOVES
        self.suggested = []  # the commands that the operator has seen
        self.story = []
        self.is_sound = False  # the latest move was made and checked to its end
        (self.rig.dir / "inbox").mkdir()
        for name, secret in SECRETS.items():
            (self.rig.dir / name).write_text(f"TOKEN={secret}\n")

    @initialize(data=st.data(), salt=st.integers())
    def begin(self, data, salt):
        self.data = data
        file = data.draw(self.kind_of_file())
        # Hypothesis likes to repeat a choice, and would spend most of a story on asking for the same thing.
        self.dice = random.Random(repr((file, salt)))
        self.has_channels = self._pick([False, False, True])
        self._load(file)
        if self.kind_of_file is files.night_files:
            self.put_files()
        self.rig.tick()
        self._check()

    @rule()
    def move(self):
        """One rule for all moves, since Hypothesis would give each the same weight."""
        self.is_sound = False
        possible = [name for name in self.weights if self._is_possible(name)]
        name = self._pick([name for name in possible for _ in range(self.weights[name])])
        with contextlib.suppress(InvalidInput):  # a refusal must change nothing, which the checks see to
            getattr(self, name)()
        self._check()

    def teardown(self):
        try:
            if self.is_sound:
                self._wind_down()
        finally:
            self.rig.close()
            self.folder.cleanup()

    def _is_possible(self, move):
        ledger = self.ledger
        needs = {
            "end_a_command": lambda: ledger.running,
            "kill_a_worker": lambda: ledger.running,
            "cancel": self._unfinished,
            "submit_again": self._submitted_with_key,
            "send_a_file_again": lambda: ledger.files,
            "retry": self._ended_badly,
            "retry_a_success": self._succeeded,
            "resume": lambda: [run for run in self._ended_badly() if run.steps],
            "paste_from_an_alert": lambda: advice.in_alerts(ledger.new_alerts),
            "paste_from_status": lambda: ledger.status.open_failures,
            "paste_from_the_page": self._ended_badly,
            "mend_a_file_and_paste": self._failed_files,
            "paste_later": lambda: self.suggested,
            "unpause": self._pauses,
        }
        return move == "apply" or bool(needs[move]() if move in needs else ledger.jobs)

    def _check(self, checks=promises.AFTER_EACH_MOVE):
        self.rig.cycle()
        self.ledger.update()
        self.suggested += advice.in_alerts(self.ledger.new_alerts)
        for check in checks:
            try:
                check(self.ledger)
            except AssertionError as error:
                error.add_note("\n".join([*self.story, f"This breaks: {check.__name__}"]))
                raise
        self.story += [f"    {ran.run} starts: {self._title(ran.run)}" for ran in self.ledger.just_started]
        self.ledger.just_due = {}
        self.is_sound = True

    def _title(self, number):
        return " in ".join(f"{run.step or run.job}#{run.id}" for run in self.ledger.around(self.ledger.runs[number]))

    def _wind_down(self):
        self.rig.outage.unlink(missing_ok=True)
        for pause in self._pauses():
            self._call("unpause", **pause)
        for job in self.ledger.jobs:
            if "on_file" not in self.ledger.jobs[job]:
                self._set(job, {"enabled": False})
            if self.ledger.jobs[job].pop("after", None):
                self._call("set", job, unset="after")
        self._check()
        for _ in range(2):
            self._tick_after(MINUTE)
            self._check()
        for _ in range(MOST_LAST_MOVES):
            if self.ledger.running:
                self.story.append("all commands succeed")
                self.rig.drain()
            elif self._unfinished():
                self._tick_after(HOUR)
            else:
                break
            self._check()
        self._tick_after(HOUR)
        self._tick_after(HOUR)
        self._check(promises.AFTER_EACH_MOVE + promises.AT_THE_END)

    # Drawing and asking

    def _pick(self, choices):
        return self.dice.choice(list(choices))

    def _job(self):
        return self._pick(self.ledger.jobs)

    def _unfinished(self):
        return [run for run in self.ledger.runs.values() if not run.ended_at]

    def _ended_badly(self):
        """The latest few."""
        runs = sorted(self.ledger.runs.values(), key=lambda run: -run.id)
        return [run for run in runs if not run.parent and run.state in (*FAILURES, "cancelled")][:3]

    def _succeeded(self):
        return [run for run in self.ledger.runs.values() if not run.parent and run.state == "succeeded"]

    def _failed_files(self):
        return [each for group in self.ledger.status.open_failures for each in group.latest if each.file]

    def _submitted_with_key(self):
        return [run for run in self._ended_badly() if run.key]

    def _pauses(self):
        holds = [hold for hold in self.ledger.status.holds if hold.kind != "silence"]
        return [{str(hold.kind): hold.name or True} for hold in holds]

    def _call(self, method, *arguments, **keys):
        self.story.append(f"{method} {arguments} {keys}")
        result = getattr(self.api, method)(*arguments, **keys)
        self.story[-1] += f" -> {result}" if isinstance(result, int | list) else " -> done"
        return result

    def _note(self, number, request):
        if number not in self.ledger.runs:  # or else a key or an unfinished retry gave an old run
            self.ledger.requests.setdefault(number, request)

    def _for_this_home(self, keys):
        keys = dict(keys)
        if "steps" in keys:
            keys["steps"] = {name: self._for_this_home(step) for name, step in keys["steps"].items()}
        if "env_file" in keys:
            keys["env_file"] = str(self.rig.dir / keys["env_file"])
        if "on_file" in keys:
            keys["on_file"] = str(self.rig.dir / keys["on_file"])
        if keys.get("host") == HERE:
            keys["host"] = self.api.host_name()
        if not self.has_channels:
            keys.pop("channels", None)
        return keys

    # The commands

    def end_a_command(self):
        ran = self._pick(self.ledger.running.values())
        endings = [(0, None), (0, None), (3, None), (3, None), (24, None)] if ran.keys else [(0, None)] * 4
        if ran.work.command.only_if and not ran.work.printed:
            has_failed = any(each.failed for each in self.ledger.earlier_tries(ran))
            endings += [(1, BY_GUARD)] * (6 if has_failed else 1) + [(2, BY_GUARD)]
        if "TSBRIDGE_STEP" not in ran.work.env:
            endings += [(code, None) for code in ran.keys.get("skip_codes", [])] * 2
        code, cause = self._pick(endings)
        if cause is None:
            self._write(ran)
        self._finish(ran, code, cause)

    def kill_a_worker(self):
        ran = self._pick(self.ledger.running.values())
        self._write(ran)
        self.story.append(f"the worker of {ran.run} is killed")
        self.rig.kill(ran.run)

    def _write(self, ran):
        """It prints all the secrets that it knows, and as a step it passes one on."""
        env = ran.work.env
        if ran.work.printed or not ran.keys:
            return
        text = f"run {ran.run}, attempt {ran.attempt}\n{env.get('TOKEN')} {env.get('PASSED')}\n"
        text += "filler\n" * self._pick([0, 0, 0, 6000])
        if "TSBRIDGE_STEP" in env:
            ran.outputs = {env["TSBRIDGE_STEP"].upper(): f"of-{ran.run}-{ran.attempt}"}
            if "TOKEN" in env:
                ran.outputs["PASSED"] = f"user:{env['TOKEN']}"
        self.story.append(f"{ran.run} prints, and has the outputs {ran.outputs}")
        self.rig.write(ran.run, text.encode(), ran.outputs)

    def _finish(self, ran, code, cause=None):
        self.story.append(f"{ran.run} ends: {cause or 'code'} {code}")
        self.rig.finish(ran.run, code, cause=cause)

    # The clock. A command that is not ended meanwhile hangs.

    def pass_time(self):
        for ran in self.ledger.running.values():
            self._write(ran)
        self._tick_after(self._pick([MINUTE, 11 * MINUTE, 3 * HOUR, 10 * HOUR]))
        self._check()
        for ran in list(self.ledger.running.values()):
            timeout = ran.work.command.timeout
            if timeout and ran.work.started + timeout <= self.rig.now and ran.work.ended is None:
                self._finish(ran, -15, TIMED_OUT)

    def be_down(self):
        self.story.append("the power goes")
        self.rig.power_off()
        self._tick_after(self._pick([35 * HOUR, 45 * HOUR, 52 * HOUR, 5 * MINUTE]))

    def _tick_after(self, seconds):
        self.ledger.note_due_times(until=self.rig.now + seconds)
        self.rig.advance(seconds)
        self.story.append(f"a tick at {datetime.fromtimestamp(self.rig.now, UTC):%d %H:%M}")
        self.rig.tick()

    def break_or_mend_channels(self):
        if self.rig.outage.exists():
            self.rig.outage.unlink()
        else:
            self.rig.outage.touch()

    # The operator asks for runs

    def run(self):
        job = self._job()
        choices = [{}] * 4 + [{"env": {"ASKED": "yes"}}]
        if "params" in self.ledger.jobs[job]:
            choices += [{"params": {"REGION": "south"}}]
        if "steps" in self.ledger.jobs[job]:
            choices += [{"start": ["ship"]}]
        keys = self._pick(choices)
        force = self._pick([False, False, False, True])
        number = self._call("run", job, force=force, **keys)
        self._note(number, Request("run", keys))
        if force:
            self.ledger.forced.add(number)

    def _one_offs(self, count):
        """Commands, each with a number of its own, and the options that they share."""
        options = self._for_this_home(self.data.draw(files.one_offs()))
        commands = [self.ledger.numbered(options)["command"] for _ in range(count)]
        return commands, {name: value for name, value in options.items() if name != "command"}

    def _note_one_off(self, number, command, options):
        argv = [command] if isinstance(command, str) else command
        self._note(number, Request("submit", {"command": number_of(argv)}, options))

    def submit(self):
        (command,), options = self._one_offs(1)
        options |= self._pick(
            [{}, {"key": "a"}, {"at": "1h"}, {"batch": "list"}, {"after": max(self.ledger.runs, default=1)}]
        )
        self._note_one_off(self._call("submit", command, **options), command, options)

    def submit_again(self):
        """With the same key and command, it is the same work."""
        old = self._pick(self._submitted_with_key())
        options = self.ledger.keys_of_whole(old) | {"key": old.key}
        unique_for = self._pick([None, timedelta(days=3650)])
        number = self._call("submit", old.command, **options, unique_for=unique_for)
        if unique_for and number not in self.ledger.runs:
            assert "succeeded" not in [run.state for run in self.api.history(limit=0) if run.key == old.key]
        self._note_one_off(number, old.command, options)

    def submit_a_list(self):
        keys = ["a", *[None] * self._pick([2, PILE])]
        commands, options = self._one_offs(len(keys))
        options |= self._pick([{}, {}, {"after": max(self.ledger.runs, default=1)}])
        made = self._call("submit_many", commands, keys=keys, batch="list", **options)
        for number, command in zip(made, commands, strict=True):
            self._note_one_off(number, command, options)

    def put_files(self):
        for _ in range(self._pick([1, 1, 2, 2, 3, PILE])):
            self._send(self.rig.dir / "inbox" / f"file {len(self.ledger.files)}")

    def send_a_file_again(self):
        """Most often one that has failed. A tick may notice it before the operator's next move."""
        failed = [run.file for run in self._ended_badly() if run.file]
        busy = [run.file for run in self._unfinished() if run.file]
        self._send(Path(self._pick(self._pick([failed, failed, busy]) or self.ledger.files)))
        if self._pick([False, True]):
            self._tick_after(MINUTE)

    def _send(self, path):
        content = self.ledger.files[str(path)] = f"{path.name} of move {self.ledger.moves}"
        path.write_text(content)
        os.utime(path, (self.ledger.moves, self.ledger.moves))  # the real clock may not have moved since the last one
        self.story.append(f"{content} arrives")

    def backfill(self):
        day = datetime.fromtimestamp(self.rig.now, UTC).date() - timedelta(days=1)
        first = day - timedelta(days=self._pick([0, PILE]))
        for time in self._call("backfill", self._job(), first, day, again=self._pick([False, True])):
            self._note(time.run, Request("backfill"))

    def retry(self):
        old = self._pick(self._ended_badly())
        self._repeat("retry", self._pick([old.id, old.id, old.job or old.id]))

    def retry_a_success(self):
        self._repeat("retry", self._pick(self._succeeded()).id, is_for_finished_work=True)

    def retry_many(self):
        self._call("retry_many", **self._filter())
        self._note_repeats("retry")

    def resume(self):
        old = self._pick(run for run in self._ended_badly() if run.steps)
        step = self._pick(ORDER)
        keys = self._pick([{}, {}, {}, {"start": [step]}, {"mark": {step: 0}}])
        self._repeat("resume", self._pick([old.id, old.id, old.job]), keys, is_for_finished_work="start" in keys)

    def _repeat(self, verb, which, keys=None, is_for_finished_work=False):
        force = self._pick([False, False, False, True])
        self._call(verb, which, force=force, **keys or {})
        self._note_repeats(verb, keys, is_for_finished_work)
        if force:
            self._note_forced(which)

    def _note_repeats(self, verb, keys=None, is_for_finished_work=False):
        """Before the next cycle, so that every new run is a retry or a resume."""
        for old in self.api.history(limit=0):
            if old.retried_as:
                self._note(old.retried_as, Request(verb, keys or {}, {}, old.id, is_for_finished_work))

    def _note_forced(self, which):
        """It also forces a run of the same work that was waiting, so this takes all that may be one."""
        job = self.ledger.runs[which].job if which in self.ledger.runs else which
        self.ledger.forced.update(run.id for run in self.api.history(limit=0) if run.job == job and not run.ended_at)

    def _filter(self):
        return self._pick([{"batch": "list"}, {"queue": "default"}, {"job": self._job()}])

    # The operator pastes what tsbridge suggests

    def paste_from_an_alert(self):
        self._paste_one_of(advice.in_alerts(self.ledger.new_alerts), "an alert")

    def paste_from_status(self):
        self._paste_one_of(advice.in_status(self.ledger.status), "status")

    def paste_from_the_page(self):
        self._paste_one_of(advice.on_page(self.api.page()), "the page")

    def _paste_one_of(self, commands, source):
        """At once, and maybe twice. The others are kept for later."""
        self.suggested += commands
        if not commands:
            return
        command = self._pick(commands)
        for _ in range(self._pick([1, 1, 2])):
            if refusal := self._paste(command, f"from {source}"):
                self.ledger.refused.append(f"`{command}` from {source}: {refusal}")

    def paste_later(self):
        self._paste(self._pick(self.suggested), "later")

    def mend_a_file_and_paste(self):
        """The operator and the watcher race for the new version."""
        failure = self._pick(self._failed_files())
        self._send(Path(failure.file))
        for _ in range(self._pick([0, 0, 1, 2])):  # the first tick sees it, and by the second it has settled
            self._tick_after(MINUTE)
            self._check()
        self._paste(failure.remedy, "after mending")
        self._check()
        self._tick_after(MINUTE)

    def _paste(self, command, when):
        refusal = advice.paste(self.rig.home, command)
        self.story.append(f"tsbridge {command} ({when}) -> {refusal or 'done'}")
        verb, *option, target = command.split()
        if verb != "ack":
            self._note_repeats(verb)
        elif not refusal:
            name = option[0].removeprefix("--") if option else "run"
            self._note_ack({name: int(target) if target.isdigit() else target})
        return refusal

    # The operator steers

    def cancel(self):
        run = self._pick(self._unfinished())
        cleanup = self._pick([True, True, True, False])
        is_by_key = run.key and self.api.get(key=run.key).id == run.id
        self._call("cancel", **({"key": run.key} if is_by_key else {"run": run.id}), cleanup=cleanup)
        self.ledger.cancelled.add(run.id)
        if not cleanup:
            self.ledger.waived.add(run.id)

    def cancel_many(self):
        self.ledger.cancelled.update(self._call("cancel_many", **self._filter()))

    def pause(self):
        target = self._pick([{"job": self._job()}, {"queue": self._pick(QUEUES)}, {"all": True}])
        self._call("pause", **target, duration=self._pick([None, "2h"]))

    def unpause(self):
        self._call("unpause", **self._pick(self._pauses()))

    def silence(self):
        job = self._pick([None, self._job()])
        if any(hold.kind == "silence" for hold in self.ledger.status.holds):
            self._call("end_silence", job)
        else:
            self._call("silence", job, duration=self._pick(["2h", "3d"]))

    def ack(self):
        targets = [{"run": self._job()}, self._filter(), self._filter() | {"state": "lost"}]
        target = self._pick([*targets, *({"run": run.id} for run in self._ended_badly())])
        self._call("ack", **target)
        self._note_ack(target)
        if target.get("run") in self.ledger.jobs:
            assert target["run"] not in self.api.status().failing

    def _note_ack(self, target):
        def is_chosen(run):
            return all(
                value in (run.id, run.job) if name == "run" else getattr(run, name) == value
                for name, value in target.items()
            )

        self.ledger.works.acknowledge(is_chosen)

    def prune(self):
        age = self._pick(["0s", "0s", "1h", "1d"])
        self._call("prune", older_than=age, logs=age)

    # The operator edits

    def set(self):
        self._set(self._job(), self.data.draw(files.changes()))

    def _set(self, job, keys):
        self._call("set", job, **keys)
        self.ledger.jobs[job] = self.ledger.jobs[job] | keys
        self._note_edit()

    def set_slots(self):
        queue, slots = self._pick(QUEUES), self._pick([1, 2, 3])
        self._call("set_slots", queue, slots)
        self.ledger.slots[queue] = slots

    def apply(self):
        self._load(self.data.draw(self.kind_of_file()))

    def _load(self, file):
        jobs = {name: self.ledger.numbered(self._for_this_home(keys)) for name, keys in file["jobs"].items()}
        channels = {name: self.rig.channel(name) for name in CHANNELS if self.has_channels}
        text = tomli_w.dumps(file | {"channels": channels, "jobs": jobs})
        self.story.append(f"apply --prune\n{text}")
        self.api.apply_text(text, prune=True)
        self._note_edit()
        if self.ledger.jobs.keys() != jobs.keys():
            self.ledger.jobs_changed_at = self.ledger.edited_at
        self.ledger.jobs = jobs
        self.ledger.works.forget_removed_jobs()
        self.ledger.slots = {name: keys.get("slots", 1) for name, keys in file["queues"].items()}
        self.ledger.rated = {name: len(self.ledger.ran) for name, keys in file["queues"].items() if "rate" in keys}

    def rename(self):
        old, new = self._job(), self._pick([*JOBS, "renamed"])
        if self._pick([True, False]) or new in self.ledger.jobs:
            self._call("rename", old, new)
        else:
            self._rename_in_the_file(old, new)
        has_history = any(run.job == new for run in self.ledger.runs.values())  # of a job that has been removed
        self.ledger.rename(old, new)
        for keys in self.ledger.jobs.values():
            if keys.get("after") == old:
                keys["after"] = new
            for step in keys.get("steps", {}).values():
                if step.get("job") == old:
                    step["job"] = new
        self._note_edit()
        if has_history:
            self.ledger.jobs_changed_at = self.ledger.edited_at

    def _rename_in_the_file(self, old, new):
        file = tomllib.loads(self.api.export())
        if any("project" in each for each in file["jobs"].values()):  # which this file could not prune
            raise InvalidInput
        jobs = {name: renamed_in(Definition.load(keys), old, new).written for name, keys in file["jobs"].items()}
        jobs[new] = jobs.pop(old)
        self.story.append(f"apply --prune, with {old} called {new}")
        self.api.apply_text(tomli_w.dumps(file | {"jobs": jobs}), prune=True)

    def remove(self):
        job = self._job()
        self._call("remove", job)
        del self.ledger.jobs[job]
        self.ledger.works.forget_removed_jobs()
        self._note_edit()
        self.ledger.jobs_changed_at = self.ledger.edited_at

    def _note_edit(self):
        self.ledger.edited_at = max(self.ledger.runs, default=0)
