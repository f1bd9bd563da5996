"""Your own tensor-parallel model under DeepSpeed, on two ranks: python examples/tensor_parallel.py"""

import inspect
import textwrap

import torch
from torch import nn

import mpu
from megalm import Trainer

CONTEXT = 8


class NextByte(nn.Module):
    def __init__(self, width=16, inner=128):
        super().__init__()
        self.table = mpu.VocabParallelEmbedding(256, width)
        self.up = mpu.ColumnParallelLinear(CONTEXT * width, inner, gather_output=False)
        self.down = mpu.RowParallelLinear(inner, width, input_is_parallel=True)

    def forward(self, context, labels):
        hidden = self.down(self.up(self.table(context).flatten(1)).relu())
        logits = self.table.logits(hidden)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


# It comes first, since mpu's layers need the groups that it makes.
trainer = Trainer(
    env_type="deepspeed+mpu",
    num_gpus=2,
    model_parallel_size=2,
    training_script=__file__,
    experiment_name="next_byte",
    batch_size=64,
    epochs=5,
    lr=1e-2,
    log_interval=20,
    save_dir="runs/next_byte",
    tensorboard_dir="runs/tensorboard",
)
windows = torch.tensor(list(inspect.getsource(textwrap).encode()[:2000])).unfold(0, CONTEXT + 1, 1)
examples = [{"context": window[:-1], "labels": window[-1]} for window in windows]
trainer.train(NextByte(), train_dataset=examples[:1800], valid_dataset=examples[1800:])
