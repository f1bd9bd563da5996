"""The ways in which a command ends with a message in place of a traceback, and their exit statuses."""

from data_utils.errors import DataError

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_MISTAKE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: run the same command again.


class UserError(ValueError):
    """A mistake that the user can mend. The message names the file, line or key, and the mend."""


class RunFailed(Exception):
    """A run that started and cannot go on, such as one that diverged or filled its disk."""


class Interrupted(BaseException):
    """A signal that came when there was nothing to save, or no patience to save it."""


def exit_status(error: BaseException) -> int | None:
    """None for an error that nobody foresaw, which deserves its traceback."""
    if isinstance(error, UserError | DataError):
        return EXIT_MISTAKE
    if isinstance(error, Interrupted):
        return EXIT_INTERRUPTED
    return EXIT_FAILED if isinstance(error, RunFailed) else None
