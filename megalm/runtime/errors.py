"""The errors that end a command with a message instead of a traceback, and their exit statuses."""

from data_utils.errors import DataError

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_MISTAKE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: run the same command again.


class UserError(ValueError):
    """A mistake in the user's input. The message names the file, line or key, and how to fix it."""


class RunFailed(Exception):
    """A run started and cannot continue, for example because it diverged or filled its disk."""


class StartAgain(Exception):
    """Raised by one rank to restart all ranks of a megalm command in place, with these environment `variables`."""

    def __init__(self, message: str, variables: dict[str, str]) -> None:
        super().__init__(message)
        self.variables = variables
        self.add_note(
            "Only the ranks of a megalm command can start again. Here, lower the batch size yourself."
        )


class Interrupted(BaseException):
    """A stop signal arrived when there was nothing to save, or the user would not wait for the save."""


def exit_status(error: BaseException) -> int | None:
    """Return the exit status for an expected error, or None for an unexpected one, which gets a traceback."""
    if isinstance(error, UserError | DataError):
        return EXIT_MISTAKE
    if isinstance(error, Interrupted):
        return EXIT_INTERRUPTED
    return EXIT_FAILED if isinstance(error, RunFailed) else None
