"""Detects which cron is installed, and the environment that it gives its commands, by reading its files."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tsbridge.home import JOB_PATH

CRON_PATH = "/usr/bin:/bin"
PAM_VARIABLE = re.compile(r"[ \t]*(?:export +)?(?P<name>\w+)=(?P<value>[^#]*).*", re.ASCII)
DEEPEST_INCLUDE = 5
# What cronie passes on from its own environment, and where systemd gets that from.
INHERITED = re.compile(r"LANG|LANGUAGE|LC_[A-Z]+|RANDOM_DELAY|MAILFROM")
DAEMON_FILES = ("default/locale", "locale.conf", "sysconfig/crond")


class Flavour(Enum):
    VIXIE = "Debian's cron"
    CRONIE = "cronie"
    BUSYBOX = "BusyBox's cron"
    UNKNOWN = "an unknown cron"

    @property
    def ignores_cron_tz(self) -> bool:
        return self in (Flavour.VIXIE, Flavour.BUSYBOX)

    def escaped(self, command: str) -> str:
        """What to write in a crontab for the shell to get this command."""
        if self == Flavour.BUSYBOX:
            return command
        if self != Flavour.CRONIE:
            # A backslash before any other character arrives as it is.
            command = re.sub(r"\\+(?=%|$)|\\{2,}", lambda match: match[0] * 2, command)
        return command.replace("%", "\\%")


@dataclass(frozen=True)
class InstalledCron:
    flavour: Flavour = Flavour.VIXIE
    variables: Mapping[str, str] = field(default_factory=dict)  # from PAM
    passes_on_path: bool = False  # as Ubuntu starts it
    can_mail: bool = True  # without a sendmail, it drops what its commands print
    inherited: Mapping[str, str] = field(default_factory=dict)  # as if they were set at the top of each crontab
    flock_takes_code: bool = True  # BusyBox's has no -E

    @property
    def path(self) -> str:
        """For a crontab that sets none: cron's own folders first, so that each name finds the same program."""
        first = self.variables.get("PATH", JOB_PATH) if self.passes_on_path else CRON_PATH
        folders = ":".join([first, CRON_PATH, self.variables.get("PATH", ""), JOB_PATH]).split(":")
        return ":".join(dict.fromkeys(filter(None, folders)))


def installed(root: str = "/") -> InstalledCron:
    etc = Path(root, "etc")
    variables: dict[str, str] = {}
    for service in ("cron", "crond"):
        for file in _environment_files(etc / "pam.d" / service, DEEPEST_INCLUDE):
            variables.update(_pam_variables(_text(Path(root, file.lstrip("/")))))
    found = flavour(root)
    return InstalledCron(
        found,
        variables,
        passes_on_path=_passes_on_path(root),
        can_mail=_has_sendmail(root),
        inherited=_inherited(etc) if found == Flavour.CRONIE else {},
        flock_takes_code="conflict-exit-code" in _text(Path(root, "usr/bin/flock")),
    )


def flavour(root: str = "/") -> Flavour:
    programs = [Path(root, name) for name in ("usr/sbin/cron", "usr/sbin/crond", "usr/bin/crond", "sbin/crond")]
    if root == "/" and (command := shutil.which("crontab")):
        programs.insert(0, Path(command))
    for program in programs:
        content = _text(program)
        for mark, found in (("BusyBox v", Flavour.BUSYBOX), ("cronie", Flavour.CRONIE), ("Paul Vixie", Flavour.VIXIE)):
            if mark in content:
                return found
    return Flavour.UNKNOWN


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _inherited(etc: Path) -> dict[str, str]:
    of_daemon = _pam_variables("\n".join(_text(etc / name) for name in DAEMON_FILES))
    return {name: value for name, value in of_daemon.items() if INHERITED.fullmatch(name)}


def _passes_on_path(root: str) -> bool:
    """Whether the daemon is started with -P."""
    files = ("lib/systemd/system/cron.service", "usr/lib/systemd/system/crond.service", "etc/default/cron")
    started = "\n".join(_text(Path(root, name)) for name in files)
    return bool(re.search(r"^(?:ExecStart|EXTRA_OPTS)=(?:.*[\s'\"])?-[a-z]*P", started, re.MULTILINE))


def _has_sendmail(root: str) -> bool:
    folders = [os.path.join(root, folder.lstrip("/")) for folder in [*os.get_exec_path(), *JOB_PATH.split(":")]]
    return shutil.which("sendmail", path=":".join(folders)) is not None


def _environment_files(service: Path, depth: int) -> Iterator[str]:
    """The files that a PAM service has pam_env read, in order."""
    for line in _text(service).split("\n"):
        words = line.partition("#")[0].split()
        if depth and {"@include", "include", "substack"} & set(words[:2]):
            yield from _environment_files(service.parent / words[-1], depth - 1)
        elif any(word.endswith("pam_env.so") for word in words) and "readenv=0" not in words:
            named = [word.removeprefix("envfile=") for word in words if word.startswith("envfile=")]
            yield from named or ["/etc/environment"]


def _pam_variables(text: str) -> dict[str, str]:
    """pam_env ends a line at any #, takes the quotes off, and expands nothing."""
    variables = {}
    for line in text.splitlines():
        if match := PAM_VARIABLE.fullmatch(line):
            value = match["value"]
            if value.startswith(("'", '"')):
                value = re.sub(r"['\"]\s*$", "", value[1:])
            variables[match["name"]] = value
    return variables
