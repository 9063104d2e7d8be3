"""Errors with a message for the user. Two kinds end a run; any other is a fault of the machine, and is retried."""


class ExplainedError(Exception):
    """It is shown with no traceback."""

    exit_status: int


class FaultError(ExplainedError):
    """Something hangs, or is out of reach. A restart may mend it."""

    exit_status = 1


class RunError(ExplainedError):
    """Something that a restart cannot mend."""


class BadInputError(RunError):
    """The run file, or something that it names, is wrong."""

    exit_status = 2


class RunFailedError(RunError):
    """The run cannot go on. Python exits with 1 on a crash, so a service reports this with a status of its own."""

    exit_status = 3
