"""A cron scheduler on task-spooler. docs/python.md describes these names."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tsbridge.api import (
        Bridge,
        RunInfo,
        StepInfo,
        cancel,
        define,
        get,
        history,
        output,
        remove,
        resume,
        retry,
        run,
        submit,
        submit_many,
        wait,
    )
    from tsbridge.errors import Error, InvalidInput, NotFound, Unavailable, WaitTimeout
else:

    def __getattr__(name: str) -> object:
        """Loaded on first use, because every worker and hook imports this package."""
        if name not in __all__:
            raise AttributeError(f"module 'tsbridge' has no attribute {name!r}")
        from tsbridge import api, errors

        return getattr(errors, name, None) or getattr(api, name)


__all__ = [
    "Bridge",
    "Error",
    "InvalidInput",
    "NotFound",
    "RunInfo",
    "StepInfo",
    "Unavailable",
    "WaitTimeout",
    "cancel",
    "define",
    "get",
    "history",
    "output",
    "remove",
    "resume",
    "retry",
    "run",
    "submit",
    "submit_many",
    "wait",
]
