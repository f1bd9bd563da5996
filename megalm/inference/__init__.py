"""Using a trained model: generating, translating and scoring. See docs/inference.md."""

from megalm.inference.beam import Rules, beam_search
from megalm.inference.chat import Dialogue, as_conversation, read_chat_prompts, with_system_prompt
from megalm.inference.decoding import Draft, anyone, decode_steps, padded
from megalm.inference.language_model import BEAM_KEYS, LanguageModel, continue_by_beams
from megalm.inference.loading import check_usable, load
from megalm.inference.metrics import translation_scores
from megalm.inference.output_file import check_output, write_output
from megalm.inference.sampling import Sampling, resolve_sampling
from megalm.inference.scoring import text_loss_head
from megalm.inference.stepper import LAST
from megalm.inference.terminal import notices_held_back, read_prompts, show, typed_prompts
from megalm.inference.translator import Translator, as_published, make_search
