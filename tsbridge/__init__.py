"""A cron scheduler on task-spooler. docs/python.md describes these names."""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tsbridge.api.default import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Loaded on first use, because every worker and hook imports this package."""
        if name not in __all__:
            raise AttributeError(f"module 'tsbridge' has no attribute {name!r}")
        from tsbridge.api import default

        return getattr(default, name)

    def __dir__() -> list[str]:
        """For `help(tsbridge)`, and for completion at Python's prompt."""
        return __all__


def _forget_interrupted_imports() -> None:
    """In a forked child, undo the imports that other threads were in the middle of, so that they can be made again.

    Much is imported on first use. Those threads do not exist in the child, which would wait for their locks for ever.
    Python has no public way to these locks; should they move, this does nothing.
    """
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    this_thread = _thread.get_ident()
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) == this_thread:
            continue
        locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            # A package that is imported afresh would lack the attributes for submodules that are loaded already.
            for loaded in [each for each in sys.modules if each == name or each.startswith(f"{name}.")]:
                del sys.modules[loaded]


os.register_at_fork(after_in_child=_forget_interrupted_imports)

# ruff: noqa: F405
__all__ = [
    "AlertInfo",
    "AttemptInfo",
    "BatchProgress",
    "Bridge",
    "Error",
    "InvalidInput",
    "NotFound",
    "Pause",
    "Progress",
    "Review",
    "RunDetails",
    "RunInfo",
    "State",
    "Status",
    "StepInfo",
    "Summary",
    "Unavailable",
    "Unpaused",
    "WaitTimeout",
    "add",
    "apply",
    "attempts",
    "backfill",
    "batch",
    "cancel",
    "cancel_many",
    "check",
    "define",
    "end_silence",
    "export",
    "forecast",
    "get",
    "graph",
    "history",
    "metrics",
    "next_times",
    "output",
    "pause",
    "remove",
    "rename",
    "report",
    "resume",
    "retry",
    "retry_many",
    "run",
    "set_slots",
    "show",
    "silence",
    "status",
    "stream",
    "submit",
    "submit_many",
    "summary",
    "unpause",
    "wait",
    "wait_all",
]
