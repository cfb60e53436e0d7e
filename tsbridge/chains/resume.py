"""Which steps of an ended chain a resumed run may keep."""

from collections.abc import Collection, Mapping

from tsbridge.errors import InvalidInput
from tsbridge.jobs.definitions import Spec


def kept(steps: Mapping[str, Spec], first: Collection[str], marked: Collection[str]) -> dict[str, Spec]:
    """`steps` are in the order in which they started, each with the ended steps that it was started `after`.

    A step that started in answer to a failure is a clean-up: it has undone what the failed step needs, so that one
    cannot simply run again. An operator who starts at that step, or before it, has taken that decision.
    """
    unfinished = {name for name, step in steps.items() if step["state"] != "SUCCEEDED" and name not in marked}
    chosen = _with_followers(steps, first)
    for name, step in steps.items():
        if answered := [other for other in step.get("after", []) if other in unfinished - chosen]:
            raise InvalidInput(
                f"{name} has already run because {answered[0]} did not succeed, so {answered[0]} would not find things "
                "as it needs them; use `retry` to start afresh, or choose with --start STEP or --mark STEP=succeeded"
            )
    again = chosen | _with_followers(steps, unfinished)
    return {name: step for name, step in steps.items() if name not in again}


def _with_followers(steps: Mapping[str, Spec], names: Collection[str]) -> set[str]:
    found = set(names)
    for name, step in steps.items():
        if found.intersection(step.get("after", [])):
            found.add(name)
    return found
