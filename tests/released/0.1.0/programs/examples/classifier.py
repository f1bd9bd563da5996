"""A plain PyTorch classifier, on any backend: python examples/classifier.py [ENV_TYPE [RANKS]]"""

import sys

import torch
from torch import nn

from megalm import Trainer, accuracy_metric, f1_macro_metric


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )

    def forward(self, points, labels):
        logits = self.layers(points)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def spirals(count):
    labels, radius = torch.randint(3, (count,)), 0.1 + torch.rand(count)
    angle = 2.1 * labels + 4 * radius + 0.15 * torch.randn(count)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return [{"points": point, "labels": label} for point, label in zip(points, labels, strict=True)]


# It comes first, since it starts the ranks and seeds them.
trainer = Trainer(
    env_type=sys.argv[1] if sys.argv[1:] else "pytorch",
    num_gpus=int(sys.argv[2]) if sys.argv[2:] else 1,
    training_script=__file__,
    experiment_name="spirals",
    batch_size=32,
    epochs=8,
    lr=1e-2,
    save_dir="runs/spirals",
    tensorboard_dir="runs/tensorboard",
)
model, metrics = Classifier(), [("accuracy", accuracy_metric), ("f1", f1_macro_metric)]
trainer.train(model, train_dataset=spirals(1000), valid_dataset=spirals(200), metric_methods=metrics)
scores = trainer.evaluate(spirals(200), model)
if trainer.rank == 0:
    print(scores)
