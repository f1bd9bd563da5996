"""Using a trained model: generating, translating and scoring. See docs/inference.md."""

from megalm.inference._beam import Rules, beam_search
from megalm.inference._decoding import Draft, decode_steps, padded
from megalm.inference._language_model import LanguageModel
from megalm.inference._load import check_usable, load
from megalm.inference._metrics import translation_scores
from megalm.inference._sampling import Sampling
from megalm.inference._terminal import read_prompts, show, typed_prompts
from megalm.inference._translator import Translator, as_published, make_search

__all__ = [
    "Draft",
    "LanguageModel",
    "Rules",
    "Sampling",
    "Translator",
    "as_published",
    "beam_search",
    "check_usable",
    "decode_steps",
    "load",
    "make_search",
    "padded",
    "read_prompts",
    "show",
    "translation_scores",
    "typed_prompts",
]
