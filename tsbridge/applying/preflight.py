"""Checks that a job's programs, directories and files exist, before it first runs."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from functools import cache

from tsbridge.home import cron_environment
from tsbridge.jobs import patterns
from tsbridge.jobs.definitions import Definition
from tsbridge.jobs.queues import QueueDefinition
from tsbridge.runner import env_file

SHELL_WORDS = re.compile(
    r"\.|alias|case|cd|command|echo|eval|exec|exit|export|for|function|if|kill|printf|read|set|source|test|time|trap"
    r"|type|ulimit|umask|unset|until|wait|while"
)


class Preflight:
    """One look at the machine. Many jobs share their programs, so each is looked for once."""

    def __init__(self, queues: Mapping[str, QueueDefinition]) -> None:
        self._elsewhere = {name for name, queue in queues.items() if queue.engine != "ts"}
        self._environment = cron_environment()
        self._missing_program = cache(_missing_program)

    def faults(self, job: Definition) -> Iterator[str]:
        """What would keep a job's commands from starting. Those that run on other machines are not judged."""
        for path in filter(None, map(patterns.literal, job.on_file)):
            if os.path.isdir(path):
                yield f"on_file: {path}: {patterns.names_a_folder(path)}"
        if not job.is_chain:
            yield from self._faults_of(job, job.params)
        for name, step in job.steps.items():
            if step.command and not step.skip:
                yield from (f"step {name}: {fault}" for fault in self._faults_of(job.of_step(name), job.params))

    def _faults_of(self, part: Definition, params: Mapping[str, str]) -> Iterator[str]:
        if part.queue in self._elsewhere:
            return
        env = {**self._environment, **part.env, **params}
        if part.env_file:
            try:
                env |= env_file.load(part.env_file, env).values
            except (OSError, ValueError) as error:
                yield f"its env_file cannot be read ({error}); mend the file or the path"
        cwd = part.cwd or self._environment["HOME"]
        if not os.path.isdir(cwd):
            yield f"the directory {cwd} does not exist; make it, or change `cwd`"
            return
        for program in (part.shell, *map(program_of, (part.for_each, part.only_if, part.command))):
            if program and (fault := self._missing_program(program, cwd, env["PATH"])):
                yield fault
                return


def program_of(command: str | list[str] | None) -> str | None:
    """Of a shell command, only a plain first word is taken for a program."""
    if not command:
        return None
    if isinstance(command, list):
        return command[0]
    word = re.match(r"\s*([\w./+-]+)(?:\s+(?!\()|$)", command)
    if not word or SHELL_WORDS.fullmatch(word[1]):
        return None
    return word[1]


def missing(command: str | list[str], cwd: str, path: str) -> str | None:
    program = program_of(command)
    return _missing_program(program, cwd, path) if program else None


def _missing_program(program: str, cwd: str, path: str) -> str | None:
    if "/" in program:
        if shutil.which(os.path.join(cwd, program)):
            return None
        return f"{shlex.quote(program)} is not found, or not executable; mend the path, or chmod +x it"
    if shutil.which(program, path=path):
        return None
    return f"{shlex.quote(program)} is not found on the job's PATH; install it, or give its full path"
