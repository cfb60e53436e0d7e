"""A cron scheduler on task-spooler. docs/python.md describes these names, and `api/bridge.py` has them."""

import os

from tsbridge import forks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tsbridge.api.bridge import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The API is loaded on first use, because every worker and hook imports this package."""
        if name == "__all__":
            return __dir__()
        # `from tsbridge import home` asks here before it looks for a module.
        modules = [file.removesuffix(".py") for file in os.listdir(os.path.dirname(__file__))]
        if name.startswith("_") or name in modules or name not in _api():
            raise AttributeError(f"module 'tsbridge' has no attribute {name!r}")
        return _api()[name]

    def __dir__() -> list[str]:
        return sorted(name for name in _api() if not name.startswith("_"))

    def _api() -> dict[str, object]:
        forks.guard()
        with forks.lock:
            from tsbridge.api import bridge

        return vars(bridge)
