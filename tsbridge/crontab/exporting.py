"""Converts jobs to a crontab, and lists what cron cannot express."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from shlex import join, quote

from tsbridge.crontab import shell
from tsbridge.crontab.installed import Flavour, InstalledCron
from tsbridge.crontab.storage import LONGEST_LINE
from tsbridge.crontab.syntax import in_common
from tsbridge.errors import InvalidInput
from tsbridge.jobs import triggers
from tsbridge.jobs.channels import Channel
from tsbridge.jobs.definitions import CRON_QUEUE, AlertOn, CatchUp, Definition, Overlap
from tsbridge.jobs.values import require
from tsbridge.text import printable

# Any other key is reported, so a new one cannot be lost silently.
EXPRESSED = ("command", "description", "only_if", "cwd", "env", "params", "shell", "stdin", "cron", "enabled", "host")
CRONS_OWN = ("SHELL", "MAILTO", "CRON_TZ", "RANDOM_DELAY", "HOME", "LOGNAME", "USER")  # variables that cron acts on
MAILS_OUTPUT = "cron mails whatever a job prints, and says nothing of a silent failure"
ONLY_MAILS = "cron can only mail, so the other channels will hear nothing"
OF_MOST_JOBS = (MAILS_OUTPUT, ONLY_MAILS)  # The crontab says these once, at its top.
HEADER = "# Cron lets a job overlap itself, and does not catch up after downtime.\n"


@dataclass(frozen=True)
class CrontabText:
    text: str
    notes: list[str]  # what cron cannot express


@dataclass(frozen=True)
class Exporter:
    channels: Mapping[str, Channel]
    paused: Collection[str]
    user: str
    cron: InstalledCron
    now: float

    def export(self, jobs: Mapping[str, Definition]) -> CrontabText:
        shared = _shared_variables([job for name, job in jobs.items() if not self._why_no_line(name, job)])
        blocks = []
        losers: dict[str, list[str]] = defaultdict(list)  # the jobs that each loss is about
        in_force = {"SHELL": "/bin/sh", "MAILTO": self.user, "CRON_TZ": ""}
        for name, job in jobs.items():
            try:
                entries = self._entries(name, job, shared)
                lost = list(self._losses(job))
                settings = self._settings(job)
            except InvalidInput as error:
                entries, lost, settings = [], [f"left out: {error}"], {}
            for loss in lost:
                losers[loss].append(name)
            block = [_setting(key, value) for key, value in settings.items() if in_force[key] != value]
            block.append(_comment(f"{name}: {job.description}" if job.description else name))
            block += [_comment(f"Note: {loss}") for loss in lost if loss not in OF_MOST_JOBS]
            blocks.append("".join([*block, *entries]))
            in_force |= settings
        head = [HEADER, *(_comment(f"Note: {loss}") for loss in OF_MOST_JOBS if loss in losers)]
        head += [_setting(name, value) for name, value in shared.items()]
        notes = [f"{', '.join(names)}: {loss}" for loss, names in losers.items()]
        return CrontabText("\n".join(["".join(head), *blocks]), notes)

    def _why_no_line(self, name: str, job: Definition) -> str | None:
        if job.is_chain:
            return "cron has no chains"
        if job.for_each:
            return "cron has no for_each"
        if not job.has_schedule:
            return "it has no schedule"
        if not job.enabled:
            return "it is disabled"
        if triggers.of(job).last < self.now:
            return "its schedule has ended"
        return "it is paused" if name in self.paused else None

    def _entries(self, name: str, job: Definition, shared: Mapping[str, str]) -> list[str]:
        if reason := self._why_no_line(name, job):
            raise InvalidInput(reason)
        command = self._escaped(_shell_line(job, shared), job.stdin)
        entries = [f"{schedule} {command}\n" for schedule in triggers.of(job).crontab_schedules()]
        require(all(len(entry.encode()) <= LONGEST_LINE for entry in entries), "its line is too long for cron")
        return entries

    def _escaped(self, command: str, stdin: str | None) -> str:
        require(not re.search(r"[\r\n]", command), "cron cannot take a line break in a command")
        if self.cron.flavour == Flavour.CRONIE:
            require(not re.search(r"(?<!\\)\\(?:\\\\)*%", command), "cronie cannot pass on a backslash before a %")
        if not stdin:
            return self.cron.flavour.escaped(command)
        is_expressible = self.cron.flavour != Flavour.BUSYBOX and not re.search(r"\\[%\n]|\r", stdin)
        require(is_expressible and not command.endswith("\\"), "cron cannot give it that input")
        escaped_input = stdin.replace("%", "\\%").replace("\n", "%")
        return f"{self.cron.flavour.escaped(command)}%{escaped_input}"

    def _settings(self, job: Definition) -> dict[str, str]:
        settings = {"SHELL": job.shell, "MAILTO": self._recipient(job)}
        if not self.cron.flavour.ignores_cron_tz:
            settings["CRON_TZ"] = job.tz or ""
        require(all(map(_can_be_set, settings.values())), "cron cannot take its shell's name")
        return settings

    def _recipient(self, job: Definition) -> str:
        if job.alert == AlertOn.NEVER or job.env.get("MAILTO") == "":
            return ""
        addresses = [channel.mail.replace(" ", "") for channel in self._channels_of(job) if channel.mail]
        return ",".join(addresses) or self.user

    def _channels_of(self, job: Definition) -> list[Channel]:
        return [channel for name, channel in self.channels.items() if job.channels is None or name in job.channels]

    def _losses(self, job: Definition) -> Iterator[str]:
        kept = {*EXPRESSED, "alert", "channels"}
        if not self.cron.flavour.ignores_cron_tz:
            kept.add("tz")
        if job.queue == CRON_QUEUE:
            kept.add("queue")
        if job.overlap == Overlap.ALLOW:
            kept.add("overlap")
        if job.catch_up == CatchUp.NONE:
            kept |= {"catch_up", "deadline"}  # Cron starts a line on time, or not at all.
        if lost := [key for key in job.written if key not in kept]:
            yield f"cron cannot express {', '.join(lost)}"
        if len(job.cron) > 1:
            yield "a time that is in two of its lines will run twice"
        if job.alert in (AlertOn.FAILURE, AlertOn.ALWAYS) and self._recipient(job):
            yield MAILS_OUTPUT
        if job.alert != AlertOn.NEVER and any(not channel.mail for channel in self._channels_of(job)):
            yield ONLY_MAILS


def _comment(text: str) -> str:
    return f"# {printable(text)}\n"


def _setting(name: str, value: str) -> str:
    return f"{name}={value}\n" if value else f'{name}=""\n'


def _can_be_set(value: str) -> bool:
    """Whether a crontab's line gives exactly this value."""
    return value.isprintable() and value == value.strip(" '\"") and len(value) < LONGEST_LINE // 2


