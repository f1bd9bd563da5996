# torchrun --standalone --nproc-per-node 2 example.py
import torch
import torch.distributed as dist

import mpu
from fp16 import FP16_Module, FP16_Optimizer

dist.init_process_group("gloo")
mpu.initialize_model_parallel(2)
mpu.model_parallel_seed(1234)

model = FP16_Module(
    torch.nn.Sequential(
        mpu.VocabParallelEmbedding(101, 16),
        mpu.ColumnParallelLinear(16, 64, gather_output=False),
        torch.nn.GELU(),
        mpu.RowParallelLinear(64, 16, input_is_parallel=True),
        mpu.ColumnParallelLinear(16, 102, gather_output=False),
    )
)
optimizer = FP16_Optimizer(torch.optim.AdamW(model.parameters()), static_loss_scale=128)
for _ in range(3):
    tokens = torch.randint(101, (4, 9))
    loss = mpu.vocab_parallel_cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], vocab_size=101).mean()
    optimizer.zero_grad()
    optimizer.backward(loss)
    optimizer.clip_master_grads(1.0)
    optimizer.step()
dist.destroy_process_group()
