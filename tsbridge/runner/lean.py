"""Light stand-ins for slow imports, for the worker and the hook, which each start a new Python.

| In place of | They use | Which saves |
|---|---|---|
| `signal`, which imports `enum` | `_signal` | 4 ms |
| `json`, which imports `re` | `marshal` | 7 ms |
| `typing` and `dataclasses` | `TYPE_CHECKING` and `Record` from here | 17 ms |
| `subprocess` | `os.posix_spawn` | 11 ms |

Python itself starts in 7 ms. The figures are from timing `python -IS -c "import NAME"` on two arm64 cores.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import dataclass_transform
else:
    import _signal as signal

    def dataclass_transform(**options):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True)
class Record:
    """A subclass declares its fields as a dataclass does, and mypy checks them as it would a dataclass's."""

    def __init__(self, **fields: object) -> None:
        self.__dict__ = fields


__all__ = ["TYPE_CHECKING", "Record", "signal"]
