"""Adds `-E 199` to `flock -n`, so that a busy lock differs from a failed command."""

import re

GAVE_WAY = 199  # above the codes of signals, and below those of systemd
FLOCK = r"\bflock(?P<options>(?:\s++(?:-\w*[wE]|--timeout|--wait|--conflict-exit-code)\s++\S++|\s++-\S++)++)"
WAITS_FOR_NO_LOCK = re.compile(r"\s(?:-[a-z]*n|--nonblock|--nb|(?:-w|--wait|--timeout)[ =]?0(?!\S))")
OWN_CODE = re.compile(r"\s(?:-[a-z]*E|--conflict-exit-code)[\s=]*(\S*)")
WRAPPER = r"(?:[\w/]*/)?(?:then|else|sudo|env|exec|time|nice|ionice|nohup|timeout|chronic)|-\S*|[0-9]\S*|\w+=\S*"
# After `ssh` or `docker`, it would be another machine's flock. `|| exit 1` is how the manual locks a descriptor.
RUN_HERE = re.compile(
    rf"(?:^|[&|;({{])\s*+(?:(?:{WRAPPER})\s++)*+(?:[\w/]*/)?{FLOCK}(?:\s++[0-9]++ \|\| exit(?P<one> 1)\b)?"
)
QUOTED = re.compile(r"""\\.|'[^']*+'|"(?:\\.|[^"\\])*+\"""")
REMARK = "a run whose flock gives way will not be `skipped`; for that, give flock -E CODE and the job `skip_codes`"


def gives_way(command: str) -> bool:
    return any(WAITS_FOR_NO_LOCK.search(call["options"]) for call in re.finditer(FLOCK, command))


def with_own_codes(command: str) -> tuple[str, list[int]]:
    """The command, and the codes that mean that it gave way. There are none if that cannot be told."""
    if "$?" in command:
        return command, []
    codes = set()
    unquoted = QUOTED.sub(lambda match: "_" * len(match[0]), command)
    for call in reversed(list(RUN_HERE.finditer(unquoted))):
        if not WAITS_FOR_NO_LOCK.search(call["options"]):
            continue
        if own := OWN_CODE.search(call["options"]):
            codes.add(own[1])
            continue
        if call["one"]:
            command = command[: call.start("one")] + command[call.end("one") :]
        place = call.start("options")
        command = f"{command[:place]} -E {GAVE_WAY}{command[place:]}"
        codes.add(str(GAVE_WAY))
    return command, [code for code in range(2, 256) if str(code) in codes]


def comparable(text: str) -> str:
    """The same for a line, and for what `with_own_codes` makes of it."""
    return re.sub(rf"(?<=flock) -E {GAVE_WAY}\b|(?<=\|\| exit) 1\b", "", text)
