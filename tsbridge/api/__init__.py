"""The only door, for applications and for the command line. It is safe across threads and forks.

Each file here has one subject's methods, and `Bridge` has them all.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tsbridge.api.bridge import Bridge
else:

    def __getattr__(name: str) -> object:
        """`Bridge` is loaded on first use, so that a caller who needs one subject does not load the others."""
        if name != "Bridge":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tsbridge.api.bridge import Bridge

        return Bridge


__all__ = ["Bridge"]
