"""What fetching a tokenizer and fetching a model from the Hugging Face hub have in common."""

import re


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?", name))


def could_not_fetch(error: Exception) -> str:
    """A clause with the first sentence of the client's message, which can run to paragraphs."""
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")
    return f"could not be fetched from the Hugging Face hub ({cause})"
