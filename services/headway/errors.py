"""The two kinds of error that end a run. Any other is taken for a fault of the machine, and is retried."""


class RunError(Exception):
    """Something that a restart cannot mend. The message is for the user."""

    exit_status: int


class BadInputError(RunError):
    """The run file, or something that it names, is wrong."""

    exit_status = 2


class RunFailedError(RunError):
    """The run cannot go on. Python exits with 1 on a crash, so a service reports this with a status of its own."""

    exit_status = 3
