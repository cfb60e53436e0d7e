"""Gives each run an identifier for the work that it does, so that a later success can close a failure."""

import hashlib
import json
from collections.abc import Mapping
from typing import cast

USUAL = "usual"  # a job's ordinary runs stand in for each other: tonight's backup makes up for last night's


def chosen_params(params: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """The parameters that are not at their defaults."""
    return {name: value for name, value in params.items() if defaults.get(name) != value}


def with_values(variables: Mapping[str, str], params: Mapping[str, str], defaults: Mapping[str, str]) -> str:
    """For a file, `--env` or `--param`. A parameter at its default does not count, since the default may change."""
    chosen = chosen_params(params, defaults)
    if not variables and not chosen:
        return USUAL
    return _digest([variables, chosen])


def of_backfill(due: float) -> str:
    return f"due {due:.0f}"


def of_one_off(first_run: int) -> str:
    """For one without a key, and its retries."""
    return f"run {first_run}"


def with_key(key_hash: str, written: Mapping[str, object]) -> str:
    """A one-off that is submitted again with the same key, command, input and variables is the same work."""
    env = cast("Mapping[str, object]", written.get("env", {}))
    variables = {**env, "PATH": None}  # which is the caller's
    return _digest([key_hash, written.get("command"), written.get("stdin"), variables])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
