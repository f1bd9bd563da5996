"""Using a trained model: generating text and scoring it. See docs/inference.md."""

from megalm.inference._decoding import Draft, decode_steps
from megalm.inference._language_model import LanguageModel
from megalm.inference._load import check_usable, load
from megalm.inference._sampling import Sampling
from megalm.inference._terminal import read_prompts, show, typed_prompts

__all__ = [
    "Draft",
    "LanguageModel",
    "Sampling",
    "check_usable",
    "decode_steps",
    "load",
    "read_prompts",
    "show",
    "typed_prompts",
]
