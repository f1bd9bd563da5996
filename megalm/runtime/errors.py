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


class StartAgain(Exception):
    """One rank's demand that all ranks of a megalm command start again, with these environment `variables`."""

    def __init__(self, message: str, variables: dict[str, str]) -> None:
        super().__init__(message)
        self.variables = variables
        self.add_note(
            "Only the ranks of a megalm command can start again. Here, lower the batch size yourself."
        )


class Interrupted(BaseException):
    """A signal that came when there was nothing to save, or no patience to save it."""


def exit_status(error: BaseException) -> int | None:
    """None for an error that nobody foresaw, which deserves its traceback."""
    if isinstance(error, UserError | DataError):
        return EXIT_MISTAKE
    if isinstance(error, Interrupted):
        return EXIT_INTERRUPTED
    return EXIT_FAILED if isinstance(error, RunFailed) else None
