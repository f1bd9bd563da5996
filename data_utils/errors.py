"""The error that every reader, tokenizer and sampler raises for bad input."""


class DataError(ValueError):
    """A fault in the user's files or settings. The message names the place and the mend."""
