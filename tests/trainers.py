"""Small models and data for Trainer, and the loop that a user would write by hand."""

import torch
import torch.nn.functional as F
from torch import nn

import mpu
from megalm import AnnealingLR, Callback, Trainer


class Tagger(nn.Module):
    """Its head is tied, one layer is frozen, and `split` builds it on mpu's layers."""

    def __init__(self, split=False, dropout=0.0, counts_itself=False):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        up = mpu.ColumnParallelLinear(8, 12, gather_output=False) if split else nn.Linear(8, 12)
        down = mpu.RowParallelLinear(12, 8, input_is_parallel=True) if split else nn.Linear(12, 8)
        self.layers = nn.ModuleList(
            [nn.Sequential(nn.LayerNorm(8), up, nn.Tanh(), down, nn.Dropout(dropout))]
        )
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("scale", torch.tensor(0.5))
        self.counts_itself = counts_itself
        for name, placement in mpu.shard_map(self).items():
            for box in placement.boxes:
                mpu.keyed_normal_(self.get_parameter(name).detach(), box, 0, 0.5)

    def forward(self, tokens, labels):
        x = self.frozen(self.table(tokens))
        logits = self.head(x + self.layers[0](x)) * self.scale
        if self.counts_itself:
            labels = labels.masked_fill(tokens % 3 == 0, -100)
        count = (labels != -100).sum()
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return {"loss": loss, "logits": logits, **({"num_items": count} if self.counts_itself else {})}


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 7, (count,), generator=generator).tolist()
    return [(number, torch.randint(11, (n,), generator=generator)) for number, n in enumerate(lengths)]


def collate(examples):
    rows = [tokens for _, tokens in examples]
    return {
        "tokens": nn.utils.rnn.pad_sequence(rows, batch_first=True),
        "labels": nn.utils.rnn.pad_sequence(
            [row * 2 % 11 for row in rows], batch_first=True, padding_value=-100
        ),
        "meta": [number for number, _ in examples],
        "uid": "withheld",
    }


def trainer(**arguments):
    quiet = {"save_dir": None, "tensorboard_dir": None, "eval_interval": 0, "num_workers": 0}
    return Trainer(**quiet | arguments)


def global_batches(data, size, epochs):
    """Those that Trainer takes on one process, seen through its collate function."""
    seen = []

    def note(examples):
        seen.append(examples)
        return collate(examples)

    trainer(batch_size=size, epochs=epochs).train(Tagger(), train_dataset=data, collate_fn=note)
    return seen


def by_hand(model, batches, optimizer, scheduler=None, clip=1.0):
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**{k: v for k, v in batch.items() if k not in ("meta", "uid")})["loss"]
        if loss.isnan():  # It has no labels.
            continue
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model.state_dict()


def default_recipe(model, lr, updates):
    spared = [p for p in model.parameters() if p.dim() == 1]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": spared, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.1)
    return optimizer, AnnealingLR(optimizer, lr, int(0.1 * updates), updates, "cosine", decay_ratio=0.1)


def whole_state(model):
    """Of a Tagger, however it is split."""
    state = dict(model.state_dict())
    for name, placement in mpu.shard_map(model).items():
        if placement.split:
            (box,), whole = placement.boxes, torch.zeros(placement.boxes[0].shape)
            box.of_whole(whole).copy_(state[name])
            state[name] = mpu.reduce_from_model_parallel_region(whole)
    return state


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, loop, result):
        if loop.progress.step == self.step:
            loop.end_early()
