# model.py
import torch
import torch.nn.functional as F

import mpu


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = mpu.ColumnParallelLinear(8, 64, gather_output=False)
        self.down = mpu.RowParallelLinear(64, 1, input_is_parallel=True)

    def forward(self, x, y):
        return {"loss": F.mse_loss(self.down(F.gelu(self.up(x))).squeeze(-1), y)}


def examples(count):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return {"x": x, "y": x.sum(1).sin()}
