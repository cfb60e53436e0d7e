"""The files and processes through which commands run. Nothing here touches the database.

The worker and the hook start once for every attempt, so they and what they import use `posix`, `_signal` and `_ctypes`
in place of `os`, `signal` and `ctypes`. Those would nearly double their start-up time.
"""
