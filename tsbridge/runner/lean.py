"""The shortcuts that the worker and the hook take, since each starts a new Python.

| In place of | They use | Which saves |
|---|---|---|
| `signal`, which imports `enum` | `_signal` | 4 ms |
| `json`, which imports `re` | `marshal` | 7 ms |
| `typing` and `dataclasses` | `TYPE_CHECKING` from here, and plain classes | 15 ms |
| `subprocess` | `os.posix_spawn` | 11 ms |

Python itself starts in 7 ms. The figures are from timing `python -IS -c "import NAME"` on two arm64 cores.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

__all__ = ["TYPE_CHECKING", "signal"]
