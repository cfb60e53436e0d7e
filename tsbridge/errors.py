"""The exceptions that tsbridge raises. Each message names the place and the cause."""


class Error(Exception):
    """The base of all of them."""


class InvalidInput(Error):
    """A definition, argument or request was refused, and nothing was changed."""


class NotFound(InvalidInput):
    """There is no such job, run, step, queue or channel."""


class Unavailable(Error):
    """The database, the home or the spooler cannot be used now."""


class WaitTimeout(Error):
    """The runs had not ended in the time given. They go on."""
