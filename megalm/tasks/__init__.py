"""What is trained: the batch of each step and its loss terms. Each is a `megalm.contracts.Task`."""

import torch

from megalm.config import Config
from megalm.corpora import Corpora, LineCorpora
from megalm.runtime.timers import PhaseTimers
from megalm.tasks.base import TokenTask
from megalm.tasks.causal_lm import CausalLMTask
from megalm.tasks.seq2seq import Seq2SeqTask
from megalm.tasks.slices import default_micro_batch, rank_slice


def make_task(
    config: Config,
    corpora: Corpora,
    device: torch.device,
    timers: PhaseTimers | None = None,
) -> TokenTask:
    if isinstance(corpora, LineCorpora):
        return Seq2SeqTask(config, corpora, device, timers)
    return CausalLMTask(config, corpora, device, timers)
