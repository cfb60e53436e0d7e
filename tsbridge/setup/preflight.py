"""Looks for a job's programs, directories and files before it runs."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator

from tsbridge.home import cron_environment
from tsbridge.jobs import definitions as spec
from tsbridge.jobs.definitions import Spec
from tsbridge.runner import env_file

SHELL_WORDS = re.compile(
    r"\.|alias|case|cd|command|echo|eval|exec|exit|export|for|function|if|kill|printf|read|set|source|test|time|trap"
    r"|type|ulimit|umask|unset|until|wait|while"
)


def faults(job: Spec, queues: Spec) -> Iterator[str]:
    """What would keep a job's commands from starting. Those that run on other machines are not judged."""
    steps = {
        f"step {name}: ": spec.step_of(job, step, {})
        for name, step in job.get("steps", {}).items()
        if "job" not in step
    }
    for lead, part in (steps or {"": job}).items():
        if (
            "command" not in part
            or part.get("skip")
            or spec.get(queues.get(spec.get(part, "queue"), {}), "engine") != "ts"
        ):
            continue
        env = cron_environment() | part.get("env", {})
        try:
            env |= env_file.read(part["env_file"]) if "env_file" in part else {}
        except (OSError, ValueError) as error:
            yield f"{lead}its env_file cannot be read ({error}); mend the file or the path"
        cwd = part.get("cwd", cron_environment()["HOME"])
        if not os.path.isdir(cwd):
            yield f"{lead}the directory {cwd} does not exist; make it, or change `cwd`"
        elif fault := missing([spec.get(part, "shell")], cwd, env["PATH"]) or missing(
            part["command"], cwd, env["PATH"]
        ):
            yield lead + fault


def missing(command: str | list[str], cwd: str, path: str) -> str | None:
    """Of a shell command, only a plain first word is judged."""
    if isinstance(command, str):
        word = re.match(r"\s*([\w./+-]+)(?:\s+(?!\()|$)", command)
        if not word or SHELL_WORDS.fullmatch(word[1]):
            return None
        command = [word[1]]
    if "/" in command[0]:
        found = shutil.which(os.path.join(cwd, command[0]))
        return (
            None
            if found
            else f"{shlex.quote(command[0])} is not found, or not executable; mend the path, or chmod +x it"
        )
    found = shutil.which(command[0], path=path)
    return (
        None
        if found
        else f"{shlex.quote(command[0])} is not found on the job's PATH; install it, or give its full path"
    )
