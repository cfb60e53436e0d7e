"""Makes it safe for an application to fork while another of its threads is inside a tsbridge call.

So a thread holds `lock` while it uses the database or may import something, and a fork waits for the lock.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import RLock
else:
    from _thread import RLock  # every worker and hook loads this, and `threading` is slow to load

lock = RLock()
closers: "list[Callable[[], None]]" = []  # of what must not cross a fork
_is_guarding = False


def guard() -> None:
    """From now on forks wait. The latest handler runs first, and a thread that has our lock may need logging's."""
    global _is_guarding
    import logging  # noqa: F401

    with lock:
        if not _is_guarding:
            os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)
        _is_guarding = True


def _before_fork() -> None:
    lock.acquire()
    for close in closers:
        close()
