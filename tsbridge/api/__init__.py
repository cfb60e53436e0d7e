"""The only door, for applications and for the command line. It is safe across threads and forks.

Each subject is a class whose methods do what users ask for. `Bridge` has them all, and a command loads only its own.
"""
