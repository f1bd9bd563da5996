import torch
import torch.nn.functional as F

import megalm
import mpu


def build():
    return torch.nn.Sequential(
        mpu.ColumnParallelLinear(8, 32, gather_output=False),
        torch.nn.GELU(),
        mpu.RowParallelLinear(32, 8, input_is_parallel=True),
    )


def loss(model):
    return F.mse_loss(model(torch.randn(4, 8)), torch.randn(4, 8))


if __name__ == "__main__":
    verdict = megalm.verify_model(build, loss, nproc=2)
    assert verdict, str(verdict)
