"""The two ways in which a command ends with a message in place of a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the mend."""


class RunFailed(Exception):
    """A run that started and cannot go on, such as one that diverged or filled its disk."""