def _variables(job: Definition) -> dict[str, str]:
    """MAILTO and CRON_TZ come from the job's alerts and zone."""
    return {name: value for name, value in {**job.env, **job.params}.items() if name not in ("MAILTO", "CRON_TZ")}


def _shared_variables(jobs: list[Definition]) -> dict[str, str]:
    """A crontab cannot unset a variable, so only those that all jobs have get lines of their own."""
    shared = in_common([_variables(job) for job in jobs]).items()
    return {
        name: value for name, value in shared if name not in CRONS_OWN and name.isidentifier() and _can_be_set(value)
    }


def _as_text(command: str | list[str] | None) -> str:
    return join(command) if isinstance(command, list) else (command or "").strip()


def _shell_line(job: Definition, shared: Mapping[str, str]) -> str:
    parts = []
    if own := {name: value for name, value in _variables(job).items() if name not in shared}:
        require(all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in own), "a shell cannot set its variables")
        parts.append("export " + " ".join(f"{name}={quote(value)}" for name, value in own.items()))
    if job.cwd:
        parts.append(f"cd {quote(job.cwd)} || exit")
    require(not parts or shell.SHELLS.fullmatch(job.shell), "its shell cannot be given a directory or variables")
    return "; ".join([*parts, _guarded(job)])


def _guarded(job: Definition) -> str:
    command, only_if = _as_text(job.command), _as_text(job.only_if)
    if not only_if:
        return command
    plain = f"{only_if.removesuffix(' || exit 1')} && {command}"
    if shell.split_guard(plain, job.shell) == shell.Guarded(command, only_if):
        return plain
    require(shell.SHELLS.fullmatch(job.shell), "its shell cannot be given `only_if`")
    return f"( {shell.without_comment(only_if, job.shell)[0]} ) || exit 0; {command}"
