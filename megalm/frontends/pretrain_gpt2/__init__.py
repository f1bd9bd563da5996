"""The pretrain_gpt2 command line. See docs/pretrain-gpt2.md."""

from collections.abc import Sequence

from megalm.frontends.flags import Flags
from megalm.frontends.pretrain_gpt2.table import TABLE

_DESCRIPTION = """Pretrain GPT-2 or Transformer-XL with the flags of the early Megatron-LM.
Example: megalm pretrain-gpt2 --train-data text.jsonl --tokenizer-type GPT2BPETokenizer
--save checkpoints --load checkpoints --nproc 2"""


def parse(arguments: Sequence[str]) -> Flags:
    return Flags(TABLE, arguments, "megalm pretrain-gpt2", _DESCRIPTION)
